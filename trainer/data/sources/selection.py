"""Which files of a folder are the corpus. What is left out is said, and where that would be a guess, it stops."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from posixpath import dirname
from typing import Any

import yaml

from ...config import Source
from ...errors import UserError
from .readers.text import KINDS, extension_of, split_extension, unpacked_name
from .storage import File, read_at, size_of

_ABOUT_TABLES = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json", re.I)
_NEVER_DATA = re.compile(
    r"cache-[0-9a-f]{16}.*\.arrow|_success|_(common_)?metadata|_(started|committed)_(vacuum)?\d+"
    r"|.*(~|\.(bak|tmp|part|crdownload|incomplete|lock))"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json|tokenizer\.model",
    re.I,
)
_BESIDE_TEXT = re.compile(r"nohup\.out|slurm-[\d_]+\.(out|err)|wget-log(\.\d+)?|(md5|sha256)sums?(\.txt)?", re.I)
_BESIDE_DATA = re.compile(
    rf"{_BESIDE_TEXT.pattern}|.*\.(py|sh|ipynb|log|out|err|ya?ml|toml|pkl|md5|sha256|crc)|checksums"
    r"|(meta|metadata|manifest|index|info|stats|config|vocab)\.(json|csv|tsv)|merges\.txt",
    re.I,
)
_BESIDE_TOKENS = re.compile(r".*\.(idx|dsc|ds\.(index|metadata|loss)|csv\.gz|json|md)|.*-description\.txt", re.I)
_NOT_IDS = re.compile(
    r"(.*[_.-])?(masks?|labels?|offsets|lengths|position_ids|token_type_ids)([_.-].*)?"
    r"|.*[_-](doc|document|sample|shuffle|dataset)_(idx|index)\.npy",  # Megatron keeps its sample order by the data
    re.I,
)
_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_SPLITS |= {f"{word}{end}": split for word, split in _SPLITS.items() for end in ("set", "data")}
_SPLITS |= dict.fromkeys(("holdout", "heldout"), "test")
_AS_IS = "name the files with a glob, or use data.as_is=true to read them all"


def some_of(names: Iterable[object], most: int = 4) -> str:
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def _split_of(name: str) -> str | None:
    """By a folder that has just that name, or else by the last such word in the path."""
    *folders, _ = name.lower().split("/")
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    words = [*(folder for folder in folders if folder in _SPLITS), *reversed(words)]
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _json_in(file: File) -> dict[str, Any]:
    try:
        content = json.loads(read_at(file, 0, 2**24))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _configs_in(card: File) -> dict[str, dict[str | None, list[str]]]:
    """Each config's patterns by split, or under None if it names no splits."""
    configs: dict[str, dict[str | None, list[str]]] = {}
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # then it is an ordinary README
        for config in yaml.safe_load(read_at(card, 0, 2**22).split(b"---")[1])["configs"]:
            listed = config.get("data_files") or f"{config['data_dir']}/*"
            splits = configs.setdefault(str(config["config_name"]), {})
            for entry in listed if isinstance(listed, list) else [listed]:
                split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else (None, entry)
                paths = [paths] if isinstance(paths, str) else paths
                splits.setdefault(split, []).extend(path.replace("**/", "*") for path in paths)
    return {name: splits for name, splits in configs.items() if splits}


class Selection:
    """`found` has the files of a folder or a glob, by their names from its root."""

    def __init__(self, key: str, source: Source, found: dict[str, File]) -> None:
        self._key, self._source, self.files = key, source, dict(found)
        self._split_key = "data.split" if key == "data.train" else "data.val_split"
        self._kinds = {name: KINDS.get(extension_of(file)) for name, file in found.items()}
        self.left_out: list[File] = []
        self.notes: list[str] = []

    def _kind(self, name: str) -> str:
        return self._source.format or self._kinds[name] or "text"

    def leave_out(self, why: str, names: Iterable[str]) -> None:
        """Unless nothing would be left, and then they must be what was meant."""
        if 0 < len(names := list(names)) < len(self.files):
            self.left_out += [self.files.pop(name) for name in names]
            self.notes.append(f"{self._key}: {why}, so left out: {some_of(names)}")

    def _matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self.files if pattern.fullmatch(name.rpartition("/")[2])]

    def _under(self, folders: set[str], but: Callable[[str], bool] = lambda name: False) -> list[str]:
        starts = tuple(f"{folder}/" if folder else "" for folder in folders)
        return [name for name in self.files if name.startswith(starts) and not but(name)]

    def _named(self, wanted: str) -> list[str]:
        return [name for name in self.files if name == wanted or name.endswith(f"/{wanted}")]

    def saved_data_sets(self) -> None:
        """`save_to_disk` lists its files. Beside them lie the caches of `map` and `shuffle`, and older saves."""
        for name in self._named("dataset_dict.json"):
            splits, wanted = _json_in(self.files[name]).get("splits") or [], self._source.split or "train"
            same = [one for one in splits if one == wanted] or [one for one in splits if _SPLITS.get(one) == wanted]
            if not same:
                raise UserError(f"{self.files[name]} has no split {wanted}; {self._split_key} can be one of {splits}")
            kept = f"{name.removesuffix('dataset_dict.json')}{same[0]}/"
            others = self._under({dirname(name)}, but=lambda one: one.startswith(kept))  # noqa: B023
            self.leave_out(f"not the split {same[0]} of a DatasetDict of {', '.join(splits)}", others)
        for name in self._named("state.json"):
            if listed := _json_in(self.files[name]).get("_data_files"):
                kept_files = {name.removesuffix("state.json") + one["filename"] for one in listed}
                if missing := kept_files - self.files.keys():
                    raise UserError(f"{self.files[name]} lists {min(missing)}, which is missing; copy it again")
                inside = [one for one in self.files if dirname(one) == dirname(name) and one not in kept_files]
                self.leave_out("not part of the saved data set", inside)

    def cloned_data_set(self) -> None:
        """The README of a hub repository says which files are in each config and split."""
        if not (configs := _configs_in(self.files["README.md"]) if "README.md" in self.files else {}):
            return
        name = self._source.config or (next(iter(configs)) if len(configs) == 1 else "default")
        if name not in configs:
            raise UserError(f"{self._source.path} has the configs {', '.join(configs)}; choose one with data.config=")
        splits, wanted = configs[name], self._source.split or "train"
        if wanted not in splits and set(splits) != {None}:
            raise UserError(f"{self._source.path} has no split {wanted}; {self._split_key} can be {list(splits)}")
        patterns = splits.get(wanted) or splits[None]
        others = [one for one in self.files if not any(fnmatch(one, pattern) for pattern in patterns)]
        self.leave_out(f"not the split {wanted} of the config {name}", others)

    def gaps(self) -> None:
        numbered = Counter(found.groups() for name in self.files if (found := _NUMBERED.match(name)))
        for (stem, total), count in numbered.items():
            if count < int(total):
                self.notes.append(f"warning: only {count:,} of the {int(total):,} files of {stem} are there")

    def litter(self) -> None:
        runs = {dirname(name) for name in self._named("config.yaml") if f"{name[:-11]}data.json" in self.files}
        caches = {dirname(name) for name in self._named("manifest.json") if re.search("[0-9a-f]{24}/[^/]*$", name)}
        self.leave_out("Widthwise's own", self._under((runs | caches) - {""}))
        self.leave_out("not data", self._matching(_NEVER_DATA))
        self.leave_out("of an unfinished Spark job", (name for name in self.files if "_temporary" in name.split("/")))
        if any("_delta_log" in name.split("/") for name in self.files):
            raise UserError(
                f"{self._source.path} holds a Delta table, whose files keep deleted rows; export it as plain Parquet"
            )

    def descriptions(self) -> None:
        about = self._matching(_ABOUT_TABLES)
        if any(self._kind(name) != "text" for name in self.files.keys() - about):
            self.leave_out("not data", about)

    def tools(self) -> None:
        """Scripts beside tables, and jobs' logs beside anything. Where they are much of the folder, they are meant."""
        beside = set(self._matching(_BESIDE_DATA))
        data = [name for name in self.files if name not in beside and self._kind(name) != "text"]
        if not data:
            beside = set(self._matching(_BESIDE_TEXT))
            data = [name for name in self.files if name not in beside]
        if beside:
            sizes = [sum(size_of(self.files[name]) for name in names) for names in (beside, data)]
            self.leave_out("not data", sorted(beside) if 4 * sizes[0] < sizes[1] else [])

    def mixed_kinds(self) -> None:
        """Either kind may only describe the other, as a list of titles beside books does."""
        tables = [name for name in self.files if self._kind(name) != "text"]
        if tables and (texts := [name for name in self.files if self._kind(name) == "text"]):
            self.notes.append(
                f"warning: {self._source.path} holds tables ({some_of(tables)}) and text files ({some_of(texts)}), "
                "and all are read; a glob can name just one kind"
            )

    def token_files(self) -> None:
        tokens = {name for name in self.files if self._kinds[name] == "tokens"}
        if not tokens or self._source.format not in (None, "tokens"):
            return
        beside = {*self._matching(_BESIDE_TOKENS), *self._matching(_BESIDE_DATA), *self._matching(_ABOUT_TABLES)}
        others = [name for name in self.files if name not in tokens and name not in beside]
        if others and not self._source.format and not all(map(_split_of, tokens)):
            raise UserError(
                f"{self._source.path} holds both token files ({min(tokens)}) and others ({others[0]}); use "
                "data.format=tokens for the first kind, or name the files with a glob"
            )
        for name in sorted(beside - tokens):
            self.left_out.append(self.files.pop(name))
        self.leave_out("not token files", others)
        self.leave_out("not token ids, by the name", self._matching(_NOT_IDS))

    def copies(self) -> None:
        seen: dict[str, str] = {}
        for name in self.files:
            is_table = self._kind(name) not in ("text", "tokens") and not self._source.format
            stem = split_extension(unpacked_name(name))[0] if is_table else unpacked_name(name)
            if seen.setdefault(stem, name) != name:
                raise UserError(f"{self._source.path} holds {seen[stem]} and {name}, which may be the same; {_AS_IS}")

    def one_split(self) -> None:
        splits = {name: _split_of(name) for name in self.files}
        counts, asked = Counter(filter(None, splits.values())), self._source.split or "train"
        wanted, for_training = _SPLITS.get(asked, asked), self._key == "data.train"
        if len(counts) > 1 and 2 * counts.total() > len(splits) and ("train" in counts or not for_training):
            if unnamed := [name for name, split in splits.items() if not split]:
                raise UserError(f"{self._source.path} has splits, but {unnamed[0]} is in none of them; {_AS_IS}")
            if wanted not in counts:
                raise UserError(f"{self._source.path} has no split {asked}; {self._split_key} can be {sorted(counts)}")
            self.leave_out(f"not the {wanted} split", (name for name in splits if splits[name] != wanted))
        elif for_training and wanted == "train":
            held = [name for name in splits if splits[name] not in (None, "train") and self._kinds[name]]
            if held:
                self.notes.append(f"warning: {some_of(held)} will be trained on, despite the name; see data.val")
        elif for_training and wanted not in counts and not self.left_out:
            self.notes.append(f"warning: {self._source.path} has no split {asked}, so all of it is read")

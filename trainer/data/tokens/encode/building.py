"""A source's shards, made if the cache lacks them.

A source of many files is tokenized in parts, each under a lock of its own. So any number of jobs share the work, and an
edited file or a corrupt shard costs one part.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .... import files
from ...sources.inputs import Input, own_turn_first
from ..cache.folders import cache_key, claimed
from ..cache.integrity import DAMAGE, fault_in, suspect_position
from ..cache.shards import BLOCK, MANIFEST, SUSPECT, VERSION, Digest, Shards
from . import streams
from .encoding import COUNTS, AnyTokenizer, EncodingPass, encode, progress_bar, require_tokens


class Building:
    def __init__(self, source: Input, tokenizer: AnyTokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._parts = source.parts if len(source.parts) > 1 and not source.source.max_tokens else []
        self.folder = self._folder_for(source.content)
        if self._was_misread():
            self.folder = self._folder_for(source.content + b"ids")

    def _folder_for(self, content: bytes) -> Path:
        return self._source.cache / cache_key(self._source.source, self._tokenizer.fingerprint, content)

    def _was_misread(self) -> bool:
        """The first release could take a label for a table's text. Reading its start also raises what that missed."""
        try:
            is_older = "columns" not in files.read_json(self.folder / MANIFEST, VERSION)
        except DAMAGE:
            return False
        return is_older and bool(self._source.paths) and not self._source.source.as_is and self._source.begins_with_ids

    @property
    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def _part_folder(self, index: int) -> Path:
        return self._folder_for(self._source.content_of(self._parts[index]))

    def _make_part(self, index: int, bar: tqdm) -> None:
        (folder := self._part_folder(index)).mkdir(exist_ok=True)
        work = EncodingPass(self._source, self._tokenizer, folder, self._parts[index])
        work.run(bar)
        work.finish()

    def take_free_work(self) -> None:
        """All that no other job is doing."""
        if not self._parts:
            with claimed(self.folder, wait=False) as ours:
                if ours and not self.exists:
                    self._make_in_one_pass()
            return
        with progress_bar(self._source) as bar:
            for index in own_turn_first(len(self._parts)):
                if self.exists:
                    return
                with claimed(folder := self._part_folder(index), wait=False) as ours:
                    if ours and not (folder / MANIFEST).exists() and not self.exists:
                        self._make_part(index, bar)
                    else:
                        bar.update(sum(self._source.sizes[file] for file in self._parts[index]))

    def finished(self) -> Path:
        verify = bool(self._source.source.verify)
        with claimed(self.folder):
            repaired: set[int] = set()
            while self.exists and (fault := fault_in(self.folder, verify)):
                logging.getLogger(__name__).warning(f"Tokenizing again, since {fault}")
                if not (parts := self._parts_at_fault() - repaired) or not all(map(self._repair, parts)):
                    (self.folder / MANIFEST).unlink()
                repaired |= parts
            if not self.exists:
                self._join_parts() if self._parts else self._make_in_one_pass()
        return self.folder

    def _make_in_one_pass(self) -> None:
        self.folder.mkdir(exist_ok=True)
        if budget := self._source.source.max_tokens:
            streams.begin_with_cached(self._source, self._tokenizer, self.folder, budget)
        encode(self._source, self._tokenizer, self.folder)
        if budget:
            streams.note(self._source, self._tokenizer, self.folder)

    def _whole_part(self, index: int) -> Shards:
        with claimed(folder := self._part_folder(index)):
            if fault_in(folder):
                with progress_bar(self._source) as bar:
                    self._make_part(index, bar)
        return Shards(folder)

    def _remove_part(self, index: int) -> None:
        shutil.rmtree(folder := self._part_folder(index), ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)

    def _join_parts(self) -> None:
        """The parts' files are read once, for the digest, and then moved."""
        self.folder.mkdir(exist_ok=True)
        digest = Digest(self.folder)
        moves: list[tuple[Path, str]] = []
        whole: dict[str, Any] = dict.fromkeys(("tokens", *COUNTS), 0) | {"has_text": False}
        whole |= {"columns": [], "splits": [], "shards": [], "sources": []}
        for index in range(len(self._parts)):
            part = self._whole_part(index)
            for ids in part.blocks():
                digest.add(ids)
            found = part.manifest
            for path, shard in zip(part.paths, found["shards"], strict=True):
                moves.append((Path(path), name := f"{len(moves):05}.bin"))
                whole["shards"].append(shard | {"file": name, "part": index, "part_digest": found["digest"]})
            whole["sources"] += [one | {"start": whole["tokens"] + one["start"]} for one in found["sources"]]
            whole |= {key: whole[key] + found[key] for key in ("tokens", *COUNTS)}
            whole |= {"has_text": whole["has_text"] or found["has_text"]}
            whole |= {key: sorted({*whole[key], *found[key]}) for key in ("columns", "splits")}
        require_tokens(self._source, whole)
        whole |= {"dtype": found["dtype"], "tokenizer": self._tokenizer.name, **digest.finish()}
        for stale in (*self.folder.glob("*.bin"), self.folder / SUSPECT):
            stale.unlink(missing_ok=True)
        for path, name in moves:
            path.replace(self.folder / name)
        files.write_json(self.folder / MANIFEST, VERSION, whole)
        for index in range(len(self._parts)):
            self._remove_part(index)

    def _parts_at_fault(self) -> set[int]:
        """Those with a shard that has the wrong size, or lies where a read failed its check."""
        suspect, start, parts = suspect_position(self.folder), 0, set()
        try:
            manifest = files.read_json(self.folder / MANIFEST, VERSION)
            for shard in manifest["shards"]:
                path, size = self.folder / shard["file"], shard["tokens"] * int(manifest["dtype"][-1])
                is_suspect = suspect is not None and start - BLOCK < suspect < start + shard["tokens"]
                if is_suspect or not path.exists() or path.stat().st_size != size:
                    parts.add(shard["part"])
                start += shard["tokens"]
        except DAMAGE:
            return set()
        return parts & set(range(len(self._parts)))

    def _repair(self, index: int) -> bool:
        part = self._whole_part(index)
        own = [shard for shard in files.read_json(self.folder / MANIFEST, VERSION)["shards"] if shard["part"] == index]
        if same := own[0]["part_digest"] == part.manifest["digest"]:
            for path, shard in zip(part.paths, own, strict=True):
                Path(path).replace(self.folder / shard["file"])
            self._remove_part(index)
        return bool(same)

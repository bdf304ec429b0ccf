"""What decides a study's results. The same identity finds the same folder, and another is refused in it."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ....trainer import files
from ....trainer.config import Config, Trait, flatten, keys_with
from ....trainer.config.parsing import later_keys
from ....trainer.cost.tuning import RECOMPUTE, SHARDING, with_choices_unset
from ....trainer.errors import UserError
from ....trainer.run.corpus import Corpus
from ...stored.study_folder import StudyFolder

# The command that began an older study has these today. The text's digest shows whether they changed anything.
_FOUND_BY_THEIR_DEFAULTS = {"data.as_is": False, "data.hold_out": "auto"}
DECAY_RULE = "rule for the weight decay"  # a key of an identity: whether it is chosen by its timescale
# The options of a source that the first release lacked.
_LATER_OPTIONS = ("document_separator", "bad_characters", "token_type", "as_is", "verify", "control_tokens")

Identity = dict[str, Any]


def _as_released(source: str | dict[str, Any]) -> str | dict[str, Any]:
    """Without the unset options that came later, so that an older release's study is recognized."""
    if isinstance(source, str):
        return source
    return {key: value for key, value in source.items() if value is not None or key not in _LATER_OPTIONS}


def identity_of(kind: str, config: Config, corpus: Corpus, settings: Mapping[str, Any]) -> Identity:
    """Its order and its spelling name the folders of earlier releases, so neither may change."""
    incidental = keys_with(Trait.INCIDENTAL)
    values = {key: value for key, value in flatten(asdict(with_choices_unset(config))).items() if key not in incidental}
    values[RECOMPUTE] = values[RECOMPUTE] or False  # as folders of format 1 have it when it is unset
    values[SHARDING] = "full" if values[SHARDING] == "auto" else values[SHARDING]  # likewise
    for key in ("data.train", "data.val"):
        if isinstance(values[key], tuple):
            values[key] = [_as_released(source) for source in values[key]]
    digests = {
        "training text": " ".join(split.digest for split in corpus.trains),
        "validation text": " ".join(split.digest for split in corpus.vals),
    }
    return files.finite({"kind": kind, **values, **digests, **settings})


def later_defaults() -> Identity:
    """The keys that came after the first release, with the values at which they change nothing."""
    return files.finite(later_keys(Config)) | _FOUND_BY_THEIR_DEFAULTS | {DECAY_RULE: False}


def folder_name(identity: Identity) -> str:
    """Later keys count only where they change something, so that an older release's folder is found."""
    later = later_defaults()
    named = {key: value for key, value in identity.items() if key not in later or value != later[key]}
    return f"{identity['kind']}-{hashlib.sha256(repr(named).encode()).hexdigest()[:8]}"


def require_same(identity: Identity, study: StudyFolder) -> None:
    saved = later_defaults() | study.saved()["identity"]
    if differing := [key for key in saved if key in identity and saved[key] != identity[key]]:
        raise UserError(f"{study.path} holds a study with another {', '.join(differing)}; name a new folder")

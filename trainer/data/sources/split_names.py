"""Which split a file belongs to, going by the words in its path."""

import re

# Each word that people use for a split, and the name that the split has here.
SPLITS = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "eval": "test",
}
SPLITS |= {word + suffix: split for word, split in SPLITS.items() for suffix in ("set", "data")}
SPLITS |= {"holdout": "test", "heldout": "test"}

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in snake_case, camelCase or CAPITALS


def split_of(path: str) -> str | None:
    """The split of the first folder that is named for one, or else that of the last such word in the path."""
    folders = path.lower().split("/")[:-1]
    words = [word.lower() for word in _WORD.findall(path)]
    for word in (*folders, *reversed(words)):
        if word in SPLITS:
            return SPLITS[word]
    return None

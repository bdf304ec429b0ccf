"""The README of a hub repository, whose YAML header says which files are in each config and split."""

from contextlib import suppress
from typing import Any

import yaml

from .storage import File, read_at

PatternsBySplit = dict[str | None, list[str]]  # under None, if the config names no splits
_LONGEST_CARD = 2**22  # bytes


def configs_in(card: File) -> dict[str, PatternsBySplit]:
    """Each config's file patterns, as `fnmatch` takes them. An ordinary README has no configs."""
    configs: dict[str, PatternsBySplit] = {}
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):
        header = read_at(card, 0, _LONGEST_CARD).split(b"---")[1]
        for config in yaml.safe_load(header)["configs"]:
            data_files = config.get("data_files") or f"{config['data_dir']}/*"
            _add_patterns(configs.setdefault(str(config["config_name"]), {}), data_files)
    return {name: patterns for name, patterns in configs.items() if patterns}


def _add_patterns(patterns: PatternsBySplit, data_files: Any) -> None:
    """`data_files` is one entry or a list. An entry is a pattern, or has a split and one or more patterns."""
    if not isinstance(data_files, list):
        data_files = [data_files]
    for entry in data_files:
        if isinstance(entry, dict):
            split = entry["split"]
            paths = entry["path"]
        else:
            split = None
            paths = entry
        if isinstance(paths, str):
            paths = [paths]
        patterns.setdefault(split, []).extend(path.replace("**/", "*") for path in paths)

"""`widthwise clean`: what takes disk space and no run needs."""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...trainer import locks
from ...trainer.checkpoint import Checkpoint
from ...trainer.data.tokens.cache import users
from ...trainer.data.tokens.cache.folders import default_root
from ...trainer.data.tokens.cache.shards import Shards
from ...trainer.run.folder import RunFolder
from ..jobs.state import standing_now
from ..stored.find import DAMAGE, bytes_in, root_folder, runs_under
from ..terminal.output import format_bytes, printable, say
from .origin import HELD

Item = dict[str, Any]
_DAY = 86400


def _item(kind: str, name: str, path: Path) -> Item:
    return {"kind": kind, "name": name, "path": str(path), "bytes": bytes_in(path)}


def _needs(run: RunFolder) -> set[Path]:
    """The run's token shards, and the checkpoint that it began from, unless it has its own copy."""
    config, corpus = run.config(), run.corpus()
    paths = [split.folder for split in (*corpus.trains, *corpus.vals)]
    if not run.origin.exists():
        paths += filter(None, (config.train.branch_from, config.model.init_from))
    return {Path(path).resolve() for path in paths}


def _unneeded_checkpoints(run: RunFolder, name: str) -> Iterator[Item]:
    for path in sorted((*run.path.glob("checkpoints/step-*.*"), *run.path.glob("milestones/step-*.*"))):
        if set_aside := re.fullmatch(r"step-(\d+)\.(abandoned|damaged)(-\d+)?", path.name):
            kind = "abandoned checkpoint" if set_aside[2] == "abandoned" else "corrupt checkpoint"
            yield _item(kind, f"{name}, step {int(set_aside[1]):,}", path)
    if standing_now(run)["alive"]:  # its job may be writing or retiring one now
        return
    for path in (*run.path.glob("checkpoints/.step-*"), *run.path.glob("milestones/.step-*")):
        yield _item("unfinished checkpoint", name, path)
    saved = run.saved_in("checkpoints")
    corrupt = [step for step, path in saved.items() if Checkpoint(path).corruption()]
    has_a_whole_one = any(step > 0 and step not in corrupt for step in saved)
    if has_a_whole_one:  # or else a repair by hand is the run's only hope
        yield from (_item("corrupt checkpoint", f"{name}, step {step:,}", saved[step]) for step in corrupt)


def _tokens_in_words(folder: Path) -> str:
    try:
        manifest = Shards(folder).manifest
    except DAMAGE:
        return "unfinished tokenizing"
    first, *others = [source["name"] for source in manifest.get("sources", ())] or ["no file"]
    made = time.strftime("%Y-%m-%d", time.localtime(folder.stat().st_mtime))
    names = f"{first} and {len(others):,} more files" if others else first
    return f"{names}, {manifest['tokens']:,} tokens, made {made}"


def _is_used_elsewhere(folder: Path) -> bool:
    """Whether a run in any folder needs these shards. One that cannot be read is taken to need them."""
    for run in map(RunFolder, users.runs_using(folder)):
        try:
            if run.holds_run and folder.resolve() in _needs(run):
                return True
        except DAMAGE:
            return True
    return False


def _unused_tokens(caches: set[Path]) -> Iterator[Item]:
    for folder in sorted(path for cache in caches for path in cache.glob("*/")):
        lock = folder.with_suffix(".lock")
        is_ours = re.fullmatch(r"[0-9a-f]{24}", folder.name) and lock.exists()
        if is_ours and not locks.is_held(lock) and not _is_used_elsewhere(folder):
            yield _item("unused tokens", _tokens_in_words(folder), folder)


def _leftovers(root: Path) -> Iterator[Item]:
    for path in root.glob(f"{HELD}*"):
        if time.time() - path.stat().st_mtime > 7 * _DAY:
            yield _item("leftover", "of a command that was killed", path)


def clean(root: str, remove: bool, cache: str | None) -> dict[str, Any]:
    """List what the runs under `root` do not need, and with `remove` delete it.

    Tokens are looked for in `cache`, or else in the usual cache and in those that the runs use.
    """
    path = root_folder(root)
    caches = {Path(cache).expanduser().absolute() if cache else default_root()}
    needed: set[Path] = set()
    items: list[Item] = []
    all_were_read = True
    for run in runs_under(path):
        try:
            needed |= _needs(run)
            if not cache:
                caches.add(Path(run.corpus().train.folder).parent)
            name = run.path.name if run.path == path else str(run.path.relative_to(path))
            items += _unneeded_checkpoints(run, name)
        except DAMAGE as error:
            all_were_read = False
            say(f"warning: {run.path} cannot be read, so no tokens are offered, in case it needs them: {error}")
    items += _leftovers(path)
    if all_were_read:
        items += _unused_tokens(caches)

    items = [item for item in items if Path(item["path"]).resolve() not in needed]
    if remove:
        for item in items:
            shutil.rmtree(item["path"])
    return {"root": str(path), "items": items, "bytes": sum(item["bytes"] for item in items), "removed": remove}


def describe_clean(result: dict[str, Any]) -> str:
    if not result["items"]:
        return "There is nothing to remove."
    lines = [f"{format_bytes(item['bytes']):>9}  {item['kind']}: {item['name']}" for item in result["items"]]
    caches = sorted({str(Path(item["path"]).parent) for item in result["items"] if item["kind"] == "unused tokens"})
    if caches:
        lines.append(f"Those tokens are in {' and '.join(caches)}, which your other folders may share.")
    total = format_bytes(result["bytes"])
    last = f"Removed {total}." if result["removed"] else f"Nothing was removed. Add --remove to free {total}."
    return printable("\n".join([*lines, last]))

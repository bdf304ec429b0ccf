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
    """Its token shards, and the checkpoint that it began from, unless it has its own copy."""
    config, corpus = run.config(), run.corpus()
    paths = [split.folder for split in (*corpus.trains, *corpus.vals)]
    if not run.origin.exists():
        paths += filter(None, (config.train.branch_from, config.model.init_from))
    return {Path(path).resolve() for path in paths}


def _checkpoints(run: RunFolder, name: str) -> Iterator[Item]:
    for path in sorted((*run.path.glob("checkpoints/step-*.*"), *run.path.glob("milestones/step-*.*"))):
        if found := re.fullmatch(r"step-(\d+)\.(abandoned|damaged)(-\d+)?", path.name):
            kind = "abandoned checkpoint" if found[2] == "abandoned" else "corrupt checkpoint"
            yield _item(kind, f"{name}, step {int(found[1]):,}", path)
    if standing_now(run)["alive"]:  # its job may be writing or retiring one now
        return
    for path in (*run.path.glob("checkpoints/.step-*"), *run.path.glob("milestones/.step-*")):
        yield _item("unfinished checkpoint", name, path)
    saved = run.saved_in("checkpoints")
    corrupt = [step for step, path in saved.items() if Checkpoint(path).corruption()]
    if any(step and step not in corrupt for step in saved):  # or else a repair by hand is the run's only hope
        yield from (_item("corrupt checkpoint", f"{name}, step {step:,}", saved[step]) for step in corrupt)


def _tokens_named(folder: Path) -> str:
    try:
        manifest = Shards(folder).manifest
    except DAMAGE:
        return "unfinished tokenizing"
    first, *others = [source["name"] for source in manifest.get("sources", ())] or ["no file"]
    made = time.strftime("%Y-%m-%d", time.localtime(folder.stat().st_mtime))
    return f"{first}{f' and {len(others):,} more files' if others else ''}, {manifest['tokens']:,} tokens, made {made}"


def _is_used_elsewhere(folder: Path) -> bool:
    """By a run in any folder. One that is there but cannot be read is taken to need it."""
    for run in map(RunFolder, users.of(folder)):
        try:
            if run.holds_run and folder.resolve() in _needs(run):
                return True
        except DAMAGE:
            return True
    return False


def _caches(caches: set[Path]) -> Iterator[Item]:
    for folder in sorted(path for cache in caches for path in cache.glob("*/")):
        ours = re.fullmatch(r"[0-9a-f]{24}", folder.name) and folder.with_suffix(".lock").exists()
        if ours and not locks.is_held(folder.with_suffix(".lock")) and not _is_used_elsewhere(folder):
            yield _item("unused tokens", _tokens_named(folder), folder)


def clean(root: str, remove: bool, cache: str | None) -> dict[str, Any]:
    path = root_folder(root)
    needed: set[Path] = set()
    items: list[Item] = []
    caches, unread = {Path(cache).expanduser().absolute() if cache else default_root()}, False
    for run in runs_under(path):
        try:
            needed |= _needs(run)
            caches |= set() if cache else {Path(run.corpus().train.folder).parent}
            items += _checkpoints(run, run.path.name if run.path == path else str(run.path.relative_to(path)))
        except DAMAGE as error:
            unread = True
            say(f"warning: {run.path} cannot be read, so no tokens are offered, in case it needs them: {error}")
    stale = (one for one in path.glob(f"{HELD}*") if time.time() - one.stat().st_mtime > 7 * _DAY)
    items += (_item("leftover", "of a command that was killed", one) for one in stale)
    items += () if unread else _caches(caches)
    items = [item for item in items if Path(item["path"]).resolve() not in needed]
    for item in items if remove else ():
        shutil.rmtree(item["path"])
    return {"root": str(path), "items": items, "bytes": sum(item["bytes"] for item in items), "removed": remove}


def describe_clean(result: dict[str, Any]) -> str:
    if not result["items"]:
        return "There is nothing to remove."
    lines = [f"{format_bytes(item['bytes']):>9}  {item['kind']}: {item['name']}" for item in result["items"]]
    caches = sorted({str(Path(item["path"]).parent) for item in result["items"] if item["kind"] == "unused tokens"})
    lines += [f"Those tokens are in {' and '.join(caches)}, which your other folders may share."] if caches else []
    total = format_bytes(result["bytes"])
    last = f"Removed {total}." if result["removed"] else f"Nothing was removed. Add --remove to free {total}."
    return printable("\n".join([*lines, last]))

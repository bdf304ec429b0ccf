"""Keeps the paths and names of earlier releases working. Nothing else in the tree uses them."""

import importlib
import os
import struct
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_HERE = "_released"
# The released module, its names or * for the module itself, and where they are now. A new name follows a colon.
_MOVED = (
    ("launch.compose", "*", "launch.config.compose"),
    ("launch.corpus", "*", "launch.runs.prepare"),
    ("launch.curves", "*", "launch.analysis.curves"),
    ("launch.dashboard.wandb_account", "*", "launch.wandb.account"),
    ("launch.dashboard.wandb_account", "upload", "launch.runs.upload"),
    ("launch.hazards", "*", "launch.config.warnings"),
    ("launch.inherit", "*", "launch.config.inherit"),
    ("launch.introduction", "*", "launch.jobs.introduction"),
    ("launch.job", "*", "launch.jobs.job"),
    ("launch.jobs.overview", "DAMAGE walk", "launch.stored"),
    ("launch.plan", "*", "launch.analysis.plan"),
    ("launch.ranks", "*", "launch.jobs.ranks"),
    ("launch.resolve", "*", "launch.config.resolve"),
    ("launch.resolve", "on_this_machine placed", "launch.jobs.placement"),
    ("launch.resume", "*", "launch.runs.resume"),
    ("launch.spikes", "*", "launch.analysis.spikes"),
    ("launch.stored", "DATA_MAY_MOVE", _HERE),
    ("launch.studies.proxy", "Knob", "launch.config.sections"),
    ("launch.studies.record", "VERSION", "launch.stored:STUDY_VERSION"),
    ("launch.table", "*", "launch.terminal.table"),
    ("launch.train", "*", "launch.runs.train"),
    ("trainer.batching", "*", "trainer.batch.controller"),
    ("trainer.checkpoint", "Saver", "trainer.checkpoint.saver"),
    ("trainer.checkpoint", "VERSION", "trainer.checkpoint._files"),
    ("trainer.checkpoint", "damage read_state load", _HERE),
    ("trainer.config", "T", "trainer.config.parsing"),
    ("trainer.data.columns", "*", "trainer.data.readers.columns"),
    ("trainer.data.corpus", "*", "trainer.tracking.corpus"),
    ("trainer.data.documents", "*", "trainer.data.readers.documents"),
    ("trainer.data.records", "*", "trainer.data.readers.records"),
    ("trainer.data.tables", "*", "trainer.data.readers.tables"),
    ("trainer.data.tables", "read_table", "trainer.data.readers.documents"),
    ("trainer.data.tables", "lines", "trainer.data.readers.text"),
    ("trainer.data.text", "*", "trainer.data.readers.text"),
    ("trainer.data.tokenizer", "*", "trainer.tokenizer"),
    ("trainer.diagnostics", "*", "trainer.health.diagnostics"),
    ("trainer.gauge", "*", "trainer.batch.gradient_norms"),
    ("trainer.hardware", "*", "trainer.parallel.hardware"),
    ("trainer.health.noise", "*", "trainer.batch.noise"),
    ("trainer.health.recovery", "*", "trainer.tracking.recovery"),
    ("trainer.health.recovery", "last_good worth_keeping", "trainer.health.guard"),
    ("trainer.history", "*", "trainer.checkpoint.history"),
    ("trainer.layout", "*", "trainer.parallel.layout"),
    ("trainer.memory", "*", "trainer.parallel.memory"),
    ("trainer.origin", "*", "trainer.checkpoint.origin"),
    ("trainer.parallel", "shard before_micro_batch release held_rows is_first_copy", "trainer.parallel.fsdp"),
    ("trainer.pretrained", "*", "trainer.checkpoint.pretrained"),
    ("trainer.processes", "*", "launch.processes"),
    ("trainer.profiling", "*", "trainer.tracking.profiling"),
    ("trainer.ramp", "*", "trainer.batch.ramp"),
    ("trainer.ramp", "Sizes planned last_step batch_at", "trainer.config.batch_sizes"),
    ("trainer.ramp", "rows_at", "trainer.parallel.layout"),
    ("trainer.schedule", "*", "trainer.config.schedule"),
    ("trainer.state", "*", "trainer.batch.progress"),
    ("trainer.state", "weights_of tensors_of", "trainer.checkpoint.tensors"),
    ("trainer.tracking.console", "*", "launch.terminal.console"),
    ("trainer.tracking.wandb_client", "*", "launch.wandb.client"),
    ("trainer.tracking.wandb_client", "mend", _HERE),
    ("trainer.tracking.wandb_mirror", "*", "launch.wandb.mirror"),
    ("trainer.world", "*", "trainer.parallel.world"),
)
_MODULES = {f"widthwise.{old}": f"widthwise.{new}" for old, names, new in _MOVED if names == "*"}
_WITH_MOVED_NAMES = {f"widthwise.{old}" for old, names, _ in _MOVED if names != "*"}


def _add_moved_names(module: ModuleType, released_path: str) -> None:
    """Each is imported only when it is asked for."""

    def moved(name: str) -> Any:
        for old, names, new in _MOVED:
            if f"widthwise.{old}" == released_path and name in names.split():
                path, _, new_name = new.partition(":")
                return getattr(importlib.import_module(f"widthwise.{path}"), new_name or name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    own = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
    rows = [names.split() for old, names, _ in _MOVED if f"widthwise.{old}" == released_path and names != "*"]
    vars(module).update(__getattr__=moved, __all__=[*own, *(name for names in rows for name in names)])


class _MovedModule(SourceFileLoader):
    """Gives the very module that is at the new path, so that a patch to either is seen in both."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(_MODULES[self.name])
        _add_moved_names(sys.modules[self.name], self.name)

    def get_code(self, fullname: str | None) -> CodeType:
        """For `python -m`."""
        program = f"import runpy; runpy.run_module({_MODULES[self.name]!r}, run_name='__main__', alter_sys=True)"
        return compile(program, self.path, "exec")


class _ModuleWithMovedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_moved_names(module, self.name)


class Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _MODULES:
            return ModuleSpec(name, _MovedModule(name, __file__), origin=__file__)
        if name in _WITH_MOVED_NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ModuleWithMovedNames(name, spec.origin)
            return spec
        return None


# Released names that the product no longer has a use for.

DATA_MAY_MOVE = ("data.train", "data.val", "data.cache")


def _checkpoint(path: Path) -> Any:
    from .trainer.checkpoint import Checkpoint

    return Checkpoint(path)


def damage(path: Path, world: Any) -> str | None:
    return _checkpoint(path).corruption(world)


def read_state(path: Path) -> dict[str, Any]:
    return _checkpoint(path).state()


def load(path: Path, tensors: dict[str, Any]) -> None:
    _checkpoint(path).load(tensors)


def mend(log: Path) -> None:
    """Cut off a last record that a kill tore, from a file of the W&B client.

    The file is a LevelDB log: blocks of 32 KB that hold fragments, each after 7 bytes of checksum, length and kind.
    """
    size, whole, at = log.stat().st_size, 7, 7  # after the file's header
    with log.open("rb") as file:
        while at + 7 <= size:
            file.seek(at)
            length, kind = struct.unpack("<4xHB", file.read(7))
            at += 7 + length
            whole = at if kind in (1, 4) and at <= size else whole  # a record's only fragment, or its last
            at += padding if (padding := -at % 2**15) < 7 else 0
    os.truncate(log, min(size, whole))

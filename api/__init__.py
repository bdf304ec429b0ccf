"""Widthwise from Python: each command as a function, and `load_run` to look at a run.

Importing this loads nothing heavy. A command's code is imported when it is called.
"""

import sys as _sys
from functools import partial as _partial

from . import _facades
from ._commands import (
    ablate,
    auto,
    average,
    bench,
    branch,
    check,
    clean,
    compare,
    coord_check,
    critical_batch,
    dashboard,
    eval,  # noqa: F401 (left out of __all__, where it would hide Python's own)
    export,
    forecast,
    ladder,
    logs,
    mix,
    node,
    plan,
    prepare,
    report,
    resume,
    runs,
    sample,
    spikes,
    stop,
    sweep,
    train,
    transfer,
    upload,
    workspace,
)
from ._run import Run, load_run
from ._src.launch.cli.python import FailedError
from ._src.trainer.errors import RunError, UserError

_sys.meta_path.append(_facades.Finder())
__getattr__ = _partial(_facades.submodule, __name__)

__all__ = [
    "FailedError",
    "Run",
    "RunError",
    "UserError",
    "ablate",
    "auto",
    "average",
    "bench",
    "branch",
    "check",
    "clean",
    "compare",
    "coord_check",
    "critical_batch",
    "dashboard",
    "export",
    "forecast",
    "ladder",
    "load_run",
    "logs",
    "mix",
    "node",
    "plan",
    "prepare",
    "report",
    "resume",
    "runs",
    "sample",
    "spikes",
    "stop",
    "sweep",
    "train",
    "transfer",
    "upload",
    "workspace",
]

"""AdamW and Muon for your own training loop, with all-or-nothing steps and global-norm clipping."""

from functools import partial as _partial

from ... import _facades
from ..._src.trainer.optim import (
    AdamW,
    ClipUnderflowError,
    DuplicateNameError,
    EmptyNameError,
    ExtraNameError,
    Factors,
    HyperparameterError,
    LayoutError,
    MissingGradientError,
    MissingNameError,
    Muon,
    NameSetError,
    NonFiniteError,
    OptimizerError,
    OverlapError,
    PartitionError,
    Report,
    Trace,
    UpdateRule,
)
from ..._src.trainer.optim import GradientStatistics as Survey

__all__ = [
    "AdamW",
    "ClipUnderflowError",
    "DuplicateNameError",
    "EmptyNameError",
    "ExtraNameError",
    "Factors",
    "HyperparameterError",
    "LayoutError",
    "MissingGradientError",
    "MissingNameError",
    "Muon",
    "NameSetError",
    "NonFiniteError",
    "OptimizerError",
    "OverlapError",
    "PartitionError",
    "Report",
    "Survey",
    "Trace",
    "UpdateRule",
]

__getattr__ = _partial(_facades.submodule, __name__)

"""AdamW with all-or-nothing steps, global-norm clipping, and rate schedules."""

from .adamw import AdamW, Factors, Report
from .errors import (
    ClipUnderflowError,
    DuplicateNameError,
    EmptyNameError,
    ExtraNameError,
    HyperparameterError,
    LayoutError,
    MissingGradientError,
    MissingNameError,
    NameSetError,
    NonFiniteError,
    OptimizerError,
    OverlapError,
    PartitionError,
)
from .survey import Survey
from .update import Trace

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
    "NameSetError",
    "NonFiniteError",
    "OptimizerError",
    "OverlapError",
    "PartitionError",
    "Report",
    "Survey",
    "Trace",
]

"""AdamW and Muon, with all-or-nothing steps, global-norm clipping and update rules."""

from .adamw import AdamW, Factors, Report, UpdateRule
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
from .gradient_statistics import GradientStatistics
from .muon import Muon
from .update import Trace

__all__ = [
    "AdamW",
    "ClipUnderflowError",
    "DuplicateNameError",
    "EmptyNameError",
    "ExtraNameError",
    "Factors",
    "GradientStatistics",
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
    "Trace",
    "UpdateRule",
]

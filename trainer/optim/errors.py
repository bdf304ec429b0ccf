"""What the optimizer refuses. After any of these, parameters and state are as they were."""


class OptimizerError(ValueError):
    """The base of every error that the optimizers raise."""


class HyperparameterError(OptimizerError):
    """A rate, beta, eps, decay, scale or clip is out of range."""


class PartitionError(OptimizerError):
    """The decay and no-decay groups do not partition the parameters' names."""


class EmptyNameError(PartitionError):
    """A name is the empty string."""


class DuplicateNameError(PartitionError):
    """A name is given twice, or one tensor is given under two names."""


class OverlapError(PartitionError):
    """A name is in both the decay and the no-decay group."""


class MissingNameError(PartitionError):
    """A trainable parameter is in neither the decay nor the no-decay group."""


class ExtraNameError(PartitionError):
    """A name belongs to no parameter."""


class NameSetError(OptimizerError):
    """The parameters are not those that the state was made for."""


class ClipUnderflowError(OptimizerError):
    """The clipped gradient cannot be represented: every entry would round to zero."""


class ParameterError(OptimizerError):
    """A fault in one parameter, at one stage of its step."""

    problem = "a fault"

    def __init__(self, name: str, stage: str) -> None:
        super().__init__(name, stage)
        self.name = name
        self.stage = stage

    def __str__(self) -> str:
        return f"{self.name}: {self.problem} (stage: {self.stage}); nothing was changed"


class MissingGradientError(ParameterError):
    problem = "no gradient"


class LayoutError(ParameterError):
    problem = "shape, dtype, device or layout differs from that of the optimizer's state"


class NonFiniteError(ParameterError):
    problem = "a non-finite value"

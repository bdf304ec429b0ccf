"""What the optimizer refuses. After any of these, parameters and state are as they were."""


class OptimizerError(ValueError):
    pass


class HyperparameterError(OptimizerError):
    """A rate, beta, eps, decay, scale or clip is out of range."""


class PartitionError(OptimizerError):
    """The decay and no-decay groups do not partition the parameters' names."""


class EmptyNameError(PartitionError):
    pass


class DuplicateNameError(PartitionError):
    pass


class OverlapError(PartitionError):
    pass


class MissingNameError(PartitionError):
    pass


class ExtraNameError(PartitionError):
    pass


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

"""`optim` has the optimizers. The other modules at this path are facades, which released.txt lists."""

from functools import partial as _partial

from .. import _facades

__getattr__ = _partial(_facades.submodule, __name__)

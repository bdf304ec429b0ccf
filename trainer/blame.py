"""What an exception points to: the memory, the hardware, or one of the fast paths."""

import re
import traceback
from pathlib import Path

from .fallback import COMPILE, EXPANDABLE, MEMORY, SHARP
from .run.failure import HARDWARE

ATTENTION = "attention"  # whichever kernel is in force

# PyTorch has one error class for nearly all that CUDA, cuDNN and NCCL report, so only their words tell these apart.
_BY_WORDS = {
    MEMORY: r"out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED",
    HARDWARE: r"\bECC\b|\bXid\b|fallen off the bus|uncorrectable|unspecified launch failure|busy or unavailable",
    SHARP: r"\bNVLS\b|nvls\.cc|NVLink SHARP",
    # The allocator calls the driver itself only to map memory, which a virtual or shared GPU may not allow.
    EXPANDABLE: r"expandable.?segment|\bcuMem[A-Z]|CUDA driver error: (operation not|invalid argument)",
}
_OF_ANOTHER_RANK = r"gloo|NCCL|Connection (closed|reset)"  # wherever it surfaces, its cause is elsewhere
_OF_ATTENTION = r"cudnn|flash.?att|attention|\bsdpa\b|No available kernel"
# The innermost frame in one of these places decides.
_BY_PLACE = {
    COMPILE: r"/(torch/_inductor|triton|torchinductor_[^/]*)/",
    ATTENTION: r"/model/(attend|documents|strips)\.py$",
    "fused_adamw": r"/optim/update\.py$",
}


def suspect_of(error: BaseException) -> str | None:
    """Return MEMORY, HARDWARE, ATTENTION or the name of a fast path. None if the error points to none of them."""
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return MEMORY
    for suspect, words in _BY_WORDS.items():
        if re.search(words, str(error)):
            return suspect

    if isinstance(error, torch.distributed.DistError) or re.search(_OF_ANOTHER_RANK, str(error)):
        return None

    # These two come without a frame of their own: from the compiler, and from a kernel's backward pass.
    is_of_the_compiler = isinstance(error, torch._dynamo.exc.TorchDynamoException)
    if re.search("flex_?attention" if is_of_the_compiler else _OF_ATTENTION, str(error), re.IGNORECASE):
        return ATTENTION
    if is_of_the_compiler:
        return COMPILE
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        for suspect, place in _BY_PLACE.items():
            if re.search(place, Path(frame.filename).as_posix()):
                return suspect
    return None

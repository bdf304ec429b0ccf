"""Which attention kernel is in force. Like PyTorch's own choice of one, it holds for the whole process.

A compiled block reads these names, so it is compiled again when they change.
"""

from collections.abc import Iterator
from contextlib import contextmanager

PLAIN = "plain"  # attention written out, which is slow and needs no kernel of its own

causal = "default"  # PLAIN, or the name of the fused kernel that PyTorch has been told to prefer
masked = "default"  # the same under a document mask, where any name but PLAIN and "efficient" is the fastest route


@contextmanager
def using(for_causal: str, for_masked: str) -> Iterator[None]:
    global causal, masked
    before = causal, masked
    causal, masked = for_causal, for_masked
    try:
        yield
    finally:
        causal, masked = before

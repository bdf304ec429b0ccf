"""What the coordinate check measures of each layer, and when a layer passes."""

# Slopes of log size on log width. A missing rule shows as 0.5 or 1. Sizes may fall: under muP the first
# logits do, by design. A change may not, or a wide model would stop learning.
RISE, FALL = 0.25, -0.25
KINDS = ("initial", "size", "change")


def passes(kind: str, slope: float) -> bool:
    return slope <= RISE and (kind != "change" or slope >= FALL)

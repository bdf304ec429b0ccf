"""`widthwise ablate`: the full recipe, beside the same run with one lever removed."""

"""`widthwise auto`: from a budget to a model, by a sweep and a ladder."""

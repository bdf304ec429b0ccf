"""`widthwise eval`: a model's loss, and its scores on tasks."""

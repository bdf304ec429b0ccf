"""`widthwise export`: a run's model in transformers' format, with a model card."""

"""`widthwise critical-batch`: branch from a checkpoint at several batch sizes, and race to one loss."""

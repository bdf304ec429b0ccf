# This machine: every GPU, or two CPU ranks.
device: auto

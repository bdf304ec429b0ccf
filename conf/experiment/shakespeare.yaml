# @package _global_
# The size of nanoGPT's CPU example. Give it data.train=tinyshakespeare.txt.
data:
  train: ???
model:
  width: 128
  depth: 4
  seq_len: 64
train:
  steps: 800
  batch_size: 12

# @package _global_
# The small setting in which `widthwise transfer` can afford a learning rate sweep at every width.
model:
  width: 64
  base_width: 64
  depth: 2
  head_dim: 16
  seq_len: 64
train:
  steps: 300
  batch_size: 16
optim:
  lr: 0.0078125
eval:
  every: null
checkpoint:
  every: null

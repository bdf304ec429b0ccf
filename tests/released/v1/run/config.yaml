version: 1
seed: 0
precision: fp32
compile: false
deterministic: false
run:
  root: runs
  name: run
  dir: run
model:
  width: 4
  depth: 1
  head_dim: 2
  seq_len: 16
  kv_group: 1
  mlp_ratio: 3.0
  vocab_size: 257
  rope_base: 10000.0
  norm_eps: 1.0e-05
  qk_norm: false
  tie_embeddings: true
  z_loss: 0.0
  parametrization: mup
  base_width: 4
  base_head_dim: null
  init_std: null
  scale_residual_init: true
  input_mult: 1.0
  output_mult: 1.0
  base_depth: null
  without: []
data:
  train: trees.txt
  val: null
  val_fraction: 0.1
  tokenizer: bytes
  encoding: utf-8
  text_column: null
  cache: cache
train:
  steps: 12
  tokens: null
  batch_size: 4
  micro_batch_size: null
  stop_after: 6
  attention: auto
optim:
  algorithm: adamw
  lr: 0.003
  embedding_lr_mult: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
schedule:
  kind: cosine
  warmup: 2
  floor: 0.1
  decay_fraction: 0.2
parallel:
  sharding: full
  shard_size: null
  reshard_after_forward: auto
  activation_checkpointing: false
eval:
  every: 200
  tokens: 131072
  sample_tokens: 0
  prompt: null
checkpoint:
  every: 200
  minutes: 30.0
  keep: 1
health:
  enabled: true
  patience: 50
  max_rewinds: 0
  skip_batches: 200
  forget_after: 2000
  lr_factor: 0.5
  clip_factor: 1.0
  lower_beta2: false
log:
  every: 1
  layers_every: 50
wandb:
  mode: disabled
  project: widthwise
  entity: null
  group: null
launch:
  device: cpu
  nproc: 2
  nodes: 1
  threads: 1
  timeout: 1800.0
  max_restarts: 3
fp8:
  scaling: dynamic
  history: 16
  emulate: false
profile:
  steps: null

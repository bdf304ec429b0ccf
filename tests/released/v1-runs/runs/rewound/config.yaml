version: 1
seed: 0
precision: fp32
compile: false
deterministic: false
run:
  root: runs
  name: rewound
  dir: runs/rewound
model:
  width: 4
  depth: 1
  head_dim: 2
  seq_len: 8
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
  init_from: null
data:
  train: birds.txt
  val: null
  val_fraction: 0.1
  tokenizer: bytes
  encoding: utf-8
  text_column: null
  cache: cache
  weights: null
  format: null
  separator: null
  quoted: true
  skip_lines: 0
  config: null
  split: train
  val_split: validation
  max_tokens: null
  vocab_size: 8192
  end_token: null
  mask_documents: false
train:
  steps: 24
  tokens: null
  batch_size: 4
  micro_batch_size: null
  stop_after: null
  attention: auto
  branch_from: null
  branch_v_scale: 1.0
  until_loss: null
optim:
  algorithm: adamw
  lr: 0.05
  embedding_lr_mult: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
schedule:
  kind: cosine
  warmup: 4
  floor: 0.1
  decay_fraction: 0.2
parallel:
  sharding: full
  shard_size: null
  reshard_after_forward: auto
  activation_checkpointing: false
eval:
  every: 200
  tokens: 128
  sample_tokens: 0
  prompt: null
  sample_every: null
checkpoint:
  every: 2
  minutes: 30.0
  keep: 1
health:
  enabled: true
  patience: 50
  max_rewinds: 4
  skip_batches: 2
  forget_after: 2000
  lr_factor: 0.5
  clip_factor: 1.0
  lower_beta2: false
log:
  every: 1
  layers_every: 0
wandb:
  mode: disabled
  project: widthwise
  entity: null
  group: null
  checkpoints: none
launch:
  device: cpu
  nproc: 1
  nodes: 1
  threads: 1
  timeout: 1800.0
  max_restarts: 3
  detach: false
  address: null
  port: null
  node_rank: 0
  engine: local
  partition: null
  account: null
  gpus: null
  cpus: null
  time: null
  grace: null
  setup: []
  options: []
  dry_run: false
fp8:
  scaling: dynamic
  history: 16
  emulate: false
profile:
  steps: null
noise:
  enabled: true
  preconditioned: false
  every: 8
  window: null
ramp:
  schedule: null
  follow: false
  multiple: 1.0
  max_batch_size: null
  lr_exponent: 0.5

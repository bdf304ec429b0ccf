defaults:
- config
- _self_
seed: 0
precision: fp32
compile: auto
deterministic: false
run:
  root: runs
  name: null
  dir: null
model:
  width: 32
  depth: 1
  head_dim: 4
  seq_len: 16
  kv_group: 1
  mlp_ratio: 3.0
  vocab_size: 257
  rope_base: 10000.0
  norm_eps: 1.0e-05
  qk_norm: false
  tie_embeddings: false
  z_loss: 0.0
  parametrization: mup
  base_width: 8
  base_head_dim: null
  init_std: null
  scale_residual_init: true
  input_mult: 1.0
  output_mult: 1.0
  base_depth: null
  without: []
  init_from: null
  attention_ratio: 1.0
  qkv_bias: false
  no_rope_every: null
  rope_scaling: null
  rope_factor: null
  rope_original_len: null
  rope_turns: null
  rope_gain: null
  max_len: null
  source: null
data:
  train: /HERE/harbour.txt
  val: null
  val_fraction: 0.1
  tokenizer: bytes
  encoding: utf-8
  text_column: null
  cache: /HERE/cache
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
  phases: null
  document_separator: null
  bad_characters: refuse
  token_type: null
  as_is: false
  verify: false
  hold_out: auto
  start_token: null
  chat_template: null
train:
  steps: 200
  tokens: null
  batch_size: 8
  micro_batch_size: null
  stop_after: null
  attention: auto
  branch_from: null
  branch_v_scale: 1.0
  until_loss: null
  earlier_batches: null
  epochs: null
optim:
  algorithm: adamw
  lr: 0.01
  embedding_lr_mult: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
  muon_momentum: 0.95
  adamw_lr_mult: 0.5
schedule:
  kind: wsd
  warmup: 40
  floor: 0.1
  decay_fraction: 0.2
  decay: linear
  rewarmup: null
parallel:
  sharding: full
  shard_size: null
  reshard_after_forward: auto
  activation_checkpointing: null
  checkpointed_blocks: null
  reshard_after_backward: null
  reduce_each_micro_batch: null
  tune: true
  chosen: []
  context: null
eval:
  every: 200
  tokens: 1024
  sample_tokens: 0
  prompt: null
  sample_every: null
  tasks: []
  task_path: null
  task_limit: null
  task_shots: null
checkpoint:
  every: 200
  minutes: 30.0
  keep: 1
  keep_every: null
  keep_as: full
health:
  enabled: true
  patience: 50
  max_rewinds: 4
  skip_batches: 200
  forget_after: 2000
  lr_factor: 0.5
  clip_factor: 1.0
  lower_beta2: false
log:
  every: 1000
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
  memory: null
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
forecast:
  curve:
  - - 3200
    - 1.0751
    - 2.5176
    - 5.8956
  - - 3840
    - 1.0468
    - 2.3609
    - 5.3245
  - - 5120
    - 1.0007
    - 2.1275
    - 4.5228
  - - 6400
    - 0.9491
    - 1.7792
    - 3.3351
  - - 7680
    - 0.899
    - 1.5327
    - 2.6129
  - - 10240
    - 0.7981
    - 1.2063
    - 1.8233
  - - 12800
    - 0.7393
    - 1.0153
    - 1.3943
  - - 15360
    - 0.7143
    - 0.8856
    - 1.0978
  - - 17920
    - 0.6692
    - 0.8094
    - 0.9791
  - - 20480
    - 0.6326
    - 0.7472
    - 0.8825
  - - 21760
    - 0.6167
    - 0.7209
    - 0.8427
  - - 23040
    - 0.5958
    - 0.6977
    - 0.8171
  - - 24320
    - 0.5868
    - 0.6846
    - 0.7987
  - - 25600
    - 0.5764
    - 0.6727
    - 0.7852
  made_for: 811909a2d0b2284b

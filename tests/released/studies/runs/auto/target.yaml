defaults:
- config
- _self_
seed: 0
precision: fp32
compile: auto
deterministic: false
run:
  root: runs
  name: auto-target
  dir: null
model:
  width: 8
  depth: 2
  head_dim: 8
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
  base_width: 32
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
  steps: 172
  tokens: null
  batch_size: 24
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
  lr: 0.010018621402912575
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
  warmup: 34
  floor: 0.0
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
  every: 10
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
  - - 6605
    - 1.7776
    - 3.5314
    - 7.0156
  - - 8256
    - 1.5949
    - 2.9866
    - 5.5927
  - - 9907
    - 1.4566
    - 2.6058
    - 4.6616
  - - 13210
    - 1.3498
    - 2.2084
    - 3.6133
  - - 16512
    - 1.2389
    - 1.9639
    - 3.1132
  - - 19814
    - 1.1382
    - 1.7843
    - 2.7972
  - - 26419
    - 0.9662
    - 1.562
    - 2.5252
  - - 33024
    - 0.9126
    - 1.4095
    - 2.177
  - - 39629
    - 0.8576
    - 1.2594
    - 1.8496
  - - 46234
    - 0.8535
    - 1.2288
    - 1.7692
  - - 52838
    - 0.7785
    - 1.131
    - 1.643
  - - 56141
    - 0.7575
    - 1.0807
    - 1.5417
  - - 59443
    - 0.7309
    - 1.0351
    - 1.4658
  - - 62746
    - 0.6938
    - 0.9866
    - 1.4031
  - - 66048
    - 0.6583
    - 0.9427
    - 1.35
  made_for: d84402bf2a9df6d3

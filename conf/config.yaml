# Every key and its default. A group (model=1b, schedule=wsd, ...) changes only the keys that it names.
defaults:
  - _self_
  - model: small
  - data: stdlib
  - optim: adamw
  - schedule: cosine
  - launch: local
  - experiment: null

seed: 0                       # the initial weights and the order of the data follow from it
precision: auto               # auto, fp32, bf16, fp16 or fp8; auto is bf16 where the hardware has it
compile: auto                 # auto, true or false; auto compiles on a GPU
deterministic: false          # GPU kernels that repeat bit for bit, at some cost in speed

run:
  root: runs                  # the folder that new run folders go in
  name: null                  # default: the date and time
  dir: null                   # default: <root>/<name>

model:
  width: 128                  # the size of the residual stream
  depth: 4                    # the number of blocks
  head_dim: 32                # heads = width x attention_ratio / head_dim
  seq_len: 128                # context length, in tokens
  kv_group: 1                 # query heads that share one key-value head
  mlp_ratio: 3.0              # SwiGLU width / model width, rounded to a multiple of 16
  vocab_size: null            # default: the tokenizer's
  attention_ratio: 1.0        # the heads' total size over the width
  qkv_bias: false             # biases on queries, keys and values, as in Qwen2
  no_rope_every: null         # every such block has no RoPE, as in SmolLM3
  rope_base: 10000.0          # the base of RoPE's wavelengths
  rope_scaling: null          # yarn, llama3 or linear; see docs/reference/long-context.md
  rope_factor: null           # how far it stretches; when extending a model, seq_len / rope_original_len
  rope_original_len: null     # the context before stretching; when extending a model, that model's
  rope_turns: null            # turns in that context between which a wavelength is partly stretched; default: the usual
  rope_gain: null             # yarn's factor on queries and keys; default: 1 + 0.1 ln(rope_factor)
  max_len: null               # the context that an export declares, if over seq_len; default: that of init_from
  norm_eps: 1.0e-5            # added to the mean square in each RMSNorm
  qk_norm: false              # an RMSNorm on queries and keys, as in Qwen3
  tie_embeddings: false       # one matrix serves as the embedding and as the head
  z_loss: 0.0                 # weight of the z-loss, log^2 Z; 1e-4 is usual
  parametrization: mup        # mup or standard
  base_width: 128             # the width at which muP equals standard parametrization
  base_head_dim: null         # default: head_dim
  init_std: null              # such as 0.02; default: 1 / sqrt(width), with the base width under muP
  scale_residual_init: true   # scale the attention-output and MLP-down init by 1 / sqrt(2 depth)
  zero_init: false            # start those two matrices at zero instead, so that each block starts as the identity
  input_mult: 1.0             # multiplies the embedding's output
  output_mult: 1.0            # multiplies the logits
  base_depth: null            # set it to transfer hyperparameters across depth as well (CompleteP)
  without: []                 # muP rules to leave out, to see what each does; see docs/reference/transfer.md
  init_from: null             # a run, or an open model in a folder or on the hub; sets the shape and tokenizer
  source: null                # filled in by init_from: the open model's name, token ids and generation settings
  grown_from: null            # filled in by init_from: the source's vocab_size, if the tokenizer has added tokens
  config: null                # another architecture: a folder or hub name with a config.json; see docs/reference/architectures.md
  module: null                # or your own class, as package.module:Class
  options: null               # that config's fields or that class's arguments, as in +model.options.NAME=VALUE
  roles: []                   # corrections to the roles that `plan` prints, as NAME:ROLE, where NAME may have a *
  anatomy: null               # filled in: what was measured of that architecture

data:                         # see docs/reference/data.md
  train: null                 # a file, folder, glob, URL or hub data set, or a list; default: Python's own modules
  weights: null               # each source's weight in the mixture; default: their sizes
  phases: null                # later mixtures, as [[0.8,[1,3]]]: pairs of fraction of the run (or tokens) and weights
  val: null                   # validation data; default: held out from each training source
  val_fraction: 0.1           # the fraction that is held out, at most 10M tokens
  hold_out: auto              # spread: from all over a source; end: its end; auto: spread, unless it is one document
  tokenizer: bytes            # bytes; bpe, to train one; a hub name; a tokenizer.json or its folder; or a run
  vocab_size: 8192            # vocabulary size of a tokenizer trained with bpe
  end_token: null             # the token that ends a document; default: the tokenizer's own
  start_token: null           # a token to begin each document with; default: none, or that of model.init_from
  chat_template: null         # a Jinja file, for rows of messages; default: the tokenizer's; see docs/reference/fine-tuning.md
  control_tokens: false       # true: <|im_start|> and the like in plain text become the tokenizer's special tokens
  mask_documents: false       # true: no attention across document boundaries
  format: null                # text, jsonl, json, csv, tsv, parquet, arrow or tokens; default: by extension
  encoding: utf-8             # of text files and tables
  bad_characters: refuse      # replace: a NUL, a lone surrogate or an undecodable byte becomes U+FFFD, and is counted
  text_column: null           # default: "text", or "input_ids", or the only column of text
  document_separator: null    # splits a text file into documents, as <|endoftext|> or \n\n
  token_type: null            # of token files with no header, as uint32; default: the smallest for the vocabulary
  as_is: false                # true: read every file of a folder, and every row, even if it looks like a mistake
  verify: false               # true: check every stored token before starting, however long that takes
  separator: null             # between CSV cells; default: a comma, or a tab in TSV
  quoted: true                # false: a " in CSV or TSV is an ordinary character
  skip_lines: 0               # lines to skip above a CSV's header, or at the top of a JSON Lines file
  config: null                # of a hub data set
  split: train                # the part of a hub data set, a DatasetDict or a folder of splits to train on
  val_split: validation       # the same, for validation
  max_tokens: null            # most tokens streamed from each hub data set; default: its share of the run
  cache: null                 # the folder for token shards; default: ~/.cache/widthwise

train:
  steps: 800                  # the run's length
  tokens: null                # the run's length in tokens, in place of steps
  epochs: null                # or in passes over the source that is read most often
  batch_size: 16              # global batch size: sequences per step, over all ranks
  micro_batch_size: null      # most sequences per rank at once; sets gradient accumulation; default: see parallel.tune
  stop_after: null            # this launch saves a checkpoint and stops at that step
  attention: auto             # GPU kernel: cudnn, flash, efficient or math; auto: the one that PyTorch prefers
  avoid: []                   # fast paths to do without; the run adds any that fails; see docs/reference/check.md
  branch_from: null           # a checkpoint's folder: go on from it, counting steps from 0; see also `widthwise branch`
  branch_v_scale: 1.0         # multiplies that checkpoint's second moments, which depend on the batch size
  until_loss: null            # stop early, once three validation losses in a row are at or under this
  earlier_batches: null       # filled in by a branch that changes the batch size: pairs of first step and batch size

noise:                        # the gradient noise scale; see docs/reference/batch.md
  enabled: true               # measure it as the run trains
  preconditioned: false       # also measure it as Adam sees it; the ramp and the warning then use that
  every: 8                    # steps between preconditioned readings, and between splits of a lone micro-batch
  window: null                # steps to average over; default: 5% of the run, from 50 to 500

ramp:                         # grow the batch size from train.batch_size; the run's total tokens stay the same
  schedule: null              # [[0.2,32],[0.5,64]]: pairs of fraction of the run (or tokens) and new batch size
  follow: false               # double the batch size whenever the gradient noise scale allows
  multiple: 1.0               # with follow: the batch stays under this many times the noise scale
  max_batch_size: null        # with follow: the largest batch size; default: 8 x train.batch_size
  lr_exponent: 0.5            # the learning rate scales as the batch size to this power

optim:
  algorithm: adamw            # or muon, which optim=muon sets; or, for comparison, adam_l2, momentum or sgd
  lr: 3.0e-3                  # the peak learning rate; under muP, at the base width
  embedding_lr_mult: 1.0      # multiplies the embedding's learning rate
  beta1: 0.9                  # the decay of Adam's first moment
  beta2: 0.95                 # the decay of Adam's second moment
  eps: 1.0e-8                 # added to the root of the second moment; under muP, at the base width
  weight_decay: 0.1           # under muP, at the base width; studies choose it by its timescale; see docs/reference/advice.md
  clip: 1.0                   # gradient clipping threshold, on the global norm; null or 0 turns it off
  muon_momentum: 0.95         # Muon's momentum; see docs/reference/muon.md
  muon_normalize: false       # under Muon, give every neuron an update of the same size, as NorMuon does
  adamw_lr_mult: 0.5          # under Muon, the learning rate of the embedding, the head and the gains, over lr

schedule:                     # the learning rate schedule
  kind: cosine                # cosine (annealing) or wsd (warm-up, stable, decay)
  warmup: null                # steps, or a fraction of the run if under 1; default: 2%, more in a short run
  floor: 0.1                  # the final learning rate, as a fraction of the peak; it may be 0
  decay_fraction: 0.2         # wsd: the fraction of the run spent in the cooldown
  decay: linear               # wsd: the cooldown's shape, linear or sqrt (1 - sqrt)
  rewarmup: null              # filled in by a branch with a warm-up: its first and last step, and the fraction it starts at

parallel:                     # see docs/reference/gpus.md
  sharding: auto              # full, hybrid or replicated; auto: full, or on several GPU nodes hybrid if that is faster
  shard_size: null            # hybrid: ranks that share one copy of the model; default: the ranks of one machine
  context: null               # ranks that split each sequence between them; see docs/reference/long-context.md
  reshard_after_forward: auto # free gathered weights between the forward and backward passes
  reshard_after_backward: null  # free them between a step's micro-batches
  reduce_each_micro_batch: null      # false: reduce gradients once per step, and hold them unsharded until then
  activation_checkpointing: null  # false; selective, to keep only the results of matrix multiplications; or true
  checkpointed_blocks: null   # how many blocks use activation checkpointing; default: all
  tune: true                  # choose the keys above and the micro-batch size, where unset, for the fastest that fits
  chosen: []                  # filled in at launch: the keys that tuning set

eval:
  every: 200                  # steps between validations; null: only at the end
  tokens: auto                # most validation tokens scored, spread over the split; auto: 131,072, more in a large run
  sample_tokens: 200          # length of the text sample at the end; 0 for none
  sample_every: null          # steps between text samples during the run
  prompt: null                # default: the start of the validation split
  tasks: []                   # lm-evaluation-harness tasks to score each milestone and the final model on
  task_path: null             # a folder of your own tasks
  task_limit: null            # examples of each task
  task_shots: null            # solved examples before each question

checkpoint:
  every: auto                 # steps between checkpoints; auto: 200, more for a large model; null: only by the clock
  minutes: 30                 # also save whenever this many minutes have passed since the last checkpoint
  keep: 3                     # how many of the newest to keep; the last good one and the last stable one are kept too
  keep_every: null            # milestones: every such step is saved and kept for good
  keep_as: full               # what a milestone holds: full, to branch from; or weights, a third of the size

health:                       # loss spikes and divergence; see docs/reference/health.md
  enabled: true               # false: only non-finite steps are skipped
  patience: 50                # steps that the loss may stay high before it counts as a divergence
  max_rewinds: 4              # for one recurring divergence; then the run stops as diverged
  skip_batches: 200           # batches left out after the step at which a divergence was detected
  forget_after: 2000          # steps after which a divergence counts as a new one, not a recurrence
  lr_factor: 0.5              # multiplies the peak learning rate at each recurrence
  clip_factor: 1.0            # multiplies the gradient clipping threshold at each recurrence
  lower_beta2: false          # double 1 - beta2 at each recurrence

check:                        # of the machines and kernels; see docs/reference/check.md
  enabled: auto               # the short check before a launch and after a crash; auto: on GPUs; false: never
  deadline: null              # seconds for each check; default: 120, or 900 for one that compiles

log:
  every: 1                    # steps between metrics rows
  layers_every: 50            # steps between per-layer metrics

wandb:
  mode: auto                  # auto, online, offline or disabled; auto is online when logged in
  project: widthwise          # the W&B project
  entity: null                # the W&B team; default: your own
  group: null                 # default: none, or a trial's study
  checkpoints: none           # none, last or all: which checkpoints to log as artifacts

launch:                       # see docs/reference/jobs.md
  device: auto                # auto, cpu or cuda
  nproc: null                 # ranks per node; default: every GPU, or two CPU ranks
  threads: null               # CPU threads per rank; default: the cores, divided among the ranks
  timeout: 1800               # most seconds without progress; a hang in a step is caught sooner, by the step time
  max_restarts: 3             # most restarts in a row with no new checkpoint
  detach: false               # return at once; the job waits for free GPUs and outlives the terminal
  nodes: 1                    # with hosts: all of them, unless you set it; the others are spares
  hosts: null                 # start the nodes over SSH: a list, as [a,b], or a file with one host on each line
  node_rank: 0                # if you start each node yourself: which one this is
  address: null               # node 0's address, or its interface such as ib0; default: its host name's address
  port: null                  # node 0 listens on this port and the next; default: free ports
  wrapper: null               # a command that the job's Python runs under, such as "apptainer exec --nv IMAGE"
  python: null                # the job's Python, on the nodes or in the container; default: this command's
  engine: local               # local, ssh or slurm; the keys below are Slurm's, but ssh has grace, setup and exclude
  partition: null             # default: the cluster's
  account: null               # default: your own
  gpus: null                  # GPUs per node, as 8 or h100:8; default: none
  cpus: null                  # CPUs per node; default: 4 per GPU, or one per CPU rank
  memory: null                # per node, as 200G, or 0 for all of it; default: what `plan` says that it needs
  time: null                  # time limit in minutes, or as "12:00:00" or "2-00:00:00"; default: the partition's
  grace: null                 # seconds before that limit to save and requeue; default: 300, less in a short job
  setup: []                   # shell lines to run first, such as "module load cuda"
  options: []                 # more options for sbatch, such as "--qos=high"
  srun_options: []            # more options for srun, such as "--container-image=IMAGE"
  exclude: []                 # nodes to keep off; the run adds any whose GPU fails twice
  dry_run: false              # print the job script, or what a sweep, a ladder, coord-check or auto would do, and do nothing

fp8:                          # with precision=fp8
  scaling: dynamic            # dynamic; or delayed, which moves less memory and is the one to use for speed
  history: 16                 # delayed: how many steps' maxima a scale is taken from
  emulate: false              # fp8's rounding without its speed, on any device

profile:
  steps: null                 # trace this many steps after warm-up, or the steps [first,last]

forecast:                     # filled in by `auto` and `ladder`; the run warns if it rises above this band
  curve: null                 # rows of tokens, and the low, expected and high validation loss; null turns it off
  made_for: null              # a hash of the model, data, length and schedule; any other run ignores the curve

# The sections below belong to the commands of those names, and are not saved with a run.

auto:                         # see docs/reference/auto.md; `plan` takes these budgets too
  dir: null                   # default: a folder under run.root, named by the settings
  gpu_hours: null             # the budget, studies included, on plan.gpus GPUs of the type plan.card
  flops: null                 # or in FLOPs
  minutes: null               # or in minutes of this machine, whose speed is measured
  parameters: null            # fixes the model's size, and leaves its width and depth to be chosen
  epochs: 4                   # the most times that the target may read any source
  launch: false               # train the target straight away
  nproc: 1                    # ranks per trial
  parallel: null              # trials at a time, as in `sweep`

plan:
  card: null                  # the GPU type: h100, a100, ...; default: this machine's, the last checked, or an H100
  gpus: null                  # default: launch.nproc x launch.nodes, or this machine's, or 1
  memory_gb: null             # of a GPU type that Widthwise does not know: its memory
  tflops: null                # and its dense 16-bit TFLOP/s
  mfu: null                   # the model FLOPs utilization to assume; default: as `check` measured, or 0.4
  run: null                   # a run whose measured MFU to use
  network_gb_per_s: null      # what collectives reach between nodes; default: as `check` measured, or 25
  write_gb_per_s: null        # what the storage takes from all nodes together; default: as `check` measured, or 1

bench:
  rounds: 15                  # timed rounds for each implementation, after warm-up
  warmup: 3                   # rounds before those
  compiled_baseline: true     # also time transformers' model compiled
  fp8_steps: 300              # on a GPU with fp8: steps of the loss comparison; 0 leaves fp8 out
  optimizer_parameters: 32000000  # size of the optimizer comparison; 0 leaves it out

sweep:
  dir: null                   # default: a folder under run.root, named by the settings
  width: null                 # the proxy model's width; default: a quarter of the target's, from 64 (Muon: 128) to 256
  depth: null                 # set it for a shallower proxy, using CompleteP
  steps: null                 # default: the target's, or 20 tokens per parameter if the target is long
  batch_size: null            # default: the target's, or a smaller one that suits the proxy's tokens
  lrs: null                   # the learning rates to start with; default: a grid, as below
  points: 5                   # learning rates in that grid
  factor: 2.0                 # the ratio between neighbours in that grid
  widen: 8                    # most learning rates added while the best is at an edge of the grid
  seeds: 1                    # to average each learning rate over
  knobs: []                   # also tune: init_std, embedding_lr, adamw_lr, input_mult, output_mult, weight_decay, warmup
  knob_trials: 16             # settings of those knobs to try
  nproc: 1                    # ranks per trial
  parallel: null              # trials at a time; default: one for each idle GPU, or each core
  correct: true               # correct the learning rate for batch size, run length and standard parametrization
  tokens_exponent: null       # that correction's powers, if `transfer` has measured your own; see docs/reference/transfer.md
  batch_exponent: null        # the power of the batch size
  width_exponent: null        # the power of the width
  choose_decay: true          # by its timescale, in the trials and the target, unless you set optim.weight_decay
  start_by_rule: true         # centre the grid on the published rule's learning rate, unless you set optim.lr
  launch: false               # train the target straight away

ladder:                       # see docs/reference/forecast.md
  dir: null                   # default: a folder under run.root, named by the settings
  shapes: null                # pairs of width and depth; default: four, up to 8% of the target's parameters
  tokens_per_parameter: null  # the lengths of each size; default: half the target's, the same, and twice
  tokens_exponent: null       # as in `sweep`, to give each size its learning rate
  batch_exponent: null        # as in `sweep`
  width_exponent: null        # as in `sweep`
  choose_decay: true          # by its timescale, in the small runs and the target, unless you set optim.weight_decay
  nproc: 1                    # ranks per trial
  parallel: null              # trials at a time, as in `sweep`

coord_check:
  dir: null                   # default: a new folder under run.root
  widths: null                # default: five, doubling from 64
  steps: 3                    # at each width
  seeds: 2                    # to average over

transfer:
  dir: null                   # default: a folder under run.root, named by the settings
  widths: [64, 128, 256, 512] # the first is the proxy
  depths: [2, 8]              # at the first width; [] leaves depth out
  standard: true              # also try standard parametrization at each width
  targets: []                 # longer runs, as [[30,1],[30,4,4]]: multiples of the tokens, the batch and the width
  decay_exponents: [0]        # their weight decay falls as steps to this power; 1 holds its timescale
  points: 5                   # learning rates to start with at each size
  seeds: 1                    # to average each learning rate over
  parallel: null              # trials at a time, as in `sweep`

critical_batch:
  dir: null                   # default: a folder beside the run
  step: null                  # the checkpoint to branch from; default: the newest from before the cooldown
  batch_sizes: null           # default: the run's x 1/4, 1/2, 1, 2, 4 and 8
  steps: null                 # steps to the target loss at the run's batch size; default: steps so far, 100 to 1,000
  lr_exponent: 0.5            # a branch's learning rate scales as its batch size to this power
  nproc: null                 # ranks per branch; default: the run's on GPUs, 1 on a CPU
  parallel: null              # trials at a time, as in `sweep`

ablate:
  dir: null                   # default: a folder under run.root, named by the settings
  levers: null                # the variants to train; default: all; see docs/reference/health.md
  sgd_lr_mult: 100.0          # SGD's learning rate as a multiple of optim.lr; momentum gets 1 - beta1 of that
  parallel: null              # trials at a time, as in `sweep`
  seeds: 1                    # with 3, each variant gets an interval and a verdict

compare:                      # see docs/reference/compare.md
  dir: null                   # default: a folder under run.root, named by the settings
  arms: []                    # the overrides of each arm, as one text; --arm adds one
  seeds: 3                    # of each arm
  tune: true                  # give each arm its own best learning rate
  equal: compute              # or tokens: what every arm gets as much of as the baseline
  widths: null                # two or more, to see whether a difference grows or fades with size
  nproc: 1                    # ranks of a trial
  parallel: null              # trials at a time, as in `sweep`

mix:                          # see docs/reference/compare.md
  dir: null                   # default: a folder under run.root, named by the settings
  runs: null                  # small runs; default: 4 for each source, and at least 16
  width: null                 # theirs; default: a sweep's, and at most half the target's. The check has twice that
  steps: null                 # default: a sweep's
  epochs: 4.0                 # how often the target may read any source
  seeds: 3                    # of the check
  nproc: 1                    # ranks per trial
  parallel: null              # trials at a time, as in `sweep`

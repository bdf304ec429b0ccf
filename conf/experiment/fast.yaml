# @package _global_
# The recipe that reaches a loss soonest, which `auto` uses too. Tune its optim.lr with `sweep`.
defaults:
  - override /optim: normuon
  - override /schedule: wsd
model:
  qk_norm: true
  zero_init: true
  init_std: 0.035             # 0.4 / sqrt(base_width)
schedule:
  decay_fraction: 0.65
  floor: 0.0

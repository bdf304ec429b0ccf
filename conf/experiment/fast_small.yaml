# @package _global_
# experiment=fast, with the optimizer's settings that suit a model under 20M parameters.
defaults:
  - fast
  - override /optim: normuon_small

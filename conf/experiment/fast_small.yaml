# @package _global_
# experiment=fast, with the shorter memory and the slower head that suit a model under 20M parameters.
defaults:
  - fast
optim:
  lr: 0.03
  muon_momentum: 0.9
  beta1: 0.8
  adamw_lr_mult: 0.2
  embedding_lr_mult: 2.5      # so that the embedding keeps its rate

# That of experiment=fast_small: normuon, with a shorter memory and a slower head.
algorithm: muon
lr: 0.03
weight_decay: 0.02
muon_normalize: true
muon_momentum: 0.9
beta1: 0.8
adamw_lr_mult: 0.2
embedding_lr_mult: 2.5        # so that the embedding keeps its rate

# Muon with an update of one size for every neuron. It is the optimizer of experiment=fast.
algorithm: muon
lr: 0.02
weight_decay: 0.02
muon_normalize: true

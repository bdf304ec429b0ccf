# Muon for the hidden matrices, and AdamW for the rest. See docs/reference/muon.md.
algorithm: muon
lr: 0.02
weight_decay: 0.02

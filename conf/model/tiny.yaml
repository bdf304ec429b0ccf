# 0.1M parameters: for trying things out.
width: 64
depth: 2
head_dim: 16
seq_len: 64

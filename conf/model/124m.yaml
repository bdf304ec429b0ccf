width: 768
depth: 12
head_dim: 64
seq_len: 1024
mlp_ratio: 2.667
vocab_size: 50304
tie_embeddings: true

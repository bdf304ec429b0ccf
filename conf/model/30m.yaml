width: 384
depth: 6
head_dim: 64
seq_len: 1024
vocab_size: 50304
tie_embeddings: true

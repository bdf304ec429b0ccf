width: 1024
depth: 24
head_dim: 64
seq_len: 2048
kv_group: 2
vocab_size: 50304
tie_embeddings: true

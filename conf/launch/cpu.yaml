# CPU ranks, even where there is a GPU.
device: cpu

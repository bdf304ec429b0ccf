# CPU ranks on this machine, even where there is a GPU.
engine: local
nodes: 1
device: cpu
hosts: null

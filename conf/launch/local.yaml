# This machine: every GPU, or two CPU ranks.
engine: local
nodes: 1
device: auto
hosts: null

compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
machine_rank: 0
mixed_precision: "no"
use_cpu: false
same_network: true

# A Slurm job that requeues itself until the run is done.
engine: slurm
hosts: null

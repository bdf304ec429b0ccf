"""What starts a job and knows whether it lives: this machine, or Slurm."""

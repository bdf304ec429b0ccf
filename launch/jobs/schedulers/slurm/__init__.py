"""Slurm, through its own commands. Start reading at scheduler.py."""

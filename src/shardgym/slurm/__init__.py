"""Launching on Slurm: the job file, its batch script, and the agent that runs in each step."""

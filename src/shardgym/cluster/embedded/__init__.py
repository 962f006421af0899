"""Starting Ray ourselves, on this machine or in a Slurm step, and joining one."""

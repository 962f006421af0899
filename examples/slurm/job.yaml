# From this folder:
#
#   shardgym slurm job.yaml --wait -- python -m shardgym.smoke shards.yaml
job_name: demo
time: "00:10:00"
config: shards.yaml
groups:
  - {name: train, nodes: 2, gpus_per_node: 2}
  - {name: gym, nodes: 1}
services:
  - {name: balancer, command: "python lb.py", memory: 1G}

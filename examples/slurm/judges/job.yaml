# Two judges on nodes of their own, behind a balancer on the head. From this folder:
#
#   shardgym slurm job.yaml --wait -- python -m shardgym.smoke shards.yaml --data rows.jsonl
job_name: judged
time: "00:10:00"
config: shards.yaml
groups:
  - {name: gym, nodes: 1}
  - {name: judges, nodes: 2, gpus_per_node: 2, ray: false}
services:
  # A real one: vllm serve MODEL --tensor-parallel-size 2 --host "$SHARDGYM_SERVICE_HOST" --port 8000
  - name: judge
    group: judges
    gpus: 2
    command: python judge.py "$SHARDGYM_SERVICE_HOST" 8000
  - name: balancer
    memory: 1G
    command: python balancer.py "$SHARDGYM_SERVICE_HOST" 8100 "$SHARDGYM_SERVICE_JUDGE_HOSTS" 8000

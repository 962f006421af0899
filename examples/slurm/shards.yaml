# One shard on the job's `gym` group. It waits for the service on the head node.
shards:
  - name: guess
    backend: python
    entrypoint: shardgym.demo:GuessTheNumber
    nodes: {shardgym/group: gym}
    overrides:
      external_service_readiness:
        services:
          - name: balancer
            # The job sets this variable. The default serves the checks before sbatch.
            url: http://${oc.env:SHARDGYM_HEAD_HOST,localhost}:8100/health
            expected_backends: 1

# The job sets the variable. Its default serves the checks before sbatch.
shards:
  - name: essays
    backend: python
    entrypoint: essays:Essays
    nodes: {shardgym/group: gym}
    judges:
      grader:
        base_urls: ["http://${oc.env:SHARDGYM_SERVICE_BALANCER_HOSTS,localhost}:8100/v1"]
        api_key: unused
    overrides:
      external_service_readiness:
        timeout_seconds: 300
        services:
          - name: judges
            url: http://${oc.env:SHARDGYM_SERVICE_BALANCER_HOSTS,localhost}:8100/health
            expected_backends: 2

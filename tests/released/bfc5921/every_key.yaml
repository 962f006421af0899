env:
  nemo_gym:
    placement_strategy: PACK
    spinup_timeout: 900
    placement_timeout: 45
    allowed_duplicate_entries: [policy_model]
    required_env: [PATH]
    cpu_pools:
      judge: {num_workers: 2, num_cpus_per_worker: 0.5, cpu_memory_per_worker: 2GiB, pg_pack_strategy: PACK}
    external_service_readiness:
      services:
        - {name: GENRM, url: "http://127.0.0.1:8000/health", expected_backends: 2, headers: {X-Team: rl}}
      timeout_seconds: 300
      poll_interval_seconds: 3
      request_timeout_seconds: 4
    rollout_timeout: 120
    max_restarts: 5
    max_in_flight: 64
    health_timeout: 7
    endpoint_timeout: 9
    server_venv: current
    server_launch: stock
    port_range_low: 5200
    port_range_high: 5899
    nemo_gym_log_dir: logs/gym
    environment_server_routes: {aime: tools}
    policy_model: {responses_api_models: {vllm_model: {uses_reasoning_parser: true}}}
    mcqa: {resources_servers: {mcqa: {domain: knowledge}}}
    common_inherited_overlays: [policy_model]
    common_overrides: {max_in_flight: 32}
    shards:
      - name: gym
        config_paths: [resources_servers/mcqa/configs/mcqa.yaml]
        inherited_overlays: [mcqa]
        overrides: {rollout_timeout: 60, default_host: 127.0.0.1}
        replicas: 2
        nodes: cpu
      - name: python
        backend: python
        entrypoint: shardgym.demo:GuessTheNumber
        options: {high: 50}
        routes: [tools, guess]
        actor_cpus: 2.5
        actor_gpus: 0.5
        actor_memory: 4GiB
        nodes: {zone: b}
        runtime_env: {env_vars: {MODE: quick}}
        port_range_low: 6000
        port_range_high: 6099
      - {name: cartpole, backend: gymnasium, env_id: CartPole-v1, num_envs: 6, replicas: 3}
      - {name: defaults, backend: gymnasium, env_id: Acrobot-v1, replicas: 2}
      - {name: own, backend: "my.backends:Own", entrypoint: "my.envs:Env", env_id: x, config_paths: [a.yaml]}

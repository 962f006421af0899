# Two NeMo Gym shards from the nemo-gym wheel. Each replica gets a node of its own.
env:
  nemo_gym:
    server_venv: current  # These servers need no package beyond nemo-gym.
    spinup_timeout: 600
    allowed_duplicate_entries: [policy_model]
    shards:
      - name: mcqa
        replicas: 2
        actor_cpus: 1
        config_paths:
          - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
          - resources_servers/mcqa/configs/mcqa.yaml
      - name: tools
        actor_cpus: 1
        config_paths:
          - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
          - resources_servers/example_multi_step/configs/example_multi_step.yaml

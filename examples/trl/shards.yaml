# One of NeMo Gym's verifiers, twice, so that the loss of a replica costs no time.
placement_strategy: PACK
shards:
  - name: sums
    replicas: 2
    actor_cpus: 1
    config_paths:
      - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
      - resources_servers/string_match/configs/string_match.yaml

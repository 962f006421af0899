# Two NeMo Gym shards. Only `judged` runs the judge's proxy, and only it waits for the service.
# Needs JUDGE_BASE_URL, JUDGE_MODEL and JUDGE_API_KEY.
defaults: ["shardgym:hosted_judge"]
env:
  nemo_gym:
    server_venv: current
    allowed_duplicate_entries: [policy_model]
    equivalence_llm_judge:
      resources_servers:
        equivalence_llm_judge:
          judge_model_server: {name: judge_model}
    shards:
      - name: judged
        actor_cpus: 1
        config_paths:
          - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
          - resources_servers/equivalence_llm_judge/configs/equivalence_llm_judge.yaml
        inherited_overlays: [judge_model, equivalence_llm_judge]
        overrides:
          external_service_readiness:
            services: ["${hosted_judge.service}"]
      - name: mcqa
        actor_cpus: 1
        config_paths:
          - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
          - resources_servers/mcqa/configs/mcqa.yaml

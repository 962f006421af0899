# Serves Gym's `judge_model` from a hosted OpenAI-compatible service, such as NVCF.
#
#   defaults: [base.yaml, "shardgym:hosted_judge"]
#
# On each shard that calls the judge:
#
#   inherited_overlays: [judge_model]
#   overrides: {external_service_readiness: {services: ["${hosted_judge.service}"]}}
hosted_judge:
  # An unset variable reads as empty, so that required_env can name all that are missing at once.
  base_url: ${oc.env:JUDGE_BASE_URL,""}
  model: ${oc.env:JUDGE_MODEL,""}
  api_key: ${oc.env:JUDGE_API_KEY,""}
  # A Gym model server. Any other judge can be one too: `safety_judge_model: ${hosted_judge.server}`.
  server:
    responses_api_models:
      inference_provider:
        entrypoint: app.py
        base_url: ${hosted_judge.base_url}
        model: ${hosted_judge.model}
        api_key: ${hosted_judge.api_key}
  service:
    name: hosted_judge
    url: ${oc.env:JUDGE_HEALTH_URL,"${hosted_judge.base_url}/models"}
    headers:
      Authorization: Bearer ${hosted_judge.api_key}

env:
  nemo_gym:
    required_env: [JUDGE_BASE_URL, JUDGE_MODEL, JUDGE_API_KEY]
    judge_model: ${hosted_judge.server}

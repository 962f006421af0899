# Gates on a sandbox service outside the job, found by the variables that Gym's sandbox clients read.
#
#   defaults: [base.yaml, "shardgym:external_sandbox"]
#
# On each shard that calls the sandbox:
#
#   overrides: {external_service_readiness: {services: ["${external_sandbox.service}"]}}
external_sandbox:
  # An unset variable reads as empty, so that required_env can name all that are missing at once.
  host: ${oc.env:NEMO_SKILLS_SANDBOX_HOST,""}
  port: ${oc.env:NEMO_SKILLS_SANDBOX_PORT,""}
  service:
    name: external_sandbox
    url: http://${external_sandbox.host}:${external_sandbox.port}/health

env:
  nemo_gym:
    required_env: [NEMO_SKILLS_SANDBOX_HOST, NEMO_SKILLS_SANDBOX_PORT]

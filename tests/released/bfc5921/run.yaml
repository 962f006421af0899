shards:
  - {name: env, backend: python, entrypoint: "tests.envs:AsyncEnv"}

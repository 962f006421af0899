"""A `gymnasium.vector.VectorEnv` whose envs live in the replicas of a shard."""

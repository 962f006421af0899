"""NeMo RL's `spinup_nemo_gym_actor`, on shards. `docs/nemo-rl.md` has the launcher."""

from shardgym.integrations.nemo_rl.spinup import spinup_nemo_gym_actor

__all__ = ["spinup_nemo_gym_actor"]

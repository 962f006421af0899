"""Dispatch learns from the table alone which replicas there are."""

from dataclasses import replace

import shardgym as sg
from tests.envs import config, kinds, numbered, shard


def test_dispatch_follows_a_replica_that_leaves_and_one_that_joins(cluster):
    with sg.build_sharded_gym_actors(config(shard(replicas=2), max_in_flight=4), cluster=cluster) as gym:
        table = gym._dispatcher.table
        second = table.of("env")[1]

        def publish(**changes):
            cluster.loop_thread.call(
                lambda: table.update(replace(second, status=replace(second.status, **changes)))
            )

        publish(state="stopped")
        outcomes = list(gym.run_rollouts(numbered(8, sleep=1)))
        assert kinds(outcomes) == ["ok"] * 8 and {outcome.replica for outcome in outcomes} == {0}

        window = gym._dispatcher.window
        publish(replica=2)
        assert {outcome.replica for outcome in gym.run_rollouts(numbered(8, sleep=1))} == {0, 2}
        assert gym._dispatcher.window > window and len(gym.status()) == 3
        publish(replica=2, state="stopped")

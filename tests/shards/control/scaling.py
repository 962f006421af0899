"""What the tests of scaling share."""

from collections import Counter

import shardgym as sg
from tests.envs import config, numbered, shard


def build(cluster, replicas=1, most=None, **keys):
    keys = {"placement_strategy": "PACK", "max_in_flight": 2, **keys}
    return sg.build_sharded_gym_actors(
        config(shard(replicas=replicas, max_replicas=most or replicas), **keys), cluster=cluster
    )


def states(gym):
    return [(each.replica, each.state, each.restarts) for each in gym.status()]


def counts(gym):
    return Counter(each.shard for each in gym.status() if each.state == "ready")


def free_cpus(cluster):
    return sum(node.free.cpus for node in cluster.loop_thread.run(cluster.nodes()))


def submit(gym, count, **row):
    return [gym.submit(each) for each in numbered(count, **row)]


def outcomes_of(futures):
    return [future.result().outcomes[0] for future in futures]

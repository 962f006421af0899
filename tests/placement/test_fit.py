import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import shardgym as sg
from shardgym.config.plan import STRATEGIES
from shardgym.cpu_actors.capacity import Capacity, shortfall
from shardgym.placement.fit import Demand, after, fit
from shardgym.placement.resources import Bundle, Node, Resources
from shardgym.testing import FakeCluster
from tests.envs import config, shard

GIB = 2**30


def nodes(*sizes):
    rooms = [Resources(cpus, 0, memory * GIB) for cpus, memory in sizes]
    return [Node(f"n{number}", f"node-{number}", room, room) for number, room in enumerate(rooms)]


def pool(workers, cpus, memory=1, strategy="SPREAD"):
    return Demand.of_workers("judge", workers, Resources(cpus, 0, memory * GIB), strategy)


def fits(demands, cluster):
    found = fit(demands, cluster)
    return found.node_ids is not None if found.proven else None


def test_three_workers_of_six_do_not_fit_two_nodes_of_ten():
    two = nodes((10, 64), (10, 64))
    assert fits([pool(2, 6)], two) is True
    assert fits([pool(3, 6)], two) is False
    assert "each worker must fit whole on one node" in shortfall([pool(3, 6)], two)


def test_cpus_and_memory_must_be_on_the_same_node():
    assert fits([pool(1, 8, memory=8)], nodes((16, 4), (2, 64))) is False


def test_a_strict_spread_pool_is_checked_together_with_the_others():
    two, spread, large = nodes((10, 64), (10, 64)), pool(2, 2, strategy="STRICT_SPREAD"), pool(1, 9)
    assert fits([spread], two) and fits([large], two) and fits([pool(2, 2), large], two)
    assert fits([spread, large], two) is False


def by_trying_everything(demands, cluster):
    def layouts(demand):
        for hosts in itertools.combinations_with_replacement(range(len(cluster)), demand.workers):
            distinct = {"STRICT_SPREAD": demand.workers, "STRICT_PACK": 1}.get(demand.strategy)
            if distinct in (None, len(set(hosts))):
                yield [(host, demand.need) for host in hosts]

    for layout in itertools.product(*map(layouts, demands)):
        cpus, memory = Counter(), Counter()
        for host, need in itertools.chain(*layout):
            cpus[host] += need.cpus
            memory[host] += need.memory
        if all(
            cpus[n] <= node.total.cpus and memory[n] <= node.total.memory for n, node in enumerate(cluster)
        ):
            return True
    return False


strategies = st.sampled_from(["SPREAD", "STRICT_SPREAD", "STRICT_SPREAD", "STRICT_PACK"])
pools = st.builds(pool, st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), strategies)


@settings(max_examples=300)
@given(
    st.lists(pools, min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(2, 8), st.integers(3, 7)), min_size=2, max_size=4),
)
def test_the_verdict_is_that_of_a_full_search(demands, sizes):
    assert fits(demands, nodes(*sizes)) is by_trying_everything(demands, nodes(*sizes))


def test_a_large_cluster_gets_a_verdict_and_a_short_table():
    cluster = nodes(*((64, 500 + number) for number in range(1500)))
    assert fits([pool(1200, 8, strategy="STRICT_SPREAD"), pool(3000, 16)], cluster) is True
    assert fits([pool(1501, 8, strategy="STRICT_SPREAD")], cluster) is False
    assert "node-0 and 1499 like it" in Capacity(cluster, {}, {}).table()


def random_job(seed):
    pick = random.Random(seed).choice
    groups = [
        {
            "name": f"g{n}",
            "cpus": pick([4, 6, 8, 10]),
            "gpus": pick([0, 0, 1]),
            "memory": f"{pick([4, 8])}GiB",
        }
        for n in range(pick([2, 3, 4]))
    ]
    kinds = ["prefer_cpu", "prefer_cpu", "any", "cpu"]
    shards = [
        shard(f"s{n}", replicas=pick([1, 1, 2]), actor_cpus=pick([1, 2, 3]), nodes=pick(kinds))
        for n in range(pick([1, 2]))
    ]
    pools = {
        f"p{n}": {
            "num_workers": pick([1, 2, 3]),
            "num_cpus_per_worker": pick([1, 2, 3, 5]),
            "cpu_memory_per_worker": f"{pick([1, 2])}GiB",
            "pg_pack_strategy": pick(STRATEGIES),
        }
        for n in range(pick([1, 2]))
    }
    return config(*shards, placement_strategy=pick(STRATEGIES), cpu_pools=pools), groups


def starts(cfg, groups):
    cluster = FakeCluster([{"CPU": g["cpus"], "GPU": g["gpus"], "memory": g["memory"]} for g in groups])
    try:
        sg.build_sharded_gym_actors(cfg, cluster=cluster).shutdown()
    except sg.ShardSetupError:
        return False
    return True


def test_check_and_the_start_give_one_verdict_in_whatever_order_the_nodes_come():
    verdicts = Counter()
    for seed in range(250):
        cfg, groups = random_job(seed)
        verdicts[status := sg.preflight(cfg, nodes=groups)["nodes"].status] += 1
        assert starts(cfg, groups[::-1]) == (status != "fatal"), seed
    assert verdicts["ok"] > 50 and verdicts["fatal"] > 50 and verdicts["warn"] > 3


def layouts_of(demand, cluster):
    for chosen in itertools.product(cluster, repeat=demand.workers):
        distinct = {"STRICT_SPREAD": demand.workers, "STRICT_PACK": 1}.get(demand.strategy)
        if all(map(Bundle.admits, demand.bundles, chosen)) and distinct in (
            None,
            len({n.id for n in chosen}),
        ):
            yield [node.id for node in chosen]


bundles = st.builds(
    Bundle, st.just("b"), st.integers(1, 4).map(Resources), st.sampled_from(["any", "cpu", "gpu"])
)
mixed = st.builds(Demand, st.just("d"), st.lists(bundles, min_size=1, max_size=3), strategies)


@settings(max_examples=300)
@given(st.lists(mixed, min_size=2, max_size=2), st.lists(st.integers(3, 8), min_size=3, max_size=3))
def test_unlike_bundles_get_the_verdict_of_a_full_search_and_a_layout_that_holds(demands, sizes):
    rooms = [Resources(cpus, number % 2) for number, cpus in enumerate(sizes)]
    cluster = [Node(f"n{number}", "", room, room) for number, room in enumerate(rooms)]
    good = [
        list(layout)
        for layout in itertools.product(*(layouts_of(demand, cluster) for demand in demands))
        if all(node.free.cpus >= 0 for node in after(demands, layout, cluster))
    ]
    found = fit(demands, cluster)
    assert found.impossible if not good else list(map(list, found.node_ids)) in good

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardgym as sg
from shardgym.config.plan import STRATEGIES
from shardgym.placement.packing import pack, total_need
from shardgym.placement.replicas import lay_out
from shardgym.placement.resources import Bundle, Node, Resources


def nodes_of(*sizes):
    return [Node(f"n{n}", f"n{n}", Resources(*size), Resources(*size)) for n, size in enumerate(sizes)]


def is_valid(bundles, homes, strategy):
    if strategy == "STRICT_SPREAD" and len({node.id for node in homes}) < len(homes):
        return False
    if strategy == "STRICT_PACK" and len({node.id for node in homes}) > 1:
        return False
    pairs = list(zip(bundles, homes, strict=True))
    return all(
        b.admits(node) and node.total.holds(total_need([o for o, at in pairs if at is node]))
        for b, node in pairs
    )


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 0, 2])), min_size=1, max_size=4),
    st.lists(
        st.tuples(
            st.integers(1, 5),
            st.sampled_from([0, 0, 0, 1]),
            st.sampled_from(["prefer_cpu", "prefer_cpu", "any", "cpu", "gpu"]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(STRATEGIES),
)
def test_packing_agrees_with_brute_force(sizes, wants, strategy):
    nodes = nodes_of(*sizes)
    bundles = [Bundle("b", Resources(cpus, gpus), where) for cpus, gpus, where in wants]
    valid = [
        homes for homes in itertools.product(nodes, repeat=len(bundles)) if is_valid(bundles, homes, strategy)
    ]
    packing = pack(bundles, nodes, strategy)
    assert packing.impossible == (not valid)
    if valid:
        homes = [nodes[int(node_id[1:])] for node_id in packing.node_ids]
        assert is_valid(bundles, homes, strategy)

        def strays(homes):
            return any(b.prefers_cpu and node.total.gpus for b, node in zip(bundles, homes, strict=True))

        assert strays(homes) == all(map(strays, valid))


def test_a_fit_that_greedy_packing_misses_is_found():
    bundles = [Bundle("b", Resources(cpus)) for cpus in (5, 4, 4, 3, 2, 2)]
    assert pack(bundles, nodes_of((10,), (10,)), "PACK").node_ids is not None


def test_fractions_add_up_as_in_ray():
    assert pack([Bundle("b", Resources(0.1))] * 10, nodes_of((1,)), "PACK").node_ids == ("n0",) * 10


def test_pack_uses_few_nodes_and_spread_many():
    bundles, nodes = [Bundle("b", Resources(1))] * 3, nodes_of((4,), (4,), (4,))
    assert [len(set(pack(bundles, nodes, strategy).node_ids)) for strategy in ("PACK", "SPREAD")] == [1, 3]


def gym(name, low, high, replicas=1):
    return {
        "name": name,
        "config_paths": ["x"],
        "port_range_low": low,
        "port_range_high": high,
        "replicas": replicas,
    }


@given(
    st.lists(
        st.tuples(st.integers(5000, 5400), st.integers(50, 600), st.integers(1, 4)), min_size=1, max_size=5
    )
)
def test_port_slices_are_disjoint_and_inside_each_shards_range(ranges):
    shards = [gym(f"s{n}", low, low + width, replicas) for n, (low, width, replicas) in enumerate(ranges)]
    layouts = lay_out(sg.parse_shard_plan({"shards": shards}))
    ports = [port for layout in layouts for port in layout.ports]
    assert len(ports) == len(set(ports))
    assert all(
        each.shard.port_range_low <= each.ports[0] <= each.ports[-1] <= each.shard.port_range_high
        for each in layouts
    )


def test_a_range_is_used_whole_and_python_replicas_do_not_crowd_out_gym():
    crowd = {"name": "p", "backend": "python", "entrypoint": "m:C", "replicas": 2000}
    layouts = lay_out(sg.parse_shard_plan({"shards": [gym("a", 5000, 5999, 2), crowd]}))
    assert [layout.ports for layout in layouts[:2]] == [range(5000, 5500), range(5500, 6000)]


def test_more_gym_replicas_than_ports_is_a_config_error():
    with pytest.raises(sg.ShardConfigError, match=r"shards\[0\].port_range_high.*too few ports"):
        lay_out(sg.parse_shard_plan({"shards": [gym("a", 5000, 5001, 3)]}))

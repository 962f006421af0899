import json

import pytest

import shardgym as sg
from shardgym.checks import NodeGroup
from tests.checks.configs import assert_finds, job, shard

TWO = job(shard("math"), shard("tools", routes=["search", "shell"]))


def lines(*rows):
    return "\n".join("" if row is None else json.dumps(row) for row in rows)


def test_rows_with_a_home_are_counted_by_shard(write):
    data = write("rows.jsonl", lines({"agent_ref": {"name": "shell"}}, {"task_source": "search"}, {}))
    assert_finds(sg.preflight(TWO, data=data, route="math"), "data", "ok", r"3 rows.*\(tools 2, math 1\)")


def test_homeless_rows_are_reported_by_count_and_first_line(write):
    good, typo = {"task_source": "math"}, {"agent_ref": {"name": "serach"}}
    report = sg.preflight(
        TWO, data=write("rows.jsonl", lines(good, None, typo, {}, good, typo) + "\n{broken")
    )
    assert_finds(
        report, "data", "fatal", "rows.jsonl: 2 rows have no home, first at line 3.*Did you mean 'search'"
    )
    assert_finds(report, "data", "fatal", "1 row has no home, first at line 4. The row names no route")
    assert_finds(report, "data", "fatal", "line 7: not valid JSON")


def test_many_unknown_routes_are_summed_up():
    report = sg.preflight(TWO, data=({"task_source": f"task{n}"} for n in range(100)))
    assert len(report["data"].findings) == 21
    assert_finds(report, "data", "fatal", "80 rows have no home, first at index 20")


def test_no_rows_and_no_file_are_fatal(write, tmp_path):
    assert_finds(sg.preflight(TWO, data=write("rows.jsonl", "\n")), "data", "fatal", "has no rows")
    assert_finds(sg.preflight(TWO, data=tmp_path / "absent"), "data", "fatal", "absent: cannot be read")


def test_rows_are_not_blamed_when_a_shards_routes_are_unknown():
    report = sg.preflight(
        job(shard("math"), {"name": "own", "backend": "json:Backend"}), data=[{"task_source": "x"}]
    )
    assert_finds(report, "data", "skipped", "shard 'own' names its routes only once it runs")


def test_a_job_that_fits_is_shown_node_by_node(write):
    nodes = write(
        "nodes.yaml",
        "- {name: gpu, count: 4, cpus: 64, gpus: 8, memory: 1TiB}\n- {name: cpu, count: 2, cpus: 16, memory: 64GiB}",
    )
    cfg = job(
        shard("math", actor_cpus=8, replicas=2),
        cpu_pools={"judge": {"num_workers": 4, "num_cpus_per_worker": 3}},
    )
    assert_finds(
        sg.preflight(cfg, nodes=nodes),
        "nodes",
        "ok",
        "2 of 6 nodes\ncpu-0: math, judge x2; 2 of 16 CPUs left\ncpu-1",
    )


@pytest.mark.parametrize(
    ("cfg", "groups", "message"),
    [
        (
            job(shard("a", actor_cpus=4)),
            [NodeGroup("n", 2, 3)],
            "needs 4 CPU on one node.*n-0: has 3 CPU; short by 1 CPU.*n-1",
        ),
        (
            job(shard("a", replicas=3)),
            [NodeGroup("n", 2, 64)],
            "needs 3 nodes with room, and the cluster has 2",
        ),
        (job(shard("a", replicas=3)), [NodeGroup("n", 2)], "needs 3 nodes"),
        (job(shard("a", actor_gpus=1)), [NodeGroup("n", 1, 8)], "short by 1 GPU"),
        (job(shard("a", nodes="cpu")), [NodeGroup("n", 1, 8, gpus=8)], "no node matches nodes: cpu"),
        (
            job(shard("a", nodes={"zone": "b"})),
            [NodeGroup("n", 1, 8, labels={"zone": "a"})],
            "no node matches",
        ),
        (job(shard("a", actor_memory="8GiB")), [NodeGroup("n", 1, 8, memory="4GiB")], "short by 4 GiB"),
        (
            job(shard("a", actor_cpus=6), cpu_pools={"judge": {"num_workers": 3}}),
            [NodeGroup("n", 1, 8)],
            "pool 'judge' do not fit beside",
        ),
    ],
)
def test_a_job_that_does_not_fit_says_why(cfg, groups, message):
    assert_finds(sg.preflight(cfg, nodes=groups), "nodes", "fatal", message)


def test_amounts_that_are_not_known_are_not_held_against_the_job():
    cfg = job(shard("a", actor_cpus=500, actor_memory="9TiB"))
    assert_finds(sg.preflight(cfg, nodes=[NodeGroup("n", 1, 512)]), "nodes", "ok")
    assert_finds(sg.preflight(cfg, nodes=[NodeGroup("n")]), "nodes", "skipped", "CPUs of n are not known")


def test_a_fit_that_depends_on_tight_packing_is_a_warning():
    cfg = job(
        shard("a", replicas=2), placement_strategy="SPREAD", cpu_pools={"judge": {"num_cpus_per_worker": 4}}
    )
    assert_finds(sg.preflight(cfg, nodes=[NodeGroup("n", 2, 4)]), "nodes", "warn", "packed tightly")


@pytest.mark.parametrize(
    "text",
    [
        "- {name: big, count: 2, cpus: 8}",
        "- {name: big, nodes: '2', CPU: 8, GPU: 0}",
        "nodes:\n- {name: big, num_nodes: 2, cpus_per_node: 8}\n- {count: 0, cpus: 1}",
        "big: {count: 2, cpus: 8, labels: {spot: true}}",
        '[{"name": "big", "count": 2, "cpus": 8.0}]',
    ],
)
def test_the_ways_to_write_a_nodes_file(write, text):
    report = sg.preflight(job(shard("a", replicas=2)), nodes=write("nodes.yaml", text))
    assert_finds(report, "nodes", "ok", "2 of 2 nodes.*big-1: a; 7 of 8 CPUs left")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a list of node groups"),
        ("- big", r"nodes.yaml\[0\]: must be a mapping"),
        ("- {cpus: 8, cuont: 2}", r"\[0\].cuont: unknown key. Did you mean 'count'"),
        ("- {count: 2}", "cpus: is required"),
        ("- {cpus: many}", "cpus: must be a number"),
        ("- {cpus: 8, CPU: 4}", "sets cpus a second time"),
        ("- {cpus: 8, memory: 512}", "memory: .*512GiB"),
        ("- {cpus: 8, count: 1000000}", "count: must be a whole number"),
    ],
)
def test_a_bad_nodes_file_is_named(write, text, message):
    assert_finds(sg.preflight(job(), nodes=write("nodes.yaml", text)), "nodes", "fatal", message)

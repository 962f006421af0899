import asyncio
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardgym as sg
from shardgym.backends.base import Catalog
from shardgym.backends.routing import NoRouteError, Router
from shardgym.testing.fake_world import FakeSession
from tests.envs import by_index, config, kinds, numbered, shard


@pytest.fixture
def gym(cluster, tmp_path):
    cfg = config(shard(replicas=2, options={"folder": str(tmp_path)}), max_in_flight=8)
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        yield gym


@pytest.fixture
def routed(cluster):
    shards = [
        {"name": name, "config_paths": [f"resources_servers/{name}/configs/{name}.yaml"]}
        for name in ("math", "code")
    ]
    for name in ("math", "code"):
        cluster.host(name, run=lambda row: {"reward": 1.0})
    cfg = config(*shards, environment_server_routes={"aime": "math_simple_agent"})
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        yield gym


def test_outcomes_come_in_completion_order(gym):
    outcomes = list(gym.run_rollouts([{"n": n, "sleep": 30 - 10 * n} for n in range(3)]))
    assert [(out.index, out.value["reward"]) for out in outcomes] == [(2, 2.0), (1, 1.0), (0, 0.0)]


def test_the_first_route_that_a_row_carries_decides(routed):
    code = {"agent_ref": {"name": "code_simple_agent"}}
    rows = [
        {"task_id": {"taskset": "aime"}, "task_input": {}, **code},
        {"task_id": {"taskset": "aime"}, **code},
        {"task_source": "math", **code},
        {"task_source": "math", "agent_ref": None},
        {"task_source": "math_simple_agent"},
        {},
    ]
    shards = [out.shard for out in by_index(routed.run_rollouts(rows, route="code_simple_agent"))]
    assert shards == ["math", "code", "code", "math", "math", "code"]


def test_a_row_without_a_home_fails_alone_and_never_falls_through(routed):
    rows = [
        {"agent_ref": {"name": "math_simple_agnt"}, "task_source": "math"},
        {},
        {"agent_ref": "x"},
        {"task_source": "code"},
    ]
    outcomes = by_index(routed.run_rollouts(rows))
    assert kinds(outcomes) == ["unroutable"] * 3 + ["ok"]
    assert "Did you mean 'math_simple_agent'" in outcomes[0].failure.message
    assert routed.metrics()["unroutable_rows"] == 3


def test_agent_map_goes_by_the_agent_then_the_source_then_the_default(cluster):
    mapped = {"old": "b", "a": "c", "source": "a", "_default": "b"}
    with sg.build_sharded_gym_actors(
        config(shard(routes=list("abc")), agent_map=mapped), cluster=cluster
    ) as gym:
        rows = [{"agent_ref": {"name": name}, "task_source": "source"} for name in ("old", "a", "c")]
        assert [out.route for out in by_index(gym.run_rollouts([*rows, {}]))] == ["b", "c", "a", "b"]
        assert next(gym.run_rollouts([{}], route="c")).route == "c"


def test_one_shards_agent_map_leaves_the_rows_of_the_others_alone():
    def router(**maps):
        agents = {"one": ("a", "b"), "two": ("c", "d")}
        return Router({name: Catalog(agents[name], agent_map=maps.get(name, {})) for name in agents})

    rows = [{"agent_ref": {"name": name}} for name in ("a", "c", "retired")]
    assert [router(one={"_default": "b"}).find(row)[1] for row in rows] == ["b", "c", "b"]
    both = router(one={"_default": "b"}, two={"_default": "d"})
    assert [both.find(row)[1] for row in rows[:2]] == ["b", "d"]
    with pytest.raises(NoRouteError, match="differ: b, d"):
        both.find(rows[2])


def test_require_routes_counts_the_rows_for_each_cause(routed):
    rows = [{"task_source": "math"}, *[{"task_source": "chess"}] * 3, {}]
    with pytest.raises(
        sg.ShardSetupError, match=r"(?s)row 1 and 2 more: No shard hosts task_source 'chess'.*row 4"
    ):
        routed.require_routes(rows)
    routed.require_routes([rows[0], {}], route="code")


def test_a_bad_row_fails_alone_and_has_no_value(gym):
    rows = [
        {"do": "raise", "n": 0},
        {"do": "unpicklable"},
        {"lock": threading.Lock()},
        {"do": "sys.exit"},
        {"n": 4},
    ]
    outcomes = by_index(gym.run_rollouts(rows))
    assert kinds(outcomes) == ["error"] * 4 + ["ok"]
    failure = outcomes[0].failure
    assert (failure.type_name, failure.message, failure.shard) == ("ValueError", "bad row 0", "env")
    assert "in act" in failure.traceback and failure.replica in (0, 1)
    with pytest.raises(sg.OutcomeError, match="bad row 0"):
        getattr(outcomes[0], "value", 0.0)


def test_a_masked_result_is_a_failure_that_keeps_it(gym):
    (outcome,) = gym.run_rollouts([{"do": "mask"}], retries=3)
    assert (outcome.failure.kind, outcome.failure.message, outcome.attempts) == (
        "masked",
        "the judge failed",
        1,
    )
    assert outcome.failure.result["mask_sample"] is True


def test_the_deadline_counts_from_the_rows_start_and_reaches_the_work(gym, cluster, tmp_path):
    rows = [*numbered(100, sleep=50), {"n": 100, "sleep": 1e6}]
    assert kinds(gym.run_rollouts(rows, timeout=60, retries=2)) == ["ok"] * 100 + ["timeout"]
    assert cluster.now < 7 * 50 + 15
    cluster.advance(1)
    assert (tmp_path / "cancelled-100").exists()


def test_rollout_timeout_is_the_default_deadline(gym, cluster):
    assert kinds(gym.run_rollouts([{"sleep": 1e6}])) == ["timeout"]
    assert 3600 < cluster.now < 3605


@pytest.mark.parametrize("size", [4, 20])
def test_a_group_goes_whole_to_one_replica_even_above_the_limit(gym, size):
    rows = [{"prompt": prompt, "peers": size, "sleep": 1} for prompt in range(6) for _ in range(size)]
    outcomes = by_index(gym.run_rollouts(rows, group_size=size, timeout=10))
    assert set(kinds(outcomes)) == {"ok"}
    assert all(len({out.replica for out in outcomes[n : n + size]}) == 1 for n in range(0, len(rows), size))
    assert {out.replica for out in outcomes} == {0, 1}


def test_the_least_loaded_replica_takes_the_next_row(gym):
    parked = gym.run_rollouts([{"sleep": 100}] * 4 + [{}], group_size=4)
    free = next(parked).replica
    assert [out.replica for out in gym.run_rollouts(numbered(3, sleep=1))] == [free] * 3


def test_rows_in_flight_are_bounded_and_an_endless_source_is_read_lazily(gym):
    read = itertools.count()
    source = ({"do": "crowd", "sleep": 1, "n": next(read) % 4} for _ in itertools.count())
    crowds = [out.value["crowd"] for out in itertools.islice(gym.run_rollouts(source), 500)]
    assert max(crowds) == 8
    assert next(read) < 600


def test_leaving_early_cancels_the_rest(gym, cluster, tmp_path):
    for _ in gym.run_rollouts([{"n": 0, "sleep": 1}] + [{"n": n, "sleep": 1000} for n in range(1, 30)]):
        break
    cluster.advance(1)
    assert [status.in_flight for status in gym.status()] == [0, 0]
    assert len(list(tmp_path.glob("cancelled-*"))) == len(list(tmp_path.glob("began-*"))) - 1 >= 15
    assert not (tmp_path / "began-29").exists()


def test_an_error_of_the_source_comes_after_the_outcomes_of_its_rows(gym):
    def source():
        yield from numbered(3, sleep=5)
        raise KeyError("torn")

    seen = []
    with pytest.raises(KeyError, match="torn"):
        seen.extend(gym.run_rollouts(source()))
    assert kinds(seen) == ["ok"] * 3


def test_shutdown_gives_each_open_row_an_outcome_and_closes_the_environment(gym, tmp_path):
    stream = gym.run_rollouts([{}] + [{"sleep": 1000}] * 99)
    outcomes = [next(stream)]
    gym.shutdown()
    assert kinds([*outcomes, *stream]) == ["ok"] + ["cancelled"] * 99
    assert (tmp_path / "closed").exists()
    assert {status.state for status in gym.status()} == {"stopped"}
    with pytest.raises(sg.ClosedError):
        gym.run_rollouts([{}])


def test_shutdown_ends_an_endless_source_loudly(gym):
    stream = gym.run_rollouts(itertools.repeat({"sleep": 1}))
    next(stream)
    gym.shutdown()
    with pytest.raises(sg.ClosedError, match="more still to come"):
        list(stream)


def test_threads_get_their_own_outcomes(gym):
    def run(base):
        return [
            out.value["reward"] - base
            for out in by_index(gym.run_rollouts({"n": base + n} for n in range(50)))
        ]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(run, range(0, 600, 100))) == [list(range(50))] * 6


def test_the_async_twin_reads_a_source_that_waits_for_its_outcomes(gym):
    async def main():
        assert kinds([out async for out in gym.arun_rollouts(numbered(40, sleep=3))]) == ["ok"] * 40
        answered = asyncio.Queue()

        async def source():
            for n in range(3):
                yield {"n": n, "sleep": 1}
                await answered.get()

        rewards = []
        async for out in gym.arun_rollouts(source()):
            rewards.append(out.value["reward"])
            answered.put_nowait(None)
        return rewards

    assert asyncio.run(asyncio.wait_for(main(), 20)) == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"timeout": float("nan")}, {"group_size": 0}, {"retries": -1}, {"retries": True}],
)
def test_a_bad_argument_is_refused_at_the_call(gym, options):
    with pytest.raises(sg.ShardConfigError, match=next(iter(options))):
        gym.run_rollouts([], **options)


def test_one_row_is_not_taken_for_many(gym):
    with pytest.raises(sg.ShardConfigError, match="in a list"):
        gym.run_rollouts({"n": 1})


@pytest.mark.parametrize("kind", ["SyncEnv", "AsyncEnv"])
def test_postprocess_gives_the_value_and_its_error_fails_one_row(cluster, kind):
    async def later(row, result):
        await asyncio.sleep(1)
        return 6 / result["reward"]

    for postprocess in (later, lambda row, result: 6 / row["n"]):
        with sg.build_sharded_gym_actors(
            config(shard(kind=kind)), cluster=cluster, postprocess=postprocess
        ) as gym:
            broken, *rest = by_index(gym.run_rollouts(numbered(3)))
        assert (broken.failure.type_name, [out.value for out in rest]) == ("ZeroDivisionError", [6, 3])


def test_metrics_are_flat_numbers_and_repr_shows_the_states(gym):
    list(
        gym.run_rollouts([{"sleep": 2}, {"sleep": 4}, {"do": "raise", "sleep": 3}, {"sleep": 99}], timeout=5)
    )
    metrics = gym.metrics()
    counts = Counter(
        {
            "env/rows": 4,
            "env/failures": 2,
            "env/failures/error": 1,
            "env/failures/timeout": 1,
            "env/ready_replicas": 2,
        }
    )
    assert {name: value for name, value in metrics.items() if value and "latency" not in name} == counts
    assert metrics["env/latency_mean_seconds"] == pytest.approx(3.5)
    assert repr(gym) == "<ShardSet env: 2 ready>"


def test_a_cancellation_that_overtakes_its_row_still_ends_it(cluster, monkeypatch):
    call = FakeSession.call

    async def slow_with_rows(self, actor, method, *args):
        if method == "collect" and args[-1].ids:
            await asyncio.sleep(1)
        return await call(self, actor, method, *args)

    monkeypatch.setattr(FakeSession, "call", slow_with_rows)
    with sg.build_sharded_gym_actors(config(max_in_flight=1), cluster=cluster) as gym:
        for _ in gym.run_rollouts([{}, {"sleep": 1000}]):
            break
        cluster.advance(2)
        assert kinds(gym.run_rollouts([{}])) == ["ok"] and cluster.now < 20

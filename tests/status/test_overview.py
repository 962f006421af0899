"""What `shardgym status` finds of a job on the fake cluster."""

import asyncio

import pytest

import shardgym as sg
from shardgym.cluster.protocol import ActorSpec
from shardgym.status import notices
from shardgym.status.overview import overview
from shardgym.status.posting import Announcer
from shardgym.status.tally import Tally
from tests.envs import config, kinds, numbered, shard
from tests.pools.on_the_fake import copy_of, submit_all
from tests.shards.episodes.envs import build as build_episodes
from tests.status.support import jobs_of, parts_of, posted, watched  # noqa: F401

KEY = "sk-0123456789abcdef"


def build(cluster, *shards, base_urls=None, **keys):
    return sg.build_sharded_gym_actors(config(*shards, **keys), cluster=cluster, base_urls=base_urls)


def view_after(cluster, seconds):
    """A list that gets the job as it is at that time."""
    seen = []

    async def look():
        seen.extend(overview(await cluster.notices(""), "fake", cluster.now))

    cluster.after(seconds, lambda: asyncio.ensure_future(look()))
    return seen


def test_rows_rewards_failures_and_replicas(cluster):
    with build(cluster, shard(replicas=2)) as gym:
        rows = [{"n": 1}, {"n": 2}, {"n": 6}, {"do": "mask"}, {"do": "raise", "n": 8}]
        assert kinds(gym.run_rollouts(rows)) == ["ok", "ok", "ok", "masked", "error"]
        (last,) = gym.run_rollouts([{"do": "raise", "n": 9}])
        list(gym.run_rollouts([{"task_source": "nowhere"}]))
        cluster.kill_worker("env", 1)
        cluster.advance(20)
        (job,) = jobs_of(cluster)
        (env,) = job.parts
        assert (env.rows, env.failed, env.mean_reward, env.reward_is_sampled) == (6, 3, 3.0, False)
        assert {kind: each.count for kind, each in env.failures.items()} == {"error": 2, "masked": 1}
        error = env.failures["error"]
        assert (error.message, error.id, error.replica) == ("ValueError: bad row 9", last.id, last.replica)
        assert job.unroutable.count == 1 and "nowhere" in job.unroutable.message
        assert [(each.state, each.host, each.restarts) for each in env.replicas] == [
            ("ready", each.host, each.replica) for each in gym.status()
        ]
        assert (env.restarts, env.running, env.queued, job.bottleneck) == (1, 0, 0, None)
    assert posted(cluster) == {}


def test_rate_and_latency_follow_the_recent_rows(cluster):
    with build(cluster, max_in_flight=10) as gym:
        list(gym.run_rollouts(numbered(100, sleep=10)))
        list(gym.run_rollouts(numbered(3000, sleep=1)))
        env = parts_of(cluster)["env"]
        assert env.rows_per_second == pytest.approx(10, rel=0.1)
        assert env.latency_p50_seconds == env.latency_p99_seconds == pytest.approx(1, rel=0.03)
        cluster.advance(35)
        (job,) = jobs_of(cluster)
        assert (job.parts[0].rows_per_second, job.parts[0].rows, job.bottleneck) == (0, 3100, None)


def test_the_bottleneck_is_where_rows_wait_and_not_where_they_are_slow(cluster):
    with build(cluster, shard("slow"), shard("short"), max_in_flight=4) as gym:
        rows = numbered(3, sleep=100, task_source="slow") + numbered(12, sleep=30, task_source="short")
        seen = view_after(cluster, 20)
        list(gym.run_rollouts(rows))
    (job,) = seen
    assert [(part.name, part.running, part.queued) for part in job.parts] == [("slow", 3, 0), ("short", 4, 8)]
    assert job.bottleneck == "short" and job.parts[1].wait_seconds == pytest.approx(20, abs=2.1)


def test_a_job_shows_while_it_starts_and_not_after_a_failed_start(cluster):
    cluster.delay_start("env", 100)
    cluster.fail_start("env", ImportError("sympy"))
    seen = view_after(cluster, 50)
    with pytest.raises(sg.ShardSetupError):
        build(cluster)
    (replica,) = seen[0].parts[0].replicas
    assert replica.state == "starting" and replica.host and replica.detail
    assert posted(cluster) == {}


def test_replicas_come_and_go(cluster):
    with build(cluster) as gym:
        gym.scale("env", 3)
        assert [each.state for each in parts_of(cluster)["env"].replicas] == ["ready"] * 3
        gym.scale("env", 1)
        list(gym.run_rollouts(numbered(2)))
        env = parts_of(cluster)["env"]
        assert (len(env.replicas), env.rows) == (1, 2)


def test_holders_that_have_ended_still_count_and_leave_no_notice(cluster):
    with build(cluster) as gym:
        list(gym.run_rollouts([{"n": 0}]))
        stays = copy_of(gym)
        list(stays.run_rollouts([{"n": 0}]))
        for rounds in (1, 2):
            for _ in range(5):
                with copy_of(gym) as copy:
                    list(copy.run_rollouts([{"n": 3}, {"do": "raise"}]))
            for seconds in (0, 60):
                cluster.advance(seconds)
                env = parts_of(cluster)["env"]
                assert (env.rows, env.failed) == (2 + 10 * rounds, 5 * rounds)
                assert env.mean_reward == pytest.approx(15 * rounds / (2 + 5 * rounds))
            assert len(posted(cluster)) == 3
    cluster.advance(60)
    assert posted(cluster) == {}


class Owner:
    def __init__(self, site, cluster):
        self.cluster = cluster

    async def announce(self):
        Announcer(self.cluster, "killed", (), list).start()


def test_a_killed_job_is_not_live_and_the_next_one_clears_it_away(cluster):
    run = cluster.loop_thread.run
    owner = run(cluster.spawn(ActorSpec(Owner, (cluster,))))
    run(cluster.call(owner, "announce"))
    assert [job.id for job in jobs_of(cluster)] == ["killed"]
    run(cluster.kill(owner))
    assert jobs_of(cluster) == [] and posted(cluster)
    build(cluster).shutdown()
    assert posted(cluster) == {}


async def grade(seconds):
    await asyncio.sleep(seconds)
    return 1 / seconds


def test_a_pool_alone_with_a_copy(cluster):
    with sg.WorkerPool(grade, workers=2, cluster=cluster) as pool:
        with copy_of(pool) as copy:
            seen = view_after(cluster, 7)
            for futures in submit_all(cluster, (pool, [10] * 3), (copy, [10] * 9)):
                assert all(future.result().ok for future in futures)
            assert kinds(copy.map([0])) == ["error"]
        (busy,), done = seen[0].parts, parts_of(cluster)["grade"]
        assert (busy.kind, busy.running, busy.queued, seen[0].bottleneck) == ("pool", 2, 10, "grade")
        assert (done.rows, done.failed, done.running, done.queued) == (13, 1, 0, 0)
        assert done.mean_reward == pytest.approx(0.1)
        assert "ZeroDivisionError" in done.failures["error"].message
    assert posted(cluster) == {}


def test_episodes_count_with_their_returns(cluster):
    with build_episodes(cluster=cluster) as gym:
        last = {"return": (0, 2.0, True, False, {})}
        for actions in ([1, 1, last], [1, "raise", last], [1]):
            with gym.episode({}) as episode:
                episode.reset()
                for action in actions:
                    episode.step(action)
        with gym.episode({}):
            env = parts_of(cluster)["env"]
        assert (env.rows, env.failed, env.mean_reward) == (10, 1, 4.0)
        assert (env.episodes_open, env.running) == (1, 1)


def test_model_urls_follow_set_policy_and_hold_no_secret(cluster):
    with build(cluster, base_urls=f"http://{KEY}@127.0.0.1:1/v1?code={KEY}") as gym:
        assert parts_of(cluster)["env"].models == {"policy": ["http://127.0.0.1:1/v1"]}
        gym.set_policy(["http://me:hunter2@127.0.0.1:2/v1", "http://127.0.0.1:3/v1"])
        assert parts_of(cluster)["env"].models == {
            "policy": ["http://127.0.0.1:2/v1", "http://127.0.0.1:3/v1"]
        }
        assert KEY not in str(posted(cluster)) and "hunter2" not in str(posted(cluster))


class Leaky:
    def __init__(self, api_key):
        self.key = api_key

    def __call__(self, words):
        raise ValueError("word " * words + self.key)


@pytest.mark.parametrize("words", [1, 96])
def test_a_pools_failure_shows_no_part_of_a_key(cluster, words):
    with sg.WorkerPool(Leaky, init_kwargs={"api_key": KEY}, cluster=cluster) as pool:
        pool.map([words])
        message = parts_of(cluster)["Leaky"].failures["error"].message
        assert message.startswith("ValueError: word ") and KEY[:4] not in message


@pytest.mark.parametrize("words", [1, 96, 97])
def test_a_pools_key_is_not_posted_by_its_owner_or_a_copy(cluster, words):
    with (
        sg.WorkerPool(Leaky, init_kwargs={"api_key": "zq horse battery"}, cluster=cluster) as pool,
        copy_of(pool) as copy,
    ):
        pool.map([words])
        copy.map([words])
        assert parts_of(cluster)["Leaky"].failures["error"].count == 2
        assert "zq" not in str(posted(cluster))


def test_a_shards_key_is_not_posted(cluster):
    with build(cluster, base_urls=f"http://me:{KEY}@127.0.0.1:1/v1") as gym:
        list(gym.run_rollouts([{"do": "raise", "n": KEY}]))
        assert parts_of(cluster)["env"].failed == 1 and KEY not in str(posted(cluster))


def test_restarts_outlast_their_replica(cluster):
    with build(cluster, shard(replicas=2)) as gym:
        for restarts in (1, 2):
            gym.scale("env", 2)
            cluster.kill_worker("env", 1)
            cluster.advance(20)
            gym.scale("env", 1)
            assert parts_of(cluster)["env"].restarts == restarts
        gym.restart("env")
        assert parts_of(cluster)["env"].restarts == 3


def test_many_ended_holders_are_folded_in_slices(cluster, monkeypatch):
    report = notices.encode({"has_ended": True, "loads": {}, "tallies": {"env": Tally.of(1, 2, 1, [])}})
    decode, sizes = notices.decode, []
    with build(cluster):
        job_id = parts_of(cluster)["env"].job
        for n in range(300):
            cluster.loop_thread.run(cluster.post(f"{notices.job_prefix(job_id)}{n}", report))
        monkeypatch.setattr(notices, "decode", lambda found: sizes.append(len(found)) or decode(found))
        cluster.advance(60)
        assert (sum(sizes), max(sizes)) == (301, 50)
        assert parts_of(cluster)["env"].rows == 300 and len(posted(cluster)) == 1


def test_a_paused_shard_is_no_bottleneck(cluster):
    with build(cluster, base_urls="http://127.0.0.1:1/v1", max_in_flight=1) as gym:
        with gym.paused():
            futures = [gym.submit(row) for row in numbered(4)]
            cluster.advance(5)
            (job,) = jobs_of(cluster)
        assert [kinds(future.result().outcomes) for future in futures] == [["ok"]] * 4
        (env,) = job.parts
        assert env.wait_seconds > 1 and (env.replicas[0].state, job.bottleneck) == ("paused", None)
        assert parts_of(cluster)["env"].replicas[0].state == "ready"

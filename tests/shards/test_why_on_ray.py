"""Finding out why a row failed, in real workers: its id in the logs, and what its timeout says."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardgym as sg
from tests.envs import by_index, config
from tests.shards.gateway.models import ModelServer
from tests.support import eventually, live_groups
from tests.waiting import line_of, log_of

SECRET = "token-of-the-service"
TIMEOUT = 0.5
BOTH = ("Blocking", "Awaiting")


@pytest.fixture(scope="module")
def model():
    with ModelServer() as model:
        yield model


@pytest.fixture(scope="module")
def ray_cluster(shared_cluster, model):
    keys = {
        "backend": "python",
        "judges": {"grader": {"base_urls": [model.url]}},
        "runtime_env": {"env_vars": {"SERVICE_TOKEN": SECRET}},
    }
    shards = [{"name": kind, "entrypoint": f"tests.waiting:{kind}", **keys} for kind in BOTH]
    with sg.build_sharded_gym_actors(config(*shards), base_urls=[model.url]) as gym:
        yield gym
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def gym(ray_cluster):
    return ray_cluster


def logged(gym, outcome, words, name="failures.log"):
    (folder,) = (status.log_dir for status in gym.status() if status.shard == outcome.shard)
    return eventually(lambda: words in (found := log_of(folder, outcome.id, name)) and found)


def run(gym, route, *ways, timeout=TIMEOUT):
    """A worker gets only a moment to say where it is, and may get no CPU in it."""
    for _ in range(3):
        outcomes = by_index(gym.run_rollouts([{"way": way} for way in ways], route=route, timeout=timeout))
        if not any("too busy" in str(outcome.failure) for outcome in outcomes):
            break
    return outcomes


def on_both(work):
    with ThreadPoolExecutor() as threads:
        list(threads.map(work, BOTH))


def assert_stood_at(gym, outcome, way):
    failure = outcome.failure
    assert failure.kind == "timeout" and f"at {line_of(way)}" in failure.message, failure
    assert line_of(way).replace(":", '", line ').removesuffix(" in ") in failure.traceback
    assert "shardgym/shards" not in failure.traceback.splitlines()[1]
    assert "Stack at the timeout" in logged(gym, outcome, line_of(way))


def test_only_rows_that_fail_are_logged_and_what_any_row_prints_has_its_id(gym):
    for route in BOTH:
        talked, raised, masked = run(gym, route, "talk", "raise", "mask", timeout=30)
        entry = logged(gym, raised, "in block")
        assert "error after" in entry and r"ValueError: \x1b[31mbad, with ***" in entry
        assert "InvalidReward" in logged(gym, masked, "masked")
        assert talked.id not in logged(gym, masked, "masked") and raised.id in str(raised.failure)
        printed = logged(gym, talked, "a record", "worker.log").splitlines()
        assert printed == [f"[{talked.id}] {text}" for text in ("one line", "and another", "a record")]
        assert not any(
            log_of(status.log_dir, talked.id) or log_of(status.log_dir, SECRET) for status in gym.status()
        )
    logged(gym, *run(gym, "Awaiting", {"thread": "talk"}, timeout=30), "a record", "worker.log")


def test_a_thread_that_holds_the_gil_is_found(gym):
    (held,) = run(gym, "Awaiting", {"thread": "busy in C"})
    assert_stood_at(gym, held, "busy in C")
    assert "The whole worker was held up" in held.failure.message


def test_a_row_that_blocks_its_worker_says_at_which_line(gym):
    def work(route):
        for way in ("spin", "sleep", "C", "C with the GIL"):
            assert_stood_at(gym, *run(gym, route, way), way)
        assert_stood_at(gym, *gym.verify([{}], ["sleep"], route=route, timeout=TIMEOUT), "sleep")

    on_both(work)


def test_a_row_that_awaits_says_at_which_line(gym):
    ways = ["await", "gather", "generator"]
    outcomes = run(gym, "Awaiting", *ways, {"thread": "sleep"}, {"thread": "C"})
    for outcome, way in zip(outcomes, [*ways, "sleep", "C"], strict=True):
        assert_stood_at(gym, outcome, way)


def test_a_row_that_waits_for_a_model_names_it(gym, model):
    request = rf"\d\.\d s for the {{}}, at POST {re.escape(model.url)}/stream\."
    (alone,) = run(gym, "Blocking", "policy")
    assert re.search(f"It had waited {request.format('policy')}", alone.failure.message)
    (beside,) = run(gym, "Awaiting", {"thread": "grader"})
    assert re.search(f"may be its own had waited {request.format('judge grader')}", beside.failure.message)
    with gym.episode({}, route="Blocking", timeout=TIMEOUT) as episode:
        assert episode.reset().ok
        assert re.search(request.format("policy"), episode.step("policy").failure.message)
    model.abort()


def test_a_call_of_an_episode_says_at_which_line(gym):
    def work(route):
        for action, way in [
            ("spin", "spin"),
            *[("gather", "gather"), ({"thread": "C"}, "C")] * (route == "Awaiting"),
        ]:
            with gym.episode({}, route=route, timeout=TIMEOUT) as episode:
                assert episode.reset().ok
                logged(gym, episode.step("talk"), "a record", "worker.log")
                logged(gym, episode.step("raise"), "ValueError")
                assert_stood_at(gym, late := episode.step(action), way)
                assert late.id in episode.step("talk").failure.message

    on_both(work)


def test_a_crash_is_logged_for_each_row_and_call_that_was_running(gym, model):
    """It comes last, as it costs a restart."""
    with gym.episode({}, route="Awaiting") as episode, ThreadPoolExecutor() as threads:
        assert episode.reset().ok
        before = model.streams
        stepping = threads.submit(episode.step, {"thread": "policy"})
        eventually(lambda: model.streams > before)
        neighbour, culprit = run(gym, "Awaiting", "await", "exit", timeout=30)
        assert "Its code was running" in logged(gym, culprit, "exited with code 7")
        for outcome in (neighbour, stepping.result()):
            assert "Its code" not in logged(gym, outcome, "crashed: The worker process exited with code 7")
    model.abort()

"""What an episode, or `verify`, refuses to send to a resources server. Its servers here are stand-ins."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from shardgym.backends.base import RowFailedError
from shardgym.backends.nemo_gym.episode import GymEpisode
from shardgym.backends.nemo_gym.nulls import Nulls
from shardgym.backends.nemo_gym.patches import OFFER_PATH, SESSION_PATH
from shardgym.backends.nemo_gym.resources import ResourcesServer

ROW = {"responses_create_params": {"input": []}}


class Served:
    """The stack and the client of one server, which has `answer` for every request."""

    def __init__(self, implementation="own", num_workers=1, **offer):
        self.offer = {"paths": ["/verify"], "mode": "unknown", "reads": True, **offer}
        self.offer = dict.fromkeys(("is_gymnasium", "closes", "freed"), False) | self.offer
        self.urls, self.children, self.paths = {"own": ""}, {}, []
        self.answer = lambda: {"reward": 1.0}
        self.revive()
        server = SimpleNamespace(name="own", implementation=implementation, num_workers=num_workers)
        self.server = ResourcesServer(
            server, self, self, lambda: 1, contextlib.nullcontext, Nulls(pytest.fail)
        )

    def revive(self):
        self.children["own"] = SimpleNamespace(poll=lambda: None)
        return {"reward": 0.0}

    async def post(self, server, url, body, number, cookies):
        if url == OFFER_PATH:
            return self.offer
        cookies["session"] = "session=1"
        if url == SESSION_PATH:
            return {}
        self.paths.append(url)
        self.body = body
        return self.answer()

    def episode(self, cohort=1, reset=True):
        route = SimpleNamespace(cohort=cohort, parses_reasoning=False)
        episode = GymEpisode(self.server, route, ROW, ROW.copy)
        if reset:
            asyncio.run(episode.reset())
        return episode


def failure_of(call):
    with pytest.raises(RowFailedError) as caught:
        asyncio.run(call)
    return caught.value.failure


def test_nothing_of_an_old_episode_reaches_a_revived_server():
    served = Served(closes=True)
    episode = served.episode()
    served.revive()
    calls = episode.call("tool", (), {}), episode.step({}), episode.verify("Done."), episode.reset()
    assert [failure_of(call).kind for call in calls] == ["crashed"] * 4
    asyncio.run(episode.close())
    assert served.paths == ["/seed_session"]


def test_a_reward_from_a_server_that_was_revived_during_the_request_is_no_reward():
    served = Served()
    episode = served.episode()
    served.answer = served.revive
    assert failure_of(episode.verify("Done.")).kind == "crashed"


def test_state_in_one_of_several_workers_is_refused():
    assert (
        "Set its num_workers to 1" in failure_of(Served(num_workers=2).episode(reset=False).reset()).message
    )
    assert asyncio.run(Served(num_workers=2, reads=False).episode().verify("Done.")) == {"reward": 1.0}


def test_a_verifier_that_one_completion_cannot_satisfy_is_not_asked():
    assert "group_size=4" in failure_of(Served().episode(cohort=4).verify("Done.")).message
    assert "`solutions`" in failure_of(Served("scicode").episode().verify("Done.")).message


@pytest.mark.parametrize("answer", [{}, {"reward": "1"}, "1"])
def test_an_answer_with_no_number_is_a_failure(answer):
    served = Served()
    episode = served.episode()
    served.answer = lambda: answer
    failure = failure_of(episode.verify("Done."))
    assert (failure.type_name, failure.result) == ("InvalidReward", answer)


def test_a_servers_own_word_on_its_state_holds():
    assert asyncio.run(Served(mode="stateless").server.require_stateless(1)) is None
    refusing = Served(mode="unsupported", reads=False)
    assert "Use an episode" in failure_of(refusing.server.require_stateless(1)).message


def test_a_process_that_a_session_holds_is_ended_once():
    served = Served(paths=["/end_session"])
    episode = served.episode()
    for _ in range(2):
        asyncio.run(episode.close())
    assert served.paths == ["/seed_session", "/end_session"]


@pytest.mark.parametrize(
    ("seeded", "body"), [({"env_id": "7", "obs": []}, {"env_id": "7"}), ({"obs": []}, {})]
)
def test_a_server_with_its_own_close_is_told_which_env_to_close(seeded, body):
    served = Served(paths=["/close"])
    served.answer = lambda: seeded
    asyncio.run(served.episode().close())
    assert (served.paths, served.body) == (["/seed_session", "/close"], body)

"""`EpisodeLoop` with verl's own config, token builder and parsers, on a fake cluster."""

import asyncio
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from verl.experimental.agent_loop.agent_loop import DictConfigWrap

import shardgym as sg
from shardgym.integrations.verl import EpisodeLoop, MaskedSampleError, compute_score, episode_loop, records
from shardgym.integrations.verl.sharing import Shared
from shardgym.outcome import FAILURE_KINDS
from tests.trainers.support import SMALL_MODEL
from tests.trainers.verl_job import ScriptedPolicy, composed

EVERY_KIND = dict.fromkeys(FAILURE_KINDS, -1)


class Echo:
    def reset(self, row):
        return row["observation"], {}

    def step(self, action):
        return None, 1.0, True, False, {}


class Mail:
    def reset(self, row):
        self.sent = None
        return None, {}

    def send(self, zip):
        self.sent = zip

    def verify(self, row, completion):
        return float(self.sent == "94110")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL_MODEL)


@pytest.fixture
def played(cluster, tokenizer, monkeypatch):
    def played(env, row, turns, *overrides, **keys):
        async def exchange(facts):
            return {"shardgym": ("acc",)}

        async def run():
            config = composed(*overrides)
            policy = ScriptedPolicy(tokenizer, {"": [turns]})
            given = DictConfigWrap(config), policy, tokenizer, None, None, DictConfigWrap(config.data)
            [record] = records([{"prompt": "6 times 7?", **row}])
            loop = EpisodeLoop(*given, recipe="unread.yaml", **keys)
            return await loop.run({}, raw_prompt=record["prompt"], extra_info=record["extra_info"])

        shard = {"name": "env", "backend": "python", "entrypoint": f"{__name__}:{env}"}
        with sg.build_sharded_gym_actors({"shards": [shard]}, cluster=cluster) as gym:
            shared = SimpleNamespace(run=lambda work, may_repeat: work(gym), exchange=exchange)
            monkeypatch.setattr(Shared, "of", lambda settings, start: shared)
            monkeypatch.setattr(episode_loop._Entry, "_by_digest", {})
            return asyncio.run(run())

    return played


def test_an_env_that_gives_the_prompt_back_does_not_double_it(played, tokenizer):
    messages = [{"role": "user", "content": "6 times 7?"}, {"role": "user", "content": "Be brief."}]
    prompt = tokenizer.decode(played("Echo", {"observation": messages}, ["42"]).prompt_ids)
    assert (prompt.count("6 times 7?"), prompt.count("Be brief.")) == (1, 1)


def test_a_prompt_that_its_observation_makes_too_long_is_masked_and_not_cut(played):
    with pytest.raises(MaskedSampleError, match=r"has 6\d\d tokens.*max_prompt_length, which is 512"):
        played("Echo", {"observation": " far" * 600}, ["42"], on_failure=EVERY_KIND)


def test_a_failure_before_the_first_turn_is_scored_only_where_verl_cannot_drop_it(played):
    with pytest.raises(MaskedSampleError, match="KeyError"):
        played("Echo", {}, ["42"], on_failure=EVERY_KIND)
    output = played("Echo", {}, ["42"], "trainer.use_v1=false", on_failure=EVERY_KIND)
    assert (output.reward_score, output.response_mask) == (-1, [0])


def test_a_play_that_the_env_lacks_is_never_scored(played):
    with pytest.raises(MaskedSampleError, match="Mail has no step"):
        played("Mail", {}, ["42"], play="steps", on_failure=EVERY_KIND)


def test_an_optional_text_stays_text(played):
    parameters = {"properties": {"zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    call = "<tool_call><function=send><parameter=zip>94110</parameter></function></tool_call>"
    row = {"tools": [{"name": "send", "parameters": parameters}]}
    output = played("Mail", row, [call, "Sent."], "actor_rollout_ref.rollout.multi_turn.format=qwen3_coder")
    assert output.reward_score == 1


def test_verls_mode_is_seen_through_a_function_that_calls_ours_in_a_task():
    class Manager:
        def __init__(self):
            self.config = composed("trainer.use_v1=false")

        async def run_single(self):
            await asyncio.gather(compute_score("source", "text", "truth"))

    with pytest.raises(sg.ShardConfigError, match="Set trainer.use_v1=true"):
        asyncio.run(Manager().run_single())

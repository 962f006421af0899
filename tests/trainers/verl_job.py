"""verl's own trainer, actors and queue on CPUs, with a scripted policy and no weights."""

import shlex
from pathlib import Path

import datasets
import hydra
import ray
import transfer_queue as tq
import verl
from omegaconf import OmegaConf
from verl.experimental.agent_loop import agent_loop
from verl.experimental.reward_loop import RewardLoopManager
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, PPOTrainerSync
from verl.workers.rollout.replica import TokenOutput

from shardgym.integrations.verl import notes
from tests.docs.snippets import SNIPPETS
from tests.support import eventually

GROUP = 4


def overrides_in(snippet):
    command = shlex.split(SNIPPETS[snippet].text.replace("\\\n", " "))
    assert command[:3] == ["python", "-m", "verl.trainer.main_ppo"]
    return command[3:]


def composed(*overrides):
    folder = Path(verl.__file__).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", list(overrides))


def spelled(tokenizer, text):
    """A token for each character, which tokenizing the text again would not give."""
    ids = [token for letter in text for token in tokenizer.encode(letter, add_special_tokens=False)]
    return [*ids, tokenizer.eos_token_id]


def logprob(token):
    return -(1 + token % 7) / 8


class ScriptedPolicy:
    """`scripts` has, for a text in the prompt, the turns of each sample. A lone text is one turn."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer = tokenizer
        self.scripts = {cue: list(samples) for cue, samples in scripts.items()}
        self.turns = {}
        self.prompts = []

    async def generate(self, request_id, *, prompt_ids, sampling_params, **of_other_loops):
        self.prompts.append(prompt_ids)
        if request_id not in self.turns:
            prompt = self.tokenizer.decode(prompt_ids)
            script = next(samples for cue, samples in self.scripts.items() if cue in prompt).pop(0)
            self.turns[request_id] = enumerate([script] if isinstance(script, str) else script)
        version, text = next(self.turns[request_id])
        ids = spelled(self.tokenizer, text)[: sampling_params.get("max_tokens")]
        return TokenOutput(
            token_ids=ids,
            log_probs=list(map(logprob, ids)),
            stop_reason="aborted" if text == "abort" else "completed",
            extra_fields={"min_global_steps": version, "max_global_steps": version},
        )


def _configure_reward_actor(actor, config):
    actor.config = config
    notes._SHOWN_SECONDS = 1  # The trainer polls faster here.
    actor._init_reward_fn()
    actor.reward_manager.loop = actor.loop  # This call is not on that loop, as the constructor was.


def _configure_agent_actor(actor, config, scripts):
    actor.config, actor.llm_client = config, ScriptedPolicy(actor.tokenizer, scripts)
    if path := config.actor_rollout_ref.rollout.agent.agent_loop_config_path:
        agent_loop._agent_loop_registry.update({entry.name: entry for entry in OmegaConf.load(path)})


class Job:
    """verl's actors take long to import it, so they start once, and each test gives them its config."""

    def __init__(self, model, folder):
        self.folder = folder
        self._base = [
            f"actor_rollout_ref.model.path={model}",
            "actor_rollout_ref.rollout.name=vllm",
            f"actor_rollout_ref.rollout.n={GROUP}",
            "actor_rollout_ref.rollout.agent.num_workers=1",
            "algorithm.adv_estimator=grpo",
            "algorithm.norm_adv_by_std_in_grpo=false",
            "algorithm.rollout_correction.bypass_mode=true",  # No model computes log-probabilities.
            "data.dataloader_num_workers=0",
            "data.filter_overlong_prompts=false",
            "data.shuffle=false",
            f"data.train_files={folder}/train.parquet",
            f"data.val_files={folder}/train.parquet",
            "reward.num_workers=2",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        ]
        config = self.compose()
        self.rewards = RewardLoopManager(config)
        self.agents = AgentLoopManagerTQ.create(
            config=config, llm_client=None, reward_loop_worker_handles=self.rewards.reward_loop_worker_handles
        )
        tq.init(config.transfer_queue)  # Last, as it waits: the others import verl meanwhile.
        self.actors = [*self.rewards.reward_loop_workers, *self.agents.agent_loop_workers]
        self.trainer = self.tokenizer = None

    def compose(self, *overrides):
        return composed(*self._base, *overrides)

    def configure(self, overrides, scripts, records=None, prompts=None):
        """With no `records`, the data set is the file that is there."""
        if records is not None:
            datasets.Dataset.from_list(records).to_parquet(self.folder / "train.parquet")
        config = self.compose(f"data.train_batch_size={prompts or len(scripts)}", *overrides)
        *reward_actors, agent_actor = self.actors
        calls = [actor.__ray_call__.remote(_configure_reward_actor, config) for actor in reward_actors]
        calls.append(agent_actor.__ray_call__.remote(_configure_agent_actor, config, scripts))
        trainer = self.trainer = PPOTrainerSync(config)
        trainer._init_tokenizer()
        trainer._init_dataloader()
        trainer.agent_loop_manager, trainer.reward_loop_manager = self.agents, self.rewards
        trainer.global_steps, trainer.replay_buffer.poll_interval = 1, 0.05
        self.tokenizer = trainer.tokenizer
        ray.get(calls, timeout=200)

    def step(self):
        """A training step up to its advantages: the samples by their text, and the metrics."""
        self.trainer.prepare_step()
        size = self.trainer.config.data.train_batch_size
        batch, metrics = self.trainer.replay_buffer.sample(1, "train", size)
        tags = dict(zip(batch.keys, batch.tags, strict=True))
        batch = self.trainer._compute_advantage(batch, {})
        data = tq.kv_batch_get(keys=batch.keys, partition_id="train")
        tq.kv_clear(keys=batch.keys, partition_id="train")
        samples = {}
        for index, key in enumerate(batch.keys):
            fields = ("prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores", "advantages")
            sample = {field: data[field][index].tolist() for field in fields}
            own = [
                token for token, bit in zip(sample["responses"], sample["response_mask"], strict=True) if bit
            ]
            samples[self.tokenizer.decode(own, skip_special_tokens=True)] = sample | {
                "reward": sum(sample["rm_scores"]),
                "advantage": sample["advantages"][0],
                "extra": list(data["extra_fields"])[index]["reward_extra_info"],
                "tag": tags[key],
            }
        return samples, metrics

    def prompts_seen(self):
        return ray.get(
            self.actors[-1].__ray_call__.remote(lambda actor: actor.llm_client.prompts), timeout=60
        )

    def clear_queue(self):
        def tags():
            return [tag for partition in tq.kv_list().values() for tag in partition.values()]

        eventually(lambda: not any(tag.get("status") in ("pending", "running") for tag in tags()))
        for partition, keys in tq.kv_list().items():
            if keys:
                tq.kv_clear(keys=list(keys), partition_id=partition)

    def end(self):
        for actor in self.actors:
            ray.kill(actor)
        tq.close()

"""Models so small that real TRL trains them in seconds."""

import asyncio
from pathlib import Path

import torch
import trl
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from tests.gym_support import ScriptedPolicy

BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
TOOLS_TEMPLATE = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
PAD, END = "<|pad|>", "<|im_end|>"


def quiz_rows():
    """`a?` wants `A`."""
    return [
        {
            "responses_create_params": {"input": [{"role": "user", "content": f"{letter.lower()}?"}]},
            "options": [{each: each} for each in "ABCD"],
            "expected_answer": letter,
            "template_metadata": {"output_regex": "([A-D])"},
            "task_source": "mcqa",
        }
        for letter in "ABCD"
    ]


def character_tokenizer():
    vocabulary = {token: number for number, token in enumerate([PAD, END, *"ABCDabcd?"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Fuse()
    return _wrapped(tokenizer, BARE_TEMPLATE)


def tokenizer_for(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=[PAD, END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    return _wrapped(tokenizer, TOOLS_TEMPLATE)


def _wrapped(tokenizer, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, eos_token=END, padding_side="left", chat_template=template
    )


def random_model(tokenizer):
    set_seed(0)
    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    return LlamaForCausalLM(config)


def teach(model, tokenizer, examples, steps):
    """Supervised steps on pairs of a prompt and what follows it, as text."""
    pairs = [[tokenizer.encode(text) for text in pair] for pair in examples]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        for prompt, rest in pairs:
            labels = torch.tensor([[-100] * len(prompt) + rest])
            model(torch.tensor([prompt + rest]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def config(folder, **keys):
    defaults = {
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 1,
        "learning_rate": 2e-3,
        "lr_scheduler_type": "constant",
        "max_steps": 1,
    }
    quiet = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    on_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    return GRPOConfig(str(folder), **quiet, **on_cpu, **defaults | keys)


class Watched(GRPOTrainer):
    """Keeps each batch as it was scored."""

    batches = ()

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.batches = (*self.batches, {key: value.clone() for key, value in batch.items()})
        return batch

    def logged(self, name):
        return [entry[name] for entry in self.state.log_history if name in entry]


class LivePolicy(ScriptedPolicy):
    """Serves one token from the model that is being trained, as a vLLM with its weights would."""

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer, self.bodies = model, tokenizer, []

    async def _complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        if "[[hang]]" in str(body["messages"]):
            await asyncio.Event().wait()
        prompt = self.tokenizer.encode(body["messages"][-1]["content"])
        with torch.no_grad():
            logprobs = (self.model(torch.tensor([prompt])).logits[0, -1] / body["temperature"]).log_softmax(
                -1
            )
        token = torch.multinomial(logprobs.exp(), 1).item()
        message = {
            "role": "assistant",
            "content": self.tokenizer.decode([token]),
            "prompt_token_ids": prompt,
            "generation_token_ids": [token],
            "generation_log_probs": [logprobs[token].item()],
        }
        answer = {"id": "live", "object": "chat.completion", "created": 0, "model": body["model"]}
        return web.json_response(
            {**answer, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        )

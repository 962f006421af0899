"""One of several processes of a TRL job. Each writes what it saw into the folder that it is given."""

import json
import os
import sys
from pathlib import Path

import ray  # noqa: F401  Ray reads some settings now, before it is told which cluster to join.

import shardgym as sg
from shardgym.integrations import trl
from tests.support import family
from tests.trainers.trl_support import Watched, character_tokenizer, config, random_model


def shards(entrypoint):
    return {"shards": [{"name": "sleeper", "backend": "python", "entrypoint": entrypoint}]}


folder = Path(sys.argv[1])
seen = {}
args = config(folder, per_device_train_batch_size=2, num_generations=2, shuffle_dataset=False)
try:
    with trl.shared(sg.build_sharded_gym_actors, shards("no colon")):
        pass
except sg.ShardGymError as error:
    seen["error"] = repr(error)

with trl.shared(sg.build_sharded_gym_actors, shards("tests.trainers.trl_envs:Sleeper")) as gym:
    tokenizer = character_tokenizer()
    rows = trl.dataset([{"prompt": "a?", "number": number} for number in (3, 5)])
    trainer = Watched(
        random_model(tokenizer), trl.reward_funcs(gym, timeout=1), args, rows, processing_class=tokenizer
    )
    trainer.train()
    seen |= {name: trainer.logged(name) for name in ("reward", "shardgym/failures/timeout")}
    seen |= {"replica": gym.status()[0].pid, "processes": family(os.getpid())}
(folder / f"{args.process_index}.json").write_text(json.dumps(seen))

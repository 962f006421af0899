"""TRL teaches a small real model to add, on a CPU, with rewards from NeMo Gym. A replica is killed on the way."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each run.

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import shardgym as sg
from shardgym.integrations import trl


def sums() -> list[dict]:
    """Rows for Gym's `string_match`. `prompt` is plain text, quicker to train on than `trl.dataset`'s chat."""
    return [
        {
            "prompt": f"{a}+{b}=",
            "responses_create_params": {"input": [{"role": "user", "content": f"{a}+{b}="}]},
            "expected_answer": str(a + b),
            "extraction_mode": "full_response",
        }
        for a in range(5)
        for b in range(5)
    ]


class Show(TrainerCallback):
    """Prints each step, and kills a replica after one of them."""

    def __init__(self, gym: sg.ShardSet, kill_after: int) -> None:
        self.gym, self.kill_after = gym, kill_after
        self.rewards: list[float] = []
        self.masked = 0

    def on_log(self, args, state, control, logs, **others) -> None:
        if "reward" not in logs:
            return
        self.rewards.append(logs["reward"])
        self.masked += round(logs["shardgym/failures"] * args.generation_batch_size)
        replicas = self.gym.status()
        states = ", ".join(replica.state for replica in replicas)
        print(
            f"step {state.global_step:3}  reward {logs['reward']:.2f} {'█' * round(30 * logs['reward']):30} {states}"
        )
        if state.global_step == self.kill_after:
            print(f"Killing {replicas[0].shard}/{replicas[0].replica} with SIGKILL.")
            os.kill(replicas[0].pid, signal.SIGKILL)


def draw(show: Show, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((6.4, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(show.rewards) + 1), show.rewards, marker=".")
    axes.axvline(show.kill_after + 0.5, color="firebrick", linestyle="--", label="a replica is killed")
    axes.set(xlabel="Step", ylabel="Mean reward", ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--server-venv", default="current", help="a venv that has NeMo Gym, if this one lacks it"
    )
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="an .svg or .png file for the reward curve")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more")

    began = time.monotonic()
    cfg = {**sg.load_config(Path(__file__).with_name("shards.yaml")), "server_venv": args.server_venv}
    with tempfile.TemporaryDirectory() as folder, sg.build_sharded_gym_actors(cfg) as gym:
        settings = GRPOConfig(
            folder,
            max_steps=args.steps,
            seed=args.seed,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        show = Show(gym, kill_after=args.steps // 2)
        trainer = GRPOTrainer(
            args.model,
            trl.reward_funcs(gym),
            settings,
            train_dataset=Dataset.from_list(sums()),
            callbacks=[show],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        # A short run may end before the replica is back.
        while any(replica.state == "restarting" for replica in gym.status()):
            time.sleep(0.2)
        restarts = sum(replica.restarts for replica in gym.status())

    part = max(args.steps // 5, 1)
    print(
        f"Reward {statistics.mean(show.rewards[:part]):.2f} in the first {part} steps, and "
        f"{statistics.mean(show.rewards[-part:]):.2f} in the last. Restarts: {restarts}. "
        f"Masked samples: {show.masked}. Time: {time.monotonic() - began:.0f} s."
    )
    if args.chart:
        draw(show, args.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())

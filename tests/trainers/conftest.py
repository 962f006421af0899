"""Tests with the real trainers. `make test-trainers` runs them, in a venv of their own."""

import os

# The model hub's client would otherwise report on its use, and W&B would upload.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", TOKENIZERS_PARALLELISM="false")

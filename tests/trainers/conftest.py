"""Tests with the real trainers. `make test-trainers` runs them, in a venv of their own."""

import os

# TRL and `datasets` would otherwise report on their use, and W&B would upload.
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    TOKENIZERS_PARALLELISM="false",
)

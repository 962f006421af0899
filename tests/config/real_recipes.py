"""NeMo RL's own recipes, which are not part of this repository."""

import os
from pathlib import Path

import pytest

from tests.support import ROOT

RECIPES = Path(os.environ.get("SHARDGYM_TEST_RECIPES", ROOT.parent / "shared" / "recipes"))
MOPD = RECIPES / "examples/nemo_gym/nemotron-3-ultra/mopd.yaml"

needs_real_recipes = pytest.mark.skipif(
    not MOPD.exists(),
    reason="set SHARDGYM_TEST_RECIPES to a folder with NeMo RL's examples/ and expected.json",
)

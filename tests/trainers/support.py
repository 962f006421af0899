import json

from tests.gym_support import gym_config
from tests.support import ROOT, need

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(server):
    """The first of the rows that NeMo Gym ships for a server, with no route."""
    [path] = ROOT.glob(f".venv-test/lib/*/site-packages/resources_servers/{server}/data/example.jsonl")
    return json.loads(path.read_text().splitlines()[0])


def gym_from_test_venv(*shards, **keys):
    """A config whose NeMo Gym servers run on the newer Python of `.venv-test`."""
    venv = ROOT / ".venv-test"
    need(any(venv.glob("lib/python3.13/site-packages/nemo_gym")), "no venv has NeMo Gym")
    return gym_config(*shards, server_venv=str(venv), **keys)

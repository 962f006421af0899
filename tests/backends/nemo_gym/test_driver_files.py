"""The driver's files, as a node finds them that lacks its folder. `tests/hosts` has real such nodes."""

import shutil
from types import SimpleNamespace

import pytest

from shardgym.backends.nemo_gym.driver_files import read_driver_files

FOLDER = "resources_servers/quiz"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(*config_paths):
        monkeypatch.chdir(tmp_path / "driver")
        files = read_driver_files(SimpleNamespace(config_paths=config_paths))
        assert not files.unseen_configs()
        shutil.rmtree(tmp_path / "driver")
        return files

    return read


def test_nested_circular_and_broken_configs_travel(read, write):
    texts = {"a.yaml": b"config_paths: [b.yaml, absent.yaml]", "b.yaml": b"config_paths: [a.yaml, c.yaml]"}
    texts["c.yaml"] = b"config_paths: ["
    for name, text in texts.items():
        write(f"driver/{name}", text)
    assert read("a.yaml").unseen_configs() == texts


@pytest.mark.parametrize(
    ("on_node", "words"),
    [
        ({"app.py": "same"}, None),
        ({"app.py": "same", "grading.py": "built in"}, "grading.py differs"),
        ({}, "which this node does not see. Put"),
    ],
)
def test_a_server_runs_only_from_the_code_that_the_driver_has(read, write, tmp_path, on_node, words):
    write(f"driver/{FOLDER}/app.py", "same")
    write(f"driver/{FOLDER}/grading.py", "edited")
    for name, text in on_node.items():
        write(f"node/{name}", text)
    folder = str(tmp_path / "node") if on_node else None
    server = SimpleNamespace(
        name="quiz", type="resources_servers", implementation="quiz", entrypoint="app.py", folder=folder
    )
    assert [words in problem for problem in read().problems([server])] == [True] * bool(words)

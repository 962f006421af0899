import importlib.util
import pickle
import site
import sys

import pytest

import shardgym as sg
from shardgym import shipping
from tests.envs import config, shard
from tests.support import python


class Counted:
    picklings = 0

    def __reduce__(self):
        Counted.picklings += 1
        return Counted, ()


@pytest.mark.parametrize("text", ["__main__", 'if __name__ == "__main__":', b"\x8c\x08__main__\x94\x93"])
def test_a_row_that_only_mentions_main_is_pickled_once(text, monkeypatch):
    monkeypatch.setattr(Counted, "picklings", 0)
    assert pickle.loads(shipping.dumps({"x": Counted(), "code": text}))["code"] == text
    assert Counted.picklings == 1


def test_classes_and_functions_of_main_travel_whole(tmp_path):
    script = "import sys; from shardgym.shipping import dumps\nclass Point: x = 1\ndef two(): return 2\n"
    python("-c", script + "open(sys.argv[1], 'wb').write(dumps([Point(), two]))", tmp_path / "row")
    point, two = pickle.loads((tmp_path / "row").read_bytes())
    assert (point.x, two()) == (1, 2)


def test_one_row_leaves_no_trace_in_the_next():
    class Nested:
        def __reduce__(self):
            return pickle.loads, (shipping.dumps(["inner"]),)

    shared = ["shared"]
    for row in ([shared, shared], [shared], bytes(100_000), [shared]):
        assert pickle.loads(shipping.dumps(row)) == row
    assert pickle.loads(shipping.dumps(["outer", Nested(), "outer"])) == ["outer", ["inner"], "outer"]


def test_a_type_variable_of_main_travels_whole(tmp_path):
    script = "import sys, typing; from shardgym.shipping import dumps\nT = typing.TypeVar('T')\n"
    python("-c", script + "open(sys.argv[1], 'wb').write(dumps(T))", tmp_path / "row")
    assert pickle.loads((tmp_path / "row").read_bytes()).__name__ == "T"


def test_a_pool_starts_in_a_deleted_working_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with sg.WorkerPool.local(abs, 1) as pool:
        assert pool.map([-1])[0].value == 1


def test_only_the_interpreters_own_packages_are_left_out(tmp_path, monkeypatch):
    ours = [str(tmp_path / name) for name in ("team-packages", "site-packages")]
    monkeypatch.setattr(sys, "path", [*ours, *sys.path])
    imports = shipping.Imports.of_this_process(with_installed=False)
    assert imports.paths[:2] == tuple(ours) and not {*site.getsitepackages()} & {*imports.paths}
    assert "tests" in imports.files and not {"pytest", "json"} & imports.files.keys()


REWARD = """
import threading
LOCK = threading.Lock()  # So that nothing here can travel by value.

def postprocess(row, result): return LOCK and result + 1

class Env:
    def run(self, row): return LOCK and row * 2
"""


def load_by_path(name, file, monkeypatch):
    file.parent.mkdir()
    file.write_text(REWARD)
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def namesake(tmp_path, monkeypatch):
    """A file in the working directory that has the name of a module, and other code."""
    (tmp_path / "reward.py").write_text(REWARD.replace("+ 1", "- 1").replace("* 2", "* 0"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_another_file_of_the_same_name_is_never_run_instead(namesake, tmp_path, monkeypatch):
    module = load_by_path("reward", tmp_path / "v2" / "reward.py", monkeypatch)
    for target in (module.Env, lambda row: module.Env().run(row)):
        with sg.WorkerPool.local(target, 1) as pool:
            assert pool.map([3])[0].value == 6
    (tmp_path / "v2" / "reward.py").unlink()
    with pytest.raises(sg.WorkerStartError, match="here that name means another file"):
        sg.WorkerPool.local(module.Env, 1)


@pytest.mark.parametrize("how", ["loaded by path", "in team-packages", "beside a namesake"])
def test_shards_and_pools_find_the_code_that_the_trainer_found(
    ray_cluster, tmp_path, monkeypatch, request, how
):
    name = "custom_module" if how == "loaded by path" else "reward"
    module = load_by_path(name, tmp_path / "team-packages" / "reward.py", monkeypatch)
    if how == "in team-packages":
        monkeypatch.syspath_prepend(tmp_path / "team-packages")
    elif how == "beside a namesake":
        request.getfixturevalue("namesake")
    cfg = config(shard(entrypoint=module.Env if how == "beside a namesake" else f"{name}:Env"))
    with sg.build_sharded_gym_actors(cfg, postprocess=module.postprocess) as gym:
        assert next(gym.run_rollouts([3])).value == 7
    with sg.WorkerPool(module.Env) as pool:
        assert pool.map([3])[0].value == 6

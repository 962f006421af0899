"""Which of the user's modules travel. `tests/hosts/test_drivers_folder.py` has them arrive."""

import sys

import pytest

from shardgym import own_modules
from tests.support import python


@pytest.fixture
def collect(write, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))

    def collect(root, files):
        for name, text in files.items():
            write(name, text)
        return set(own_modules.collect([root]))

    return collect


@pytest.mark.parametrize(
    "statement",
    [
        "import os, kit.inner.tool as tool",
        "from kit.inner.tool import *",
        "from kit.inner import (\n    other,  # a remark\n    tool,\n)",
        "from kit.inner import other, \\\n    tool",
        "def later():\n    from .inner import tool",
        "if True: from .inner.tool import x",
    ],
)
def test_each_form_of_import_is_followed_and_nothing_is_run(collect, statement):
    files = {
        "kit/__init__.py": "1 / 0",
        "kit/env.py": statement,
        "kit/inner/tool.py": "",
        "kit/unused.py": "",
    }
    assert collect("kit.env", files) == {"kit", "kit.env", "kit.inner", "kit.inner.tool"}


def test_what_is_installed_missing_or_too_large_stays_behind(collect):
    files = {
        "start.py": "import json, numpy.linalg, shardgym.rows, missing.module, large, circle\nfrom .. import above",
        "large.py": "#" * own_modules.MOST_SOURCE_BYTES,
        "circle.py": "import start",
    }
    assert collect("start", files) == {"start", "circle"}


def test_a_file_that_was_loaded_by_its_path_arrives_under_its_made_up_name(write, tmp_path):
    write("project/reward.py", "def score():\n    return 7")
    script = """
import importlib.util, shutil, subprocess, sys
from shardgym.shipping import dumps_code
spec = importlib.util.spec_from_file_location("made_up", "project/reward.py")
spec.loader.exec_module(sys.modules.setdefault("made_up", importlib.util.module_from_spec(spec)))
code = dumps_code(sys.modules["made_up"].score)
shutil.rmtree("project")
subprocess.run([sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"], input=code)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "7\n", done.stderr

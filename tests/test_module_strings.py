"""A rename misses a module that is named in a string, and only a real run would show it."""

import ast
import importlib
import pkgutil
import re

import pytest

import shardgym
from shardgym.checks import registry
from tests.support import HAS_GYM, ROOT, need

NAME = re.compile(r"shardgym(\.\w+)+(:\w+)?")


def named_in(path):
    """Whole strings, and those that an f-string builds on a constant of the same file."""
    tree = ast.parse(path.read_text())
    constants = {
        node.targets[0].id: node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)):
                yield text
            case ast.JoinedStr([ast.FormattedValue(ast.Name(name)), ast.Constant(rest)]):
                yield f"{constants.get(name)}{rest}"


FOUND = {text for path in (ROOT / "src").rglob("*.py") for text in named_in(path) if NAME.fullmatch(text)}


def test_the_search_finds_plain_and_built_names():
    assert {"shardgym.slurm.agent", "shardgym.backends.nemo_gym.in_head:serve"} <= FOUND


@pytest.mark.parametrize("name", sorted({*FOUND, *registry._OUR_PACKS}))
def test_a_module_that_a_string_names_imports(name):
    if "nemo_gym" in name:
        need(HAS_GYM, "NeMo Gym is not installed; it needs Python 3.13.14 or newer")
    assert pkgutil.resolve_name(name) if ":" in name else importlib.import_module(name)


@pytest.mark.parametrize("name", shardgym.__all__)
def test_a_public_name_loads(name):
    assert getattr(shardgym, name).__name__ == name

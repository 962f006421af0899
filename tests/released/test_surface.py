"""A program written against a release keeps working. `bfc5921/` was written by that commit: never edit it."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("bfc5921").joinpath("surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


def still_takes(old, new):
    """Whether each call that the `old` parameters took means the same to the `new` ones."""
    required = {name for name, _, default in old if default == "required"}
    new = [[name, kind, "required" if name in required else default] for name, kind, default in new]
    positional = [each for each in old if each[1].startswith("POSITIONAL")]
    added = [each for each in new if each not in old]
    return (
        new[: len(positional)] == positional
        and all(each in new for each in old)
        and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)
    )


def test_each_released_name_is_there_and_takes_what_it_took(today):
    names = today["names"]
    assert not RELEASED["names"].keys() - names.keys()
    changed = [
        name for name, old in RELEASED["names"].items() if old and not still_takes(old, names[name] or [])
    ]
    assert not changed


@pytest.mark.parametrize("section", ["flags", "keys"])
def test_each_released_flag_and_key_is_there(today, section):
    gone = {name: set(old) - set(today[section].get(name, ())) for name, old in RELEASED[section].items()}
    assert not any(gone.values()), gone


@pytest.mark.parametrize(
    ("new", "good"),
    [
        ([["rows", "POSITIONAL_OR_KEYWORD", "required"], ["retries", "KEYWORD_ONLY", "0"]], True),
        ([["rows", "POSITIONAL_OR_KEYWORD", "None"], ["retries", "KEYWORD_ONLY", "0"]], True),
        ([["rows", "POSITIONAL_OR_KEYWORD", "required"], ["retries", "KEYWORD_ONLY", "required"]], False),
        ([["items", "POSITIONAL_OR_KEYWORD", "required"], ["retries", "KEYWORD_ONLY", "0"]], False),
        ([["rows", "POSITIONAL_OR_KEYWORD", "required"], ["retries", "KEYWORD_ONLY", "1"]], False),
        ([["rows", "POSITIONAL_OR_KEYWORD", "required"]], False),
    ],
)
def test_a_renamed_or_lost_parameter_or_a_new_default_counts_as_a_break(new, good):
    old = [["rows", "POSITIONAL_OR_KEYWORD", "required"], ["retries", "KEYWORD_ONLY", "0"]]
    assert still_takes(old, [*new, ["priority", "KEYWORD_ONLY", "0"]]) is good
    assert not still_takes(old, [*new, ["priority", "KEYWORD_ONLY", "required"]])

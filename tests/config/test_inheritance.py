import json

import pytest

import shardgym as sg
from tests.config.real_recipes import RECIPES, needs_real_recipes


def test_later_parents_win_and_then_the_child(write):
    write("base/root.yaml", "a: root\nb: root\nc: root\nd: root")
    write("base/one.yaml", "defaults: root.yaml\nb: one\nc: one\nd: one")
    write("two.yaml", "c: two\nd: two")
    child = write("run/child.yaml", "defaults: [../base/one.yaml, ../two.yaml]\nd: child")
    assert sg.load_config(child) == {"a": "root", "b": "one", "c": "two", "d": "child"}


def test_mappings_merge_lists_replace_and_null_overwrites(write):
    write(
        "base.yaml", "s: {kept: 1, deep: {x: 1, y: 1}, items: [1, 2], gone: {x: 1}, was_null: null, open: 7}"
    )
    child = write(
        "child.yaml",
        "defaults: base.yaml\ns: {deep: {y: 2}, items: [3], gone: null, was_null: {x: 1}, open: '???'}",
    )
    assert sg.load_config(child)["s"] == {
        "kept": 1,
        "deep": {"x": 1, "y": 2},
        "items": [3],
        "gone": None,
        "was_null": {"x": 1},
        "open": 7,
    }


def test_override_replaces_a_whole_section(write):
    write("base.yaml", "env: {old: 1}\ndata: {old: 1}\nlogger: {_override_: true, old: 1}")
    child = write(
        "child.yaml",
        "defaults: base.yaml\nenv: {_override_: true, new: 2}\ndata: {_override_: false, new: 2}",
    )
    assert sg.load_config(child) == {"env": {"new": 2}, "data": {"old": 1, "new": 2}, "logger": {"old": 1}}


def test_a_parents_override_replaces_what_an_earlier_parent_gave(write):
    write("one.yaml", "env: {old: 1}")
    write("two.yaml", "env: {_override_: true, new: 2}")
    assert sg.load_config(write("child.yaml", "defaults: [one.yaml, two.yaml]")) == {"env": {"new": 2}}


def test_a_mapping_extends_the_section_that_its_parent_points_to(write):
    write("base.yaml", "policy: {size: 1, twice: '${mul:2,${policy.size}}'}\nteacher: ${policy}")
    child = write("child.yaml", "defaults: base.yaml\nteacher: {name: big}\npolicy: {size: 4}")
    assert sg.load_config(child)["teacher"] == {"size": 1, "twice": 8, "name": "big"}


def test_two_parents_may_share_a_grandparent(write):
    write("root.yaml", "a: 1")
    write("one.yaml", "defaults: root.yaml\nb: 2")
    write("two.yaml", "defaults: root.yaml\nc: 3")
    write("empty.yaml", "# Nothing yet.")
    child = write("child.yaml", "defaults: [one.yaml, two.yaml, empty.yaml]")
    assert sg.load_config(child) == {"a": 1, "b": 2, "c": 3}


def test_a_parents_path_may_come_from_a_variable(write, tmp_path, monkeypatch):
    write("site/base.yaml", "a: 1")
    monkeypatch.setenv("SITE", str(tmp_path / "site"))
    assert sg.load_config(write("child.yaml", "defaults: ${oc.env:SITE}/base.yaml")) == {"a": 1}


def test_required_variables_add_up_until_they_are_cleared(write):
    write("judge.yaml", "nemo_gym: {required_env: [JUDGE_KEY]}")
    both = write("both.yaml", "defaults: judge.yaml\nnemo_gym: {required_env: [TOKEN, JUDGE_KEY]}")
    cleared = write("cleared.yaml", "defaults: both.yaml\nnemo_gym: {required_env: []}")
    assert sg.load_config(both)["nemo_gym"]["required_env"] == ["JUDGE_KEY", "TOKEN"]
    assert sg.load_config(cleared)["nemo_gym"]["required_env"] == []


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("bsae.yaml", r"child.yaml: defaults: there is no file .*bsae.yaml. Did you mean 'base.yaml'"),
        ("child.yaml", r"child.yaml: defaults: .*loop: .*child.yaml -> .*child.yaml"),
        ("loop.yaml", r"loop.yaml: defaults: .*loop: .*child.yaml -> .*loop.yaml -> .*child.yaml"),
        ("[base.yaml, {model: big}]", r"child.yaml: defaults\[1\]: must be a file's path, not a mapping"),
        ("3", "child.yaml: defaults: must be a file's path, not 3"),
        ("shardgym:nope", "child.yaml: defaults: there is no fragment 'shardgym:nope'"),
        ("${oc.env:NO_SUCH_SITE}/a.yaml", "child.yaml: defaults: .*NO_SUCH_SITE is not set"),
    ],
)
def test_a_bad_parent_is_named_with_the_file_that_declares_it(write, defaults, message):
    write("base.yaml", "a: 1")
    write("loop.yaml", "defaults: ./child.yaml")
    with pytest.raises(sg.ShardConfigError, match=message):
        sg.load_config(write("child.yaml", f"defaults: {defaults}"))


def test_parents_that_multiply_are_refused(write):
    write("0.yaml", "a: 1")
    for level in range(1, 40):
        top = write(f"{level}.yaml", f"defaults: [{level - 1}.yaml, {level - 1}.yaml]")
    with pytest.raises(sg.ShardConfigError, match="limit of 100 files"):
        sg.load_config(top)


@needs_real_recipes
def test_real_recipes_load_as_nemo_rl_loads_them(monkeypatch):
    monkeypatch.setenv("HF_HOME", "/hf")
    monkeypatch.setenv("PERSISTENT_CACHE", "/cache")
    expected = json.loads((RECIPES / "expected.json").read_text())
    assert len(expected) == 6
    for name, block in expected.items():
        recipe = sg.load_config(RECIPES / name)
        assert json.dumps(recipe["env"]["nemo_gym"]) == json.dumps(block), name
        assert sg.parse_shard_plan(recipe).shards[0].config_paths

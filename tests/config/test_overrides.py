import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import shardgym as sg

RECIPE = """
a: {b: 1, none: null, open: '???', inner: {x: 1, y: 2}}
shards: [{name: one, replicas: 1}, {name: two}]
anchor: &shared {x: 1}
alias: *shared
"""


@pytest.mark.parametrize(
    "overrides",
    [
        ["a.b=2.5"], ["a.b=null"], ["a.b='1'"], ["a.b=1e-5"], ["a.b=[1,two,{c:3}]"], ["a.b="], ["a.b=http://h:80/v1"],
        ["a.none={k:v}"], ["a.open=3"], ["a.inner={x:5}"], ["a.inner=null"], ["a.b=${a.inner.y}"], ["alias.x=2"],
        ["+a.c.d=true"], ["+a.none=1"], ["+a.inner={z:{deep:1}}"], ["++a.b=3"], ["++a.none.x=1"], ["++new={k:[1]}"],
        ["~a.b"], ["~a.b=1"], ["~a.inner"], ["~alias.x"], ["~a.inner", "+a.inner={z:1}"], ["a.b=2", "a.b=3"],
        ["shards.0.replicas=4"], ["+shards.1.replicas=2"], ["shards=[{name:only}]"],
    ],
    ids=" ".join,
)  # fmt: skip
def test_an_override_does_what_it_does_in_hydra(write, overrides):
    theirs = OmegaConf.create(RECIPE)
    OmegaConf.set_struct(theirs, True)
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(overrides), theirs)
    assert sg.load_config(write("r.yaml", RECIPE), overrides) == OmegaConf.to_container(theirs, resolve=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("a.iner.x=1", r"a has no key 'iner'. Did you mean 'inner'\? To add it, write \+a.iner.x=VALUE"),
        ("a.inner={z:1}", r"a.inner has no key 'z'.*begin with \+\+"),
        ("+a.b=2", "a.b is already set"),
        ("~a.c", "a has no key 'c'"),
        ("~a.b=2", "a.b has another value"),
        ("shards.2.name=x", "shards is a list of 2"),
        ("a.b=1,2", "is a sweep"),
        ("a.b", "must have the form"),
        ("a.b={x:", "not in Hydra's syntax"),
        ("group/option=x", "no config groups"),
        ("a.b=" + "[" * 500 + "]" * 500, "depth limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_override_is_named(write, override, message):
    with pytest.raises(sg.ShardConfigError, match=f"override '.*{message}"):
        sg.load_config(write("r.yaml", RECIPE), [override])


def test_all_bad_overrides_are_reported_and_no_value_is_shown(write):
    with pytest.raises(sg.ShardConfigError) as caught:
        sg.load_config(write("r.yaml", RECIPE), ["api_key=hunter2", "+token=hunter2=(", "a.b=2"])
    assert len(caught.value.problems) == 2 and "hunter2" not in str(caught.value)


def test_one_text_is_not_a_list_of_overrides(write):
    with pytest.raises(sg.ShardConfigError, match="Put it in a list"):
        sg.load_config(write("r.yaml", RECIPE), "a.b=2")

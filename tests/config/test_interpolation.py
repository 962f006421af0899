import json

import pytest
from omegaconf import OmegaConf

import shardgym as sg

AROUND = {
    "n": 6,
    "text": "hi",
    "none": None,
    "section": {"a": [1, {"b": 2}]},
    "via": "${section}",
    "which": "n",
}


@pytest.fixture
def resolve(write):
    def resolve(text, **more):
        recipe = {**AROUND, **more, "env": {"nemo_gym": {"sibling": 3, "value": text}}}
        return sg.load_config(write("recipe.json", json.dumps(recipe)))["env"]["nemo_gym"]["value"]

    return resolve


@pytest.mark.parametrize(
    "text",
    [
        "${n}", "${ n }", "x${n}-${text}${none}", "${section}", "${section.a[1].b}", "${section.a.0}", "${via.a[1].b}",
        "${.sibling}", "${...n}", "${${which}}", r"\${n}", r"\\${n}", "{literal} {{braces}} $5", "${text}/{id}.sif",
        "${oc.env:SET_HERE}", "${oc.env:UNSET_HERE,7}", "${oc.env:UNSET_HERE,null}", "${oc.env:UNSET_HERE,'a, b'}",
        "${oc.env:UNSET_HERE,${text}}", "${oc.select:nope,4}", "${oc.select:n}", "${oc.decode:'[1, 2]'}",
        "${oc.dict.keys:section}", "???",
    ],
)  # fmt: skip
def test_an_interpolation_means_what_it_means_to_omegaconf(resolve, monkeypatch, text):
    monkeypatch.setenv("SET_HERE", "8")
    theirs = OmegaConf.create({**AROUND, "env": {"nemo_gym": {"sibling": 3, "value": text}}})
    assert resolve(text) == OmegaConf.to_container(theirs, resolve=True)["env"]["nemo_gym"]["value"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${add:${n}, 1}", 7),
        ("${sub:${n},8}", -2),
        ("${mul:2, ${mul:${n}, 3}}", 36),
        ("${div:${n},4}", 1.5),
        ("${max:${n},1}", 6),
        ("${mul:2,${oc.env:UNSET_HERE,8}}", 16),
        ("${inherit_from:agent}", "${inherit_from:agent}"),
        ("${copy:policy_model}", "${copy:policy_model}"),
        ("${policy_base_url}/x", "${policy_base_url}/x"),
        ({"_copy": "a", "_inherit_from": "b.c"}, {"_copy": "a", "_inherit_from": "b.c"}),
    ],
)
def test_arithmetic_and_what_is_left_for_gym(resolve, text, value):
    assert repr(resolve(text)) == repr(value)


def test_interpolations_see_the_child_and_the_overrides(write):
    write("base.yaml", "nodes: 1\ngpus: 1\nnemo_gym: {size: '${mul:${nodes},${gpus}}'}")
    child = write("child.yaml", "defaults: base.yaml\nnodes: 4")
    assert sg.load_config(child, ["gpus=8"])["nemo_gym"] == {"size": 32}


def test_only_the_gym_block_has_to_resolve(write):
    recipe = write(
        "recipe.yaml",
        "a: ${oc.env:UNSET_HERE}\nb: ${site:x}\nc: ${c}\nd: ${n}\ne: '${'\nn: 2\nnemo_gym: {n: '${n}'}",
    )
    assert sg.load_config(recipe) == {
        "a": "${oc.env:UNSET_HERE}",
        "b": "${site:x}",
        "c": "${c}",
        "d": 2,
        "e": "${",
        "n": 2,
        "nemo_gym": {"n": 2},
    }


def test_every_unset_variable_is_named_with_the_file_and_key_that_use_it(write):
    write("base.yaml", "cache: ${oc.env:UNSET_A}\nenv: {nemo_gym: {dir: '${cache}/venvs'}}")
    child = write("child.yaml", "defaults: base.yaml\nenv: {nemo_gym: {urls: [x, '${oc.env:UNSET_B}']}}")
    with pytest.raises(sg.ShardConfigError) as caught:
        sg.load_config(child, ["+env.nemo_gym.key=${oc.env:UNSET_C}"])
    first, second, third = map(str, caught.value.problems)
    assert "base.yaml: cache: the environment variable UNSET_A is not set. Export it" in first
    assert "child.yaml: env.nemo_gym.urls[1]: the environment variable UNSET_B" in second
    assert third.startswith("override '+env.nemo_gym.key'") and "UNSET_C" in third


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${sectoin.a}", "has no key 'sectoin'. Did you mean 'section'"),
        ("${env.nemo_gym.value}", "form a loop"),
        ("${env}", "form a loop"),
        ("${open}", r"is still '\?\?\?'. Pass open=VALUE"),
        ("${mul:${none},2}", "mul takes numbers, not null"),
        ("${mul:${text},2}", "mul takes numbers, not text. Give"),
        ("${div:1,0}", "division by zero"),
        ("${sub:1}", "sub takes two numbers"),
        ("${mull:1,2}", "no resolver 'mull'. Did you mean 'mul'"),
        ("${n", "malformed interpolation"),
        ("${......n}", "climbs above"),
        ("${add:1," * 200 + "1" + "}" * 200, "nests braces"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_interpolation_is_named_with_its_file_and_key(resolve, text, message):
    with pytest.raises(sg.ShardConfigError, match=f"recipe.json: env.nemo_gym.value: .*{message}"):
        resolve(text, open="???")


@pytest.mark.parametrize("double", ["${{k{0}}}${{k{0}}}", ["${{k{0}}}"] * 4, "${{mul:${{k{0}}},${{k{0}}}}}"])
def test_interpolations_that_multiply_are_refused(resolve, double):
    chain = {
        f"k{n + 1}": [x.format(n) for x in double] if isinstance(double, list) else double.format(n)
        for n in range(35)
    }
    with pytest.raises(sg.ShardConfigError, match="limit|too large"):
        resolve("${k35}", k0=12345, **chain)


def test_a_flood_of_interpolations_is_refused(resolve):
    with pytest.raises(sg.ShardConfigError, match="limit on interpolations"):
        resolve("${n} " * 300_000)


def test_values_are_not_shared_between_keys(write):
    recipe = sg.load_config(write("r.yaml", "a: &a {x: [1]}\nb: *a\nc: ${a}\nd: ${a}"))
    recipe["b"]["x"].append(2)
    recipe["c"]["x"].append(3)
    assert recipe["a"] == recipe["d"] == {"x": [1]}


def test_a_host_programs_resolvers_are_left_alone(resolve):
    assert resolve("${add:1,2}") == 3
    assert not OmegaConf.has_resolver("add")
    OmegaConf.register_new_resolver("mul", lambda a, b: "theirs")
    OmegaConf.register_new_resolver("site", lambda name, n: f"/site/{name}/{n}")
    try:
        assert resolve("${site:cache,${mul:2,3}}") == "/site/cache/6"
        assert OmegaConf.create({"a": "${mul:2,3}"}).a == "theirs"
    finally:
        OmegaConf.clear_resolver("mul")
        OmegaConf.clear_resolver("site")

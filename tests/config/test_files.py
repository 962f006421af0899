import contextlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.config import text
from shardgym.config.documents import dump_yaml
from shardgym.config.loading import read_mapping

YAML = "# Größe\nnemo_gym:\n  name: café\n  prompt: |\n    one\n    two\n  sizes: [1, 2]\n"
VALUES = {"nemo_gym": {"name": "café", "prompt": "one\ntwo\n", "sizes": [1, 2]}}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))

plain_text = st.text(max_size=8).filter(lambda value: "${" not in value)
trees = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | plain_text
    | st.sampled_from(["1e5", "no", "=", "<<"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(plain_text, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_how_a_file_is_saved_changes_nothing(write, encoding, newline):
    for name, content in (("r.yaml", YAML), ("r.json", json.dumps(VALUES, indent="\t", ensure_ascii=False))):
        assert sg.load_config(write(name, content.replace("\n", newline).encode(encoding))) == VALUES


def test_scalars_read_as_in_omegaconf(write):
    scalars = "v: [1e-5, 3.0e4, 1_000, 2024-01-01, yes, Off, ~, 0x10, 010, 1:30, .inf, '1', 1.]\n"
    scalars += "b: &b {x: 1}\nm: {<<: *b, y: 2}"
    assert repr(sg.load_config(write("r.yaml", scalars))) == repr(
        OmegaConf.to_container(OmegaConf.create(scalars))
    )


def test_a_plain_mapping_is_read_as_it_stands(write):
    job = write(
        "job.yaml",
        "defaults: x.yaml\ncommand: echo ${HOME}\ntime: 1:30:00\naccount: 0123\nnodes: 2\ncpus: 0.5",
    )
    assert read_mapping(job) == {
        "defaults": "x.yaml",
        "command": "echo ${HOME}",
        "time": "1:30:00",
        "account": "0123",
        "nodes": 2,
        "cpus": 0.5,
    }


@given(trees, st.booleans())
def test_any_json_or_dumped_yaml_reads_back(tmp_path_factory, tree, ascii_only):
    folder = tmp_path_factory.getbasetemp()
    (folder / "any.json").write_text(json.dumps({"v": tree}, ensure_ascii=ascii_only, indent=1))
    (folder / "any.yaml").write_text(dump_yaml({"v": tree}))
    assert sg.load_config(folder / "any.json") == read_mapping(folder / "any.json") == {"v": tree}
    assert sg.load_config(folder / "any.yaml") == {"v": tree}


@given(
    st.lists(
        st.sampled_from(
            [*"ab:-[]{},&*!?|>'\"#%\t\n \0é", ": ", "${", "<<: ", "!!int ", "!!set ", "defaults: "]
        ),
        max_size=14,
    )
)
def test_any_text_loads_or_is_refused_as_a_config_error(tmp_path_factory, parts):
    path = tmp_path_factory.getbasetemp() / "noise.yaml"
    path.write_text("".join(parts))
    with contextlib.suppress(sg.ShardConfigError):
        assert isinstance(sg.load_config(path), dict)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"env:\n  nemo_gym:\n\tshards: []\n", r":3: env.nemo_gym: a tab indents 'shards'"),
        (b"env:\n  a: 1\n  \tb: 2\n", r":3: env.*a tab indents 'b'"),
        (
            b"env:\n  shards:\n  - name: a\n    name: b\n",
            r":4: env.shards\[0\].name: duplicate key, first set on line 3",
        ),
        (b'{"env": {"a": 1,\n "a": 2}}', r":2: env.a: duplicate key"),
        (b"a: &x 1\nb: &x 2\n", ":2: b: the anchor &x is set a second time"),
        (b"env:\n  a: [1, 2\n  b: 3\n", r":3: env.a.*not valid YAML.*from line 2"),
        (b"prompt: {{name}}\n", ":1: prompt: a list or mapping stands where a key belongs"),
        ("env:\n\u00a0\u00a0a: 1\n".encode(), ":2: .*no-break"),
        ("name: \u201cmath\u201d\n".encode(), ":1: name: has curly quotes"),
        ("a: 1\nname: café\n".encode("cp1252"), ":2: is not UTF-8"),
        (b"a: 1\nb: \x07\n", ":2: holds a control character"),
        (b"a: !!python/object/apply:os.getcwd []\n", ":1: could not determine a constructor"),
        (b"a: 1\n---\na: 2\n", ": holds 2 YAML documents"),
        (b"", ": is empty"),
        (b"```yaml\na: 1\n```\n", ":1: has a Markdown fence"),
        (b'// why\n{\n "a": 1\n}', ":3: .*neither has // comments"),
        (b'{"a": "\\ud800"}', ":1: is not valid"),
        (b"- a\n", ": must hold a mapping .* not a list"),
        (b"a: &a [*a]\n", r":1: a\[0\]: the alias \*a holds itself"),
        (b"a: " + b"9" * 5000, ": holds a value that cannot be read"),
        (b"a: " + b"[" * 500_000, ":1: .*depth limit of 64"),
        (b"[" * 500_000, ":1: .*depth limit of 64"),
        (
            ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))).encode(),
            r":\d+: .*depth limit",
        ),
        (BOMB.encode(), r":\d+: .*alias expanded.*100,000"),
        (b"a: &a " + b"x" * 10**6 + b"\nb: [" + b"*a," * 99 + b"]", ":2: .*16 MiB of text"),
        (b"#" * 2**21 + b"\na: 1", ": is larger than the size limit of 2 MiB"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("read", [sg.load_config, read_mapping])
def test_a_bad_file_is_named_with_its_line_and_key(write, read, content, message):
    with pytest.raises(sg.ShardConfigError, match=f"bad.yaml{message}"):
        read(write("bad.yaml", content))


def test_a_fault_in_a_parent_names_the_parent(write):
    write("base.yaml", "a: 1\na: 2")
    with pytest.raises(sg.ShardConfigError, match="base.yaml:2: a: duplicate"):
        sg.load_config(write("child.yaml", "defaults: base.yaml"))


def test_broken_json_is_reported_as_json(write):
    with pytest.raises(sg.ShardConfigError, match="r.json:2: is not valid JSON"):
        sg.load_config(write("r.json", '{"a": 1,\n// why\n"b": 2}'))


def test_a_syntax_error_does_not_show_the_line(write):
    with pytest.raises(sg.ShardConfigError) as caught:
        sg.load_config(write("r.yaml", "api_key: 'hunter2\n"))
    assert "api_key" in str(caught.value) and "hunter2" not in str(caught.value)


def test_what_is_no_file_is_refused_without_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_PIPE_SECONDS", 0.05)
    os.mkfifo(tmp_path / "pipe")
    cases = {
        "absent": "no such file",
        ".": "is a folder",
        "pipe": "writer did not finish",
        "/dev/zero": "size limit",
    }
    for name, message in cases.items():
        with pytest.raises(sg.ShardConfigError, match=message):
            sg.load_config(tmp_path / name)


def test_a_recipe_may_come_from_a_pipe():
    read, write = os.pipe()
    os.write(write, YAML.encode())
    os.close(write)
    with open(read):
        assert sg.load_config(f"/dev/fd/{read}") == VALUES

import subprocess

import pytest

import shardgym as sg
from shardgym.checks.trainer.run_env import read_run_env
from tests.checks.configs import assert_finds

SCRIPT = r"""#!/usr/bin/env bash
set -a
# It's a comment, with an odd quote.
PLAIN=8   # and another
export EXPORTED=a#b SECOND=two
declare -x DECLARED='it'\''s $literal'
export "QUOTED_WHOLE=a b"
DOUBLE="a \"b\" \$c \d $PLAIN ${PLAIN}x"; AFTER_SEMICOLON=1
EMPTY=
LINES="one
two"
JOINED=a\
b\ c
DEFAULTED=${NOT_SET:-"${PLAIN} x"}
NESTED="${NOT_SET:-${EMPTY:-deep}}"
EMPTY_KEPT=${EMPTY-other}
ALTERNATIVE=${PLAIN:+yes}${NOT_SET:+no}
: "${ASSIGNED:=5}" ${PLAIN:=9}
INHERITED=${FROM_OUTSIDE:-1}
SUM=$((PLAIN + $ASSIGNED * 2 - (7 / 2) % 2))
APPENDED=a
APPENDED+=b
TILDE=~/data
NO_TILDE="~/data"
JSON='{"a": [1, 2]}'
URL=http://host:80/v1?a=b
PRICE=5$
ANSI=$'plain'
GONE=1
unset GONE
cat >/dev/null <<EOF
NOT_AN_ASSIGNMENT=it's
EOF
MENTIONS='cat <<END'
QUIET=1 2>/dev/null
(( PLAIN == 1 << 3 )) && :
words=(one  # it's the first
  two)
helper() {
  local PLAIN=3
}
unset -f helper
PLAIN=16
"""


def test_a_file_reads_as_bash_reads_it(write, tmp_path, monkeypatch):
    outside = {"FROM_OUTSIDE": "3", "HOME": str(tmp_path)}
    for name, value in outside.items():
        monkeypatch.setenv(name, value)
    path = write("run.env", SCRIPT.encode())
    command = ["bash", "--norc", "-c", 'source "$1"; env -0', "bash", path]
    dump = subprocess.run(
        command, env=outside, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
    )
    theirs = dict(pair.split("=", 1) for pair in dump.stdout.split("\0") if pair)
    ours = read_run_env(str(path))
    assert ours.values == {
        name: value for name, value in theirs.items() if name not in (*outside, "PWD", "SHLVL", "_")
    }
    assert len(ours.values) == 26 and list(ours.unknown) == ["words"] and not ours.findings


@pytest.mark.parametrize(
    "text",
    [
        "SP_SIZE=$(touch {mark}; echo ')')",
        "SP_SIZE=`touch {mark}`",
        'N="$(touch {mark})"\nSP_SIZE=$((N * 2))',
        "touch {mark}\nif true; then\n  SP_SIZE=3\nfi",
        "SP_SIZE=2\n[ -n x ] &&\n  SP_SIZE=3",
        "case $X in\n a) SP_SIZE=3 ;;\n *) SP_SIZE=5 ;;\nesac",
        "set_it() {{ SP_SIZE=3; }}",
        "function set_it {{\n SP_SIZE=3\n}}",
        "SP_SIZE=(3 5)",
        "SP_SIZE=$((1<<2))",
        "SP_SIZE=$(touch {mark} # it's a comment\n)",
        "SP_SIZE=${{1:-3}}",
    ],
)
def test_nothing_is_run_and_a_rule_that_needs_the_result_is_skipped(write, tmp_path, text):
    mark = tmp_path / "ran"
    report = sg.preflight(write("run.env", text.format(mark=mark) + "\nN_NODES_TRAIN=1\nNGPUS_PER_NODE=8"))
    assert_finds(report, "sequence_parallel", "skipped", r"SP_SIZE: .*line \d")
    assert report.ok and not mark.exists()


@pytest.mark.parametrize(
    ("line", "level", "message"),
    [
        ("NNODES = 4", "fatal", "NNODES: a shell would not assign this"),
        ("NNODES: 4", "fatal", "NNODES: a shell would not assign this"),
        ("NNODES= 4", "fatal", "NNODES: a space breaks"),
        ("export NNODES = 4", "fatal", "NNODES: a space breaks"),
        ("NAME=my run", "fatal", "NAME: a space breaks"),
        ("NAME=\u201crun\u201d", "fatal", "NAME has a curly quote"),
        ("KEY=${NOT_SET:?need it}", "fatal", r"\$NOT_SET is required"),
        ("NAME=1 sh -c :", "warn", "NAME is set only for the command 'sh'"),
        ("NAME=$NOT_SET", "warn", r"\$NOT_SET is not set"),
        ("source other.env", "warn", "another file is sourced"),
    ],
)
def test_a_line_that_a_shell_would_misread_is_named(write, line, level, message):
    report = sg.preflight(write("run.env", f"A='x\ny'\n{line}\nNNODES=2\nN_NODES_TRAIN=1\nN_NODES_ROLLOUT=1"))
    assert_finds(report, "run_env", level, f"run.env:3: {message}")
    assert_finds(report, "topology", "ok")


def test_an_open_quote_is_named_and_nothing_else_is_checked(write, cli):
    done = cli("check", write("run.env", 'A=1\nAPI_KEY="hunter2\nB=2'))
    assert done.code == 2 and "run.env:2: API_KEY: a quote or bracket is never closed" in done.out
    assert "hunter2" not in done.out and "skipped all others" in done.out


@pytest.mark.parametrize("name", ["run.env", ".env", "run.env.prod", "settings.sh", "settings"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_known_by_its_name_or_first_line_however_it_is_saved(write, name, encoding):
    path = write(name, "# Run\r\n\r\nNNODES=3\r\nN_NODES_TRAIN=1\r\nN_NODES_ROLLOUT=2\r\n".encode(encoding))
    report = sg.preflight(path)
    assert_finds(report, "topology", "ok", "3 nodes")
    assert_finds(report, "run_env", "warn", "dos2unix")


def test_an_override_wins_over_the_file_and_feeds_it(write):
    path = write("run.env", "N_NODES_TRAIN=1\nN_NODES_ROLLOUT=2\nNNODES=$((N_NODES_TRAIN + 2))")
    assert_finds(sg.preflight(path, overrides=["N_NODES_TRAIN=4"]), "topology", "ok", "6 nodes")

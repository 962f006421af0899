"""A site in Lego-RL's layout: run files that list their templates, and templates that give defaults."""

import json
import subprocess
from pathlib import Path

import pytest

import shardgym as sg
from shardgym.checks.trainer.run_env import read_run_env
from shardgym.cli.preflight_gate import preflight_gate
from tests.checks.configs import assert_finds

FOLDER = "scripts/templates"
TEMPLATES = {
    "backend/k8s.env": """
: "${K8S_KUBECONFIG:?name the cluster}"
: "${HARBOR_K8S_INLINE_BUILD:=false}"
: "${HARBOR_OPENSWE_IMAGE_REGISTRY:=}"
: "${HARBOR_ENVIRONMENT_IMPORT_PATH:=site.pods:Pods}"
""",
    "backend/docker.env": ': "${DOCKER_HOST:?name the daemon}"\n',
    "scaffold/ohsdk.env": r"""
: "${HARBOR_AGENT_NAME:=null}"
: "${HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC:=5400}"
: "${AGENT_LOOP_CONFIG_PATH:=${REPO_ROOT:?}/loop.yaml}"
: "${AGENT_BINARY:=/opt/only-in-the-pod/agent}"
: "${HARBOR_TRIALS_DIR:=${REPO_ROOT}/trials/${EXP_NAME}}"
: "${PRICES:={input: 0, output: 0\}}"
: "${LOGGERS:=['console', 'file']}"
if [ -z "${GREETING:-}" ]; then
  GREETING="$(cat <<'END'
It's (only) text :)
END
  )"
fi
""",
    "verl/common.env": """
: "${TOOL_CALL_PARSER:=hermes}"
: "${ENABLE_ACTIVATION_OFFLOAD:=False}" "${FUSED_KERNELS:=False}"
: "${SP_SIZE:=4}"
: "${GEN_TP:=2}"
: "${MAX_PROMPT:=16000}"
: "${MAX_RESP:=$((MAX_PROMPT * 7))}"
: "${ENABLE_R3:=$(model_is_moe && echo True || echo False)}"
: "${LR_SCHEDULER:=constant}"
: "${EPOCHS:=${TOTAL_EPOCHS}}"
""",
    # By name this comes first, and by the list after the template that it builds on.
    "verl/async.env": ': "${TOKENS_PER_GPU:=$(((MAX_PROMPT + MAX_RESP) / SP_SIZE))}"\n',
}
SETTINGS = """
BACKEND=k8s          # or docker
SCAFFOLD=ohsdk
TRAINING_MODE=async
MODEL_ENGINE=veomni
EXP_NAME=nightly
MODEL_PATH=${REPO_ROOT}/Qwen3.5-35B-A3B
TOOL_CALL_PARSER=qwen3_coder
NNODES=3 N_NODES_TRAIN=2 N_NODES_ROLLOUT=1
K8S_KUBECONFIG=${REPO_ROOT}/kubeconfig
HARBOR_OPENSWE_IMAGE_REGISTRY=images.example:5000
TOTAL_EPOCHS=2
SP_SIZE=8
"""
LIST = """
TEMPLATE_MODULES=(
  "backend/${BACKEND}.env"   # the sandbox's
  "scaffold/${SCAFFOLD}.env"
  verl/common.env
)
TEMPLATE_MODULES+=("verl/${TRAINING_MODE}.env")
"""
IN_ORDER = [f"{FOLDER}/{name}" for name in TEMPLATES if "docker" not in name]


@pytest.fixture(autouse=True)
def site(write, tmp_path, monkeypatch):
    for name, text in TEMPLATES.items():
        write(f"{FOLDER}/{name}", text)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2}
    write("Qwen3.5-35B-A3B/config.json", json.dumps({"model_type": "qwen3_5_moe", "text_config": heads}))
    write("Qwen3.6-27B/config.json", json.dumps({"model_type": "qwen3_5", "text_config": heads}))
    write("kubeconfig", "")
    write("loop.yaml", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_file(write):
    return lambda more="", listing=LIST: write("scripts/train/configs/run.env", SETTINGS + more + listing)


def troubles(report):
    """Whether verl is installed is up to the machine."""
    return {each.name: each.status for each in report if each.status != "ok" and each.name != "verl"}


def test_the_values_are_those_that_bash_has_after_the_run_file_and_its_templates(run_file, monkeypatch):
    monkeypatch.setenv("MAX_PROMPT", "8000")
    launcher = """set -aeu; source "$1"; model_is_moe() { true; }
        for each in "${TEMPLATE_MODULES[@]}"; do source "scripts/templates/$each"; done
        unset each model_is_moe; env -0"""
    dump = subprocess.run(
        ["bash", "--norc", "-c", launcher, "bash", run_file()],
        env={"MAX_PROMPT": "8000", "REPO_ROOT": str(Path.cwd())},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=30,
        check=True,
    )
    theirs = dict(pair.split("=", 1) for pair in dump.stdout.split("\0") if pair)
    ours = read_run_env(str(run_file()), defaults=[Path(FOLDER)])
    assert set(ours.unknown) == {"TEMPLATE_MODULES", "GREETING", "ENABLE_R3"} and not ours.findings
    assert ours.values == {
        name: value for name, value in theirs.items() if name not in (*ours.unknown, "PWD", "SHLVL", "_")
    }
    assert ours.values["TOKENS_PER_GPU"] == "8000"


@pytest.mark.parametrize("defaults", [FOLDER, Path(FOLDER), IN_ORDER, IN_ORDER[::-1]])
def test_a_sound_run_passes_every_rule_over_its_templates(run_file, defaults):
    report = sg.preflight(run_file(), defaults=defaults)
    assert not troubles(report) and len(report.checks) == 14, str(report)


def test_without_its_templates_a_sound_run_is_not_refused_and_is_told_what_was_missed(run_file):
    report = sg.preflight(run_file())
    assert report.ok
    assert_finds(report, "run_env", "skipped", "4 files of TEMPLATE_MODULES.*--defaults")
    assert_finds(report, "generation_tp", "skipped", "GEN_TP is not set")
    assert_finds(report, "val_timeout", "warn", "If a template sets it, pass --defaults")
    assert_finds(sg.preflight(run_file(), defaults=IN_ORDER[:3]), "run_env", "skipped", "verl/async.env")


@pytest.mark.parametrize(
    ("line", "name", "level", "message"),
    [
        ("TOOL_CALL_PARSER=hermes", "tool_parser", "fatal", "Set TOOL_CALL_PARSER=qwen3_coder.$"),
        ("ENABLE_ACTIVATION_OFFLOAD=True", "veomni", "fatal", "Set ENABLE_ACTIVATION_OFFLOAD=False"),
        ("HARBOR_AGENT_NAME=openhands", "agent_name", "fatal", "Set HARBOR_AGENT_NAME=null"),
        ("HARBOR_K8S_INLINE_BUILD=true", "sandbox_backend", "fatal", "has both"),
        ("gen_tp=3", "generation_tp", "fatal", "gen_tp .3. does not divide"),
        ("SP_SIZE=6", "sequence_parallel", "fatal", "16, at the default of 8"),
        ("LR_SCHEDULER=cosine", "lr_scheduler", "warn", "Set LR_SCHEDULER=constant"),
    ],
)
@pytest.mark.parametrize("defaults", [(), FOLDER])
def test_a_planted_fault_is_found_with_or_without_templates(run_file, defaults, line, name, level, message):
    assert_finds(sg.preflight(run_file(line), defaults=defaults), name, level, message)


@pytest.mark.parametrize(
    ("line", "name", "level", "message"),
    [
        ("TOOL_CALL_PARSER=", "tool_parser", "fatal", "TOOL_CALL_PARSER comes from .*verl/common.env:2"),
        ("NNODES=2 N_NODES_TRAIN=1", "training_memory", "warn", "128,000"),
        ("MODEL_ENGINE=fsdp", "routing_replay", "fatal", "ENABLE_R3 comes from .*verl/common.env:8"),
        ("MODEL_ENGINE=fsdp MODEL_PATH=Qwen3.6-27B", "routing_replay", "ok", "ENABLE_R3 is off"),
        ("MODEL_PATH=scripts", "routing_replay", "skipped", "no scripts/config.json"),
        ("unset K8S_KUBECONFIG", "run_env", "fatal", r"k8s.env:2: \$K8S_KUBECONFIG is required.*run.env"),
        ("unset TOTAL_EPOCHS", "run_env", "fatal", r"\$TOTAL_EPOCHS is not set, which stops the launcher"),
        ("SCAFFOLD=ohsdkk", "run_env", "fatal", "lists scaffold/ohsdkk.env, which scripts/templates lacks"),
    ],
)
def test_what_only_the_templates_show(run_file, line, name, level, message):
    assert_finds(sg.preflight(run_file(line), defaults=FOLDER), name, level, message)


def test_the_other_spelling_does_not_replace_a_default_so_both_values_are_judged(run_file):
    harmless = sg.preflight(run_file("gen_tp=1"), defaults=FOLDER)
    assert troubles(harmless) == {"spellings": "warn"}
    assert_finds(harmless, "spellings", "warn", r"gen_tp=1 \(.*run.env:14\).* GEN_TP=2 \(.*common.env:5\)")
    # The launcher would give vLLM the template's parser.
    lost = sg.preflight(run_file("unset TOOL_CALL_PARSER; TOOL_PARSER=qwen3_coder"), defaults=FOLDER)
    assert troubles(lost) == {"spellings": "warn", "tool_parser": "fatal"}
    assert not troubles(sg.preflight(run_file("gen_tp=2"), defaults=FOLDER))


def test_the_launchers_spelling_in_the_run_file_is_judged_alone(run_file, write):
    report = sg.preflight(run_file(), defaults=[FOLDER, write("old.env", ': "${TOOL_PARSER:=hermes}"')])
    assert troubles(report) == {"spellings": "warn"}


def test_an_override_wins_under_either_spelling(run_file):
    path = run_file("TOOL_CALL_PARSER=hermes")
    assert not troubles(sg.preflight(path, overrides=["TOOL_PARSER=qwen3_coder"], defaults=FOLDER))


def test_with_no_list_the_files_are_read_as_given_and_the_first_default_holds(run_file, write):
    path, mine = run_file(listing=""), write("mine.env", ': "${GEN_TP:=3}"')
    assert not troubles(sg.preflight(path, defaults=[*IN_ORDER, mine]))
    assert troubles(sg.preflight(path, defaults=[mine, *IN_ORDER])) == {"generation_tp": "fatal"}


def test_a_plain_assignment_in_a_listed_template_wins_as_it_would_at_launch_and_is_named(run_file, write):
    write(f"{FOLDER}/mine.env", "SP_SIZE=3\nFLAGS=$FLAGS,b")
    report = sg.preflight(run_file("FLAGS=a", f"{LIST}TEMPLATE_MODULES+=(mine.env)"), defaults=FOLDER)
    assert troubles(report) == {"run_env": "warn", "sequence_parallel": "fatal"}
    (found,) = report["run_env"].findings
    assert "mine.env:1: SP_SIZE overwrites the value from" in found.message


@pytest.mark.parametrize(
    ("listing", "templates"), [(LIST, [FOLDER]), ("", IN_ORDER), ("\ntrue && TEMPLATE_MODULES=(a)", IN_ORDER)]
)
def test_a_file_that_no_list_names_cannot_hide_a_fault_of_the_run_file(run_file, write, listing, templates):
    mine = write("site.env", 'SP_SIZE=8\n[ -z "$NNODES" ] && NNODES=3\nLR_SCHEDULER=cosine')
    report = sg.preflight(run_file("SP_SIZE=3 NNODES=4", listing), defaults=[mine, *templates])
    assert troubles(report) == {"sequence_parallel": "fatal", "topology": "fatal", "lr_scheduler": "warn"}


def test_the_run_file_and_its_templates_may_build_on_a_sites_own_file(run_file, write):
    text = 'export MODELS="${MODELS:-$REPO_ROOT}" K8S_KUBECONFIG=kubeconfig\nGEN_TP=3'
    more = 'unset K8S_KUBECONFIG; MODEL_PATH=$MODELS/Qwen3.6-27B; : "${GEN_TP:=1}"'
    report = sg.preflight(run_file(more), defaults=[FOLDER, write("site.env", text)])
    assert not troubles(report), str(report)
    assert_finds(report, "generation_tp", "ok", r"GEN_TP \(1\)")
    # The launcher reads a listed template too late for that.
    assert_finds(sg.preflight(run_file("A=$GEN_TP"), defaults=FOLDER), "run_env", "warn", "GEN_TP is not set")


def test_an_exported_value_is_not_blamed_on_the_template(run_file, monkeypatch):
    monkeypatch.setenv("LR_SCHEDULER", "cosine")
    report = sg.preflight(run_file(), defaults=FOLDER)
    assert_finds(report, "lr_scheduler", "warn", "comes from the environment, over .*common.env:9")


def test_a_templates_task_index_must_exist(run_file, write):
    report = sg.preflight(run_file(), defaults=[FOLDER, write("site.env", ': "${VAL_INDEX:=/absent}"')])
    assert_finds(report, "paths", "fatal", "VAL_INDEX comes from .*site.env:1")


@pytest.mark.parametrize("pattern", ["*", "*/*.env"])
def test_any_glob_over_the_templates_gives_the_verdict_of_their_folder(run_file, write, pattern):
    write(f"{FOLDER}/README.md", "It's not shell.")
    given = sorted(Path(FOLDER).glob(pattern))
    sound = sg.preflight(run_file(), defaults=given)
    assert troubles(sound) == {"run_env": "warn"} and len(sound["run_env"].findings) == 1
    misspelt = sg.preflight(run_file("SCAFFOLD=ohsdkk"), defaults=given)
    assert_finds(misspelt, "run_env", "fatal", "lists scaffold/ohsdkk.env, which .*scripts/templates lacks")


def test_one_subfolder_is_read_and_the_rest_is_missed(run_file):
    report = sg.preflight(run_file(), defaults=f"{FOLDER}/verl")
    assert report.ok and report["generation_tp"].status == "ok"
    assert_finds(report, "run_env", "skipped", "did not read backend/k8s.env, scaffold/ohsdk.env in")


def test_the_command_takes_the_run_file_after_its_defaults_too(run_file, cli):
    usual = cli("check", run_file(), "NNODES=4", "--defaults", FOLDER)
    assert usual.code == 1 and "and 4 templates set" in usual.out
    for defaults in ([FOLDER], IN_ORDER, [*IN_ORDER[:2], "--defaults", *IN_ORDER[2:]]):
        done = cli("check", "--defaults", *defaults, run_file(), "NNODES=4")
        assert (done.code, done.out) == (1, usual.out)
    for words in ([], ["--defaults", FOLDER]):
        done = cli("check", *words)
        assert done.code == 2 and "Name the file to check" in done.err


def test_an_evaluation_is_not_held_to_the_rules_of_training(write):
    settings = """BACKEND=k8s SCAFFOLD=ohsdk MODEL_PATH=Qwen3.5-35B-A3B TOOL_CALL_PARSER=qwen3_coder GEN_TP=8
        DATASET_NAME=verified K8S_KUBECONFIG=kubeconfig EXP_NAME=eval-$(date +%s)
        HARBOR_CUSTOM_AGENT_SCRIPT=/opt/pod/start.sh JOB_CFG=/tmp/not-written-yet.json
        TEMPLATE_MODULES=("backend/$BACKEND.env" "scaffold/$SCAFFOLD.env")"""
    assert troubles(sg.preflight(write("eval.env", settings), defaults=FOLDER)) == {"generation_tp": "warn"}


def test_a_run_file_away_from_its_checkout_is_not_refused_for_what_the_launcher_sets(run_file, monkeypatch):
    monkeypatch.delenv("REPO_ROOT", raising=False)
    Path(FOLDER).rename("copies")
    report = sg.preflight(run_file(), defaults="copies")
    assert report.ok and report["run_env"].status == "ok"
    assert_finds(report, "paths", "skipped", "MODEL_PATH")
    assert not troubles(sg.preflight(run_file(), overrides=[f"REPO_ROOT={Path.cwd()}"], defaults="copies"))


def test_a_template_is_never_run_and_reads_however_it_is_saved(run_file, write):
    text = 'touch ran\r\n: "${ROLLOUT_IS:=sequence}"\r\n: "${WHEN:=$(touch ran)}"\r\n'
    report = sg.preflight(run_file(), defaults=[FOLDER, write("mine.env", text.encode("utf-8-sig"))])
    assert_finds(report, "rollout_is", "warn", "ROLLOUT_IS comes from .*mine.env:2")
    assert_finds(report, "run_env", "warn", "mine.env has CRLF")
    assert not Path("ran").exists()


def test_the_command_takes_a_glob_and_then_overrides(run_file, cli):
    done = cli("check", run_file(), "--defaults", *sorted(Path(FOLDER).glob("*/*.env")), "NNODES=4")
    assert done.code == 1 and "FATAL topology: NNODES (4)" in done.out and done.out.count("FATAL") == 1
    assert "1 template left out, first scripts/templates/backend/docker.env" in done.out


@pytest.mark.parametrize(
    ("listing", "default", "message"),
    [
        (LIST, "absent.env", "absent.env: no such file"),
        (LIST, f"{FOLDER}/verl/absent.env", "absent.env: no such file"),
        (LIST, "open.env", "open.env:2: "),
        (LIST, "Qwen3.6-27B/config.json", "config.json: is no template"),
        ("", FOLDER, "is a folder, which needs a TEMPLATE_MODULES list"),
        (LIST + '[ -n "$X" ] && TEMPLATE_MODULES+=(x.env)', FOLDER, "only running it can tell"),
    ],
)
def test_defaults_that_cannot_be_read_stop_the_check(run_file, write, cli, listing, default, message):
    write("open.env", ': "${A:=1}"\n: "${B:=2}\n')
    done = cli("check", run_file(listing=listing), "--defaults", *IN_ORDER, default)
    assert done.code == 2 and message in done.out


def test_a_file_of_any_name_is_a_run_file_if_it_has_templates(write):
    assert not troubles(sg.preflight(write("nightly", f"set -a{SETTINGS}{LIST}"), defaults=FOLDER))


def test_a_recipe_takes_no_defaults(write):
    for recipe in ({"shards": []}, write("recipe.yaml", "shards: []")):
        with pytest.raises(sg.ShardConfigError, match="defaults lie beneath a run.env"):
            sg.preflight(recipe, defaults=FOLDER)


def test_the_gate_reads_the_templates_too(run_file, monkeypatch, capsys):
    monkeypatch.setenv("PREFLIGHT_ONLY", "1")
    path = run_file("TOOL_CALL_PARSER=")
    assert (preflight_gate(path), preflight_gate(path, defaults=FOLDER)) == (0, 1)
    assert "TOOL_CALL_PARSER=hermes does not suit" in capsys.readouterr().out

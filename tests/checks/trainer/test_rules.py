import json

import pytest

import shardgym as sg
from shardgym.checks import register_tool_parser
from shardgym.checks.trainer import env_rules as trainer_env
from shardgym.checks.trainer import tool_parsers
from tests.checks.configs import assert_finds, job

MODELS = {
    "Qwen3-8B": {"model_type": "qwen3", "num_key_value_heads": 8, "num_attention_heads": 32},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_key_value_heads": 4},
    "Qwen3-30B-A3B/step_5/hf": {"model_type": "qwen3_moe"},
    "Qwen3.6-27B": {"model_type": "other"},
    "tuned": {"model_type": "qwen3_5_moe", "text_config": {"num_key_value_heads": 2}},
    "old": {"model_type": "gpt2", "num_attention_heads": 12, "num_key_value_heads": None, "num_experts": 0},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 8},
    "qwen3.5-baselines/llama": {"model_type": "llama"},
}
K8S = "BACKEND=k8s K8S_KUBECONFIG=kubeconfig"
REGISTRY = "HARBOR_OPENSWE_IMAGE_REGISTRY=images"
ONE_NODE = "MODEL_NAME=Qwen3.5-35B-A3B N_NODES_TRAIN=1 MAX_PROMPT=20000"


@pytest.fixture(autouse=True)
def files(write, tmp_path, monkeypatch):
    for name, card in MODELS.items():
        write(f"{name}/config.json", json.dumps(card))
    write("broken/config.json", "{")
    write("kubeconfig", "")
    write("data/a.jsonl", "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(write):
    return lambda settings: sg.preflight(write("run.env", settings.replace(" ", "\n")))


@pytest.mark.parametrize(
    ("settings", "name", "level", "message"),
    [
        ("NNODES=3 N_NODES_TRAIN=2 N_NODES_ROLLOUT=1", "topology", "ok", ""),
        ("NNODES=2 N_NODES_TRAIN=2 N_NODES_ROLLOUT=0", "topology", "ok", ""),
        ("NNODES=4 N_NODES_TRAIN=2 N_NODES_ROLLOUT=1", "topology", "fatal", "Set NNODES=3"),
        ("NNODES=four N_NODES_TRAIN=2 N_NODES_ROLLOUT=1", "topology", "fatal", "NNODES is 'four'"),
        ("SP_SIZE=16 N_NODES_TRAIN=2 NGPUS_PER_NODE=8", "sequence_parallel", "ok", ""),
        ("SP_SIZE=3 N_NODES_TRAIN=2 NGPUS_PER_NODE=8", "sequence_parallel", "fatal", "one of 1, 2, 4, 8, 16"),
        ("SP_SIZE=0 N_NODES_TRAIN=2 NGPUS_PER_NODE=8", "sequence_parallel", "fatal", "1 or more"),
        ("GEN_TP=8 MODEL_PATH=Qwen3-8B", "generation_tp", "ok", ""),
        ("GEN_TP=16 MODEL_PATH=Qwen3-8B", "generation_tp", "warn", "2 copies of the KV cache"),
        ("GEN_TP=24 MODEL_PATH=Qwen3-8B", "generation_tp", "fatal", "the 8 KV heads"),
        ("GEN_TP=64 MODEL_PATH=Qwen3-8B", "generation_tp", "fatal", "the 8 KV heads"),
        ("GEN_TP=4 MODEL_PATH=tuned", "generation_tp", "fatal", "the 2 KV heads"),
        ("GEN_TP=6 MODEL_PATH=old", "generation_tp", "ok", ""),
        ("GEN_TP=8 MODEL_PATH=old", "generation_tp", "fatal", "the 12 attention heads"),
        ("GEN_TP=8 MODEL_PATH=data", "generation_tp", "skipped", "no data/config.json"),
        ("GEN_TP=8 MODEL_PATH=mixtral", "generation_tp", "skipped", "has neither"),
        ("GEN_TP=8 MODEL_PATH=broken", "generation_tp", "fatal", "config.json:1: is not valid JSON"),
        ("TOOL_PARSER=qwen3_coder MODEL_PATH=Qwen3.6-27B", "tool_parser", "ok", ""),
        ("TOOL_PARSER=hermes MODEL_PATH=Qwen3.6-27B/ SCAFFOLD=oh", "tool_parser", "fatal", "=qwen3_coder"),
        ("TOOL_PARSER=hermes MODEL_PATH=tuned", "tool_parser", "fatal", "TOOL_PARSER=qwen3_coder"),
        ("TOOL_PARSER=hermes MODEL_PATH=models--Qwen--Qwen3.5-9B/snapshots/1f", "tool_parser", "fatal", ""),
        ("TOOL_PARSER=qwen3_coder MODEL_PATH=Qwen3-30B-A3B SCAFFOLD=cc", "tool_parser", "ok", ""),
        ("TOOL_PARSER=hermes MODEL_PATH=Qwen3-30B-A3B SCAFFOLD=cc", "tool_parser", "fatal", "=qwen3_coder"),
        ("TOOL_PARSER=hermes MODEL_PATH=Qwen3-30B-A3B SCAFFOLD=ohsdk", "tool_parser", "ok", ""),
        ("TOOL_PARSER=x MODEL_PATH=Qwen3-30B-A3B/step_5/hf SCAFFOLD=oh", "tool_parser", "fatal", "=hermes"),
        ("TOOL_PARSER=hermes MODEL_PATH=Qwen3-30B-A3B", "tool_parser", "skipped", "SCAFFOLD is not set"),
        ("TOOL_PARSER=hermes MODEL_PATH=Qwen3.6-27B SCAFFOLD=oc", "tool_parser", "warn", "=qwen3_coder"),
        ("TOOL_PARSER=hermes MODEL_PATH=qwen3.5-baselines/llama", "tool_parser", "skipped", "does not list"),
        ("MODEL_ENGINE=veomni FUSED_KERNELS=False ACTIVATION_OFFLOAD=0", "veomni", "ok", ""),
        ("MODEL_ENGINE=veomini FUSED_KERNELS=True", "veomni", "warn", "Did you mean 'veomni'"),
        ("MODEL_ENGINE=fsdp FUSED_KERNELS=True", "veomni", "ok", ""),
        ("MODEL_ENGINE=veomni FUSED_KERNELS=True", "veomni", "fatal", "FUSED_KERNELS=False"),
        ("MODEL_ENGINE=veomni ACTIVATION_OFFLOAD=1", "veomni", "fatal", "ACTIVATION_OFFLOAD=False"),
        ("MODEL_ENGINE=veomni FUSED_KERNELS=Ture", "veomni", "fatal", "neither on nor off"),
        ("ENABLE_R3=True MODEL_PATH=Qwen3-30B-A3B MODEL_ENGINE=veomni SP_SIZE=4", "routing_replay", "ok", ""),
        ("ENABLE_R3=True MODEL_PATH=mixtral MODEL_ENGINE=fsdp SP_SIZE=1", "routing_replay", "ok", ""),
        ("ENABLE_R3=False MODEL_PATH=Qwen3-8B MODEL_ENGINE=fsdp SP_SIZE=4", "routing_replay", "ok", ""),
        ("ENABLE_R3=True MODEL_PATH=old", "routing_replay", "fatal", "dense"),
        ("ENABLE_R3=on MODEL_ENGINE=fsdp2 SP_SIZE=2", "routing_replay", "fatal", "FSDP with SP_SIZE above 1"),
        ("ENABLE_R3=False MODEL_PATH=tuned", "routing_replay", "warn", "off on a MoE model"),
        ("AGENT_NAME=null SCAFFOLD=oh", "agent_name", "ok", ""),
        ("AGENT_NAME=coder SCAFFOLD=cc", "agent_name", "ok", ""),
        ("AGENT_NAME=coder SCAFFOLD=oh", "agent_name", "fatal", "AGENT_NAME=null"),
        ("AGENT_NAME=coder SCAFFOLD=ohsdk", "agent_name", "fatal", "AGENT_NAME=null"),
        ("BACKEND=docker", "sandbox_backend", "ok", ""),
        (f"{K8S} {REGISTRY} INLINE_BUILD=false", "sandbox_backend", "ok", ""),
        (f"{K8S} INLINE_BUILD=true", "sandbox_backend", "ok", ""),
        (f"{K8S} HARBOR_OPENSWE_IMAGE_REGISTRY=null INLINE_BUILD=true", "sandbox_backend", "ok", ""),
        (f"{K8S} {REGISTRY} INLINE_BUILD=true", "sandbox_backend", "fatal", "has both"),
        (K8S, "sandbox_backend", "fatal", "has neither"),
        (f"BACKEND=k8s {REGISTRY}", "sandbox_backend", "fatal", "K8S_KUBECONFIG is not set"),
        (f"BACKEND=k8s {REGISTRY} K8S_KUBECONFIG=data", "sandbox_backend", "fatal", "data is no file"),
        ("TRAIN_FILES=[data/a.jsonl,data/*.jsonl] OUTPUT_DIR=new VAL_FILE=null", "paths", "ok", ""),
        ("KUBECONFIG=/dev/null:/dev/zero NCCL_DEBUG_FILE=/dev/nccl.%h.log", "paths", "ok", ""),
        ("KUBECONFIG=/dev/null:/absent", "paths", "fatal", "KUBECONFIG: /absent does not"),
        ("MODEL_PATH=absent", "paths", "fatal", "MODEL_PATH: absent does not exist"),
        ("TRAIN_INDEX=/absent/index.parquet", "paths", "fatal", "TRAIN_INDEX"),
        ("TRAIN_FILES=data/a.jsonl,data/b.jsonl", "paths", "fatal", "data/b.jsonl"),
        ("RESUME_CKPT_DIR=absent", "paths", "fatal", "RESUME_CKPT_DIR"),
        ("LOG_DIR=/absent/logs", "paths", "warn", "nor its parent"),
        ("MODEL_PATH=$(pwd)/old", "paths", "skipped", "MODEL_PATH"),
        ("VENV_PATH=absent", "paths", "fatal", "VENV_PATH"),
        ("VENV_PATH=absent TEMPLATE_MODULES=(a.env)", "paths", "warn", "another Python"),
        ("ENGINE=veomni FUSED_KERNELS=True", "veomni", "fatal", "^ENGINE=veomni does not"),
        (f"{K8S} IMAGE_REGISTRY=images HARBOR_K8S_INLINE_BUILD=true", "sandbox_backend", "fatal", "has both"),
        (
            "SP_SIZE=16 NNODES=2 TRAIN_MODE=sync",
            "sequence_parallel",
            "ok",
            "16 training GPUs, at the default",
        ),
        ("SP_SIZE=8 N_NODES_TRAIN=1 NGPUS_PER_NODE=4", "sequence_parallel", "fatal", "one of 1, 2, 4."),
        (f"{ONE_NODE} MAX_RESP=99999", "training_memory", "ok", "119,999"),
        (f"{ONE_NODE} MAX_RESP=100000", "training_memory", "warn", "120,000.*N_NODES_TRAIN=2"),
        (f"{ONE_NODE} MAX_RESP=100000 N_NODES_TRAIN=2", "training_memory", "ok", "2 nodes"),
        ("LR_SCHEDULER=Constant", "lr_scheduler", "ok", ""),
        ("LR_SCHEDULER=cosine", "lr_scheduler", "warn", "nothing is learnt"),
        ("SCAFFOLD=cc", "val_timeout", "warn", "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC is not set"),
        ("SCAFFOLD=cc HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC=5000", "val_timeout", "ok", "5000 s"),
        ("SCAFFOLD=cc VAL_TIMEOUT=5000", "val_timeout", "ok", "5000 s"),
        ("SCAFFOLD=cc VAL_TIMEOUT=null", "val_timeout", "fatal", "VAL_TIMEOUT is 'null'"),
        (f"{K8S} DATASET_NAME=swe LR_SCHEDULER=constant", "sandbox_backend", "fatal", "has neither"),
        ("INLINE_BUILD=ture HARBOR_K8S_INLINE_BUILD=flase", "spellings", "fatal", "disagree"),
        ("ROLLOUT_IS=token", "rollout_is", "ok", ""),
        ("ROLLOUT_IS=sequence", "rollout_is", "warn", "effective sample size"),
        ("TOOL_PARSER=hermes TOOL_CALL_PARSER=pythonic", "spellings", "fatal", r"env:2\) and .*env:1\)"),
        ("GEN_TP=4 gen_tp=8", "spellings", "fatal", "Keep only GEN_TP"),
        ("AGENT_NAME=null HARBOR_AGENT_NAME=coder", "spellings", "fatal", "disagree"),
        ("INLINE_BUILD=true HARBOR_K8S_INLINE_BUILD=false", "spellings", "fatal", "disagree"),
        ("ACTIVATION_OFFLOAD=0 ENABLE_ACTIVATION_OFFLOAD=False", "spellings", "ok", "agree"),
        ("GEN_TP=$(nproc) gen_tp=3 MODEL_PATH=Qwen3-8B", "spellings", "skipped", "cannot compare"),
        ("GEN_TP=$(nproc) gen_tp=3 MODEL_PATH=Qwen3-8B", "generation_tp", "fatal", r"gen_tp \(3\)"),
    ],
)
def test_a_rule_for_a_run_env(check, settings, name, level, message):
    assert_finds(check(settings), name, level, message)


def test_a_models_config_may_be_large_and_repeat_a_key(check, write):
    layers = json.dumps([f"model.layers.{number}.mlp.experts" for number in range(100_000)])
    write("fp4/config.json", f'{{"dtype": 1, "dtype": 1, "ignore": {layers}, "num_key_value_heads": 2}}')
    assert_finds(check("GEN_TP=2 MODEL_PATH=fp4"), "generation_tp", "ok")


def test_a_rule_with_none_of_its_keys_does_not_apply(check):
    report = check("BACKEND= ENGINE=vllm PATH=/absent:/bin API_PATH=/v1 DATA_PATH=s3://b/k")
    assert [result.name for result in report.checks] == ["run_env"] and report.ok


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (f"{ONE_NODE} MAX_RESP=200000 MODEL_NAME=Qwen3-235B-A22B", "training_memory"),
        ("SCAFFOLD=mine", "val_timeout"),
        ("SCAFFOLD=oh DATASET_NAME=verified", "val_timeout"),
        ("ENGINE=vllm MODEL_ENGINE=fsdp", "spellings"),
        ("TOOL_PARSER= TOOL_CALL_PARSER=hermes", "spellings"),
    ],
)
def test_a_rule_leaves_alone_a_job_that_it_is_not_about(check, settings, name):
    assert name not in check(settings)


def test_a_rule_with_some_of_its_keys_is_skipped_and_names_the_others(write, cli):
    alone = "NNODES=4 SP_SIZE=3 gen_tp=7 TOOL_PARSER=x FUSED_KERNELS=1 AGENT_NAME=a INLINE_BUILD=1 MAX_RESP=9"
    path = write("run.env", f"{alone} VAL_TIMEOUT=60".replace(" ", "\n"))
    text, (_, *checks) = cli("check", path), json.loads(cli("check", path, "--json").out)["checks"]
    assert {check["status"] for check in checks} == {"skipped"}
    assert {check["name"]: check["findings"][0]["missing"] for check in checks} == {
        "topology": ["N_NODES_TRAIN", "N_NODES_ROLLOUT"],
        "sequence_parallel": ["N_NODES_TRAIN"],
        "generation_tp": ["MODEL_PATH"],
        "tool_parser": ["MODEL_PATH"],
        "veomni": ["MODEL_ENGINE"],
        "routing_replay": ["ENABLE_R3"],
        "agent_name": ["SCAFFOLD"],
        "sandbox_backend": ["BACKEND"],
        "training_memory": ["MODEL_PATH", "N_NODES_TRAIN", "MAX_PROMPT"],
        "val_timeout": ["SCAFFOLD"],
    }
    assert "- skipped topology: N_NODES_TRAIN and N_NODES_ROLLOUT are not set.\n" in text.out
    assert text.code == 0 and text.out.endswith("Checks: 1 passed, 10 not run.\n")


@pytest.mark.parametrize(
    ("settings", "name", "missing"),
    [
        ("MODEL_ENGINE=veomni FUSED_KERNELS=False", "veomni", ("ENABLE_ACTIVATION_OFFLOAD",)),
        ("ENABLE_R3=True MODEL_PATH=mixtral MODEL_ENGINE=fsdp", "routing_replay", ("SP_SIZE",)),
        ("ENABLE_R3=True", "routing_replay", ("MODEL_PATH", "MODEL_ENGINE")),
        ("SCAFFOLD=oh", "agent_name", ("HARBOR_AGENT_NAME",)),
    ],
)
def test_a_rule_that_could_judge_only_a_part_does_not_pass(check, settings, name, missing):
    assert [(found.level, found.missing) for found in check(settings)[name].findings] == [
        ("skipped", missing)
    ]


def test_a_value_cannot_steer_the_terminal(check):
    assert r"LR_SCHEDULER=\x1b[2J" in str(check("LR_SCHEDULER='\x1b[2J'"))


def test_routing_replay_needs_a_verl_that_has_it(check, write, tmp_path, monkeypatch):
    write("site/verl/__init__.py", "raise SystemExit('imported')")
    with monkeypatch.context() as patch:
        patch.setattr(trainer_env, "find_spec", lambda name: None)
        assert_finds(check("ENABLE_R3=True"), "verl", "skipped", "not installed")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert_finds(check("ENABLE_R3=True"), "verl", "fatal", "lacks utils/veomni/router_replay.py")
    assert "verl" not in check("ENABLE_R3=False")
    write("site/verl/utils/veomni/router_replay.py", "")
    assert_finds(check("ENABLE_R3=True"), "verl", "ok")


def test_users_extend_the_table_of_tool_parsers(check, monkeypatch):
    monkeypatch.setattr(tool_parsers, "_rules", list(tool_parsers._rules))
    register_tool_parser("MIXTRAL", "mistral")
    register_tool_parser(r"qwen3\.6", "qwen3_xml", scaffolds=["mine"])
    assert_finds(
        check("TOOL_PARSER=hermes MODEL_PATH=mixtral"), "tool_parser", "fatal", "TOOL_PARSER=mistral"
    )
    assert_finds(check("TOOL_PARSER=qwen3_xml MODEL_PATH=Qwen3.6-27B SCAFFOLD=mine"), "tool_parser", "ok")
    assert_finds(check("TOOL_PARSER=qwen3_xml MODEL_PATH=Qwen3.6-27B SCAFFOLD=cc"), "tool_parser", "fatal")


RECIPE = {
    "cluster": {"num_nodes": 4, "gpus_per_node": 8},
    "policy": {
        "model_name": "./Qwen3-8B",
        "megatron_cfg": {"enabled": True, "tensor_model_parallel_size": 4, "context_parallel_size": 2},
        "dtensor_cfg": {"enabled": False, "tensor_parallel_size": 5},
        "generation": {
            "vllm_cfg": {"tensor_parallel_size": 4},
            "colocated": {"enabled": False, "resources": {"num_nodes": 1, "gpus_per_node": 8}},
        },
    },
    "data": {"train": [{"data_path": "data/a.jsonl"}], "validation": {"data_path": "org/hub-set"}},
    "checkpointing": {"checkpoint_dir": "/absent/results"},
    **job(),
}
ROLLOUT = "policy.generation.colocated"
CONTEXT = "policy.megatron_cfg.context_parallel_size"
DTENSOR = "policy.megatron_cfg.enabled=false policy.dtensor_cfg.enabled=true"


@pytest.mark.parametrize(
    ("overrides", "name", "level", "message"),
    [
        ("", "topology", "ok", "1 of 4 nodes"),
        (f"{ROLLOUT}.resources.num_nodes=4", "topology", "fatal", r"nothing of cluster.num_nodes \(4\)"),
        ("cluster.num_nodes=1", "topology", "fatal", "leaves nothing of cluster.gpus_per_node"),
        (f"cluster.num_nodes=1 {ROLLOUT}.resources.gpus_per_node=4", "topology", "ok", "4 of 8 GPUs"),
        ("", "parallelism", "ok", "8 of 24"),
        (f"{CONTEXT}=4", "parallelism", "fatal", "= 16 does not divide the 24"),
        (f"{CONTEXT}=4 {ROLLOUT}.enabled=true", "parallelism", "ok", "16 of 32"),
        (DTENSOR, "parallelism", "fatal", "dtensor_cfg"),
        ("+env.nemo_gym.num_gpu_nodes=1", "parallelism", "skipped", "num_gpu_nodes takes nodes too"),
        (f"+env.nemo_gym.num_gpu_nodes=1 {CONTEXT}=8", "parallelism", "fatal", ""),
        ("cluster.gpus_per_node=${oc.env:UNSET_GPUS}", "parallelism", "skipped", "has no value yet"),
        ("~cluster.num_nodes", "topology", "skipped", "cluster.num_nodes is not set"),
        ("~cluster.num_nodes", "parallelism", "skipped", "cluster.num_nodes is not set"),
        ("~policy.model_name", "generation_tp", "skipped", "policy.model_name is not set"),
        ("", "generation_tp", "ok", ""),
        ("policy.generation.vllm_cfg.tensor_parallel_size=3", "generation_tp", "fatal", "8 KV heads"),
        ("policy.model_name=Qwen/Qwen3-8B", "generation_tp", "skipped", "not a folder"),
        ("", "paths", "ok", "2 model or data paths"),
        ("policy.model_name=/absent/model", "paths", "fatal", "policy.model_name: /absent/model"),
        ("data.train.0.data_path=b.jsonl", "paths", "fatal", r"data.train\[0\].data_path: b.jsonl"),
    ],
)
def test_a_rule_for_a_recipe(write, overrides, name, level, message):
    report = sg.preflight(write("r.json", json.dumps(RECIPE)), overrides=overrides.split())
    assert_finds(report, f"recipe_{name}", level, message)


def test_vllms_size_does_not_count_where_another_backend_generates(write):
    overrides = ["policy.generation.vllm_cfg.tensor_parallel_size=3", "+policy.generation.backend=sglang"]
    report = sg.preflight(write("r.json", json.dumps(RECIPE)), overrides=overrides)
    assert report.ok and "recipe_generation_tp" not in report

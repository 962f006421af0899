import logging
import pickle
import threading

import pytest

import shardgym as sg
from shardgym.checks import fatal, unregister_check
from shardgym.shards.actor.readiness import judge
from shardgym.shards.build import with_policy
from shardgym.testing import FakeCluster
from tests.envs import config, shard

TWO = config(shard("math"), shard("tools", replicas=2))
URL = "http://genrm/health"
GATE = {"services": [{"name": "GENRM", "url": URL, "expected_backends": 2}], "timeout_seconds": 600}


def health(healthy):
    return 200, {"status": "ok", "healthy_backends": healthy, "total_backends": 2}


def failed_start(cfg, cluster, **options):
    with pytest.raises(sg.ShardSetupError) as caught:
        sg.build_sharded_gym_actors(cfg, cluster=cluster, **options)
    assert cluster.is_empty()
    return caught.value


def nodes_used(cfg, cluster):
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        return [status.node_id for status in gym.status()]


def test_replicas_start_side_by_side(cluster):
    cluster.delay_start("math", 1000)
    cluster.delay_start("tools", 1000)
    assert len(set(nodes_used(TWO, cluster))) == 3
    assert 1000 < cluster.now < 1010


def test_a_quick_crash_is_not_hidden_by_a_slow_shard(cluster):
    cluster.delay_start("tools", seconds=1500)
    cluster.fail_start("math", ImportError("sympy"))
    error = failed_start(TWO, cluster)
    assert cluster.now < 10
    assert [(f.shard, f.replica, f.kind, f.phase) for f in error.failures] == [
        ("math", 0, "error", "booting")
    ]
    assert "ImportError: sympy" in str(error)
    assert pickle.loads(pickle.dumps(error)).failures == error.failures


def test_our_deadline_points_at_the_budget(cluster):
    cluster.delay_start("tools", 5000)
    error = failed_start({"env": {"nemo_gym": TWO}}, cluster)
    assert 1800 <= cluster.now < 1810
    assert [(f.shard, f.kind) for f in error.failures] == [("tools", "budget")] * 2
    assert "2 of 3" in str(error) and "Raise env.nemo_gym.spinup_timeout" in str(error)


def test_a_timeout_inside_start_up_does_not(cluster):
    cluster.fail_start("math", TimeoutError("judge did not load"))
    error = failed_start(TWO, cluster)
    assert error.failures[0].kind == "timeout"
    assert "timed out while starting" in str(error) and "judge did not load" in str(error)
    assert "spinup_timeout" not in str(error)


@pytest.mark.parametrize("fault", ["kill_actor", "kill_worker", "kill_node"])
def test_a_death_during_start_up_ends_the_wait(cluster, fault):
    cluster.delay_start("math", 1500)
    cluster.after(20, lambda: getattr(cluster, fault)("node-0" if fault == "kill_node" else "math"))
    assert failed_start(config(shard("math")), cluster).failures[0].kind == "crashed"
    assert cluster.now < 40


def test_a_replica_that_dies_while_others_boot_is_restarted(cluster):
    cluster.delay_start("tools", 100)
    cluster.after(20, lambda: cluster.kill_actor("math"))
    with sg.build_sharded_gym_actors(TWO, cluster=cluster) as gym:
        assert [(s.state, s.restarts) for s in gym.status()] == [("ready", 1), ("ready", 0), ("ready", 0)]


def test_a_broken_runtime_env_has_its_own_kind(cluster):
    cluster.fail_runtime_env("math", "no such package")
    assert failed_start(TWO, cluster).failures[0].kind == "runtime_env"


def test_the_gate_is_polled_while_the_servers_boot(cluster):
    cluster.delay_start("math", 500)
    cluster.serve(URL, lambda now: health(2 if now > 490 else 0))
    nodes_used({**TWO, "external_service_readiness": GATE}, cluster)
    assert cluster.now < 505


def test_the_gate_names_what_it_waits_for_at_either_limit(cluster):
    cluster.serve(URL, lambda now: health(1))
    inner = failed_start({**TWO, "external_service_readiness": GATE}, cluster)
    outer = failed_start({**TWO, "external_service_readiness": GATE, "spinup_timeout": 600}, cluster)
    assert (inner.failures[0].kind, outer.failures[0].kind) == ("timeout", "budget")
    assert "timeout_seconds" in str(inner) and "waiting for services" in str(outer)
    assert all("GENRM has 1 of 2 healthy backends" in str(error) for error in (inner, outer))


def test_all_services_must_pass_in_one_round(cluster):
    services = [{"name": name, "url": f"http://{name}"} for name in "ab"]
    cluster.serve("http://a", lambda now: (200 if now < 50 else 503, {}))
    cluster.serve("http://b", lambda now: (204 if now > 60 else 503, {}))
    gate = {"services": services, "timeout_seconds": 100}
    assert "a answered HTTP 503" in str(failed_start({**TWO, "external_service_readiness": gate}, cluster))


@pytest.mark.parametrize(
    "body",
    [
        b'{"status": "ok", "healthy_backends": 0, "total_backends": 2}',
        b'{"status": "ok", "healthy_backends": 2, "total_backends": 0}',
        b'{"status": "down", "healthy_backends": 2, "total_backends": 2}',
        b'{"status": "ok", "healthy_backends": true, "total_backends": 2}',
        b'{"status": "ok", "healthy_backends": "2", "total_backends": 2.0}',
        b"[]",
        b"\xff OK",
    ],
)
def test_a_200_alone_is_not_ready(body):
    assert judge(200, body, 1) is not None
    assert judge(200, body, None) is None


def test_an_agent_lives_in_one_shard_and_other_servers_need_leave(cluster):
    cfg = config({"name": "a", "config_paths": ["x"]}, {"name": "b", "config_paths": ["y"]})
    for name in "ab":
        cluster.host(name, agents=["same"], servers={"policy_model": "responses_api_models"})
    error = failed_start({**cfg, "allowed_duplicate_entries": ["same"]}, cluster)
    assert {f.kind for f in error.failures} == {"routes"}
    assert "'same' is hosted by shards 'a' and 'b'" in str(error) and "'policy_model'" in str(error)
    cluster.host("b", agents=["other"], servers={"policy_model": "responses_api_models"})
    assert len(nodes_used({**cfg, "allowed_duplicate_entries": ["policy_model"]}, cluster)) == 2


def test_what_cannot_be_shipped_is_a_config_error(cluster):
    lock = threading.Lock()
    with pytest.raises(sg.ShardConfigError, match="postprocess: cannot be pickled"):
        sg.build_sharded_gym_actors(TWO, cluster=cluster, postprocess=lambda row, result: lock)
    with pytest.raises(sg.ShardConfigError, match="base_urls"):
        sg.build_sharded_gym_actors(TWO, cluster=cluster, base_urls=["localhost:8000"])


@pytest.mark.parametrize(
    ("entrypoint", "text"),
    [
        ("no_such.module:Env", "No module named 'no_such'"),
        ("tests.envs:Nope", "no attribute 'Nope'"),
        ("builtins:object", "no run(row)"),
    ],
)
def test_a_wrong_entrypoint_is_named(cluster, entrypoint, text):
    assert text in str(failed_start(config(shard(entrypoint=entrypoint)), cluster))


def test_a_secret_stays_out_of_a_start_up_error(cluster):
    cluster.fail_start("math", RuntimeError("refused sk-123456789"))
    assert "sk-123456789" not in str(failed_start({**TWO, "policy_api_key": "sk-123456789"}, cluster))


def test_shards_keep_off_gpu_nodes_while_cpu_nodes_have_room():
    cluster = FakeCluster([{"CPU": 64, "GPU": 8}, {"CPU": 2}, {"CPU": 2, "labels": {"zone": "b"}}])
    assert set(nodes_used(config(shard(replicas=2)), cluster)) == {"node-1", "node-2"}
    assert nodes_used(config(shard(replicas=5), placement_strategy="SPREAD"), cluster).count("node-0") == 1
    picky = config(shard("g", nodes="gpu"), shard("z", nodes={"zone": "b"}), shard("c", nodes="cpu"))
    assert nodes_used(picky, cluster) == ["node-0", "node-2", "node-1"]
    cluster.occupy("node-1", cpus=2)
    assert set(nodes_used(config(shard(replicas=2)), cluster)) == {"node-0", "node-2"}


@pytest.mark.parametrize(
    ("cfg", "text"),
    [
        (config(shard(actor_cpus=4)), "env/0 needs 4 CPU on one node.*short by 1 CPU"),
        (config(shard(replicas=3)), "needs 3 nodes with room, and the cluster has 2"),
        (config(shard(replicas=3, actor_cpus=2), placement_strategy="PACK"), "a bundle must fit on one node"),
        (
            config(shard(replicas=4), placement_strategy="STRICT_PACK"),
            "one node that suits every bundle and has 4 CPU",
        ),
        (config(shard(nodes="gpu")), "no node matches nodes: gpu"),
        (config(shard(actor_memory="1TiB")), "short by 768 GiB"),
    ],
)
def test_an_impossible_plan_is_refused_at_once_with_each_nodes_figures(cfg, text):
    cluster = FakeCluster([{"CPU": 3}, {"CPU": 3}])
    with pytest.raises(sg.ShardSetupError, match=text) as caught:
        sg.build_sharded_gym_actors(cfg, cluster=cluster)
    assert cluster.now < 1 and cluster.is_empty()
    assert "node-0: has 3 CPU" in str(caught.value) and "node-1: has 3 CPU" in str(caught.value)
    assert {failure.kind for failure in caught.value.failures} == {"placement"}


def test_a_busy_cluster_is_waited_for_and_the_wait_says_what_for(caplog):
    cluster = FakeCluster([{"CPU": 4}])
    cluster.occupy("node-0", cpus=3, seconds=250)
    cfg = config(shard(actor_cpus=2))
    assert "placement_timeout (180 s)" in str(failed_start(cfg, cluster))
    with caplog.at_level(logging.WARNING):
        assert nodes_used(cfg, cluster) == ["node-0"]
    assert 250 <= cluster.now < 255
    assert "busy resources" in caplog.text and "short by 1 CPU" in caplog.text


def test_an_autoscaling_cluster_is_waited_for_until_a_node_that_suits_joins():
    cluster = FakeCluster([{"CPU": 1}], autoscaling=True)
    cluster.after(30, lambda: cluster.add_node({"CPU": 8, "GPU": 1}))
    cluster.after(90, lambda: cluster.add_node({"CPU": 8}))
    assert nodes_used(config(shard(actor_cpus=8, nodes="cpu")), cluster) == ["node-2"]


def test_cpu_pools_that_do_not_fit_beside_the_shards_fail_the_start():
    cluster = FakeCluster([{"CPU": 4}])
    cfg = config(shard(actor_cpus=2), cpu_pools={"judge": {"num_workers": 3}})
    assert "judge" in str(failed_start(cfg, cluster))
    assert nodes_used({**cfg, "cpu_pools": {"judge": {"num_workers": 2}}}, cluster) == ["node-0"]


def test_a_node_that_dies_before_its_actor_runs_is_a_crash(cluster):
    cluster.after(0.2, lambda: [cluster.kill_node(node) for node in cluster.node_ids])
    with pytest.raises(sg.ShardSetupError, match="node has died") as raised:
        sg.build_sharded_gym_actors(config(), cluster=cluster)
    assert raised.value.failures[0].kind == "crashed" and cluster.now < 20


def test_the_budget_points_at_a_runtime_env_that_never_comes(cluster):
    cluster.delay_runtime_env("env", 10**6)
    with pytest.raises(sg.ShardSetupError, match="slow or wrong runtime_env"):
        sg.build_sharded_gym_actors(config(shard(runtime_env={"pip": ["huge"]})), cluster=cluster)


@pytest.mark.parametrize(
    ("urls", "sent"), [(["http://a/v1", None], "http://a/v1"), (["http://a", "http://b"],) * 2]
)
def test_a_lone_policy_url_reaches_gym_as_text(urls, sent):
    [spec] = with_policy(sg.parse_shard_plan({"config_paths": ["a.yaml"]}), urls, None).shards
    assert spec.config["policy_base_url"] == sent


def test_a_users_start_up_check_sees_the_whole_recipe(cluster):
    sg.register_check("steps", at_start=True)(
        lambda job: [fatal(f"{job.select('steps')} steps.", "Take more.")]
    )
    try:
        with pytest.raises(sg.ShardConfigError, match="3 steps"):
            sg.build_sharded_gym_actors({"steps": 3, "nemo_gym": config()}, cluster=cluster)
    finally:
        unregister_check("steps")

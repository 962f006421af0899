"""What we rely on of Ray's private interfaces. If one of these fails, Ray has changed: mend `private.py`."""

import inspect
import json
import os
import re
import secrets
import sys
import tempfile

import pytest

from shardgym.cluster.ray import private
from shardgym.process.child import spawn
from tests.support import ROOT, eventually, python

PRIVATE_USE = re.compile(
    r"\bray\.(\w+\.)*(_|experimental)|from ray import _|__ray_|\._default_options|\._actor_id|\.worker\."
)


def holds(script, *arguments, **options):
    done = python("-c", f"from shardgym.cluster.ray import private\n{script}", *arguments, **options)
    assert done.returncode == 0, f"Ray no longer works as private.py expects:\n{done.stderr}"


def test_no_other_file_reaches_into_ray():
    files = [
        path for path in (ROOT / "src").rglob("*.py") if re.search(r"(import|from) ray\b", path.read_text())
    ]
    found = {
        path.name for path in files if PRIVATE_USE.search(re.sub(r"shardgym[\w.]+", "", path.read_text()))
    }
    assert found == {"private.py"}


def test_each_use_has_its_test():
    own = [
        name for name, value in vars(private).items() if getattr(value, "__module__", "") == private.__name__
    ]
    own += [name for name in vars(private.NodeProcesses) if not name.startswith("_")]
    source = inspect.getsource(inspect.getmodule(holds))
    assert len(own) > 10 and [name for name in own if f".{name}(" not in source] == []


def test_the_connection_and_the_kind_of_process(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    def look():
        return private.connection(), private.is_actor_or_task()

    theirs, in_task = ray.get(look.remote(), timeout=60)
    assert None not in (theirs, private.connection()) and theirs != private.connection()
    assert (in_task, private.is_actor_or_task()) == (True, False)
    holds("assert private.connection() is None")

    class Judge:
        def __init__(self):
            self.name = ray.get_runtime_context().get_task_function_name()

        def look(self):
            return self.name, private.is_before_its_actor()

    judge = ray.remote(num_cpus=0)(Judge).remote()
    assert ray.get(judge.look.remote(), timeout=60) == (private.constructor_name(Judge), False)


@pytest.mark.ray
def test_a_second_cluster_is_another_connection_and_can_do_without_an_exporter():
    script = """
import inspect
import shardgym as sg
from ray.util import metrics
from ray._private.utils import get_dashboard_dependency_error
from ray._private.worker import connect, global_worker

assert "node.metrics_agent_port" in inspect.getsource(connect)
with sg.local_cluster([{"CPU": 0}]):
    first, counter = private.connection(), metrics.Counter("rows")
    port = global_worker.node.metrics_agent_port
    assert (port == -1) == bool(get_dashboard_dependency_error())  # Only `ray[default]` has an agent.
    with private.no_metrics_exporter():
        assert global_worker.node.metrics_agent_port == -1
    assert global_worker.node.metrics_agent_port == port
with sg.local_cluster([{"CPU": 0}]):
    assert private.connection() not in (None, first)
    counter.inc()  # If Ray's kind of metrics had changed in between, this would abort the process.
    metrics.Counter("more_rows").inc()
"""
    holds(script)


def test_what_is_free_on_each_node(ray_cluster):
    free = private.free_by_node()
    assert [free[node_id]["CPU"] for node_id in ray_cluster.node_ids] == [4, 4, 4]


def test_actors(ray_cluster):
    import ray

    @ray.remote(num_cpus=0.5, memory=2**20)
    class Judge:
        def __init__(self, good):
            assert good

        def ids(self):
            return ray.get_runtime_context().get_actor_id(), ray.get_runtime_context().get_worker_id()

    assert {"num_cpus": 0.5, "memory": 2**20}.items() <= private.declared_options(Judge).items()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(private.built(Judge.remote(False)), timeout=60)
    judge = Judge.remote(True)
    ray.get(private.built(judge), timeout=60)
    actor_id, worker_id = ray.get(judge.ids.remote(), timeout=60)
    assert private.actor_id(judge) == actor_id and worker_id in private.live_worker_ids()
    assert not private.is_dead(actor_id)
    ray.kill(judge)
    eventually(lambda: worker_id not in private.live_worker_ids() and private.is_dead(actor_id))


def test_the_signs_of_an_autoscaler(ray_cluster):
    import dataclasses

    from ray._private import ray_constants
    from ray.autoscaler._private import autoscaler, monitor
    from ray.experimental import internal_kv

    assert not private.has_cluster_config() and not private.autoscaler_node_types()
    assert "active_nodes" in {field.name for field in dataclasses.fields(autoscaler.AutoscalerSummary)}
    assert re.search(r'"autoscaler_report".*DEBUG_AUTOSCALING_STATUS', inspect.getsource(monitor), re.DOTALL)
    report = {"autoscaler_report": {"active_nodes": {"cpu_workers": 2}}}
    internal_kv._internal_kv_put(ray_constants.DEBUG_AUTOSCALING_STATUS, json.dumps(report))
    try:
        assert private.autoscaler_node_types() == ["cpu_workers"]
    finally:
        internal_kv._internal_kv_del(ray_constants.DEBUG_AUTOSCALING_STATUS)


def test_a_drivers_ways_in_and_out(ray_cluster):
    script = """
import os, sys, ray
from ray._private import ray_constants, worker

private.refuse_client()
seen = []
worker._maybe_modify_runtime_env = lambda *_: seen.append(ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
private.init_in_place(private.latest_address(), _node_ip_address="127.0.0.1")
assert seen == [False] and ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
assert len(private.node_sockets()) == 2 and all(map(os.path.exists, private.node_sockets()))
assert private.plain_class(ray.remote(type("Judge", (), {}))).__bases__ == (object,)
assert private.visibility_variable("GPU") == "CUDA_VISIBLE_DEVICES" and not private.visibility_variable("zone")
farewells = []
for _ in range(2):
    private.bound_farewell(lambda call: farewells.append(call()))
after = []
private.after_shutdown(lambda: after.append(ray.is_initialized()))
sys.excepthook(ValueError, ValueError(), None)
ray.shutdown()
assert len(farewells) == 3 and after == [False]
"""
    holds(script, env={"RAY_ADDRESS": ray_cluster.address})


def test_the_heads_store_is_read_without_joining_and_tells_who_lives(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Writer:
        def write(self):
            private.HeadStore().put("test/key", "value")
            return ray.get_runtime_context().get_worker_id()

    writer, outside = Writer.remote(), private.HeadStore(ray_cluster.address)
    ours, theirs = ray.get_runtime_context().get_worker_id(), ray.get(writer.write.remote(), timeout=60)
    assert outside.items("test/") == {"test/key": "value"}
    assert outside.living([ours, theirs, "0" * len(ours)]) == {ours, theirs}
    ray.kill(writer)
    eventually(lambda: private.HeadStore().living([ours, theirs]) == {ours})
    outside.remove("test/", as_prefix=True)
    assert outside.items("test/") == {}


def test_the_count_of_gpus():
    script = """
from ray._private.accelerators import get_accelerator_manager_for_resource as manager
manager("GPU").get_current_node_num_accelerators = staticmethod(lambda: 8)
assert private.gpus_here() == 2
"""
    holds(script, env={"CUDA_VISIBLE_DEVICES": "0,3"})


def test_settings_apply_after_the_import_and_are_undone():
    script = """
import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_utils import is_token_auth_enabled

assert ray_constants.ENABLE_RAY_CLUSTER and not is_token_auth_enabled()
with private.driver_settings({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}):
    assert not ray_constants.ENABLE_RAY_CLUSTER and is_token_auth_enabled()
    assert ray._private.services.get_node_ip_address() == "127.0.0.1"
assert ray_constants.ENABLE_RAY_CLUSTER and not is_token_auth_enabled()
"""
    holds(script, env={"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})


def test_a_ray_that_starts_its_api_server_in_another_way_is_refused():
    script = "from ray._private.node import Node; del Node.start_api_server\n"
    script += "from shardgym.cluster.ray import private; private.remove_api_server()"
    assert "will not run it embedded" in python("-c", script).stderr


def watch_a_node(folder):
    """Runs under a warden, which ends the node."""
    import psutil

    options = {"node_ip_address": "127.0.0.1", "node_name": "n1", "labels": {"zone": "b"}, "temp_dir": folder}
    node = private.NodeProcesses({**options, "num_cpus": 0, "dashboard_agent_listen_port": 0})
    node.wait_until_joined(60)
    ((name, labels),) = node.live_nodes(30)
    assert (name, labels["zone"], labels["ray.io/node-id"]) == ("n1", "b", node.node_id)
    assert node.address.startswith("127.0.0.1:") and not node.exit_codes()
    children = psutil.Process().children()
    assert not any("dashboard.py" in " ".join(child.cmdline()[:3]) for child in children)
    next(child for child in children if child.name() == "raylet").kill()
    eventually(lambda: node.exit_codes().get("raylet") == -9)


@pytest.mark.ray
def test_a_node_starts_without_an_api_server_and_tells_of_its_processes(tmp_path):
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
    env = {**os.environ, **env, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory(prefix="sg", dir="/tmp") as folder:
        script = f"from {__name__} import watch_a_node; watch_a_node({folder!r})"
        child = spawn([sys.executable, "-c", script], env=env, log=tmp_path / "log")
        try:
            assert child.wait(120) == 0, f"Ray no longer works as private.py expects:\n{child.log_tail()}"
        finally:
            child.stop()
            child.wait(10)


def test_the_oldest_ray_that_we_admit_is_the_one_that_is_tested():
    (floor,) = re.findall(r'"ray>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert f"ray=={floor}" in (ROOT / "constraints-oldest.txt").read_text().split()

"""The manual's `RayJob`, with this test in the place of KubeRay's operator and a host for each pod."""

import contextlib
import os
import re
import secrets
import subprocess

import yaml

from tests.docs.snippets import SNIPPETS
from tests.support import eventually

[JOB] = [yaml.safe_load(each.text)["spec"] for each in SNIPPETS.values() if "kind: RayJob" in each.text]
SHARDS = """
shards:
  - name: sums
    backend: python
    entrypoint: shardgym.demo:AddFractions
    replicas: 2
    nodes: {shardgym/group: gym}
"""
# As in a container, the end of the first process is the end of all.
CONTAINER = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


def test_the_rayjob_runs_on_the_workers_that_it_labels(hosts, tmp_path):
    cluster, head = JOB["rayClusterSpec"], hosts.address("head")
    env = {name: value for name, value in os.environ.items() if not re.match("RAY_A(UTH|DDRESS)", name)}
    if cluster.get("authOptions") == {"mode": "token"}:
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    (tmp_path / "shards.yaml").write_text(SHARDS)

    with contextlib.ExitStack() as pods:

        def start(host, group, *role):
            limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
            params = {"num-cpus": limits["cpu"], **group["rayStartParams"]}
            flags = [f"--{key}={value}" for key, value in params.items()]
            flags += [f"--node-ip-address={hosts.address(host)}", "--object-store-memory=100000000"]
            log = pods.enter_context((tmp_path / host).open("w"))
            command = (*CONTAINER, "ray", "start", "--block", *role, *flags)
            output = {"stdout": log, "stderr": subprocess.STDOUT, "env": {**env, "PYTHONUNBUFFERED": "1"}}
            pod = pods.enter_context(hosts.popen(host, *command, **output))
            pods.callback(pod.kill)
            return host, pod

        def joined(host, pod):
            said = (tmp_path / host).read_text()
            assert pod.poll() is None, said
            return "Ray runtime started" in said

        own = ("--port=6380", "--ray-client-server-port=6381", "--temp-dir=/tmp/kube")
        started = [start("head", cluster["headGroupSpec"], "--head", *own)]
        [workers] = cluster["workerGroupSpecs"]
        started += [start(host, workers, f"--address={head}:6380") for host in ("node1", "node2")]
        eventually(lambda: all(joined(*each) for each in started), 120)
        entrypoint = JOB["entrypoint"].replace("/app", str(tmp_path)).split()
        submit = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--")
        done = hosts.run("head", *submit, *entrypoint, env=env)

    assert done.returncode == 0, done.stdout + done.stderr
    nodes = re.findall(r"sums\S* +│ (\w{8}) ", done.stdout)
    assert len(set(nodes)) == 2, done.stdout

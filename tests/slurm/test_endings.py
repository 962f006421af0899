"""Every way in which a job ends, on the real scheduler."""

import signal
import sys
import time

import pytest

from tests.support import eventually

pytestmark = pytest.mark.slurm

ONE_NODE = {
    "job_name": "end",
    "time": "5",
    "groups": [{"name": "solo", "nodes": 1, "cpus_per_node": 1, "memory": "2G"}],
}
LIKE_GROUPS = {**ONE_NODE, "groups": [{"name": "train", "nodes": 1}, {"name": "rollout", "nodes": 2}]}
# Slurm signals processes one by one. With `wait`, the shell could end with its child, before its own signal.
CHECKPOINTING = (
    "trap 'sleep 3; touch saved; exit' TERM; touch started; setsid sleep 999 & while :; do sleep 0.1; done"
)


def python_that(project, node, action):
    """An interpreter that does something else on one node."""
    python = project / "python"
    python.write_text(
        f'#!/bin/bash\nif [[ $SLURMD_NODENAME == {node} ]]; then {action}; fi\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    return "./python"


def start(slurm, project, job, *command):
    waiter = slurm.popen(*slurm.launcher(job, "--wait", "--", *command, cwd=project), cwd=project)
    eventually(lambda: (project / "started").exists() or waiter.poll() is not None, 90)
    assert waiter.poll() is None, waiter.communicate()
    return waiter


def raylets(slurm, *nodes):
    return slurm.job_processes(*nodes, running="/raylet/raylet ")


def test_scancel_ends_our_steps_and_spares_another_ray_on_the_same_node(slurm, project):
    neighbour = project / "neighbour"
    neighbour.mkdir()
    job = {**ONE_NODE, "sbatch_options": ["--nodelist=n3"]}
    use_ray = "import ray; ray.init(); print('answer', ray.get(ray.remote(lambda: 42).remote()))"
    script = f'touch started; until [ -e go ]; do sleep 0.1; done; python -c "{use_ray}"'
    with start(slurm, neighbour, job, "sh", "-c", script) as other:
        [other_id], [other_raylet] = slurm.job_ids("running"), raylets(slurm)
        job["services"] = [{"name": "lb", "command": "sleep 999", "memory": "1G"}]
        with start(slurm, project, job, "bash", "-c", CHECKPOINTING) as waiter:
            [job_id] = set(slurm.job_ids("running")) - {other_id}
            assert len(raylets(slurm, "n3")) == 2
            slurm.run("scancel", job_id)
            _, stderr = waiter.communicate(timeout=60)
        assert waiter.returncode == 143
        assert "CANCELLED" in stderr
        assert (project / "saved").exists()
        assert raylets(slurm) == [other_raylet]
        assert not slurm.job_processes(running="sleep 999")
        (neighbour / "go").touch()
        stdout, _ = other.communicate(timeout=60)
    assert other.returncode == 0
    assert "answer 42" in stdout
    assert "error" not in stdout
    assert not list((slurm.root / "tmp").glob("sg*"))


def test_the_wait_for_nodes_is_bounded_and_names_the_missing_one(slurm, project):
    job = {**LIKE_GROUPS, "join_timeout": 8, "python": python_that(project, "n[23]", "exec cat")}
    done = slurm.launch(job, "--wait", "--", "touch", "ran", cwd=project)
    assert done.returncode == 1
    assert "did not join Ray within join_timeout (8 s)" in done.stdout
    assert "n2, n3 (rollout)" in done.stdout
    assert not (project / "ran").exists()


def test_a_node_that_cannot_start_ray_ends_the_wait_at_once(slurm, project):
    job = {**LIKE_GROUPS, "python": python_that(project, "n3", "export RAY_OVERRIDE_RESOURCES=broken")}
    done = slurm.launch(job, "--wait", "--", "touch", "ran", cwd=project)
    assert done.returncode == 1
    assert "Ray could not start on n3 (rollout)" in done.stdout
    assert "JSONDecodeError" in done.stdout
    assert not (project / "ran").exists()


def test_a_lost_worker_leaves_the_job_running_and_a_lost_head_ends_it(slurm, project):
    with start(slurm, project, LIKE_GROUPS, "sh", "-c", "touch started; sleep 999") as waiter:
        [log] = (project / "logs").glob("*.log")
        raylets(slurm, "n3")[0].kill()
        eventually(lambda: "shardgym on n3: Ray exited" in log.read_text() and not slurm.job_processes("n3"))
        time.sleep(1)
        assert len(raylets(slurm)) == 2
        raylets(slurm, "n1")[0].kill()
        stdout, _ = waiter.communicate(timeout=60)
    assert waiter.returncode == 1
    assert stdout.count("Ray's raylet was killed by SIGKILL") == 2


def test_wait_follows_a_requeued_job_into_its_next_run(slurm, project):
    job = {**ONE_NODE, "job_name": "Müller's 实验 100%j"}
    first_run_waits = '[ -n "$SLURM_RESTART_COUNT" ] && exit 5; touch started; sleep 999'
    with start(slurm, project, job, "sh", "-c", first_run_waits) as waiter:
        [job_id] = slurm.job_ids("running")
        slurm.run("scontrol", "requeue", job_id)
        eventually(lambda: slurm.job_ids("pending") and slurm.is_idle())
        time.sleep(2)  # slurmd refuses a credential from the second in which it revoked the last.
        slurm.run("scontrol", "update", f"jobid={job_id}", "starttime=now")
        stdout, _ = waiter.communicate(timeout=60)
    assert waiter.returncode == 5
    assert stdout.count("Ray is up") == 2
    assert (project / f"logs/{job['job_name']}-{job_id}.log").exists()


def test_a_failed_service_ends_the_job_and_shows_its_log(slurm, project):
    job = {**ONE_NODE, "services": [{"name": "lb", "command": "echo port is taken; exit 3", "memory": "1G"}]}
    done = slurm.launch(job, "--wait", "--", "sleep", "999", cwd=project)
    assert done.returncode == 1
    assert "step service-lb ended with exit code 3" in done.stdout
    assert "port is taken" in done.stdout


def test_a_container_wraps_every_step_and_keeps_our_variables_and_a_missing_command_is_127(slurm, project):
    """pyxis is not installed, so a wrapper notes its flags and gives the rest to the real srun.

    As pyxis does, it puts the image's variables over the job's, but for those that --container-env names.
    """
    image = ["KEY", "ASKED", "BY_VARIABLE", "OTHER", "RAY_AUTH_MODE", "RAY_event_stats", "RAY_ADDRESS"]
    image += ["SHARDGYM_HEAD_HOST", "SHARDGYM_SERVICE_LB_HOSTS"]
    wrapper = project / "bin/srun"
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/bash\n"
        "[[ $1 != --help ]] || exec echo '  --container-env=NAME[,NAME...]'\n"
        "for word; do case $word in\n"
        '  --container-env=*) kept=${word#*=};; --container-*) flags+=("$word");; *) rest+=("$word");;\n'
        "esac; done\n"
        f'for name in {" ".join(image)}; do [[ ,$kept, == *,$name,* ]] || export "$name=image"; done\n'
        'echo "${flags[*]}" >>flags\nPATH=${PATH#*:} exec srun "${rest[@]}"\n'
    )
    wrapper.chmod(0o755)
    job = {
        **ONE_NODE,
        "container": {
            "image": "nvcr.io#nvidia/nemo-rl:v1",
            "mounts": ["/data:/data:ro"],
            "options": ["--container-env=ASKED"],
        },
        "required_env": ["KEY"],
        "python": sys.executable,
        "services": [{"name": "lb", "command": "env >service.env; sleep 999", "memory": "1G"}],
    }
    job["groups"] = [{**job["groups"][0], "resources_command": "env >head.env"}]
    env = {"PATH": f"{wrapper.parent}:{slurm.env['PATH']}", "PYXIS_CONTAINER_ENV": "BY_VARIABLE"}
    env |= dict.fromkeys(("KEY", "ASKED", "BY_VARIABLE", "OTHER", "RAY_event_stats"), "1")
    done = slurm.launch(job, "--wait", "--", "no-such-trainer", cwd=project, env=env)
    assert done.returncode == 127
    assert "Cannot run no-such-trainer: No such file" in done.stdout
    flags = (
        "--container-image=nvcr.io#nvidia/nemo-rl:v1 "
        f"--container-mounts=/data:/data:ro,{project}:{project} --container-workdir={project}"
    )
    assert (project / "flags").read_text().splitlines() == [flags, flags]
    for name in ("service.env", "head.env"):
        lines = (project / name).read_text().splitlines()
        assert "KEY=1" in lines
        assert [line for line in lines if line.endswith("=image")] == ["OTHER=image"]


def test_a_saved_script_checks_its_variables_again_in_the_job(slurm, project):
    job = {**ONE_NODE, "required_env": ["ROUTE", "KEY", "SET"]}
    script = slurm.launch(job, "--", "true", cwd=project, env={"ROUTE": "a", "KEY": "b", "SET": "c"}).stdout
    job_id = slurm.run(
        "sbatch", "--parsable", stdin=script, cwd=project, env={"KEY": " ", "SET": "c"}
    ).stdout.strip()
    eventually(lambda: job_id in slurm.job_ids("failed"))
    assert "unset or empty in the job: ROUTE KEY." in (project / f"logs/end-{job_id}.log").read_text()


def test_submit_prints_the_id_and_returns(slurm, project):
    done = slurm.launch({**ONE_NODE, "sbatch_options": ["--hold"]}, "--submit", "--", "true", cwd=project)
    assert done.returncode == 0
    assert slurm.job_ids("pending") == [done.stdout.strip()]


def test_a_job_that_is_cancelled_in_the_queue_is_no_success(slurm, project):
    command = slurm.launcher({**ONE_NODE, "sbatch_options": ["--hold"]}, "--wait", "--", "true", cwd=project)
    with slurm.popen(*command, cwd=project, env={"SQUEUE_PARTITION": "another"}) as waiter:
        assert any("PENDING (JobHeldUser)" in line for line in waiter.stderr)
        slurm.run("scancel", *slurm.job_ids("pending"))
        assert waiter.wait(30) == 1


def test_ctrl_c_leaves_the_job_queued_and_says_how_to_cancel_it(slurm, project):
    command = slurm.launcher({**ONE_NODE, "sbatch_options": ["--hold"]}, "--wait", "--", "true", cwd=project)
    with slurm.popen("env", "--default-signal=INT", *command, cwd=project) as waiter:
        assert any("PENDING" in line for line in waiter.stderr)
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(30) == 130
        [job_id] = slurm.job_ids("pending")
        assert f"scancel {job_id}" in waiter.stderr.read()


def test_a_refusal_by_sbatch_is_passed_on(slurm, project):
    done = slurm.launch({**ONE_NODE, "partition": "nowhere"}, "--submit", "--", "true", cwd=project)
    assert done.returncode == 1
    assert "invalid partition specified: nowhere" in done.stderr
    assert "Traceback" not in done.stderr

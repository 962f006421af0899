import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from shardgym.process.child import spawn
from shardgym.process.forking import ForkServer
from tests.support import alive, all_gone, eventually, family

# Leaves a daemon behind: in a session of its own, deaf to SIGTERM, and with its parent gone.
FAMILY = "(setsid sh -c 'trap \"\" TERM; echo $$; sleep 600' &); exec sleep 600"


def start_family(log):
    child = spawn(["sh", "-c", FAMILY], log=log)
    return child, int(eventually(child.log_tail))


def run_family():
    os.execvp("sh", ["sh", "-c", FAMILY])


def test_an_exit_code_comes_with_this_lifes_log(tmp_path):
    for word in ("first", "second"):
        child = spawn(["sh", "-c", f"echo {word}; exit 3"], log=tmp_path / "log")
        assert child.wait(10) == 3
    assert child.obituary("It").startswith("It exited with code 3.") and child.log_tail() == "second"


def test_a_missing_program_is_named(tmp_path):
    child = spawn(["no-such-program"], log=tmp_path / "log")
    assert child.wait(10) == 127 and "no-such-program" in child.log_tail()


@pytest.mark.parametrize("victim", ["nobody", "child", "warden", "keeper"])
def test_no_descendant_is_left_whichever_process_is_killed(tmp_path, victim):
    child, daemon = start_family(tmp_path / "log")
    warden = psutil.Process(child.pid).parent()
    if victim == "nobody":
        child.stop(0.1)
    else:
        os.kill({"child": child.pid, "warden": warden.pid, "keeper": warden.ppid()}[victim], signal.SIGKILL)
    assert child.wait(10) < 0
    assert not alive(daemon) and not alive(child.pid)


def test_a_child_ends_with_its_owner_even_if_a_fork_of_the_owner_lives_on():
    script = f"""
import os, time
from shardgym.process.child import spawn
child = spawn(["sh", "-c", {FAMILY!r}])
time.sleep(0.5)
fork = os.fork()
if fork:
    print(fork, flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        _, fork = sorted(int(owner.stdout.readline()) for _ in range(2))
        others = set(family(owner.pid)) - {fork}
        owner.kill()
    try:
        assert len(others) >= 5 and all_gone(others)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_blocked_sigint_is_not_inherited(tmp_path):
    children = []

    def start():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        children.append(spawn(["grep", "SigBlk", "/proc/self/status"], log=tmp_path / "log"))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    assert children[0].wait(10) == 0 and int(children[0].log_tail().split()[1], 16) == 0


def test_each_fork_takes_only_its_own_descendants_along(tmp_path):
    server = ForkServer("importlib:import_module", ["tests.process.test_children"])
    forks = [server.fork("tests.process.test_children:run_family", log=tmp_path / str(n)) for n in range(2)]
    daemons = [int(eventually(fork.log_tail)) for fork in forks]
    os.kill(forks[0].pid, signal.SIGKILL)
    assert forks[0].wait(10) == -signal.SIGKILL
    assert [alive(pid) for pid in daemons] == [False, True]
    server.close()
    assert server.process.wait(10) is not None and not alive(daemons[1])
    assert forks[1].wait(10) is not None


def test_a_fork_of_a_parent_that_failed_to_load_does_not_hang(tmp_path):
    server = ForkServer("importlib:import_module", ["no_such_module"], log=tmp_path / "log")
    fork = server.fork("os:getpid")
    assert fork.wait(10) is not None and fork.pid is None
    assert server.process.wait(10) == 1 and "no_such_module" in server.process.log_tail()

"""What the pools under test run. It imports little, so that a warm parent starts quickly."""

import ctypes
import itertools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path


def act(item):
    """Do what `(verb, *arguments)` says. Anything else comes back as it is."""
    return globals()[item[0]](*item[1:]) if isinstance(item, tuple) else item


def sleep(seconds):
    time.sleep(seconds)
    return seconds


def meet(folder, count):
    """Leave a file in the folder, and wait until it has this many."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    return count


def hang():
    """In C, holding the GIL, where no signal handler runs."""
    return sum(itertools.repeat(0, 10**13))


def segfault():
    ctypes.string_at(0)


def exit_with(code):
    os._exit(code)


def throw(error):
    raise error


def throw_a_lock():
    raise LookupError(threading.Lock())


def lock():
    return threading.Lock()


def hold(mebibytes, seconds=0):
    block = b"x" * (mebibytes << 20)
    time.sleep(seconds)
    return len(block)


def hold_in_children(children, mebibytes):
    for _ in range(children):
        if os.fork() == 0:
            hold(mebibytes, 600)
    time.sleep(600)


def share_with_children(children, mebibytes):
    block = b"x" * (mebibytes << 20)
    for _ in range(children):
        if os.fork() == 0:
            time.sleep(0.5)
            os._exit(0)
    for _ in range(children):
        os.wait()
    return len(block)


def fork_and_return():
    if child := os.fork():
        os.waitpid(child, 0)
    return "child" if child == 0 else "parent"


def pid():
    return os.getpid()


def note(path, then=None):
    """Add a line to a file, as proof of each start."""
    with open(path, "a") as file:
        file.write(f"{os.getpid()}\n")
    return act(then)


def daemonize(path, then=None):
    """Leave a grandchild in a session of its own, whose parent is gone."""
    subprocess.run(["sh", "-c", f"setsid sleep 600 >/dev/null 2>&1 & echo $! > {path}"], check=True)
    return act(then)


def ring_alarm():
    def ring(*_):
        raise TimeoutError("rang")

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(5)
    except TimeoutError as error:
        return str(error)


def leave_alarm():
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 0.2)


def warm_parent():
    """The worker's parent is its warden, and the warden's is the warm parent."""
    return int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])


def kill_host():
    import psutil

    actor = next(parent for parent in psutil.Process().parents() if parent.cmdline()[0].startswith("ray::"))
    actor.kill()
    time.sleep(600)


class Unloadable:
    """Pickles, and then fails to load."""

    def __reduce__(self):
        return int, ("not a number",)


def unloadable():
    return Unloadable()


class Unbuildable:
    def __init__(self, how):
        act(how)


class Sandbox:
    """Keeps notes in memory, and logs to `folder` when it is built and closed."""

    def __init__(self, folder):
        self.folder = Path(folder)
        if (self.folder / "broken").exists():
            raise OSError("the licence server is away")
        note(self.folder / "built")
        self.notes = []

    def run(self, item):
        self.notes.append(act(item))
        return list(self.notes)

    async def total(self, start=0):
        return sum(self.notes, start)

    def close(self):
        time.sleep(0.1)
        note(self.folder / "closed")


def lines(path):
    return path.read_text().split() if path.exists() else []


def kinds(outcomes):
    return [outcome.value if outcome.ok else outcome.failure.kind for outcome in outcomes]

"""Python environments whose rows say what to do."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path


def shard(name="env", kind="AsyncEnv", **keys):
    return {"name": name, "backend": "python", "entrypoint": f"tests.envs:{kind}", **keys}


def config(*shards, **keys):
    return {"shards": list(shards) or [shard()], **keys}


class LockedError(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()
        self.status = 503


class KeywordError(Exception):
    def __init__(self, *, text, status_code):
        super().__init__(text)
        self.status_code = status_code


def throw(error):
    raise error


class Raises:
    """Raises the error as it is pickled, or as it loads."""

    def __init__(self, error, as_it):
        self.error, self.as_it = error, as_it

    def __reduce__(self):
        return (throw, (self.error,)) if self.as_it == "loads" else throw(self.error)


LISTENER = """
import os, socket, time
listener = socket.create_server(("127.0.0.1", int(os.environ["SHARDGYM_PORT_LOW"])))
print(listener.getsockname()[1], flush=True)
time.sleep(600)
"""


class SyncEnv:
    def __init__(self, folder=None, boot_seconds=0, boot=None, grandchild=False):
        self.folder = folder and Path(folder)
        self.port = None
        if grandchild:
            # A daemon: in a session of its own, and with its parent gone.
            command = [sys.executable, "-c", LISTENER]
            script = f"import subprocess; subprocess.Popen({command}, start_new_session=True)"
            self.port = int(
                subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout.readline()
            )
        self.mark(f"booting-{os.getpid()}")
        time.sleep(boot_seconds)
        self.act({"do": boot})

    def mark(self, name):
        if self.folder:
            (self.folder / name).touch()

    def act(self, row):
        match row.get("do"):
            case "raise":
                raise ValueError(f"bad row {row.get('n')}")
            case "timeout":
                raise TimeoutError("the judge is slow")
            case "locked":
                raise LockedError("holds a lock")
            case "keywords":
                raise KeywordError(text="needs keywords", status_code=429)
            case "sys.exit":
                sys.exit(2)
            case "exit":
                print("last words")
                os._exit(7)
            case "segfault":
                ctypes.string_at(0)
            case "sigkill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "unlucky" if (deaths := len(list(self.folder.glob(f"died-{row['n']}-*")))) < row["deaths"]:
                self.mark(f"died-{row['n']}-{deaths}")
                self.act({"do": "kill actor"})
            case "kill actor":
                os.kill(_actor_pid(), signal.SIGKILL)
                time.sleep(30)
            case "stick":
                sum(itertools.repeat(0, 10**13))
            case "crash":
                from shardgym.testing import crash

                crash(row.get("code", -signal.SIGSEGV))
            case "unpicklable":
                return threading.Lock()
            case "exits as it loads":
                return Raises(row["error"], as_it="loads")
            case "echo":
                return row
            case "mask":
                return {"reward": 0.0, "mask_sample": True, "failure_reason": "the judge failed"}
            case "environ":
                return dict(os.environ)
            case "large":
                return {"blob": bytes([row["n"]]) * 3_000_000}
            case "own loop":
                asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
                asyncio.run(asyncio.sleep(0))
                signal.alarm(0)
                return {"main": threading.current_thread() is threading.main_thread()}
        return {"reward": float(row.get("n", 0)), "pid": os.getpid(), "port": self.port}

    def run(self, row):
        self.mark(f"began-{row.get('n')}")
        time.sleep(row.get("sleep", 0))
        return self.act(row)

    def check(self):
        if self.folder and (self.folder / "sick").exists():
            (self.folder / "sick").unlink()
            raise OSError("the sandbox is gone")

    def close(self):
        self.mark("closed")


class AsyncEnv(SyncEnv):
    def __init__(self, **options):
        super().__init__(**options)
        self.running = 0
        self.meeting = threading.Barrier(64)
        self.peers = defaultdict(list)

    async def run(self, row):
        self.mark(f"began-{row.get('n')}")
        self.running += 1
        crowd = self.running
        try:
            if "peers" in row:
                self.peers[row["prompt"]].append(row)
                while len(self.peers[row["prompt"]]) % row["peers"]:
                    await asyncio.sleep(0.01)
            while "until" in row and not (self.folder / row["until"]).exists():
                await asyncio.sleep(0.02)
            await self.misbehave(row.get("do"))
            await asyncio.sleep(row.get("sleep", 0))
        except asyncio.CancelledError:
            self.mark(f"cancelled-{row.get('n')}")
            raise
        finally:
            self.running -= 1
        return {"crowd": crowd} if row.get("do") == "crowd" else self.act(row)

    async def misbehave(self, how):
        async def stick():
            self.act({"do": "stick"})

        if how == "stick in a task":
            await asyncio.gather(stick())
        elif how == "stick in a thread":
            await asyncio.to_thread(time.sleep, 1000)
        elif how == "meet in a thread":
            await asyncio.to_thread(self.meeting.wait)
        elif how == "block":
            await asyncio.sleep(0.1)
            time.sleep(0.4)
            await asyncio.sleep(0.1)
        while how == "ignore cancel":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)


def _actor_pid():
    import psutil

    return next(
        parent.pid for parent in psutil.Process().parents() if parent.cmdline()[0].startswith("ray::")
    )


def numbered(count, **keys):
    return [{"n": n, **keys} for n in range(count)]


def by_index(outcomes):
    """The outcomes in input order, having checked that no row has none or two."""
    ordered = sorted(outcomes, key=lambda outcome: outcome.index)
    assert [outcome.index for outcome in ordered] == list(range(len(ordered)))
    return ordered


def kinds(outcomes):
    return ["ok" if outcome.ok else outcome.failure.kind for outcome in by_index(outcomes)]

"""Code that waits in each way that a row can. The line where it stands ends in a comment with that way's name."""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import os
import time
import urllib.request
from pathlib import Path

# It returns by itself, so that the worker need not be killed. `system` waits on through a signal.
_SLEEP = b"sleep 1.3"


def line_of(way):
    """The start of what a timeout says of that place."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"  # {way}"))
    return f"{__file__}:{number} in "


def log_of(folder, row_id, name="failures.log"):
    """What `grep` finds."""
    path = Path(folder, name)
    return (
        "".join(line for line in path.read_text().splitlines(True) if row_id in line) if path.exists() else ""
    )


def block(way):
    match way:
        case "sleep":
            time.sleep(1.3)  # sleep
        case "spin":
            any(False for _ in itertools.count())  # spin
        case "C":
            ctypes.CDLL(None).system(_SLEEP)  # C
        case "C with the GIL":
            ctypes.PyDLL(None).system(_SLEEP)  # C with the GIL
        case "busy in C":
            any(map((time.monotonic() + 1.3).__lt__, iter(time.monotonic, None)))  # busy in C
        case "C for ever":
            sum(itertools.repeat(0, 10**13))  # C for ever
        case "C that a signal ends":
            return ctypes.CDLL(None).sleep(1000)  # C that a signal ends
        case "policy" | "grader":
            url = f"{os.environ[f'SHARDGYM_{way.upper()}_URL']}/stream?key=of-the-query"
            with urllib.request.urlopen(url, b'{"ending": "stop"}', timeout=1.5) as answer:  # model
                answer.read()
        case "talk":
            print("one line\nand another")
            logging.getLogger(__name__).warning("a record")
        case "raise":
            raise ValueError(f"\x1b[31mbad, with {os.environ.get('SERVICE_TOKEN')}")
        case "mask":
            return {"reward": None}
        case "exit":
            os._exit(7)
    return {"reward": 1.0}


def _block_soon(way):
    time.sleep(0.1)  # The loop has to get back to its wait before the GIL is taken.
    return block(way)


async def _child():
    await asyncio.sleep(1000)  # gather


async def _pieces():
    yield await asyncio.sleep(1000)  # generator


async def wait(way):
    match way:
        case "await":
            await asyncio.Event().wait()  # await
        case "gather":
            await asyncio.gather(asyncio.sleep(0), _child())
        case "generator":
            async with contextlib.aclosing(_pieces()) as pieces:
                return [piece async for piece in pieces]
        case {"thread": way}:
            return await asyncio.get_running_loop().run_in_executor(None, _block_soon, way)  # thread
    return block(way)


def either(way):
    """For a pool."""
    return wait(way["async"]) if isinstance(way, dict) else block(way)


class Blocking:
    def run(self, row):
        return block(row["way"])

    def verify(self, row, completion):
        return block(completion)

    def reset(self, row):
        return 0, {}

    def step(self, way):
        return 0, block(way)["reward"], False, False, {}


class Awaiting:
    async def run(self, row):
        return await wait(row["way"])

    def verify(self, row, completion):
        return block(completion)

    async def reset(self, row):
        return 0, {}

    async def step(self, way):
        return 0, (await wait(way))["reward"], False, False, {}

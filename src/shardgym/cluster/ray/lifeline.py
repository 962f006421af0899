"""A way to an actor on another host that takes a fresh connection each time.

Ray's own connections outlast a cut, and TCP may then wait as long again before it resends. So they can neither
tell when a link is back, nor carry a kill soon after.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
from typing import NamedTuple

_SECRET_BYTES = 32
_READ_SECONDS = 5.0
# TCP itself tries again only after a second, and then ever more slowly.
_TRY_SECONDS = 1.0
# Ray's own kill gets this long first, as Ray reports any other end as a crash.
_HEAD_START_SECONDS = 1.0
# By then a node that is cut off has long ended itself, for want of its head.
_MOST_TELLING_SECONDS = 900.0


class Lifeline(NamedTuple):
    address: str
    port: int
    secret: bytes


async def open_lifeline(address: str) -> Lifeline:
    """In the actor. Whoever sends the secret ends this process. Raises `OSError`."""
    secret = secrets.token_bytes(_SECRET_BYTES)

    async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_READ_SECONDS):
                if hmac.compare_digest(await reader.readexactly(_SECRET_BYTES), secret):
                    os._exit(1)

    server = await asyncio.start_server(hear, address, 0)
    return Lifeline(address, server.sockets[0].getsockname()[1], secret)


async def reach_host(line: Lifeline, words: bytes = b"") -> bool:
    """Wait, with no deadline, until the host answers. Returns whether the actor's process is still there."""
    while True:
        try:
            async with asyncio.timeout(_TRY_SECONDS):
                _, writer = await asyncio.open_connection(line.address, line.port)
        except ConnectionError:
            return False
        except TimeoutError:
            continue
        except OSError:
            await asyncio.sleep(_TRY_SECONDS / 2)
        else:
            writer.write(words)
            writer.close()
            return True


async def end_actor(line: Lifeline) -> None:
    """After Ray was asked to: as soon as its host can be reached."""
    await asyncio.sleep(_HEAD_START_SECONDS)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MOST_TELLING_SECONDS):
            await reach_host(line, line.secret)

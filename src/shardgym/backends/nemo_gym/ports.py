"""Choosing ports, and telling our server from a stranger that listens on one."""

import asyncio
import contextlib
import socket
from collections.abc import Collection

import psutil

from shardgym.backends.base import StartError
from shardgym.backends.nemo_gym.door import KEY_PREFIX
from shardgym.backends.nemo_gym.inventory import HEAD, Inventory
from shardgym.process import tree
from shardgym.process.ports import claim, is_free


class PortBook:
    """Hands out the ports of one replica's slice.

    A port is bound only seconds after it is chosen. Meanwhile a claim keeps other jobs on this host off it.
    """

    def __init__(self, ports: range) -> None:
        self._ports = ports
        self._claims: list[socket.socket] = []

    def assign(self, inventory: Inventory, avoid: Collection[int]) -> dict[str, int]:
        """A free port for each server and the head. Raises `StartError` if there are too few."""
        self.release()
        wanted = {
            HEAD: inventory.head_port,
            **{name: server.port for name, server in inventory.launched.items()},
        }
        pinned = set(wanted.values())
        free = (
            port for port in self._ports if port not in avoid and port not in pinned and self._claim(port)
        )
        assigned = {}
        for name, port in wanted.items():
            if port is not None and (port in avoid or not self._claim(port)):
                raise StartError(
                    f"{name} is set to port {port}, which is in use on this host. "
                    "Remove its `port`, and a free one is chosen."
                )
            assigned[name] = port or next(free, 0)
            if not assigned[name]:
                raise StartError(
                    f"Too few ports: this replica needs {len(wanted)}, and only {len(assigned) - 1} of "
                    f"{self._ports[0]}-{self._ports[-1]} are free. Widen port_range_low to port_range_high."
                )
        return assigned

    def _claim(self, port: int) -> bool:
        if (lock := claim(f"port-{port}")) is None:
            return False
        if not is_free(port):
            lock.close()
            return False
        self._claims.append(lock)
        return True

    def release(self) -> None:
        while self._claims:
            self._claims.pop().close()


def listens(pid: int, port: int) -> bool:
    """Whether this process, or a descendant, holds a listening socket on the port."""
    for candidate in (pid, *tree.descendants(pid)):
        with contextlib.suppress(psutil.Error):
            for connection in psutil.Process(candidate).net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                    return True
    return False


async def accepts(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(1):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    # A port in the ephemeral range can connect to itself.
    echo = transport.get_extra_info("sockname") == transport.get_extra_info("peername")
    transport.abort()
    return not echo


async def is_guarded(host: str, port: int) -> bool | None:
    """Whether the server refuses an empty key, as a `Door` does. None if it does not answer yet."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(1):
            reader, writer = await asyncio.open_connection(host, port)
            with contextlib.closing(writer):
                writer.write(f"GET {KEY_PREFIX} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
                return b" 401 " in line if (line := await reader.readline()) else None
    return None

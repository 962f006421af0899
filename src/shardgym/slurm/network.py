"""The address and the ports of one Ray node. Several nodes, of one job or of many, may share a host."""

import contextlib
import ipaddress
import itertools
import socket
from collections.abc import Iterable

import psutil

from shardgym.errors import ShardGymError
from shardgym.process.ports import claim, is_free

LOOPBACK = "127.0.0.1"
_BLOCK = 50
# NeMo RL picks a free one of these for a store or a rendezvous, and binds it only after more workers have started.
_TRAINERS_PORTS = range(1300, 2000)
# As many as NeMo RL's launcher gives a node's workers.
_ENOUGH_PORTS = 1000


def own_address(peer: str, interface: str | None) -> str:
    """The IPv4 address of `interface`, or else the one by which this host reaches `peer`.

    A host's own name will not do: many systems resolve it to loopback.
    """
    if interface:
        found = {
            name: entry.address
            for name, entries in psutil.net_if_addrs().items()
            for entry in reversed(entries)
            if entry.family == socket.AF_INET
        }
        if interface not in found:
            raise ShardGymError(
                f"network_interface {interface} has no IPv4 address here. These have: {', '.join(found)}."
            )
        address = found[interface]
    else:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((peer, 9))  # Looks up the route, and sends nothing.
                address = probe.getsockname()[0]
        except OSError as error:
            raise ShardGymError(
                f"There is no IPv4 route to {peer}: {error}. Set network_interface in the job file."
            ) from None
    return LOOPBACK if ipaddress.ip_address(address).is_loopback else address


def claim_ray_ports(ports: range, wanted: int, until: contextlib.ExitStack) -> list[int]:
    """The trainer's are taken only if the others are too few. Last in the list would not do: Ray shuffles it."""
    claimed = claim_ports((port for port in ports if port not in _TRAINERS_PORTS), wanted, until)
    if len(claimed) < min(wanted, _ENOUGH_PORTS):
        claimed += claim_ports(
            (port for port in ports if port in _TRAINERS_PORTS), wanted - len(claimed), until
        )
    return claimed


def claim_ports(ports: Iterable[int], wanted: int, until: contextlib.ExitStack) -> list[int]:
    """Up to about `wanted` ports that are free, and that no other agent on this host will give out."""
    claimed: list[int] = []
    for block, members in itertools.groupby(ports, lambda port: port // _BLOCK):
        if len(claimed) >= wanted:
            break
        if (lock := claim(f"ports-{block * _BLOCK}")) is not None:
            until.enter_context(lock)
            claimed += filter(is_free, members)
    return claimed

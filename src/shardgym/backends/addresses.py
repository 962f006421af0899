"""What kind of address a host is. This crosses to interpreters that lack our packages."""

import contextlib
import ipaddress
import socket

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = "0.0.0.0"


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    name = host.lower().strip("[]").rstrip(".")
    try:
        address = ipaddress.ip_address(LOOPBACK if name.rpartition(".")[2] == "localhost" else name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Whether a server that listens there is hidden from other hosts."""
    return (address := _parsed(host)) is not None and address.is_loopback


def is_own_loopback(host: str) -> bool:
    """Whether a client that connects to it stays on its own host, as with 0.0.0.0 too."""
    return (address := _parsed(host)) is not None and (address.is_loopback or address.is_unspecified)


def is_this_host(host: str) -> bool:
    """Whether the address is one of this network namespace. Nothing is sent: the kernel only picks a route."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return bool(probe.getsockname()[0] == probe.getpeername()[0])
    return False

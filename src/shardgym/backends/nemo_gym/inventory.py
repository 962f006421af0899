"""A shard's config as Gym resolves it, in plain data. It crosses to interpreters that lack our packages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

HEAD = "head_server"
# The config travels in one environment variable, which Linux limits to 128 KiB with its name.
MOST_CONFIG_BYTES = 128 * 1024 - len("NEMO_GYM_CONFIG_DICT=") - 1


def port_mark(server: str) -> str:
    """What stands for a server's port in `Inventory.yaml`."""
    return f"shardgym_port_{server.encode().hex()}_"


@dataclass(frozen=True)
class Reference:
    """A field of one server that names another."""

    field: str
    type: str
    name: str


@dataclass(frozen=True)
class Server:
    """`folder` is None if the server's code is not found. `port` is set only if the config pins it."""

    name: str
    type: str
    implementation: str
    entrypoint: str
    folder: str | None
    host: str
    port: int | None
    num_workers: int
    uses_ray: bool
    references: tuple[Reference, ...]
    endpoints: tuple[str, ...] = field(repr=False)
    example_file: str | None = None
    venv: str = ""
    venv_command: str = ""


@dataclass(frozen=True)
class Inventory:
    """`fronts` maps each route to the server that takes its `/run`. `idle` are entries that start nothing."""

    gym_version: str
    servers: Mapping[str, Server]
    head_port: int | None
    fronts: Mapping[str, str]
    sources: Mapping[str, str]
    tasksets: Mapping[str, str]
    refused: Mapping[str, str]
    idle: tuple[str, ...]
    reuse_venvs: bool
    endpoint_wait_seconds: float
    env: Mapping[str, str] = field(repr=False)
    yaml: str = field(repr=False)

    def render(self, ports: Mapping[str, int]) -> str:
        """The text that each server gets as its config."""
        text = self.yaml
        for name, port in ports.items():
            text = text.replace(port_mark(name), str(port))
        return text

    @property
    def config_bytes(self) -> int:
        return len(self.render(dict.fromkeys([HEAD, *self.servers], 65535)).encode())

    def dangling(self) -> list[tuple[Server, Reference]]:
        """The references that no server of this shard answers to."""
        known = {(server.type, server.name) for server in self.servers.values()}
        return [
            (server, reference)
            for server in self.servers.values()
            for reference in server.references
            if (reference.type, reference.name) not in known
        ]

    def reachable(self, name: str) -> set[str]:
        """A server, and all that it may call, directly or not."""
        found = [name]
        for current in found:
            references = self.servers[current].references
            found += {ref.name for ref in references if ref.name in self.servers and ref.name not in found}
        return set(found)

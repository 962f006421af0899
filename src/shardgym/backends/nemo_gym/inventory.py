"""A shard's config as Gym resolves it, in plain data. It crosses to interpreters that lack our packages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.backends.addresses import is_loopback
from shardgym.backends.models import Model
from shardgym.backends.nemo_gym.door import KEY_PREFIX

HEAD = "head_server"
# The head server's routes for a row's captures, before and after the row.
CLEAR_PATH = "/shardgym/clear"
FINISH_PATH = "/shardgym/finish"
# What stands for a policy that was not given. Nothing is ever served there.
NO_POLICY = {"policy_base_url": "http://127.0.0.1:1/no-policy/v1", "policy_model_name": "no-policy-given"}
# What stands for the replica's node in a check.
NODE_ADDRESS = "<node's address>"
KEY_CHARACTERS = 32
# The config travels in one environment variable, which Linux limits to 128 KiB with its name.
MOST_CONFIG_BYTES = 128 * 1024 - len("NEMO_GYM_CONFIG_DICT=") - 1


def port_mark(server: str) -> str:
    """What stands for a server's port in `Inventory.yaml`."""
    return f"shardgym_port_{server.encode().hex()}_"


def host_mark(server: str) -> str:
    """The same for a host that differs from the server's `address`."""
    return f"shardgym_host_{server.encode().hex()}_"


@dataclass(frozen=True)
class Reference:
    """A field of one server that names another."""

    field: str
    type: str
    name: str


@dataclass(frozen=True)
class Server:
    """`folder` is None if the server's code is not found. `port` is set only if the config pins it.

    `uses_ray` says that it submits tasks. It joins Ray unless its `ray_enabled` is False.
    It listens on `host`, which `host_setting` has chosen unless we did, and is called at `address`.
    `remote_callers` are the servers whose Ray tasks or sandboxes call it.
    """

    name: str
    type: str
    implementation: str
    entrypoint: str
    folder: str | None
    host: str
    port: int | None
    num_workers: int
    uses_ray: bool
    ray_enabled: bool | None
    references: tuple[Reference, ...]
    example_file: str | None = None
    venv: str = ""
    venv_command: str = ""
    address: str = ""
    host_setting: str | None = None
    remote_callers: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        return not is_loopback(self.host)

    @property
    def needs_key(self) -> bool:
        """A container may share our loopback, and run as another user."""
        return self.is_open or bool(self.remote_callers)

    @property
    def is_model(self) -> bool:
        return self.type == "responses_api_models"


@dataclass(frozen=True)
class Route:
    """`environment` is the name and kind of the server that Gym would send its rows to.

    Its `verifiers` score `cohort` rows as one group. `captures` says that its model calls are recorded,
    and `parses_reasoning` that its model server takes what is between `<think>` tags out of an answer.
    """

    agent: str | None
    agent_kind: str | None
    verifiers: tuple[str, ...]
    environment: tuple[str, str] | None
    cohort: int
    captures: bool
    parses_reasoning: bool


@dataclass(frozen=True)
class Collector:
    """What Gym's rollout collector would do. `ignored` are the settings that we do not apply, with remedies."""

    settings: Mapping[str, Any]
    create_params: Mapping[str, Any]
    allowed_agents: Mapping[str, tuple[str, ...]]
    routes: Mapping[str, Route]
    ignored: Mapping[str, str]


@dataclass(frozen=True)
class KeylessUrl:
    """A setting whose URL may lead to one of our servers, and has no key."""

    setting: str
    server: str


@dataclass(frozen=True)
class Inventory:
    """`fronts` maps each route to the server that takes its `/run`. `idle` are entries that start nothing.

    `relays` only pass requests on to an agent. They are not launched, and their address is that agent's.
    `versions` are those of Python and Ray. With a gateway, `model_yaml` is the model servers' own config.
    `without_policy` are the routes that need a policy, if none was given. The `dormant` servers work only for
    those, and are not launched either. `start_limits` are Gym's own, in seconds, where they are not its default.
    """

    gym_version: str
    versions: tuple[str, str]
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
    relays: Mapping[str, str]
    collector: Collector
    yaml: str = field(repr=False)
    model_yaml: str = field(default="", repr=False)
    models: tuple[Model, ...] = ()
    without_policy: tuple[str, ...] = ()
    dormant: frozenset[str] = frozenset()
    server_key: str | None = field(default=None, repr=False)
    keyless: tuple[KeylessUrl, ...] = ()
    start_limits: Mapping[str, float] = field(default_factory=dict)
    dry_run: bool = False

    @property
    def launched(self) -> dict[str, Server]:
        left_out = {*self.relays, *self.dormant}
        return {name: server for name, server in self.servers.items() if name not in left_out}

    def render(self, reader: str, ports: Mapping[str, int], keys: Mapping[str, str]) -> str:
        """The text that this server gets as its config.

        Gym's servers make every URL as `http://{host}:{port}`, so a key that follows the port goes wherever they
        send the URL. The head server, which gives its config out, and the model servers get none.
        """
        own = self.servers.get(reader)
        text = (own is not None and own.is_model and self.model_yaml) or self.yaml
        for name, server in self.servers.items():
            text = text.replace(host_mark(name), server.host if name == reader else server.address)
            if name in keys and name != reader and own is not None and not own.is_model:
                line = f"port: {port_mark(name)}"
                text = text.replace(line, f"{line}{KEY_PREFIX}{keys[name]}")
        for name, port in {**dict.fromkeys(self.dormant, 1), **ports}.items():
            text = text.replace(port_mark(name), str(port))
        return text

    @property
    def config_bytes(self) -> int:
        ports = dict.fromkeys([HEAD, *self.servers], 65535)
        keys = {name: "k" * KEY_CHARACTERS for name, server in self.servers.items() if server.needs_key}
        # One of each kind, and one that gets every key if there is such.
        readers = {(server.is_model, server.needs_key): name for name, server in self.servers.items()}
        return max(len(self.render(name, ports, keys).encode()) for name in (HEAD, *readers.values()))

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

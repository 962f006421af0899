"""One replica's Gym servers: resolving the config, launching them, and waiting until each answers."""

import asyncio
import contextlib
import json
import os
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shardgym.backends.addresses import LOOPBACK
from shardgym.backends.base import RESOURCES, BackendContext, StartCrashError, StartError
from shardgym.backends.models import JUDGING, ROW_HEADER
from shardgym.backends.nemo_gym.driver_files import DriverFiles
from shardgym.backends.nemo_gym.in_gym import KNOWN_VERSIONS
from shardgym.backends.nemo_gym.inventory import HEAD, KEY_CHARACTERS, Inventory, Server
from shardgym.backends.nemo_gym.packages import explain_death
from shardgym.backends.nemo_gym.patches import CARRY_VARIABLE, DOOR_VARIABLE, RESOURCES_VARIABLE
from shardgym.backends.nemo_gym.ports import PortBook, accepts, is_guarded, listens
from shardgym.backends.nemo_gym.problems import find_problems, keyless_urls, ray_mismatch
from shardgym.backends.nemo_gym.venvs import PER_SERVER, Interpreter, main_interpreter, prepare_venv
from shardgym.process.child import Child, spawn
from shardgym.process.forking import ForkServer
from shardgym.process.memory_files import memory_file

_IN_GYM = "shardgym.backends.nemo_gym.in_gym"
_IN_HEAD = "shardgym.backends.nemo_gym.in_head"
_STOCK_SITE = str(Path(__file__).with_name("stock_site"))
# Rows would spend their deadlines in the queue for a connection.
_NO_LIMITS = {"global_aiohttp_connector_limit": 0, "global_aiohttp_connector_limit_per_host": 0}
_POLL_SECONDS = 0.03
_STOP_GRACE_SECONDS = 2.0
_MOST_PORT_CLASHES = 5


class _PortTakenError(Exception):
    def __init__(self, name: str, port: int) -> None:
        super().__init__(f"another process took port {port} before {name} could bind it")
        self.port = port


class Stack:
    inventory: Inventory

    def __init__(self, context: BackendContext) -> None:
        self.children: dict[str, Child] = {}
        self.urls: dict[str, str] = {}
        self._context = context
        self._main = main_interpreter(context.shard)
        self._parents: dict[Interpreter, ForkServer] = {}
        self._book = PortBook(context.ports)
        self._hazard: str | None = None
        self._hosts: dict[str, str] = {}
        self._ports: dict[str, int] = {}
        self._keys: dict[str, str] = {}
        self._pythons: dict[str, Interpreter] = {}
        self._parent_of: dict[str, ForkServer] = {}
        # Gym sets these from its working directory at import; the servers must inherit one value.
        cache = str(Path.cwd() / "cache" / "huggingface")
        self._env = {"HF_HOME": cache, "HF_DATASETS_CACHE": cache, "PYTHONUNBUFFERED": "1", **os.environ}
        self._env.pop("NEMO_GYM_CONFIG_DICT", None)
        shard = context.shard
        # First of all, as Gym's imports take longer than anything else.
        self._parent(self._main, shard.server_launch != "stock" and shard.server_venv != PER_SERVER)

    def _parent(self, interpreter: Interpreter, for_servers: bool = True) -> ForkServer:
        if interpreter not in self._parents:
            self._parents[interpreter] = ForkServer(
                f"{_IN_GYM}:preload",
                [for_servers],
                python=interpreter.python,
                launcher=interpreter.launcher,
                env=self._env,
                log=self._context.log_dir / f"warm-parent-{len(self._parents)}.log",
            )
        return self._parents[interpreter]

    async def resolve(self) -> None:
        """Set `inventory`. Raises `StartError` with every problem of the config."""
        context = self._context
        config = {"policy_api_key": "unused", **_NO_LIMITS, **context.config}
        # Without this, each server that uses Ray starts a cluster of its own.
        config.setdefault("ray_head_node_address", context.cluster_address)
        parent = self._parents[self._main]
        files = context.shard.settings.get("driver_files", DriverFiles())
        with memory_file() as file:
            child = parent.fork(
                f"{_IN_GYM}:resolve",
                [config, context.peers, context.gateway_url, context.node_address, files.unseen_configs()],
                log=context.log_dir / "resolve.log",
                pass_fds=[file.fileno()],
            )
            if await child.exited():
                raise await self._death("Resolving the config", child, parent)
            file.seek(0)
            reply = pickle.load(file)
        if "error" in reply:
            raise StartError(reply["error"])
        self.inventory = reply["inventory"]
        problems = files.problems(self.inventory.launched.values())
        if problems := problems or find_problems(
            context.shard.name, self.inventory, context.ports, reply["peers"]
        ):
            raise StartError("\n".join(problems))
        if doubt := ray_mismatch(self.inventory, declared=False):
            context.note(doubt)
        for doubt in keyless_urls(self.inventory):
            context.note(doubt)
        self._hazard = reply["hazard"]
        if context.shard.server_launch == "auto" and not self.inventory.gym_version.startswith(
            KNOWN_VERSIONS
        ):
            self._hazard = f"forking is untested with nemo-gym {self.inventory.gym_version}"

    async def _death(self, name: str, child: Child, parent: ForkServer | None, hint: str = "") -> StartError:
        """Blame the warm parent for a child that it never got to fork."""
        if parent is not None and child.pid is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(parent.process.exited(), 2)
            return StartCrashError(parent.process.obituary("Importing NeMo Gym"))
        return StartCrashError(child.obituary(name) + hint)

    async def launch(self) -> None:
        """Start every server, and return once each answers on a port that it owns."""
        self._pythons = await self.interpreters()
        self._parent_of = {
            name: self._parent(self._pythons[name]) for name in self._choose_forked(self._pythons)
        }
        self._parent_of[HEAD] = self._parents[self._main]
        servers = self.inventory.launched
        self._hosts = {**{name: server.address for name, server in servers.items()}, HEAD: LOOPBACK}
        self._keys = {
            name: secrets.token_hex(KEY_CHARACTERS // 2) for name in servers if servers[name].needs_key
        }
        taken: set[int] = set()
        while True:
            self._ports = self._book.assign(self.inventory, taken)
            for name, host in self._hosts.items():
                self.urls[name] = f"http://{f'[{host}]' if ':' in host else host}:{self._ports[name]}"
            try:
                return await self._boot(self._hosts)
            except _PortTakenError as clash:
                taken.add(clash.port)
                if len(taken) > _MOST_PORT_CLASHES:
                    raise StartError(f"Again, {clash}. Give the shard a port range of its own.") from None
                # Every server holds every port in its config, so all have to start again.
                self._context.note(f"{clash}; trying other ports")
                await asyncio.gather(*(child.stopped() for child in self.children.values()))

    async def interpreters(self) -> dict[str, Interpreter]:
        """Each server's, with its venv built."""
        servers = self.inventory.launched.values()
        if self._context.shard.server_venv != PER_SERVER:
            return {server.name: self._main for server in servers}
        builders = {server.venv: server for server in servers}
        env = {**self._env, **self.inventory.env}
        ready: dict[str, Interpreter] = {}

        async def prepare(server: Server) -> None:
            ready[server.venv] = await prepare_venv(server, self.inventory, self._context, env)
            report()

        def report() -> None:
            self._context.progress(
                "building venvs", ", ".join(venv for venv in builders if venv not in ready)
            )

        report()
        await asyncio.gather(*map(prepare, builders.values()))
        # Venvs that are links to one folder can share a warm parent.
        alike = {Path(venv).resolve(): interpreter for venv, interpreter in ready.items()}
        return {server.name: alike[Path(server.venv).resolve()] for server in servers}

    def _choose_forked(self, interpreters: Mapping[str, Interpreter]) -> set[str]:
        mode = self._context.shard.server_launch
        if mode == "stock":
            return set()
        if self._hazard:
            self._context.note(f"launching every server as Gym does: {self._hazard}")
            return set()
        sharing = Counter([self._main, *interpreters.values()])
        chosen = {name for name, python in interpreters.items() if mode == "fork" or sharing[python] > 1}
        # uvicorn starts its workers by importing `__main__` again, which a fork does not have.
        if unsuited := sorted(name for name in chosen if self.inventory.servers[name].num_workers > 1):
            self._context.note(f"launching {', '.join(unsuited)} as Gym does: num_workers is above 1")
        return chosen.difference(unsuited)

    def can_revive(self, name: str) -> bool:
        """A model server with no URL holds a vLLM, whose address others keep and whose GPUs Ray frees late."""
        server, served = self.inventory.servers.get(name), {model.name for model in self.inventory.models}
        owns_model = server is not None and server.is_model and name not in served
        return not owns_model and all(parent.process.poll() is None for parent in self._parents.values())

    async def revive(self, name: str) -> None:
        """Start this server again on its port, and any other that has died."""
        await self.children[name].stopped()
        dead = [each for each, child in self.children.items() if each == name or child.poll() is not None]
        if unsafe := [each for each in dead if not self.can_revive(each)]:
            raise StartCrashError(self.children[unsafe[0]].obituary(f"Server {unsafe[0]}"))
        try:
            await self._boot(dead)
        except _PortTakenError as clash:
            raise StartCrashError(f"Starting one server again failed: {clash}.") from None

    async def _boot(self, names: Collection[str]) -> None:
        hosts, ports = self._hosts, self._ports
        for name in names:
            self.children[name] = self._start(name)
        waiting = set(names)
        while waiting:
            self._context.progress("waiting for servers", ", ".join(sorted(waiting)))
            await asyncio.sleep(_POLL_SECONDS)
            for name, child in self.children.items():
                if child.poll() is not None:
                    if "address already in use" in child.log_tail().lower():
                        raise _PortTakenError(name, ports[name])
                    raise await self._death(
                        f"Server {name}", child, self._parent_of.get(name), self._hint(name)
                    )
                if name in waiting and child.pid and await accepts(hosts[name], ports[name]):
                    if listens(child.pid, ports[name]):
                        if await self._is_shut(name):
                            waiting.remove(name)
                    elif await accepts(hosts[name], ports[name]):  # Not ours, which has just died.
                        raise _PortTakenError(name, ports[name])

    def _hint(self, name: str) -> str:
        if (server := self.inventory.servers.get(name)) is None:
            return ""
        is_shared = self._context.shard.server_venv != PER_SERVER
        return explain_death(server, self.children[name].log_tail(), self._pythons[name].python, is_shared)

    async def _is_shut(self, name: str) -> bool:
        """Whether strangers on other hosts are known to be kept out. Raises `StartError` if they are not."""
        server = self.inventory.servers.get(name)
        guarded = (
            server is None or not server.is_open or await is_guarded(self._hosts[name], self._ports[name])
        )
        if guarded is False:
            raise StartError(
                f"Server {name} would serve any host that asks, as it does not run on Gym's uvicorn, where we "
                "guard it. Start it with run_webserver(), or set its host to 127.0.0.1."
            )
        return bool(guarded)

    def _start(self, name: str) -> Child:
        inventory, parent = self.inventory, self._parent_of.get(name)
        server = inventory.servers.get(name)
        keys = [key for key in (self._keys.get(name), inventory.server_key) if key and server]
        hidden = list(filter(None, (self._context.gateway_url.rpartition("/")[2], inventory.server_key)))
        env = {
            **inventory.env,
            "NEMO_GYM_CONFIG_DICT": inventory.render(name, self._ports, self._keys),
            DOOR_VARIABLE: json.dumps([self._ports[name], keys, hidden]),
        }
        log = self._context.log_dir / f"{name.replace('/', '_')}.log"
        if server is None:
            instances = [self._instance(each, self._ports[each.name]) for each in inventory.launched.values()]
            return self._parent_of[HEAD].fork(f"{_IN_HEAD}:serve", [instances], env=env, log=log)
        folders = [None if parent else _STOCK_SITE, server.folder, self._env.get("PYTHONPATH")]
        ours = [f"{url}/" for url in (*self.urls.values(), self._context.gateway_url)]
        env |= {
            "NEMO_GYM_CONFIG_PATH": name,
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            CARRY_VARIABLE: json.dumps([ROW_HEADER, JUDGING * (server.type == RESOURCES), ours]),
            **({RESOURCES_VARIABLE: "1"} if server.type == RESOURCES else {}),
        }
        if parent is not None:
            return parent.fork(f"{_IN_GYM}:serve", [server.entrypoint], env=env, cwd=server.folder, log=log)
        python = self._pythons[name]
        command = [*python.launcher, python.python, server.entrypoint]
        return spawn(command, env={**self._env, **env}, cwd=server.folder, log=log)

    def _instance(self, server: Server, port: int) -> dict[str, Any]:
        """What Gym's own tools expect of the head's `/server_instances`."""
        return {
            "process_name": server.name,
            "config_path": server.name,
            "server_type": server.type,
            "name": server.implementation,
            "dir_path": server.folder,
            "entrypoint": server.entrypoint,
            "host": server.host,
            "port": port,
            "url": self.urls[server.name],
            "pid": self.children[server.name].pid,
            "start_time": time.time(),
        }

    async def first_death(self) -> tuple[str, str]:
        """Wait until a server dies. Returns its name, and how it died."""
        exits = {asyncio.ensure_future(child.exited()): name for name, child in self.children.items()}
        try:
            done, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for waiter in exits:
                waiter.cancel()
        name = exits[done.pop()]
        for parent in self._parents.values():
            if parent.process.poll() is not None:
                return name, parent.process.obituary("The servers' warm parent")
        return name, self.children[name].obituary(f"Server {name}")

    async def stop(self) -> None:
        await asyncio.gather(*(child.stopped(_STOP_GRACE_SECONDS) for child in self.children.values()))
        for parent in self._parents.values():
            parent.close()
        self._book.release()

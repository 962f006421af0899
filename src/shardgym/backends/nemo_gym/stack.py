"""One replica's Gym servers: resolving the config, launching them, and waiting until each answers."""

import asyncio
import contextlib
import os
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardgym.backends.base import BackendContext, StartCrashError, StartError
from shardgym.backends.nemo_gym.inventory import HEAD, Inventory, Server
from shardgym.backends.nemo_gym.ports import PortBook, listens
from shardgym.backends.nemo_gym.problems import find_problems
from shardgym.backends.nemo_gym.venvs import PER_SERVER, Interpreter, main_interpreter, prepare_venv
from shardgym.process.child import Child, spawn
from shardgym.process.forking import ForkServer

_IN_GYM = "shardgym.backends.nemo_gym.in_gym"
_FORKABLE_VERSIONS = ("0.7.",)
_POLL_SECONDS = 0.05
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
        self._main = main_interpreter(context.shard.server_venv)
        self._parents: dict[Interpreter, ForkServer] = {}
        self._book = PortBook(context.ports)
        self._hazard: str | None = None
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
        config = {"policy_api_key": "unused", **context.config}
        if config.get("use_absolute_ip") or not config.get("default_host"):
            config["default_host"] = context.node_address
        # Without this, each server that uses Ray starts a cluster of its own.
        config.setdefault("ray_head_node_address", context.cluster_address)
        parent = self._parents[self._main]
        with tempfile.TemporaryFile() as file:
            child = parent.fork(
                f"{_IN_GYM}:resolve",
                [config, context.peers],
                log=context.log_dir / "resolve.log",
                pass_fds=[file.fileno()],
            )
            if await child.exited():
                raise await self._death("Resolving the config", child, parent)
            file.seek(0)
            reply = pickle.load(file)
        if "error" in reply:
            raise StartError(f"{reply['error']}\n{child.log_tail()}".strip())
        self.inventory = reply["inventory"]
        if problems := find_problems(context.shard.name, self.inventory, context.ports, reply["peers"]):
            raise StartError("\n".join(problems))
        self._hazard = reply["hazard"]
        if context.shard.server_launch == "auto" and not self.inventory.gym_version.startswith(
            _FORKABLE_VERSIONS
        ):
            self._hazard = f"forking is untested with nemo-gym {self.inventory.gym_version}"

    async def _death(self, name: str, child: Child, parent: ForkServer | None) -> StartError:
        """Blame the warm parent for a child that it never got to fork."""
        if parent is not None and child.pid is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(parent.process.exited(), 2)
            return StartCrashError(parent.process.obituary("Importing NeMo Gym"))
        return StartCrashError(child.obituary(name))

    async def launch(self) -> None:
        """Start every server, and return once each answers on a port that it owns."""
        interpreters = await self._interpreters()
        forked = self._choose_forked(interpreters)
        taken: set[int] = set()
        while True:
            ports = self._book.assign(self.inventory, taken)
            try:
                return await self._boot(ports, interpreters, forked)
            except _PortTakenError as clash:
                taken.add(clash.port)
                if len(taken) > _MOST_PORT_CLASHES:
                    raise StartError(f"Again, {clash}. Give the shard a port range of its own.") from None
                # Every server holds every port in its config, so all have to start again.
                self._context.note(f"{clash}; trying other ports")
                await asyncio.gather(*(child.stopped() for child in self.children.values()))

    async def _interpreters(self) -> dict[str, Interpreter]:
        servers = self.inventory.servers.values()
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

    async def _boot(
        self, ports: dict[str, int], interpreters: Mapping[str, Interpreter], forked: set[str]
    ) -> None:
        servers = self.inventory.servers
        hosts = {HEAD: "127.0.0.1", **{name: server.host for name, server in servers.items()}}
        self.urls = {
            name: f"http://{f'[{host}]' if ':' in host else host}:{ports[name]}"
            for name, host in hosts.items()
        }
        env = {**self.inventory.env, "NEMO_GYM_CONFIG_DICT": self.inventory.render(ports)}
        parents = {name: self._parent(interpreters[name]) for name in forked} | {
            HEAD: self._parents[self._main]
        }
        for name, server in servers.items():
            self.children[name] = self._start(server, interpreters[name], parents.get(name), env)
        instances = [self._instance(server, ports[name]) for name, server in servers.items()]
        log = self._context.log_dir / f"{HEAD}.log"
        self.children[HEAD] = parents[HEAD].fork(f"{_IN_GYM}:serve_head", [instances], env=env, log=log)

        waiting = set(hosts)
        while waiting:
            self._context.progress("waiting for servers", ", ".join(sorted(waiting)))
            await asyncio.sleep(_POLL_SECONDS)
            for name, child in self.children.items():
                if child.poll() is not None:
                    if "address already in use" in child.log_tail().lower():
                        raise _PortTakenError(name, ports[name])
                    raise await self._death(f"Server {name}", child, parents.get(name))
                if name in waiting and child.pid and await _accepts(hosts[name], ports[name]):
                    if listens(child.pid, ports[name]):
                        waiting.remove(name)
                    elif await _accepts(hosts[name], ports[name]):  # Not ours, which has just died.
                        raise _PortTakenError(name, ports[name])

    def _start(
        self, server: Server, python: Interpreter, parent: ForkServer | None, env: dict[str, str]
    ) -> Child:
        path = os.pathsep.join(filter(None, [server.folder, self._env.get("PYTHONPATH")]))
        env = {**env, "NEMO_GYM_CONFIG_PATH": server.name, "PYTHONPATH": path}
        log = self._context.log_dir / f"{server.name.replace('/', '_')}.log"
        if parent is not None:
            return parent.fork(f"{_IN_GYM}:serve", [server.entrypoint], env=env, cwd=server.folder, log=log)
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

    async def first_death(self) -> str:
        """Wait until a server dies, and say which and how."""
        exits = {asyncio.ensure_future(child.exited()): name for name, child in self.children.items()}
        try:
            done, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for waiter in exits:
                waiter.cancel()
        for parent in self._parents.values():
            if parent.process.poll() is not None:
                return parent.process.obituary("The servers' warm parent")
        name = exits[done.pop()]
        return self.children[name].obituary(f"Server {name}")

    async def stop(self) -> None:
        await asyncio.gather(*(child.stopped(_STOP_GRACE_SECONDS) for child in self.children.values()))
        for parent in self._parents.values():
            parent.close()
        self._book.release()


async def _accepts(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(1):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    # A port in the ephemeral range can connect to itself.
    echo = transport.get_extra_info("sockname") == transport.get_extra_info("peername")
    transport.abort()
    return not echo

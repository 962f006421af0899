"""Every patch of NeMo Gym. `test_patches.py` and `test_collector.py` hold each to what it relies on.

This runs in Gym's interpreter, which may lack our packages. Nothing is imported until it is patched.
"""

import builtins
import contextvars
import functools
import importlib.metadata
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

#: It holds the arguments of `carry_rows`, as JSON.
CARRY_VARIABLE = "SHARDGYM_CARRY_ROWS"
#: It is set for a resources server, which then gets these routes.
RESOURCES_VARIABLE = "SHARDGYM_RESOURCES_SERVER"
OFFER_PATH = "/shardgym/offer"
SESSION_PATH = "/shardgym/session"
RELEASE_PATH = "/shardgym/release"
#: Each server has these routes.
NULLS_PATH = "/shardgym/nulls"
WAITS_PATH = "/shardgym/waits"
#: It holds a server's port, its keys, and the secrets to keep out of its log, as JSON.
DOOR_VARIABLE = "SHARDGYM_DOOR"
#: The `host` of a server that has none of its own, after `lenient_parser`.
UNCHOSEN_HOST = "shardgym-unchosen-host"
_DEFERRED = ("pandas.", "scipy.", "wandb.", "anthropic.", "nemo_gym.anthropic_utils.")


def lenient_parser() -> Any:
    """Gym's parser, which here lets a dangling reference pass, and leaves the choice of hosts to us.

    Gym stops at the first such reference, and misses those in lists. `Inventory` finds them all.
    Its `almost_servers` are the entries that failed validation, which Gym only prints.
    """
    from nemo_gym import global_config

    class Parser(global_config.GlobalConfigDictParser):  # type: ignore[misc]
        almost_servers: Any = ()

        def detect_and_report_almost_servers(self, *args: Any, **options: Any) -> Any:
            self.almost_servers = super().detect_and_report_almost_servers(*args, **options)
            return self.almost_servers

        def validate_and_populate_defaults(self, *args: Any, **options: Any) -> Any:
            original = global_config.is_server_ref
            global_config.is_server_ref = lambda value: None
            try:
                return super().validate_and_populate_defaults(
                    *args, **options | {"default_host": UNCHOSEN_HOST}
                )
            finally:
                global_config.is_server_ref = original

    return Parser()


def supply_configs(texts: Mapping[str, bytes]) -> None:
    """Have Gym read these for the entries of `config_paths` that it would miss, or take from its own folder."""
    from nemo_gym import PARENT_DIR, global_config

    from shardgym.process.memory_files import memory_file

    find = global_config._resolve_under_cwd_or_install

    def find_or_supply(entry: Any, **options: Any) -> Any:
        found = find(entry, **options)
        if entry not in texts or (found.exists() and found != PARENT_DIR / entry):
            return found
        with memory_file() as file:
            file.write(texts[entry])
            return Path(f"/proc/self/fd/{os.dup(file.fileno())}")

    global_config._resolve_under_cwd_or_install = find_or_supply


def cache_reads() -> None:
    """Call this before Gym is imported. Gym reads each file for every shard, and versions for every server.

    A file is then the same object wherever it is loaded, which is how its place in the merge is found.
    """
    from omegaconf import OmegaConf

    importlib.metadata.version = functools.cache(importlib.metadata.version)
    OmegaConf.load = staticmethod(functools.cache(OmegaConf.load))  # type: ignore[assignment,method-assign]


class _Deferred:
    """A module's name that is imported once it is called or looked into."""

    def __init__(self, module: str, name: str) -> None:
        self._load = lambda: getattr(__import__(module, fromlist=[name]), name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._load()(*args, **options)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._load(), attribute)


def defer_imports() -> None:
    """Import two modules without the libraries that take half of the time of all Gym's imports.

    Every server imports both. Only `/aggregate_metrics` and a model server's `/v1/messages` need those libraries.
    """
    import nemo_gym

    def import_(module: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        if names and f"{module}.".startswith(_DEFERRED):
            return SimpleNamespace(**{name: _Deferred(module, name) for name in names})
        return __import__(module, scope, local, names, level)

    for name in ("reward_profile", "anthropic_converter"):
        spec: Any = importlib.util.find_spec(f"nemo_gym.{name}")
        loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        setattr(nemo_gym, name, loaded)
        vars(loaded)["__builtins__"] = {**vars(builtins), "__import__": import_}
        spec.loader.exec_module(loaded)


def settle_in(folder: Path) -> None:
    """In a fork that now works in `folder`: redo what Gym took from the working directory at its import."""
    import nemo_gym

    if nemo_gym.WORKING_DIR != nemo_gym.PARENT_DIR:  # An editable Gym always works in its checkout.
        nemo_gym.WORKING_DIR = folder
        nemo_gym.CACHE_DIR, nemo_gym.RESULTS_DIR = folder / "cache", folder / "results"
    nemo_gym._augment_sys_path()


def patch_server() -> None:
    """Call this before a server builds its app."""
    carry_rows()
    trace_rows()
    add_nulls_route()
    add_session_routes()
    guard_port()


def guard_port() -> None:
    """Put a `Door` before all that uvicorn serves on the server's port, in each of its workers too."""
    import uvicorn

    if DOOR_VARIABLE not in os.environ:
        return
    port, keys, secrets = json.loads(os.environ[DOOR_VARIABLE])
    load = uvicorn.Config.load

    def load_behind_door(config: Any) -> None:
        load(config)
        if config.port == port:
            door = _sibling("door")
            door.hide_in_output(secrets)
            config.loaded_app = door.Door(config.loaded_app, keys)

    uvicorn.Config.load = load_behind_door  # type: ignore[assignment,method-assign]


def _sibling(name: str, folder: Path = Path(__file__).parent) -> Any:
    """By its path, as a server that is launched as Gym does cannot import our package."""
    spec: Any = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def carry_rows() -> None:
    """Have a server pass on, in each request that it makes, the header which names the row that it works for.

    Gym has no way to tell which row a model's request is for. The header goes only to URLs with one of the
    given beginnings, and gets `suffix` added.
    """
    import aiohttp
    import fastapi

    if CARRY_VARIABLE not in os.environ:
        return
    header, suffix, beginnings = json.loads(os.environ[CARRY_VARIABLE])
    name, ours = header.encode(), tuple(beginnings)
    row: contextvars.ContextVar[str] = contextvars.ContextVar("row", default="")
    serve, request = fastapi.FastAPI.__call__, aiohttp.ClientSession.request

    async def serve_row(self: Any, scope: Any, receive: Any, send: Any) -> None:
        given = next((value for key, value in scope.get("headers", ()) if key == name), b"").decode("latin-1")
        # Also when there is none: a connection's next request may inherit the context of its last.
        row.set(given and given.removesuffix(suffix) + suffix)
        await serve(self, scope, receive, send)

    def send_row(self: Any, method: str, url: Any, **options: Any) -> Any:
        # A verifier that judges from a context of its own, as GenRM does, still says that it is judging.
        if (value := row.get() or suffix) and str(url).startswith(ours):
            options["headers"] = {**dict(options.get("headers") or ()), header: value}
        return request(self, method, url, **options)

    fastapi.FastAPI.__call__ = serve_row  # type: ignore[assignment,method-assign]
    aiohttp.ClientSession.request = send_row  # type: ignore[method-assign]


def trace_rows() -> None:
    """Have a server mark its log with the id of the row that it works for, and say what that row waits for."""
    if CARRY_VARIABLE in os.environ:
        header, _, beginnings = json.loads(os.environ[CARRY_VARIABLE])
        tracer = _sibling("tracing").Tracer(f"{header}-id", tuple(beginnings), WAITS_PATH)
        tracer.install()
        tags = _sibling("line_tags", Path(__file__).parents[2] / "process")
        tags.tag_output(tracer.current_id)
        tags.tag_records(tracer.current_id)


def add_nulls_route() -> None:
    """Have a server say which keys of a row may be null."""
    import fastapi
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    if CARRY_VARIABLE not in os.environ:
        return
    build = fastapi.FastAPI.build_middleware_stack

    def build_with_route(app: Any) -> Any:
        async def nulls(request: Any) -> Any:
            return JSONResponse(_sibling("null_fields").null_fields(app))

        app.router.routes.insert(0, Route(NULLS_PATH, nulls, methods=["POST"]))
        return build(app)

    fastapi.FastAPI.build_middleware_stack = build_with_route  # type: ignore[assignment,method-assign]


def add_session_routes() -> None:
    """Have a resources server say what it offers, and free the state of a Gymnasium episode that is left early.

    Only the running server knows its routes and its classes. Gym frees such state only at the last step.
    """
    import fastapi
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    if RESOURCES_VARIABLE not in os.environ:
        return
    build = fastapi.FastAPI.build_middleware_stack

    def build_with_routes(app: Any) -> Any:
        posts = (route for route in app.router.routes if "POST" in (getattr(route, "methods", None) or ()))
        endpoints = {route.path: inspect.unwrap(route.endpoint) for route in reversed(list(posts))}
        owners = (getattr(endpoint, "__self__", None) for endpoint in endpoints.values())
        server: Any = next((owner for owner in owners if hasattr(owner, "seed_session")), None)

        async def offer(request: Any) -> Any:
            return JSONResponse(_offer_of(server, endpoints))

        async def session(request: Any) -> Any:
            return JSONResponse({})  # Gym's middleware adds the cookie.

        async def release(request: Any) -> Any:
            from nemo_gym.server_utils import SESSION_ID_KEY

            await server.close_session(request.session[SESSION_ID_KEY])
            return JSONResponse({})

        ours = {
            OFFER_PATH: offer,
            SESSION_PATH: session,
            **({RELEASE_PATH: release} if _is_gymnasium(server) else {}),
        }
        app.router.routes[:0] = [Route(path, each, methods=["POST"]) for path, each in ours.items()]
        return build(app)

    fastapi.FastAPI.build_middleware_stack = build_with_routes  # type: ignore[assignment,method-assign]


def _is_gymnasium(server: Any) -> bool:
    return any(each.__name__ == "GymnasiumServer" for each in type(server).__mro__)


def _offer_of(server: Any, endpoints: dict[str, Any]) -> dict[str, Any]:
    """The fields of `resources.Offer`."""
    verifier = endpoints.get("/verify") or getattr(server, "verify", None)
    closer = getattr(server, "close_resources_session", None)
    return {
        "paths": sorted(endpoints),
        "is_gymnasium": _is_gymnasium(server),
        "closes": closer is not None and not closer.__module__.startswith("nemo_gym."),
        "mode": getattr(getattr(server, "config", None), "REVERIFY_MODE", "unknown"),
        **_sibling("session_use").session_use(type(server), verifier, endpoints.values()),
    }


def attach_observations(
    row: dict[str, Any], result: dict[str, Any], folders: list[Path], seconds: float
) -> None:
    """Add a row's recorded model calls to its result, by the private steps of Gym's collector."""
    from nemo_gym import rollout_collection as collector

    redacted = collector._has_observation_gap(result, "multimodal_history_redacted")
    collector.merge_model_call_capture_into_record(result, folders, include_payloads=not redacted)
    if any(key in result for key in ("ng_model_call_capture", "ng_agent_observations", "ng_trajectory")):
        collector._attach_trajectory_record(row, result)
    collector._attach_ng_perf(result, observability_enabled=True, rollout_latency_ms=1000 * seconds)

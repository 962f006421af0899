"""Every use of Ray's private interfaces. `tests/cluster/ray/test_private.py` holds each to what we rely on.

Ray is imported inside the functions, as some run in a process that must set it up first.
"""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from shardgym.cluster.protocol import ClusterError

UV_RUN_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"

# Ray's connection in this process.


def connection() -> object:
    """A value that differs for each `ray.init`; None while no Ray is connected."""
    from ray._private.worker import global_worker

    # The first driver of each cluster has the same id.
    return (global_worker.node.session_name, global_worker.worker_id) if global_worker.connected else None


def refuse_client(address: str = "") -> None:
    """Raises `ClusterError` if this process is a Ray Client, or would become one at this address."""
    client = sys.modules.get("ray.util.client")
    if client is not None and client.ray.is_connected():
        address = f"ray://{client.ray.get_context().client_worker._conn_str}"
    if address.startswith("ray://"):
        raise ClusterError(
            f"{address} is a Ray Client address. Run on a node of the cluster, with its head's address."
        )


def init_in_place(address: str, **options: Any) -> None:
    """`ray.init`, which under `uv run` would upload the working directory and run each actor in a copy."""
    import ray
    from ray._private import ray_constants

    was_enabled = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = ray_constants.env_bool(UV_RUN_VARIABLE, False)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    finally:
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = was_enabled


def latest_address() -> str:
    """What `auto` stands for. Raises `ConnectionError`."""
    from ray._private import services

    return str(services.canonicalize_bootstrap_address("auto"))


def node_sockets() -> list[str]:
    """The Unix sockets by whose end this process's node learns of its death."""
    from ray._private.worker import global_worker

    return [global_worker.node.raylet_socket_name, global_worker.node.plasma_store_socket_name]


def bound_farewell(run: Callable[[Callable[[], object]], None]) -> None:
    """Have `run` make the calls with which a driver leaves, in `ray.shutdown` and after an uncaught exception.

    Each waits for the head, with no deadline.
    """
    from ray._private.state import state
    from ray._private.worker import global_worker

    class Subscriber:
        def __init__(self, inner: Any) -> None:
            self.bounded = inner

        def __getattr__(self, name: str) -> Any:
            return getattr(self.bounded, name)

        def close(self) -> None:
            run(self.bounded.close)

    for name in ("gcs_error_subscriber", "gcs_log_subscriber"):
        if (inner := getattr(global_worker, name, None)) is not None and not hasattr(inner, "bounded"):
            setattr(global_worker, name, Subscriber(inner))
    state.add_worker = lambda *args: run(lambda: type(state).add_worker(state, *args))  # type: ignore[method-assign]


def after_shutdown(call: Callable[[], None]) -> None:
    """Have each `ray.shutdown` end with this call, in place of any that was given before."""
    from ray._private.worker import global_worker

    def set_mode(mode: Any) -> None:
        type(global_worker).set_mode(global_worker, mode)
        if mode is None:
            call()

    global_worker.set_mode = set_mode  # type: ignore[method-assign]


def is_before_its_actor() -> bool:
    """A worker with no actor yet. Ray makes that after it has loaded the class, and before the arguments."""
    from ray._private.worker import global_worker

    return is_actor_or_task() and not global_worker.actors


def is_actor_or_task() -> bool:
    from ray._private.worker import WORKER_MODE, global_worker

    return bool(global_worker.mode == WORKER_MODE)


@contextlib.contextmanager
def driver_settings(settings: Mapping[str, str]) -> Iterator[None]:
    """Apply Ray's environment variables to this process, although Ray reads some only at import."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def reload() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    before = {name: os.environ.get(name) for name in settings}
    was_enabled = ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(settings)
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        reload()
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        reload()


@contextlib.contextmanager
def no_metrics_exporter() -> Iterator[None]:
    """A `ray.init` in this block finds no agent to export this process's metrics to."""
    from ray._private.node import Node

    port = Node.metrics_agent_port
    Node.metrics_agent_port = property(lambda node: -1)  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Node.metrics_agent_port = port  # type: ignore[method-assign]


def gpus_here() -> int:
    """As many as `ray.init` would find."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager = get_accelerator_manager_for_resource("GPU")
    visible = manager.get_current_process_visible_accelerator_ids()
    found = int(manager.get_current_node_num_accelerators())
    return found if visible is None else min(found, len(visible))


def visibility_variable(resource: str) -> str | None:
    """The variable that selects this node's accelerators of a kind, such as `GPU`."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    manager = get_accelerator_manager_for_resource(resource)
    return None if manager is None else manager.get_visible_accelerator_ids_env_var()


# The state of the connected cluster. Ray's public state API needs its API server.


def free_by_node() -> Mapping[str, Mapping[str, float]]:
    from ray._private import state

    return dict(state.available_resources_per_node())


def live_worker_ids() -> Collection[str]:
    from ray._private import state

    return set(state.workers())


def has_cluster_config() -> bool:
    """Only a cluster with the second autoscaler has one."""
    from ray._private import state

    return state.state.get_cluster_config() is not None


def autoscaler_node_types() -> Collection[str]:
    """Those in the first autoscaler's report."""
    from ray._private import ray_constants
    from ray.experimental.internal_kv import _internal_kv_get

    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return list((status.get("autoscaler_report") or {}).get("active_nodes") or {})


class HeadStore:
    """Our part of the head's key-value store: the connected head's, or that of the one at an address.

    The second needs no `ray.init`, so the cluster sees no new job. Raises `ConnectionError` for a bad token.
    """

    _NAMESPACE = b"shardgym"

    def __init__(self, address: str | None = None) -> None:
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
        from ray._private.worker import global_worker
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        if address is not None:
            ensure_token_if_auth_enabled(create_token_if_missing=False)  # Ray would abort the process.
        self._client = global_worker.gcs_client if address is None else GcsClient(address=address)
        self._address = address

    def put(self, key: str, value: str) -> None:
        self._client.internal_kv_put(key.encode(), value.encode(), True, self._NAMESPACE)

    def remove(self, key: str, as_prefix: bool) -> None:
        self._client.internal_kv_del(key.encode(), as_prefix, self._NAMESPACE)

    def items(self, prefix: str) -> dict[str, str]:
        keys = self._client.internal_kv_keys(prefix.encode(), self._NAMESPACE)
        found = self._client.internal_kv_multi_get(keys, self._NAMESPACE) if keys else {}
        return {key.decode(): value.decode() for key, value in found.items()}

    def living(self, worker_ids: Collection[str]) -> set[str]:
        """Those of these drivers and workers that the head does not know to be dead."""
        import ray
        from ray._private import state
        from ray._raylet import GcsClientOptions  # type: ignore[attr-defined]
        from ray.core.generated.gcs_pb2 import WorkerTableData

        if not worker_ids:
            return set()
        tables = state.state
        if self._address is not None:
            tables = state.GlobalState()
            tables._initialize_global_state(
                GcsClientOptions.create(
                    self._address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
                )
            )
        accessor = tables._connect_and_get_accessor()
        rows = {each: accessor.get_worker_info(ray.WorkerID.from_hex(each)) for each in worker_ids}
        workers = {each: WorkerTableData.FromString(row) for each, row in rows.items() if row}
        # Nothing reports the deaths on a node that has died itself.
        nodes = {
            node.node_id for node in self._client.get_all_node_info().values() if node.state == node.ALIVE
        }
        return {each for each, row in workers.items() if row.is_alive and row.worker_address.node_id in nodes}


# Actors.


def declared_options(remote_class: Any) -> Mapping[str, Any]:
    """The arguments of the class's `ray.remote(...)`."""
    return dict(remote_class._default_options)


def plain_class(remote_class: Any) -> Any:
    """The class that `ray.remote` was given."""
    return remote_class.__ray_actor_class__


def constructor_name(plain: type) -> str:
    """What `get_task_function_name` gives while an actor of this class is made."""
    from ray._raylet import PythonFunctionDescriptor  # type: ignore[attr-defined]

    made = PythonFunctionDescriptor.from_class(plain)
    return f"{made.module_name}.{made.class_name.rpartition('.')[2]}.{made.function_name}"


def actor_id(actor: Any) -> str:
    return str(actor._actor_id.hex())


def is_dead(actor_id: str) -> bool:
    """Whether the head holds the actor to be dead, with no restart to come. It needs no handle."""
    from ray._private import state

    return bool(state.actors(actor_id).get("State") == "DEAD")


def built(actor: Any) -> Any:
    """A reference that is ready once the actor's constructor has returned."""
    return actor.__ray_ready__.remote()


# Starting a node.


def remove_api_server() -> None:
    """Take out Ray's API server, which asks cloud metadata addresses where it runs. Raises `RuntimeError`."""
    from ray._private import node, services

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError("This Ray starts its API server in a new way. shardgym will not run it embedded.")

    if not hasattr(node.Node, "start_api_server") or not hasattr(services, "start_api_server"):
        refuse()
    node.Node.start_api_server = lambda *args, **kwargs: None
    services.start_api_server = refuse


class NodeProcesses:
    """A node's processes, started by this one. It is the head unless `options` has a `gcs_address`."""

    def __init__(self, options: Mapping[str, Any], system_config: Mapping[str, Any] | None = None) -> None:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        remove_api_server()
        head = options.get("gcs_address") is None
        params = RayParams(
            include_dashboard=False,
            no_monitor=True,
            _system_config=system_config if head else None,
            **options,
        )
        self._node = Node(params, head=head, shutdown_at_exit=False, spawn_reaper=False)
        self.address = str(self._node.gcs_address)
        self.node_id = str(self._node.node_id)

    def wait_until_joined(self, seconds: int) -> None:
        from ray._private import services

        services.wait_for_node(self.address, self._node.plasma_store_socket_name, seconds)

    def exit_codes(self) -> dict[str, int]:
        """Of its processes that have ended, by Ray's name for each."""
        return {name: process.returncode for name, process in self._node.dead_processes()}

    def live_nodes(self, seconds: int) -> list[tuple[str, Mapping[str, str]]]:
        """The name and the labels of each node of the cluster. Raises Ray's `RpcError`."""
        nodes = self._node.get_gcs_client().get_all_node_info(timeout=seconds).values()
        return [(info.node_name, dict(info.labels)) for info in nodes if info.state == info.ALIVE]

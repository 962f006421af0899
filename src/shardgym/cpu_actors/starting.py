"""Starting users' own actors, inside a placement group or outside any: all of them, or none."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded.connecting import connect
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray import departure, private
from shardgym.config.fields import shown
from shardgym.cpu_actors.cursor import BundleError
from shardgym.errors import WorkerStartError
from shardgym.placement.fit import Demand
from shardgym.placement.packing import pack
from shardgym.placement.resources import Resources
from shardgym.placement.shortfall import explain
from shardgym.runtime.worker_bundles import never_fits

T = TypeVar("T")

ANY_BUNDLE = -1


class Seat(NamedTuple):
    """Where one actor goes, what it gets, and its constructor's keyword arguments."""

    bundle: int
    need: Resources
    kwargs: Mapping[str, Any]


def ask_head(function: Callable[[], T], start_timeout: float) -> T:
    """The result of a step of a launch. Raises `WorkerStartError` if Ray's head is silent."""
    try:
        return head.ask(function, start_timeout)
    except head.SilentHeadError as error:
        raise WorkerStartError(f"The workers were not started. {error}") from None


def bundles_of(pg: Any, start_timeout: float) -> list[dict[str, float]]:
    """The resources of each bundle. Raises `BundleError` for anything but a live placement group."""
    from shardgym.cluster.ray import groups as ray_groups

    private.refuse_client()
    if not ray_groups.is_group(pg):
        raise BundleError(f"pg must be a Ray placement group, not {shown(pg)}.")
    specs = (
        ask_head(lambda: ray_groups.live_bundles(pg), start_timeout)
        if exit_hooks.ray_is_connected()
        else None
    )
    if specs is None:
        raise BundleError("The placement group was removed, or its cluster is gone. Build a new one.")
    return specs


def fit(asked: Mapping[str, float], specs: Sequence[Mapping[str, float]], bundle: int) -> Resources:
    """What an actor gets: what it asks for, and else all of its bundle. Raises `BundleError`."""
    spec = specs[bundle]
    for name, amount in asked.items():
        if round(amount - spec.get(name, 0), 4) > 0:
            unit = "bytes of memory" if name == "memory" else name
            raise BundleError(
                f"The actor asks for {amount:.15g} {unit}, and bundle {bundle} has {spec.get(name, 0):.15g}. "
                "Ask for less, or build the group with larger bundles."
            )
    return Resources.from_ray({**spec, **asked})


def launch(
    remote_class: Any,
    args: Sequence[Any],
    pg: Any,
    seats: Sequence[Seat],
    start_timeout: float,
    capture_child_tasks: bool = False,
) -> list[Any]:
    """An actor for each seat, or none at all. Raises `WorkerStartError`."""
    from shardgym.cluster.ray import cpu_class
    from shardgym.cluster.ray import groups as ray_groups

    private.bound_farewell(head.tell)
    departure.watch(launch)  # Never unwatched: the caller ends the actors with Ray's own calls.
    start = functools.partial(ray_groups.start_actor, cpu_class.prepared(remote_class), args)
    actors: list[Any] = []
    try:
        for bundle, need, kwargs in seats:
            step = functools.partial(start, kwargs, need, pg, bundle, capture_child_tasks)
            actors.append(ask_head(step, start_timeout))
        try:
            late = ray_groups.wait_until_built(actors, start_timeout) if start_timeout else []
        except ClusterError as error:
            raise WorkerStartError(f"A worker failed to start, so none was kept.\n{error}") from None
        if late:
            where = "" if pg is None else f" (bundles {[seats[position].bundle for position in late]})"
            raise WorkerStartError(
                f"{len(late)} of {len(actors)} workers{where} did not start in {start_timeout:g} s, so none "
                "was kept. Check that their resources are free, or raise start_timeout."
            )
    except BaseException:
        ray_groups.kill(actors)
        raise
    return actors


def launch_outside(
    remote_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any], demand: Demand, start_timeout: float
) -> list[Any]:
    """As `launch`, in no group. Also raises `CPUCapacityError`."""
    seats = [Seat(ANY_BUNDLE, demand.need, kwargs)] * demand.workers
    with contextlib.ExitStack() as undo:
        undo.callback(connect(demand.total, start_timeout).release)
        ask_head(lambda: _refuse_the_impossible(demand), start_timeout)
        actors = launch(remote_class, args, None, seats, start_timeout)
        undo.pop_all()
    return actors


def _refuse_the_impossible(demand: Demand) -> None:
    from shardgym.cluster.ray import state as ray_state

    nodes = ray_state.live_nodes()
    if pack(demand.bundles, nodes, demand.strategy).impossible and not ray_state.autoscales():
        raise never_fits(demand, explain(demand.bundles, nodes, demand.strategy))

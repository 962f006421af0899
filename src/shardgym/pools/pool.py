"""A pool of workers in which no item can hang, crash or exhaust anything but itself."""

import asyncio
import itertools
import operator
import os
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import Cluster
from shardgym.config import arguments
from shardgym.config.fields import did_you_mean, shown
from shardgym.errors import ShardConfigError
from shardgym.outcome import Outcome
from shardgym.placement.fit import Demand
from shardgym.placement.resources import Resources
from shardgym.pools.engine import PoolEngine
from shardgym.pools.lease import Lease
from shardgym.pools.processes import Recipe
from shardgym.pools.results import Items, Single
from shardgym.pools.sharing.borrower import Borrower
from shardgym.pools.sharing.letters import Ticket
from shardgym.pools.slot import WorkerStatus
from shardgym.pools.supervisor import PoolSupervisor
from shardgym.redaction import find_secrets
from shardgym.shipping import Imports, dumps_code

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

_TIMEOUT_SECONDS = 60.0
_START_TIMEOUT_SECONDS = 300.0
_WAIT_TIMEOUT_SECONDS = 600.0
_MEMORY_BYTES = 2**30
_LEAST_MEMORY_BYTES = 2**20


class PoolOptions(TypedDict, total=False):
    """What every way to make a pool takes."""

    init_args: Sequence[Any]
    init_kwargs: Mapping[str, Any]
    warmup: Callable[[], object] | None
    start_timeout: float
    wait_timeout: float


class WorkerPool:
    """Runs a function, or a class that is built once for each worker, with a hard limit for each item.

    An item gets `timeout` seconds from when it starts, and its worker `memory_per_worker` (None: no cap).
    Each item has exactly one `Outcome`. Every method is safe from any thread.

    A class is built as `target(*init_args, **init_kwargs)`. It needs `__call__(item)` or `run(item)`, and
    may have `close()`. `warmup()` runs once in the parent that workers are forked from. `start_timeout`
    bounds a worker's start, and `wait_timeout` the wait for a worker while all are leased.
    `cluster` is for a `FakeCluster`.

    A pool on Ray can be passed to actors and tasks. Each copy gets a fair share of the workers, and its
    `shutdown` ends only its own items.

    Returns when every worker is ready. Raises `ShardConfigError`, `CPUCapacityError`, `PoolTimeoutError`
    or `WorkerStartError`, and then nothing is left running.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        workers: int = 1,
        timeout: float = _TIMEOUT_SECONDS,
        *,
        cpus_per_worker: float = 1,
        memory_per_worker: int | str | None = _MEMORY_BYTES,
        pg_pack_strategy: str = "SPREAD",
        pg_ready_timeout: float | None = None,
        cluster: Cluster | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        cpus = arguments.positive("cpus_per_worker", cpus_per_worker)
        if pg_pack_strategy not in (strategies := ("SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK")):
            raise ShardConfigError(
                f"pg_pack_strategy must be one of {', '.join(strategies)}, not {shown(pg_pack_strategy)}."
            )
        recipe = _recipe(target, memory_per_worker, options)
        need = Resources(cpus, 0, recipe.memory_cap or 0)
        demand = Demand.of_workers("worker", arguments.count("workers", workers), need, pg_pack_strategy)
        name = str(getattr(target, "__name__", "pool"))
        secrets = find_secrets(
            [options.get("init_args"), options.get("init_kwargs"), getattr(target, "keywords", None)]
        )
        self._open(
            LoopThread.shared() if cluster is None else cluster.loop_thread,
            workers,
            timeout,
            options,
            lambda supervisor: supervisor.start_on(cluster, recipe, demand, pg_ready_timeout, name, secrets),
        )

    @classmethod
    def from_config(
        cls,
        target: Callable[..., Any],
        cpu_config: "CPUResourcesConfig",
        timeout: float = _TIMEOUT_SECONDS,
        *,
        pg_ready_timeout: float | None = None,
        cluster: Cluster | None = None,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A pool on Ray, of the size that a `CPUResourcesConfig` gives."""
        demand = Demand.of("WorkerPool.from_config", cpu_config)
        return cls(
            target,
            demand.workers,
            timeout,
            cpus_per_worker=demand.need.cpus,
            memory_per_worker=int(demand.need.memory),
            pg_pack_strategy=demand.strategy,
            pg_ready_timeout=pg_ready_timeout,
            cluster=cluster,
            **options,
        )

    @classmethod
    def local(
        cls,
        target: Callable[..., Any],
        workers: int | None = None,
        timeout: float = _TIMEOUT_SECONDS,
        *,
        memory_per_worker: int | str | None = _MEMORY_BYTES,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """The same pool on this machine, without Ray. By default it has a worker for each usable CPU."""
        recipe = _recipe(target, memory_per_worker, options)
        pool = cls.__new__(cls)
        workers = len(os.sched_getaffinity(0)) if workers is None else workers
        pool._open(
            LoopThread.shared(), workers, timeout, options, lambda supervisor: supervisor.start_local(recipe)
        )
        return pool

    def _open(
        self,
        loop_thread: LoopThread,
        workers: int,
        timeout: float,
        options: PoolOptions,
        start: Callable[[PoolSupervisor], None],
    ) -> None:
        timeout = arguments.positive("timeout", timeout)
        wait_timeout = arguments.positive("wait_timeout", options.get("wait_timeout", _WAIT_TIMEOUT_SECONDS))
        loop_thread.check_may_wait()
        supervisor = PoolSupervisor(loop_thread, arguments.count("workers", workers), wait_timeout)
        try:
            start(supervisor)
        except BaseException:
            supervisor.shutdown()
            raise
        self._hold(supervisor, timeout)

    def _hold(self, engine: PoolEngine, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._indices = itertools.count()
        weakref.finalize(self, engine.abandon).atexit = False

    def _limit(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else arguments.positive("timeout", timeout)

    def _stream(self, items: object, timeout: float | None) -> Items:
        self._engine.check_open()
        return Items(self._engine, items, self._limit(timeout), self)

    def map(self, items: Iterable[Any], *, timeout: float | None = None) -> list[Outcome]:
        """An outcome for each item, in input order. `timeout` replaces the pool's limit for each item."""
        return _in_order(list(self._stream(items, timeout).outcomes()))

    def imap_unordered(self, items: Iterable[Any], *, timeout: float | None = None) -> Iterator[Outcome]:
        """Outcomes as they finish; `index` is the item's position. Reads only a window of `items` ahead.

        Leaving the loop early drops the items that have not been sent to a worker.
        """
        return self._stream(items, timeout).outcomes()

    def submit(self, item: Any, *, timeout: float | None = None) -> Future[Outcome]:
        """A future of the item's outcome, which never holds an exception. `index` counts the submissions."""
        self._engine.check_open()
        single = Single(self._engine, self._limit(timeout), self)
        single.send(next(self._indices), item)
        return single.future

    async def amap(
        self, items: Iterable[Any] | AsyncIterable[Any], *, timeout: float | None = None
    ) -> list[Outcome]:
        """The awaitable `map`."""
        return _in_order([outcome async for outcome in self.aimap_unordered(items, timeout=timeout)])

    def aimap_unordered(
        self, items: Iterable[Any] | AsyncIterable[Any], *, timeout: float | None = None
    ) -> AsyncIterator[Outcome]:
        """`imap_unordered` for `async for`. The items may come from an async iterable too."""
        return self._stream(items, timeout).async_outcomes()

    async def asubmit(self, item: Any, *, timeout: float | None = None) -> Outcome:
        """The outcome of one item."""
        return await asyncio.wrap_future(self.submit(item, timeout=timeout))

    def lease(self, wait_timeout: float | None = None) -> Lease:
        """For `with` or `async with`: sole use of a fresh worker. Entering raises `PoolTimeoutError`."""
        self._engine.check_open()
        seconds = self._engine.wait_timeout if wait_timeout is None else wait_timeout
        return Lease(self._engine, arguments.positive("wait_timeout", seconds), self._limit)

    def status(self) -> list[WorkerStatus]:
        """For each worker: `worker`, `state`, `host`, `node_id`, `pid`, `host_pid`, `restarts` and `log_dir`."""
        return self._engine.status()

    def metrics(self) -> dict[str, float]:
        """A flat dict of this holder's items, failures, queue depth, queue time and latency, and of the workers."""
        return self._engine.metrics.flat(self._engine.census())

    def shutdown(self, wait: bool = False) -> None:
        """End every process, and free the pool's resources. Safe to repeat.

        Unfinished items fail as `cancelled`. With `wait` they run first, each within its limit.
        A copy ends only its own items and leases. The owner waits for no copy's.
        """
        self._engine.shutdown(wait)

    close = shutdown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        self.shutdown(wait=error_type is None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, (self._engine.ticket(), self._timeout)


def _copy(ticket: Ticket, timeout: float) -> WorkerPool:
    pool = WorkerPool.__new__(WorkerPool)
    pool._hold(Borrower(ticket), timeout)
    return pool


def _in_order(outcomes: list[Outcome]) -> list[Outcome]:
    outcomes.sort(key=operator.attrgetter("index"))
    return outcomes


def _recipe(target: Callable[..., Any], memory: int | str | None, options: PoolOptions) -> Recipe:
    known = PoolOptions.__annotations__
    for name in options.keys() - known.keys():
        hint = did_you_mean(name, [*known, "workers", "timeout", "memory_per_worker"])
        raise TypeError(f"This kind of pool takes no argument {name!r}.{hint}")
    if hasattr(target, "remote") and type(target).__module__.startswith("ray."):
        raise ShardConfigError("A pool runs a plain function or class. Leave out ray.remote.")
    if not callable(target):
        raise ShardConfigError(f"A pool runs a function or a class, not {shown(target)}.")
    init_args, init_kwargs = options.get("init_args", ()), options.get("init_kwargs", {})
    if not isinstance(init_args, list | tuple) or not isinstance(init_kwargs, Mapping):
        raise ShardConfigError("init_args must be a list or a tuple, and init_kwargs a mapping.")
    if (init_args or init_kwargs) and not isinstance(target, type):
        raise ShardConfigError(
            "init_args and init_kwargs are for a class. For a function, use functools.partial."
        )
    if (warmup := options.get("warmup")) is not None and not callable(warmup):
        raise ShardConfigError(f"warmup must be a function with no arguments, not {shown(warmup)}.")
    cap = None if memory is None else arguments.size("memory_per_worker", memory)
    if cap is not None and cap < _LEAST_MEMORY_BYTES:
        raise ShardConfigError(
            f"memory_per_worker is in bytes, and no worker fits into {shown(memory)}. Write a size such as '4GiB'."
        )
    seconds = arguments.positive("start_timeout", options.get("start_timeout", _START_TIMEOUT_SECONDS))
    try:
        code = dumps_code((target, tuple(init_args), dict(init_kwargs), warmup))
    except Exception as error:
        raise ShardConfigError(
            f"The pool's function or class, or something that it refers to, cannot be pickled: {error}. "
            "Use a class, and make locks, files and clients in its constructor."
        ) from error
    return Recipe(code, Imports.of_this_process(with_installed=True), cap, seconds)

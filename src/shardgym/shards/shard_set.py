"""Running shards, as a trainer holds them."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardgym.backends.base import Catalog
from shardgym.backends.routing import Router
from shardgym.cluster.protocol import Cluster
from shardgym.config import arguments
from shardgym.config.fields import Section, did_you_mean, is_whole, shown
from shardgym.config.plan import MOST_REPLICAS
from shardgym.config.readiness import policy_urls
from shardgym.errors import ClosedError, ConfigProblem, ShardConfigError
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.autoscaler import tell_backlogs
from shardgym.shards.control.orders import Backlog, Excuse, Notice, Order, Restart, Scale
from shardgym.shards.control.policy import Move
from shardgym.shards.control.replica_table import ReplicaStatus, ReplicaTable
from shardgym.shards.dispatch.arguments import Terms, check_rows
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.shards.dispatch.records import QueueSettings
from shardgym.shards.dispatch.sending import Sender
from shardgym.shards.episodes.episode import Episode
from shardgym.shards.episodes.holder import EpisodeHolder
from shardgym.shards.pausing import Paused
from shardgym.shards.row_calls import RowCalls

_PAUSE_SECONDS = 3600.0


@dataclass(frozen=True)
class Blueprint:
    """What every holder of the shards knows, and what never changes."""

    cluster: Cluster
    queues: Sequence[QueueSettings]
    catalogs: Mapping[str, Catalog]
    dry_run: bool = False


class ShardSet(RowCalls):
    """Routes rows to running shards. Safe to use from several threads, and to pass to Ray actors and tasks.

    `build_sharded_gym_actors` returns the owner. A copy that was passed on follows restarts, and its
    `shutdown` ends only its own rows.
    """

    def __init__(
        self, blueprint: Blueprint, table: ReplicaTable, tell: Callable[[Notice], None], is_owner: bool
    ) -> None:
        super().__init__(blueprint.cluster.loop_thread)
        dispatcher = Dispatcher(
            blueprint.cluster, blueprint.queues, table, lambda *whose: tell(Excuse(*whose)), is_owner
        )
        self.catalogs = blueprint.catalogs
        self._blueprint = blueprint
        self._loop_thread = blueprint.cluster.loop_thread
        self.router = Router(blueprint.catalogs)
        self._dispatcher = dispatcher
        self._episodes = EpisodeHolder(blueprint.cluster, blueprint.queues, table, dispatcher.reporter)
        self._telling = Tasks(lambda failure: None)  # It carries no rows.
        if elastic := [each.shard for each in blueprint.queues if each.is_elastic]:
            backlog_of = functools.partial(_backlog, dispatcher, self._episodes)
            self._loop_thread.post(
                self._telling.keep_running, lambda: tell_backlogs(elastic, backlog_of, tell)
            )

    @property
    def dry_run(self) -> bool:
        """Whether Gym's `dry_run` was set. The venvs are then built, and these shards are already shut down."""
        return self._blueprint.dry_run

    @property
    def routes(self) -> dict[str, str]:
        """The shard of each agent."""
        return {agent: shard for agent, (shard, _) in self.router.agents.items()}

    def require_routes(self, rows: Iterable[Any], *, route: str | None = None) -> None:
        """Read all the rows, and raise if any has no route.

        The error is both a `ShardSetupError` and a `ShardConfigError`, and counts the rows for each cause.
        """
        check_rows(rows)
        self.router.require(((f"row {index}", row) for index, row in enumerate(rows)), route)

    def episode(self, row: Any, *, timeout: float | None = None, route: str | None = None) -> Episode:
        """One stateful env on one replica, for a `with` or `async with` block. It is routed like a row.

        `timeout` is for each call, and for the wait for room, and defaults to `rollout_timeout`. Raises
        `ShardConfigError` for a bad argument, and `ClosedError` after `shutdown`.
        """
        self._check_open()
        return Episode(self._episodes, self.router, row, timeout, route, keep=self)

    def paused(self, timeout: float = _PAUSE_SECONDS) -> Paused:
        """A `with` or `async with` block in which no request goes to the policy, from any holder's rows.

        Rows wait, and their deadlines stand still for up to `timeout` seconds. The pause ends with the block,
        or with this process. Raises `ShardConfigError` for a bad argument, and `ClosedError` after `shutdown`.
        """
        problems: list[ConfigProblem] = []
        timeout = Section({"timeout": timeout}, "", problems).number("timeout", _PAUSE_SECONDS)
        if problems:
            raise ShardConfigError(problems)
        self._check_open()
        return Paused(self._loop_thread, self._order, timeout, holder=self)

    def set_policy(self, base_urls: Iterable[str | None] | str) -> None:
        """Send the policy's requests to these URLs, from now on. Those under way elsewhere are sent again.

        Raises `ShardConfigError` for a bad URL, and `ClosedError` after `shutdown`.
        """
        urls = policy_urls(base_urls)
        self._check_open()
        self._loop_thread.run(self._order(Move(urls)))

    def scale(self, shard: str, replicas: int, *, timeout: float | None = None) -> None:
        """Have this many replicas, and return once they serve. Those that go finish their work first.

        `timeout` bounds that drain, by default at just over `rollout_timeout`. Raises `ShardConfigError` for a bad
        argument, `ClosedError` after `shutdown`, and `ShardSetupError` if it fails. The shard then goes on serving.
        """
        if (count := arguments.count("replicas", replicas)) > MOST_REPLICAS:
            raise ShardConfigError(f"replicas must be at most {MOST_REPLICAS}, not {count}.")
        self._resize(Scale(shard, count, timeout))

    def restart(self, shard: str, replica: int | None = None, *, timeout: float | None = None) -> None:
        """Drain and start again one replica, or each in turn. One that was given up is revived.

        `timeout` and the errors are as for `scale`. It stops at the first replica that fails.
        """
        if replica is not None and not is_whole(replica):
            raise ShardConfigError(
                f"replica must be a replica's number, or None for all, not {shown(replica)}."
            )
        self._resize(Restart(shard, None if replica is None else int(replica), timeout))

    def _resize(self, order: Scale | Restart) -> None:
        if not isinstance(order.shard, str) or order.shard not in self.catalogs:
            raise ShardConfigError(
                f"There is no shard {order.shard!r}.{did_you_mean(order.shard, self.catalogs)} "
                f"Shards: {', '.join(self.catalogs)}."
            )
        if order.drain_seconds is not None:
            order = order._replace(drain_seconds=arguments.positive("timeout", order.drain_seconds))
        self._check_open()
        self._loop_thread.run(self._order(order))

    @abc.abstractmethod
    async def _order(self, order: Order) -> None: ...

    def vector_env(self, shard: str, **options: Any) -> Any:
        """A `gymnasium.vector.VectorEnv` over a `gymnasium` shard. `docs/gymnasium.md` has the options."""
        from shardgym.shards.vector import open_vector_env

        self._check_open()
        self.status()  # A copy waits here until it knows the replicas.
        return open_vector_env(self, self._dispatcher, self.catalogs, shard, options)

    def _sender(self, terms: Terms) -> Sender:
        self._check_open()
        return Sender(self._dispatcher, self.router, terms, holder=self)

    def _check_open(self) -> None:
        self._loop_thread.check_process()
        if self._dispatcher.closed:
            if self._blueprint.dry_run:
                raise ClosedError("dry_run only builds the servers' venvs. Remove it to run rows.")
            raise ClosedError("These shards have been shut down. Build new ones.")

    def status(self) -> list[ReplicaStatus]:
        """Each replica's state now. It asks no replica, so it answers however busy they are."""
        here = self._loop_thread.is_current()
        statuses = self._dispatcher.statuses() if here else self._loop_thread.run(self._statuses())
        order = {each.shard: at for at, each in enumerate(self._blueprint.queues)}
        return sorted(statuses, key=lambda each: (order[each.shard], each.replica))

    async def _statuses(self) -> list[ReplicaStatus]:
        return self._dispatcher.statuses()

    def metrics(self) -> dict[str, float]:
        """Flat numbers for W&B or TensorBoard, such as `math/rows`. Rows are those that this holder ran."""
        statuses = self.status()
        return self._loop_thread.call(
            lambda: (
                self._dispatcher.metrics.flat(statuses, self._dispatcher.depths()) | self._episodes.metrics()
            )
        )

    @abc.abstractmethod
    def shutdown(self) -> None:
        """Cancel the rows in flight. The owner also ends every process and frees every resource.

        Takes a bounded time, and is safe to repeat.
        """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        # Not through the loop: a debugger or a log call may ask from anywhere.
        states: dict[str, Counter[str]] = {}
        for record in list(self._dispatcher.table.records.values()):
            states.setdefault(record.status.shard, Counter())[record.status.state] += 1
        shards = (
            f"{shard}: " + ", ".join(f"{n} {state}" for state, n in c.items()) for shard, c in states.items()
        )
        return f"<ShardSet {'; '.join(shards)}>"


def _backlog(dispatcher: Dispatcher, episodes: EpisodeHolder, shard: str) -> Backlog:
    (rows, rows_wait), (held, held_wait) = dispatcher.backlog(shard), episodes.backlog(shard)
    return Backlog(rows, held, max(rows_wait, held_wait))

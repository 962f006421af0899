"""Which replica each waiting group goes to, and which groups go on waiting."""

import heapq
from collections.abc import Callable, Sequence

from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.records import Group
from shardgym.shards.dispatch.waiting_groups import Level, WaitingGroups

Send = Callable[[Connection, Group], None]


def spread(queue: WaitingGroups, connections: Sequence[Connection], send: Send) -> None:
    """Send groups in their order, up to the first that finds no room: those behind it would take its slots."""
    while level := queue.top():
        _to_the_least_loaded(level, connections, send)
        if level and queue.ranked:
            _past_lesser_rows(level, connections, send)
        if level:
            return


def _to_the_least_loaded(level: Level, connections: Sequence[Connection], send: Send) -> None:
    heap = [(len(each.rows), each.last_turn, n, each) for n, each in enumerate(connections)]
    heapq.heapify(heap)
    parts = 2 * len(heap)
    while level and heap:
        _, _, n, connection = heap[0]
        if connection.has_room(len((group := next(iter(level))).rows), len(level) // parts):
            del level[group]
            send(connection, group)
            if len(heap) > 1:
                heapq.heapreplace(heap, (len(connection.rows), connection.last_turn, n, connection))
        else:
            heapq.heappop(heap)


def _past_lesser_rows(level: Level, connections: Sequence[Connection], send: Send) -> None:
    """To replicas that are full, but where rows of a lower priority wait."""
    priority = next(iter(level)).priority
    heap = [
        (ahead, n, each)
        for n, each in enumerate(connections)
        if (ahead := each.rows_ahead(priority)) is not None
    ]
    heapq.heapify(heap)
    while level and heap:
        ahead, n, connection = heapq.heappop(heap)
        if connection.has_room_ahead(len((group := next(iter(level))).rows), ahead):
            del level[group]
            send(connection, group)
            heapq.heappush(heap, (ahead + len(group.rows), n, connection))

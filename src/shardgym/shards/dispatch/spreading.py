"""Which replica each waiting group goes to, and which groups go on waiting."""

import heapq
from collections.abc import Callable, Sequence

from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.records import Group
from shardgym.shards.dispatch.waiting_groups import WaitingGroups

Send = Callable[[Connection, Group], None]


def spread(queue: WaitingGroups, connections: Sequence[Connection], send: Send) -> None:
    """Send groups in their order, up to the first that finds no room: those behind it would take its slots."""
    _to_the_least_loaded(queue, connections, send)
    while queue.ranked and queue and _past_lesser_rows(queue, connections, send):
        pass


def _to_the_least_loaded(queue: WaitingGroups, connections: Sequence[Connection], send: Send) -> None:
    heap = [(len(each.rows), each.last_turn, n, each) for n, each in enumerate(connections)]
    heapq.heapify(heap)
    parts = 2 * len(heap)
    while queue.groups and heap:
        _, _, n, connection = heap[0]
        if connection.has_room(len((group := queue.first()).rows), queue.groups // parts):
            queue.discard(group)
            send(connection, group)
            if len(heap) > 1:
                heapq.heapreplace(heap, (len(connection.rows), connection.last_turn, n, connection))
        else:
            heapq.heappop(heap)


def _past_lesser_rows(queue: WaitingGroups, connections: Sequence[Connection], send: Send) -> bool:
    """Send the groups of the top priority to full replicas where lesser rows wait. Says whether all have gone."""
    priority = queue.first().priority
    heap = [
        (ahead, n, each)
        for n, each in enumerate(connections)
        if (ahead := each.rows_ahead(priority)) is not None
    ]
    heapq.heapify(heap)
    while heap and queue and (group := queue.first()).priority == priority:
        ahead, n, connection = heapq.heappop(heap)
        if connection.has_room_ahead(len(group.rows), ahead):
            queue.discard(group)
            send(connection, group)
            heapq.heappush(heap, (ahead + len(group.rows), n, connection))
    return bool(heap)

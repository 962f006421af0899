"""What a copy of a pool has yet to ask of the owner, and what it still awaits."""

import asyncio
import itertools
from collections import deque
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import Any

from shardgym.cluster.loop_thread import LoopThread, Wakeup
from shardgym.outcome import Failure
from shardgym.pools.batching import Pace
from shardgym.pools.item import Item, fail_waiting, is_awaited, lose
from shardgym.pools.results import Single
from shardgym.pools.sharing import letters
from shardgym.pools.sharing.copy_leases import CopyLeases
from shardgym.runtime.calls import MOST_BATCH_BYTES
from shardgym.runtime.ledger import fail, settle
from shardgym.runtime.tasks import Tasks

_MOST_SENT_BYTES = 64 * 2**20


class CopyQueue:
    """`put`, `note_cancel` and `unsent` are safe from any thread; all else belongs to the loop.

    The owner gets enough items to keep every worker busy. The rest stay here, where they take none of its
    memory. `news` is set when there may be letters to write.
    """

    def __init__(self, loop_thread: LoopThread, tasks: Tasks, workers: int) -> None:
        self.pace = Pace(workers)
        self.news = asyncio.Event()
        self._numbers = itertools.count()
        self.leases = CopyLeases(self.news, self._numbers)
        self._clock = loop_thread.loop.time
        self._least_sent = 2 * workers
        self._wake = Wakeup(loop_thread, tasks.guarded(self.stir))
        self._items: deque[Item] = deque()
        self._parcels: dict[int, dict[int, Item]] = {}
        self._sent = self._sent_bytes = 0
        self._has_cancels = False
        self._refusal: Failure | None = None

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._wake()

    def note_cancel(self) -> None:
        self._has_cancels = True
        self._wake()

    def _note_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.note_cancel()

    def unsent(self) -> int:
        return sum(map(is_awaited, list(self._items)))

    def is_empty(self) -> bool:
        return not (self._items or self._parcels)

    def refuse(self, failure: Failure | None) -> None:
        """Fail all that is open, and all that comes, until this is called with None."""
        if failure is not self._refusal:
            self._refusal = failure
            self.stir()

    def stir(self) -> None:
        self.news.set()
        if self._refusal is not None:
            self.fail_everything(self._refusal)

    def fail_everything(self, failure: Failure) -> None:
        self._has_cancels = True
        fail(self._sent_items(), failure)
        fail_waiting([self._items.popleft() for _ in range(len(self._items))], failure, self._clock())
        self.leases.fail_everything(failure)

    def _sent_items(self) -> list[Item]:
        return [item for parcel in self._parcels.values() for item in parcel.values()]

    def write(self, beacon: Any) -> list[letters.ToOwner]:
        """The letters that are due. `beacon` is needed only if there are `leases`."""
        return [*self._write_cancels(), *self.leases.write(beacon), *self._write_items()]

    def _write_cancels(self) -> list[letters.ToOwner]:
        if not self._has_cancels:
            return []
        self._has_cancels = False
        due: list[letters.ToOwner] = []
        for number, parcel in list(self._parcels.items()):
            if not any(map(is_awaited, parcel.values())):
                self._ask_if_wanted(number)
                self._count(self._parcels.pop(number).values(), -1)
                due.append(letters.Cancel(number))
        return due

    def _ask_if_wanted(self, number: int) -> None:
        """That makes a submitted item's future running, or tells those who wait for it that it is cancelled."""
        if parcel := self._parcels.get(number):
            next(iter(parcel.values())).call.is_wanted()

    def _write_items(self) -> list[letters.ToOwner]:
        items: list[Item] = []
        count, size, window = self._sent, self._sent_bytes, self.pace.window()
        while self._items and (count < self._least_sent or (count < window and size < _MOST_SENT_BYTES)):
            if size - self._sent_bytes >= MOST_BATCH_BYTES:
                self.news.set()
                break
            item = self._items.popleft()
            if item.call.is_behind:
                item.call.set_aside([item])
            elif is_awaited(item):
                items.append(item)
                item.queued_seconds = self._clock() - item.read_at
                count, size = count + 1, size + len(item.payload)
            else:
                item.call.is_wanted()
        self._count(items, 1)
        due: list[letters.ToOwner] = []
        for call, theirs in itertools.groupby(items, lambda item: item.call):
            parcel = self._parcels[number := next(self._numbers)] = {item.index: item for item in theirs}
            payloads = {index: item.payload for index, item in parcel.items()}
            due.append(letters.Run(number, call.timeout, payloads, isinstance(call, Single), call.key))
            if isinstance(call, Single):
                call.future.add_done_callback(self._note_done)
        return due

    def _count(self, items: Collection[Item], sign: int) -> None:
        self._sent += sign * len(items)
        self._sent_bytes += sign * sum([len(item.payload) for item in items])

    def read(self, letter: letters.Started | letters.Settled | letters.Returned | letters.Granted) -> None:
        if isinstance(letter, letters.Started):
            self._ask_if_wanted(letter.parcel)
        elif isinstance(letter, letters.Returned):
            self._take_back(letter)
        elif isinstance(letter, letters.Settled) and letter.parcel in self._parcels:
            self._read_results(letter)
        else:
            self.leases.read(letter)

    def _take_out(self, number: int, indices: Iterable[int]) -> list[Item]:
        parcel = self._parcels[number]
        items = list(map(parcel.pop, indices))
        if not parcel:
            del self._parcels[number]
        self._count(items, -1)
        return items

    def _take_back(self, letter: letters.Returned) -> None:
        if letter.parcel in self._parcels:
            for item in reversed(self._take_out(letter.parcel, letter.attempts)):
                item.attempts += letter.attempts[item.index] - 1
                self._items.appendleft(item)
            self.stir()

    def _read_results(self, letter: letters.Settled) -> None:
        items = self._take_out(letter.parcel, [result[0] for result in letter.results])
        answered = letters.fill_in(items, letter)
        ran = [item for item in answered if item.result is not None]
        self.pace.observe(
            len(ran), sum([item.seconds for item in ran]), sum([len(item.result or b"") for item in ran])
        )
        settle(answered)
        if self._items:
            self.news.set()

    def start_over(self, reason: str, is_cut: bool) -> None:
        """The connection is lost, and the owner drops all that came on it. Items go again, and held leases end."""
        items = self._sent_items()
        self._parcels.clear()
        self._count(items, -1)
        self.leases.start_over(reason)
        message = f"The connection to the pool's owner was lost each time that the item was sent: {reason}"
        again, spent = lose([item for item in items if item.index in item.call.open_rows], excused=is_cut)
        fail(spent, Failure("crashed", message))
        self._items.extendleft(reversed(again))
        self.stir()

"""Handing out the bundles of one placement group."""

import threading
from collections.abc import Iterable

from shardgym.config.fields import is_whole
from shardgym.errors import ShardConfigError

ALL_REMAINING = -1


class BundleError(ShardConfigError, AssertionError):
    """A request does not fit the bundles of its placement group. xtuner's programs catch `AssertionError`."""


class BundleCursor:
    """Knows which of a group's bundles are taken. Safe from any thread."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: set[int] = set()
        self._lock = threading.Lock()

    def claim(self, count: int = ALL_REMAINING, start: int | None = None) -> list[int]:
        """Take `count` bundles from `start` on, or else the lowest free ones. Raises `BundleError`.

        As in xtuner, any count below 1 means all that remain.
        """
        if not is_whole(count):
            raise BundleError(
                f"num_workers must be a whole number, or -1 for all that remain, not {count!r}."
            )
        if count < 1:
            count = ALL_REMAINING
        with self._lock:
            wanted = self._lowest_free(count) if start is None else self._range(count, start)
            self._taken.update(wanted)
            return wanted

    def release(self, bundles: Iterable[int]) -> None:
        with self._lock:
            self._taken.difference_update(bundles)

    def _free(self) -> list[int]:
        return [bundle for bundle in range(self._size) if bundle not in self._taken]

    def _lowest_free(self, count: int) -> list[int]:
        free = self._free()
        if len(free) < max(count, 1):
            asked = "All remaining bundles were" if count == ALL_REMAINING else f"{count} bundle(s) were"
            raise BundleError(
                f"{asked} asked for, and {len(free)} of the group's {self._size} are free. "
                "Release some workers, or use a larger group."
            )
        return free if count == ALL_REMAINING else free[:count]

    def _range(self, count: int, start: int) -> list[int]:
        wanted = bundle_range(self._size, start, None if count == ALL_REMAINING else count)
        if overlap := self._taken.intersection(wanted):
            raise BundleError(
                f"Bundles {_spans(wanted)} overlap {_spans(overlap)}, which other workers hold. "
                f"Free bundles: {_spans(self._free())}. Pick those, or leave out start_bundle_idx."
            )
        return wanted


def bundle_range(size: int, start: int, count: int | None) -> list[int]:
    """`count` bundles from `start` on, or with None all to the end. Raises `BundleError`."""
    if not is_whole(start) or not 0 <= start < size:
        raise BundleError(f"The group has bundles 0 to {size - 1}, and no bundle {start!r}.")
    end = size if count is None else start + count
    if end > size:
        raise BundleError(
            f"{count} workers from bundle {start} on need {end} bundles, and the group has {size}."
        )
    return list(range(start, end))


def _spans(bundles: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for bundle in sorted(bundles):
        if spans and spans[-1][1] == bundle - 1:
            spans[-1][1] = bundle
        else:
            spans.append([bundle, bundle])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans) or "none"

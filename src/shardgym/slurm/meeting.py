"""The folder on the shared file system through which a job's nodes find each other."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_FAILED = ".failed"


class MeetingPlace:
    """`nodes` comes from the batch script, `address` from the head, and `<node>.failed` from that node."""

    def __init__(self, logs: Path) -> None:
        self._folder = logs / "run"

    def expected(self) -> list[tuple[str, str]]:
        """The group and the name of each node."""
        lines = (self._folder / "nodes").read_text().splitlines()
        return [(group, node) for group, node in map(str.split, lines)]

    def announce(self, address: str) -> None:
        draft = self._folder / "address.draft"
        draft.write_text(address)
        draft.replace(self._folder / "address")

    def address(self) -> str | None:
        # NFS remembers for a while that a file was absent. Listing the folder makes it look again.
        return (self._folder / "address").read_text() if "address" in os.listdir(self._folder) else None

    def report_failure(self, node: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{node}{_FAILED}").touch()

    def report_failed_service(self, log: str) -> None:
        """Tells the batch script which log to show. The first report stands."""
        with contextlib.suppress(OSError):
            (self._folder / "failed-service").symlink_to(log)

    def failed(self) -> set[str]:
        return {name.removesuffix(_FAILED) for name in os.listdir(self._folder) if name.endswith(_FAILED)}


def by_group(nodes: Iterable[tuple[str, str]]) -> str:
    """Such as `n2, n3 (train); n7 (gym)`."""
    groups: dict[str, list[str]] = {}
    for group, node in nodes:
        groups.setdefault(group, []).append(node)
    return "; ".join(f"{', '.join(names)} ({group})" for group, names in groups.items())

"""How much memory a worker holds. Mapped files do not count, as the kernel can drop them at will."""

import os
import resource

from shardgym.process import tree


def _figures(pid: int, file: str) -> dict[str, int]:
    try:
        with open(f"/proc/{pid}/{file}", errors="replace") as lines:
            rows = [line.split() for line in lines if line.endswith(" kB\n")]
    except OSError:
        return {}
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if len(row) == 3 and row[1].isdigit()}


def _resident(pid: int) -> int:
    status = _figures(pid, "status")
    return status.get("VmRSS", 0) - status.get("RssFile", 0)


def _share(pid: int) -> int:
    rollup = _figures(pid, "smaps_rollup")
    return rollup["Pss"] - rollup.get("Pss_File", 0) if "Pss" in rollup else _resident(pid)


def breach(warden: int, cap: int) -> int | None:
    """The bytes that all the processes under a warden hold, if that is more than `cap`."""
    resident = {pid: _resident(pid) for pid in tree.descendants(warden)}
    held = sum(resident.values())
    if held > cap and len(resident) > 1:
        # Forks share pages, which the sum counts twice. Counting them once is slower, so it comes second.
        held = max(*resident.values(), sum(map(_share, resident)))
    return held if held > cap else None


def has_peaked_over(cap: int) -> bool:
    """Whether this process ever held more than `cap`, however briefly."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return peak > cap and peak - _figures(os.getpid(), "status").get("RssFile", 0) > cap

"""How `shardgym status` reads. Others' text becomes `Text` through `_plain`, and is never parsed as markup."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from shardgym.status.overview import FailuresView, JobView, PartView, ReplicaView, bottleneck, waiting
from shardgym.terminal import for_a_terminal

_COLUMNS = ("READY", "RUNNING", "QUEUED", "DONE", "FAILED", "ROWS/S", "P50", "P99", "REWARD")
# A narrow terminal does without these, in this order.
_SPARE_COLUMNS = ("P99", "DONE", "P50", "REWARD", "ROWS/S")
_LEAST_NAME_CELLS = 10
_LABEL_CELLS = 14
_STYLES = {"ready": "green", "leased": "green", "failed": "red", "down": "red"}
# After this long, the mean reward of the recent rows may differ from that of all.
_OLD_SECONDS = 120
# Where lines are short, those of the highest rank go first.
_ALWAYS, _TROUBLE, _MORE_TROUBLE, _USUAL, _MORE = range(5)


class _Line(NamedTuple):
    """`label` stands to the left of `text`, which may take several lines. `under` is the name above it.

    The `items` follow the text: in columns, or as far as its one line goes.
    """

    rank: int
    text: Text
    label: Text | None = None
    under: Text | None = None
    items: Sequence[Text] = ()


def render(
    jobs: Sequence[JobView], width: int, height: int | None = None, remarks: Iterable[str] = ()
) -> Text:
    """With a `height`, each entry takes one line, and the least urgent are left out until all fit."""
    console = Console(width=width)
    top = [line for remark in remarks for line in _plain(remark, "yellow").wrap(console, width)]
    entries: list[_Line] = []
    for job in jobs:
        entries += [_Line(_ALWAYS, Text())] * bool(entries or top)
        entries += _job(job, width)
    if height is None:
        return Text("\n").join([*top, *_lines(entries, console, wraps=True)])
    kept = dict(enumerate(entries))
    spare = sorted((place for place in kept if kept[place].rank), key=lambda place: kept[place].rank)
    del spare[height:]  # No more can fit.
    kept = {place: kept[place] for place in kept if not kept[place].rank or place in spare}
    while True:
        lines = [*top, *_lines(kept.values(), console, wraps=False)]
        if len(kept) == len(entries) and len(lines) <= height:
            return Text("\n").join(lines)
        if len(lines) < height or not spare:
            left_out = len(entries) - len(kept) + max(len(lines) - height + 1, 0)
            more = Text(f"{left_out} more lines do not fit. `shardgym status` shows all.", "dim")
            more.truncate(width, overflow="ellipsis")
            return Text("\n").join([*lines[: height - 1], more])
        del kept[spare.pop()]


def _lines(entries: Iterable[_Line], console: Console, wraps: bool) -> Iterator[Text]:
    under = None
    for entry in entries:
        lines = [entry.text.copy()]
        indent = 0 if entry.label is None else _LABEL_CELLS
        if wraps and entry.text:
            room = max(console.width - indent, 1)
            lines = [*entry.text.wrap(console, room, overflow="fold"), *_columns(entry.items, console, room)]
        elif entry.items:
            lines[0].append_text(Text.assemble(": ", Text("; ").join(entry.items[: console.width])))
        if entry.label is not None:
            label = Text.assemble("  ", entry.label)
            label.truncate(max(indent - 1, 0), overflow="ellipsis", pad=True)
            lines = [
                Text.assemble(label if n == 0 else " " * (indent - 1), " ", line)
                for n, line in enumerate(lines)
            ]
        if entry.under is not None and entry.under is not under:
            lines = [*[Text()] * (wraps or under is None), entry.under.copy(), *lines]
        under = entry.under
        for line in lines:
            line.rstrip()
            line.truncate(console.width, overflow="ellipsis")
            yield line


def _columns(items: Sequence[Text], console: Console, width: int) -> Iterator[Text]:
    cells = 2 + max((item.cell_len for item in items), default=0)
    across = max((width + 2) // cells, 1)
    for first in range(0, len(items), across):
        row = (Text.assemble(item, " " * (cells - item.cell_len)) for item in items[first : first + across])
        (line := Text().join(row)).rstrip()
        yield from line.wrap(console, width, overflow="fold")


def _job(job: JobView, width: int) -> Iterator[_Line]:
    about = f"  {job.program}, up {_span(job.up_seconds)}, pid {job.pid} on {job.host}"
    yield _Line(_ALWAYS, Text.assemble(_plain(f"Job {job.id}", "bold"), " ", _plain(about)))
    if job.silent_seconds:
        words = (
            f"It has not reported for {_span(job.silent_seconds)}: it is stuck, or cut off from Ray's head."
        )
        yield _Line(_ALWAYS, Text(words, "red"))
    yield from (_Line(_ALWAYS, row) for row in _table(job.parts, width))
    yield _Line(_ALWAYS, _bottleneck(job))
    if job.unroutable is not None:
        yield _failure_line("unroutable", job.unroutable, _TROUBLE)._replace(under=Text("no shard", "bold"))
    for part in job.parts:
        name = _plain(_name(part), "bold")
        yield from (line._replace(under=name) for line in _details(part, job))


def _table(parts: Sequence[PartView], width: int) -> Iterator[Text]:
    rows = [{column: Text(column, "dim") for column in _COLUMNS}, *map(_cells, parts)]
    names = [Text("NAME", "dim"), *(_plain(_name(part)) for part in parts)]
    cells = {column: 2 + max(row[column].cell_len for row in rows) for column in _COLUMNS}
    wanted = max(name.cell_len for name in names)
    for column in _SPARE_COLUMNS:
        if width - sum(cells.values()) < min(wanted, _LEAST_NAME_CELLS):
            del cells[column]
    for name, row in zip(names, rows, strict=True):
        name.truncate(max(min(wanted, width - sum(cells.values())), 1), overflow="ellipsis", pad=True)
        for column, room in cells.items():
            name = Text.assemble(name, " " * (room - row[column].cell_len), row[column])
        yield name


def _cells(part: PartView) -> dict[str, Text]:
    ready = sum(replica.state in ("ready", "leased") for replica in part.replicas)
    reward = _reward(part.mean_reward, part)
    cells = (
        Text(f"{ready}/{len(part.replicas)}", "green" if ready == len(part.replicas) else "yellow"),
        *(Text(_count(rows)) for rows in (part.running, part.queued, part.rows)),
        Text(_count(part.failed), "red" if part.failed else ""),
        Text(_count(part.rows_per_second)),
        *(Text(_span(seconds)) for seconds in (part.latency_p50_seconds, part.latency_p99_seconds)),
        Text(reward),
    )
    return dict(zip(_COLUMNS, cells, strict=True))


def _bottleneck(job: JobView) -> Text:
    if (part := bottleneck(job.parts)) is None:
        if halted := waiting(job.parts):
            states = ", ".join(sorted({each.state for each in halted[0].replicas}))
            return _plain(f"No bottleneck: {halted[0].name} takes no rows now ({states}).", "yellow")
        return Text("No bottleneck: rows do not wait for a replica or a worker.", "dim")
    member = "worker" if part.kind == "pool" else "replica"
    if part.episodes_waiting:
        why = f"{_count(part.episodes_waiting)} of its episodes wait for room"
    else:
        why = f"Its rows wait {_span(part.wait_seconds)} for a {member}"
    return _plain(f"Bottleneck: {part.name}. {why}.", "bold yellow")


def _details(part: PartView, job: JobView) -> Iterator[_Line]:
    groups: dict[tuple[str, str], list[ReplicaView]] = {}
    for replica in sorted(part.replicas, key=lambda replica: (replica.state != "ready", replica.state)):
        groups.setdefault((replica.state, replica.detail.partition("\n")[0]), []).append(replica)
    states: set[str] = set()
    for (state, detail), replicas in groups.items():
        style = _STYLES.get(state, "yellow")
        rank = _USUAL if style == "green" and not detail else _MORE_TROUBLE if state in states else _TROUBLE
        states.add(state)
        words, hosts = _where(replicas, detail)
        yield _Line(rank, _plain(words), Text(state, style), items=list(map(_plain, hosts)))
    if part.restarts:
        restarted = [replica for replica in part.replicas if replica.restarts]
        whose = [_ranges(restarted)] if restarted else []
        if part.restarts > sum(replica.restarts for replica in restarted):
            whose.append("replicas that have left")
        yield _Line(
            _MORE_TROUBLE, Text(f"{part.restarts}, of {' and '.join(whose)}"), Text("restarts", "yellow")
        )
    for place, (kind, failures) in enumerate(part.failures.items()):
        yield _failure_line(kind, failures, _MORE_TROUBLE if place else _TROUBLE)
    if part.episodes_open or part.episodes_waiting:
        yield _Line(
            _USUAL, Text(f"{part.episodes_open} open, {part.episodes_waiting} waiting"), Text("episodes")
        )
    if job.up_seconds > _OLD_SECONDS and part.recent_mean_reward is not None:
        yield _Line(_MORE, Text(f"{_reward(part.recent_mean_reward, part)} of late"), Text("reward"))
    for model, urls in part.models.items():
        yield _Line(_MORE, _plain(", ".join(urls)), _plain(model))


def _failure_line(kind: str, failures: FailuresView, rank: int) -> _Line:
    where = "" if failures.replica is None else f" on #{failures.replica}"
    # The message comes first, as a short line loses its end.
    about = f"({_span(max(round(failures.age_seconds), 1))} ago{where}{f', row {failures.id}' if failures.id else ''})"
    text = Text.assemble(
        f"{_count(failures.count)}, last: ", _plain(failures.message), " ", _plain(about, "dim")
    )
    return _Line(rank, text, _plain(kind, "red"))


def _where(replicas: Sequence[ReplicaView], detail: str) -> tuple[str, list[str]]:
    """Some words, and the replicas of each host if there are several."""
    hosts: dict[str | None, list[ReplicaView]] = {}
    for replica in replicas:
        hosts.setdefault(replica.host, []).append(replica)
    if len(hosts) == 1:
        words, places = _ranges(replicas) + (f" on {replicas[0].host}" if replicas[0].host else ""), []
    else:
        places = [f"{host or 'no host'} {_ranges(theirs)}" for host, theirs in hosts.items()]
        words = f"{len(replicas)} on {len(hosts)} hosts"
    return f"{words}: {detail}" if detail else words, places


def _ranges(replicas: Sequence[ReplicaView]) -> str:
    """Such as `#0-3,7`."""
    runs = itertools.groupby(enumerate(each.replica for each in replicas), lambda pair: pair[1] - pair[0])
    numbers = ([number for _, number in run] for _, run in runs)
    return "#" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in numbers)


def _name(part: PartView) -> str:
    return f"{part.name} (pool)" if part.kind == "pool" else part.name


def _plain(text: str, style: str = "") -> Text:
    return Text(" ".join(for_a_terminal(text).split()), style)


def _reward(mean: float | None, part: PartView) -> str:
    if mean is None:
        return "-"
    return "~" * part.reward_is_sampled + (f"{mean:.3f}" if abs(mean) < 10 else f"{mean:.4g}")


def _count(number: float) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= 10 * size or (number >= 0.99995 * size and unit != "k"):
            return f"{number / size:.1f}{unit}"
    return (
        f"{number:.0f}"
        if isinstance(number, int) or number >= 99.95 or not number
        else f"{number:.{1 + (number < 1)}f}"
    )


def _span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"), (1e-3, "ms")):
        if seconds >= (2 * size if size > 1 else size):
            amount = seconds / size
            return f"{amount:.0f}{unit}" if amount >= 9.95 or amount == int(amount) else f"{amount:.1f}{unit}"
    return f"{seconds * 1e6:.0f}us"

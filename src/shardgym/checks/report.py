"""What checks find, and how it reads."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.terminal import for_a_terminal

Level = Literal["fatal", "warn", "skipped", "ok"]

# The worst comes first.
_MARKS: dict[Level, str] = {"fatal": "✗ FATAL", "warn": "⚠ WARN", "skipped": "- skipped", "ok": "✓"}


@dataclass(frozen=True)
class Finding:
    """One thing that a check saw. The `message` of a problem ends with its remedy.

    `missing` has the keys for want of which the check was skipped.
    """

    level: Level
    message: str
    missing: tuple[str, ...] = ()


def fatal(problem: object, remedy: str = "") -> Finding:
    """The job would fail, or give wrong results."""
    return Finding("fatal", f"{problem} {remedy}".strip())


def warn(problem: object, remedy: str = "") -> Finding:
    """The job can run, but this is probably not what was meant."""
    return Finding("warn", f"{problem} {remedy}".strip())


def skipped(reason: str) -> Finding:
    """The check, or a part of it, could not run."""
    return Finding("skipped", reason)


def lacking(keys: Sequence[str]) -> Finding:
    """The check found some of its keys, but not these."""
    names = " and ".join(filter(None, [", ".join(keys[:-1]), keys[-1]]))
    return Finding("skipped", f"{names} {'is' if len(keys) == 1 else 'are'} not set.", tuple(keys))


def passed(summary: str) -> Finding:
    """What to print beside the tick, if the check finds nothing else."""
    return Finding("ok", summary)


class CannotCheckError(Exception):
    """Ends a check as skipped, with this reason."""

    @property
    def finding(self) -> Finding:
        return skipped(str(self))


class MissingKeysError(CannotCheckError):
    """Ends a check as skipped, for want of the keys that are its arguments."""

    @property
    def finding(self) -> Finding:
        return lacking(self.args)


@dataclass(frozen=True)
class CheckResult:
    """One check's findings, worst first. `status` is the level of the worst."""

    name: str
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, name: str, findings: Iterable[Finding]) -> "CheckResult":
        ordered = sorted(dict.fromkeys(findings), key=lambda finding: list(_MARKS).index(finding.level))
        return cls(name, tuple([finding for finding in ordered if finding.level != "ok"] or ordered))

    @property
    def status(self) -> Level:
        return self.findings[0].level if self.findings else "ok"

    def __str__(self) -> str:
        lines = [f"{_MARKS[found.level]} {self.name}: {found.message}" for found in self.findings]
        # A message quotes the user's values, and an escape code in one could hide a line of the report.
        shown = (for_a_terminal(line).replace("\n", "\n    ") for line in lines)
        return "\n".join(shown) or f"{_MARKS['ok']} {self.name}"


def _as_json(found: Finding) -> dict[str, Any]:
    missing = {"missing": list(found.missing)} if found.missing else {}
    return {"level": found.level, "message": found.message, **missing}


@dataclass(frozen=True)
class Report:
    """The result of each check that applies. `str()` gives what `shardgym check` prints."""

    checks: tuple[CheckResult, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing is FATAL."""
        return not self.fatal

    @property
    def fatal(self) -> list[ConfigProblem]:
        """Each FATAL finding, with its check's name as the `path`."""
        return self._problems("fatal")

    @property
    def warnings(self) -> list[ConfigProblem]:
        return self._problems("warn")

    def _problems(self, level: Level) -> list[ConfigProblem]:
        return [
            ConfigProblem(check.name, finding.message)
            for check in self.checks
            for finding in check.findings
            if finding.level == level
        ]

    def raise_if_fatal(self) -> None:
        """Raise `ShardConfigError` with every FATAL finding, if there is one."""
        if self.fatal:
            raise ShardConfigError(self.fatal)

    def to_dict(self) -> dict[str, Any]:
        checks = [
            {"name": check.name, "status": check.status, "findings": list(map(_as_json, check.findings))}
            for check in self.checks
        ]
        return {"ok": self.ok, "checks": checks}

    def __bool__(self) -> bool:
        return self.ok

    def __iter__(self) -> Iterator[CheckResult]:
        return iter(self.checks)

    def __getitem__(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]

    def __contains__(self, name: str) -> bool:
        return any(check.name == name for check in self.checks)

    def __str__(self) -> str:
        counts = Counter(check.status for check in self.checks)
        words: dict[Level, str] = {
            "ok": "passed",
            "fatal": "failed",
            "warn": "with warnings",
            "skipped": "not run",
        }
        tally = ", ".join(f"{counts[level]} {word}" for level, word in words.items() if counts[level])
        return "\n".join([*map(str, self.checks), "", f"Checks: {tally or 'none applies'}."])

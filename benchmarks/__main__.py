"""Run the benchmarks one after another, each in a new process, and print their tables."""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Comparison, show

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / ".benchmarks"
# By name: the module and its arguments.
SUITES: dict[str, tuple[str, list[str]]] = {
    "nemo": ("nemo", []),
    "dispatch": ("dispatch", []),
    "scale": ("scale", []),
    "load-shift": ("load_shift", []),
    "check": ("check", []),
    "chaos": ("chaos", []),
    "chaos-gym": ("chaos", ["--gym", "--no-memory", "--rows=3000", "--faults=25", "--gap=12"]),
    "chaos-episodes": ("chaos_episodes", []),
    "chaos-hosts": ("chaos_hosts", []),
    "cut-host": ("cut_host", []),
    "large-rows": ("large_rows", []),
    "groups": ("groups", []),
    "verify": ("verify", []),
    "episodes": ("episodes", []),
    "pools": ("pools", []),
    "shared-pool": ("pools", ["--only", "shared"]),
    "vector": ("vector", []),
}


def measure(name: str) -> None:
    module, arguments = SUITES[name]
    comparisons = importlib.import_module(f"benchmarks.{module}").main(arguments)
    SAMPLES.mkdir(exist_ok=True)
    (SAMPLES / f"{name}.json").write_text(json.dumps([dataclasses.asdict(each) for each in comparisons]))


def latest(name: str) -> list[Comparison]:
    return [Comparison(**fields) for fields in json.loads((SAMPLES / f"{name}.json").read_text())]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument(
        "--write", action="store_true", help="then put the latest run of each into docs/performance.md"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - SUITES.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(SUITES)}")
    broken, missed = [], []
    for name in options.names or SUITES:
        print(f"Running {name}", flush=True)
        script = f"from benchmarks.__main__ import measure; measure({name!r})"
        if subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode:
            broken.append(name)
            continue
        show(latest(name))
        missed += [f"{each.name}, beside {each.beside}" for each in latest(name) if not each.met]
    if options.write and not broken:
        from benchmarks.report import write_chart, write_tables

        results = {name: latest(name) for name in SUITES if (SAMPLES / f"{name}.json").exists()}
        write_tables(results, ROOT / "docs")
        if unmeasured := SUITES.keys() - results.keys():
            print(f"The chart, and any table with these, stays as it is: {' '.join(sorted(unmeasured))}")
        else:
            write_chart(results, ROOT / "docs")
    for line in (*(f"Missed: {what}" for what in missed), *(f"Did not finish: {name}" for name in broken)):
        print(line)
    return int(bool(missed or broken))


if __name__ == "__main__":
    sys.exit(main())

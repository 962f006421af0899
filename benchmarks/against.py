"""The working tree beside an earlier commit: `python -m benchmarks.against COMMIT dispatch pools`.

Two processes run today's benchmark, each with its own source and its own Ray. Only one runs at a time, and they
change over after each sample, so that drift hits both alike. Above 1, the working tree is the better.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.__main__ import ROOT, SUITES
from benchmarks.harness import Comparison, show


def take_part(name: str, side: int, channel_fd: int, output: str) -> None:
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)

    def change_over() -> None:
        with contextlib.suppress(ConnectionError):  # The other side has ended.
            channel.sendall(b".")
            channel.recv(1)

    harness.SIDE, harness.after_sample = side, change_over
    if side:
        channel.recv(1)
    module, arguments = SUITES[name]
    comparisons = importlib.import_module(f"benchmarks.{module}").main(arguments)
    Path(output).write_text(json.dumps([dataclasses.asdict(each) for each in comparisons]))


def compare(name: str, commit: str, folder: Path) -> list[Comparison]:
    outputs, processes = [folder / f"{name}-{side}.json" for side in (0, 1)], []
    for side, (tree, channel) in enumerate(zip((ROOT, folder), socket.socketpair(), strict=True)):
        arguments = name, side, channel.fileno(), str(outputs[side])
        command = [sys.executable, "-c", f"from benchmarks.against import take_part; take_part{arguments!r}"]
        with channel:
            env = os.environ | {"PYTHONPATH": str(tree / "src")}
            processes.append(subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[channel.fileno()]))
    codes = [process.wait() for process in processes]
    if any(codes):
        sys.exit(f"{name} did not finish.")
    now, then = ({each["name"]: each for each in json.loads(path.read_text())} for path in outputs)
    return [
        Comparison(row, commit, unit, each["ours"], then[row]["ours"], inverse=not unit.endswith("/s"))
        for row, each in now.items()
        for unit in [each["unit"]]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="+", choices=["dispatch", "pools", "nemo"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", "--end-of-options", options.commit, "src"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "src"], check=True)
        for name in options.names:
            show(compare(name, options.commit, Path(folder)))


if __name__ == "__main__":
    main()

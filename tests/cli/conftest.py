import json
from collections import Counter
from types import SimpleNamespace

import pytest

import shardgym as sg
from shardgym.cli.launching import Launch


class Scripted:
    """Each run of a row gets the next of its `script`: a result, or "raise"."""

    def __init__(self):
        self.runs = Counter()

    async def run(self, row):
        assert type(row) is dict
        key = json.dumps(row)
        result = row["script"][self.runs[key] % len(row["script"])]
        self.runs[key] += 1
        if result == "raise":
            raise ValueError("the judge is \x1b[2Jdown")
        return result


@pytest.fixture
def bench(cli, cluster, write, tmp_path, monkeypatch):
    """`shardgym run` and `show` on the fake cluster, with the routes `math` and `code`."""
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(
        Launch, "start", lambda _, plan, __: sg.build_sharded_gym_actors(plan, cluster=cluster)
    )
    entrypoint = f"{__name__}:Scripted"
    shards = [{"name": name, "backend": "python", "entrypoint": entrypoint} for name in ("math", "code")]
    config, output = write("gym.json", json.dumps({"shards": shards})), tmp_path / "out.jsonl"

    def data(name, *scripts, **keys):
        rows = ({"name": f"{name} {n}", "script": script, **keys} for n, script in enumerate(scripts))
        return write(name, "".join(json.dumps(row) + "\n" for row in rows))

    return SimpleNamespace(
        output=output,
        meta=tmp_path / "out.jsonl.meta.json",
        data=data,
        run=lambda *flags: cli("run", config, "--output", output, *flags),
        show=lambda *flags: cli("show", output, *flags),
        records=lambda: sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["index"]),
        config=config,
    )

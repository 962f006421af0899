import re

from benchmarks import chaos_hosts


def test_a_short_run_of_the_chaos_benchmark_keeps_every_promise(hosts, capsys):
    faults = ["--kills=3", "--only", "short cut", "short freeze", "slow link"]
    chaos_hosts.run(hosts, chaos_hosts.parse(["--rows=1000", *faults]))
    (rows,) = re.findall(r"(\d+) rows and 6 faults", capsys.readouterr().out)
    assert int(rows) >= 1000

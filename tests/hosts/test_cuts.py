"""Shards behind links that are cut or slow."""

import asyncio
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import shardgym as sg
from tests.envs import by_index, config, kinds, shard
from tests.support import eventually, live_groups


def build(nodes="node1", **keys):
    return sg.build_sharded_gym_actors(config(shard(nodes={"host": nodes}), **keys))


class Counting:
    runs = 0

    async def run(self, row):
        await asyncio.sleep(0.03)
        self.runs += 1
        return self.runs


def open_ports(hosts, status):
    lines = hosts.run(status.host, "ss", "-ltnpH").stdout.splitlines()
    addresses = [line.split()[3] for line in lines if f"pid={status.pid}," in line]
    return [int(each.rpartition(":")[2]) for each in addresses if not each.startswith("127.")]


def lifeline_of(gym):
    [line] = filter(None, (each.lifeline for each in gym._dispatcher.cluster._traffic._calls.values()))
    return line


def is_gone(hosts, *pids):
    return not any(map(hosts.host_of, pids))


def test_a_cut_of_12_s_costs_neither_a_restart_nor_a_row(hosts):
    with build(max_restarts=0) as gym, ThreadPoolExecutor() as threads:
        rows = [{"n": n, "sleep": n / 2} for n in range(20)]
        outcomes = threads.submit(lambda: by_index(gym.run_rollouts(rows)))
        eventually(lambda: gym.status()[0].in_flight)
        copy = pickle.loads(pickle.dumps(gym))
        hosts.cut("node1", "head")
        first_of_a_copy = copy.submit({})
        time.sleep(12)
        phase = gym.status()[0].phase
        hosts.heal()
        assert [out.value["reward"] for out in outcomes.result()] == list(range(20))
        assert kinds(first_of_a_copy.result().outcomes) == ["ok"]
        assert (phase, gym.status()[0].state, gym.status()[0].restarts) == ("cut off", "ready", 0)


def test_a_replaced_replica_ends_once_its_link_is_back_and_its_node_is_used_again(hosts):
    with build("in(node1,node2)", health_timeout=2, max_restarts=1) as gym:
        old = gym.status()[0]
        hosts.cut(old.host)
        began = time.monotonic()
        eventually(lambda: gym.status()[0].state == "ready" and gym.status()[0].host != old.host)
        assert kinds(gym.run_rollouts([{}])) == ["ok"] and not is_gone(hosts, old.pid)
        # Ray's connections have just been tried again, and TCP waits 13 s more before the next try.
        time.sleep(max(0, began + 16.5 - time.monotonic()))
        hosts.heal()
        eventually(lambda: is_gone(hosts, old.pid, old.worker_pid), 5)
        assert len(live_groups()) == 1

        hosts.cut(gym.status()[0].host)
        eventually(lambda: (gym.status()[0].state, gym.status()[0].host) == ("ready", old.host), 60)
        assert kinds(gym.run_rollouts([{}])) == ["ok"]
        hosts.heal()


def test_only_its_secret_ends_an_actor_and_none_listens_for_a_caller_on_its_own_host(hosts):
    two = config(shard("near", nodes={"host": "head"}), shard("far", nodes={"host": "node1"}))
    with sg.build_sharded_gym_actors(two) as gym:
        near, far = gym.status()
        line = lifeline_of(gym)
        assert len(open_ports(hosts, near)) == 1  # Ray's own.
        with socket.create_connection((line.address, line.port), 10) as stranger:
            stranger.sendall(bytes(len(line.secret)))
            assert stranger.recv(1) == b""
        assert kinds(gym.run_rollouts([{"task_source": "far"}])) == ["ok"] and not is_gone(hosts, far.pid)


def test_large_rows_and_results_cross_a_slow_link(hosts):
    with build(health_timeout=1.5, max_restarts=0) as gym:
        hosts.slow("node1", 100)
        rows = [
            {"do": "echo", "blob": bytes([n]) * size} for n, size in enumerate([40_000_000, 10**7, 10**7])
        ]
        assert [out.value == rows[out.index] for out in gym.run_rollouts(rows)] == [True] * 3
        assert (gym.status()[0].state, gym.status()[0].restarts) == ("ready", 0)


def test_connections_that_are_reset_cost_no_row_and_run_none_twice(hosts):
    def reset_for_a_moment(port):
        rule = f"tcp dport {port} reject with tcp reset"
        chain = f"table ip resets {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
        hosts.run("node1", "nft", chain, check=True)
        time.sleep(0.7)
        hosts.run("node1", "nft", "delete table ip resets", check=True)

    env = shard(entrypoint=f"{__name__}:Counting", nodes={"host": "node1"})
    with (
        sg.build_sharded_gym_actors(config(env, max_restarts=0, max_in_flight=8)) as gym,
        ThreadPoolExecutor() as threads,
    ):
        (port,) = set(open_ports(hosts, gym.status()[0])) - {lifeline_of(gym).port}
        outcomes = threads.submit(lambda: by_index(gym.run_rollouts([{}] * 600)))
        for _ in range(2):
            eventually(lambda seen=gym.metrics()["env/rows"]: gym.metrics()["env/rows"] > seen + 20)  # noqa: B008
            reset_for_a_moment(port)
        assert not outcomes.done()
        assert sorted(out.value for out in outcomes.result()) == list(range(1, 601))

"""Which of its gated services a replica asks: at its first start, at a restart, and while it serves."""

from collections.abc import Callable
from dataclasses import replace

from shardgym.cluster.protocol import Site
from shardgym.config.plan import Readiness
from shardgym.shards.actor.readiness import Fetch, fetch_over_http, pass_gate, with_hints
from shardgym.shards.actor.service_watch import ServiceWatch
from shardgym.shards.gateway.gateway import Gateway
from shardgym.shards.gateway.loopback import LoopbackHints


class ServiceGate:
    def __init__(self, site: Site, readiness: Readiness, gateway: Gateway) -> None:
        self._fetch: Fetch = fetch_over_http if site.simulation is None else site.simulation.fetch
        self._readiness = readiness
        self._gateway = gateway

    async def wait(self, is_restart: bool, hints: LoopbackHints, on_waiting: Callable[[str], None]) -> None:
        """As for the models' endpoints, a restart does not wait for a policy that is paused or has moved."""
        current = self._unserved if is_restart else lambda: self._readiness
        await pass_gate(current, with_hints(self._fetch, hints), on_waiting)

    def watch(self, on_news: Callable[[str], None]) -> ServiceWatch:
        return ServiceWatch(self._unserved, self._fetch, on_news)

    def _unserved(self) -> Readiness:
        """The gateway sees the true answers of its own models, and waits for them."""
        services = tuple(each for each in self._readiness.services if not self._gateway.serves(each.url))
        return replace(self._readiness, services=services)

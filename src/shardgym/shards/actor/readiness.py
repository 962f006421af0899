"""The readiness gate: waiting until a shard's external services are healthy."""

import asyncio
import json
from collections.abc import Awaitable, Callable

from shardgym.backends.base import StartError
from shardgym.config.plan import Readiness, Service
from shardgym.shards.gateway.loopback import LoopbackHints

# The status and body of a GET. Raises `OSError` if there is no answer.
Fetch = Callable[[Service], Awaitable[tuple[int, bytes]]]

_MOST_BODY_BYTES = 2**20


async def fetch_over_http(service: Service) -> tuple[int, bytes]:
    import aiohttp

    try:
        # A redirect is not followed: it could carry the headers, and so a key, to another host.
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.get(service.url, headers=service.headers, allow_redirects=False) as response,
        ):
            body = b""
            while service.expected_backends and len(body) < _MOST_BODY_BYTES:
                if not (chunk := await response.content.readany()):
                    break
                body += chunk
            return response.status, body
    except aiohttp.ClientError as error:
        kind = ConnectionRefusedError if isinstance(error, aiohttp.ClientConnectorError) else OSError
        raise kind(str(error) or type(error).__name__) from None


def with_hints(fetch: Fetch, hints: LoopbackHints) -> Fetch:
    """For the gate at the start. A service that has passed it is where it should be."""

    async def fetch_or_explain(service: Service) -> tuple[int, bytes]:
        try:
            return await fetch(service)
        except ConnectionRefusedError as error:
            raise OSError(f"{error}{hints.explain(service.name, service.url)}") from None

    return fetch_or_explain


async def pass_gate(
    current: Callable[[], Readiness], fetch: Fetch, on_waiting: Callable[[str], None]
) -> None:
    """Return once all services pass in one round. Raises `TimeoutError`, or `StartError` for a refused key."""
    readiness = current()
    complaints = f"no answer yet from {', '.join(service.name for service in readiness.services)}"
    on_waiting(complaints)
    try:
        async with asyncio.timeout(readiness.timeout_seconds):
            while True:
                complaints = await complaints_of(current(), fetch, starting=True)
                on_waiting(complaints)
                if not complaints:
                    return
                await asyncio.sleep(readiness.poll_interval_seconds)
    except TimeoutError:
        raise TimeoutError(
            f"external services were not ready after {readiness.timeout_seconds:g} s: {complaints}. "
            "Check them, or raise external_service_readiness.timeout_seconds."
        ) from None


async def complaints_of(readiness: Readiness, fetch: Fetch, *, starting: bool) -> str:
    """One round. It is empty if all services are well."""
    probes = (_probe(each, fetch, readiness.request_timeout_seconds, starting) for each in readiness.services)
    return "; ".join(filter(None, await asyncio.gather(*probes)))


async def _probe(service: Service, fetch: Fetch, timeout_seconds: float, starting: bool) -> str | None:
    try:
        async with asyncio.timeout(timeout_seconds):
            status, body = await fetch(service)
    except TimeoutError:
        return f"{service.name} did not answer within {timeout_seconds:g} s at {service.url}"
    except OSError as error:
        return f"{service.name} cannot be reached at {service.url} ({error})"
    if status == 429 and not starting:  # It is there, and our own questions may be too many for it.
        return None
    if status in (401, 403) and starting:
        raise StartError(
            f"{service.name} refused the request with HTTP {status} at {service.url}. Waiting will not help: "
            "check the key in its headers under external_service_readiness."
        )
    complaint = judge(status, body, service.expected_backends)
    return complaint and f"{service.name} {complaint}"


def judge(status: int, body: bytes, expected: int | None) -> str | None:
    """What is wrong with an answer; None if it shows a ready service."""
    if status != 200 and not (expected is None and 200 <= status < 300):
        return f"answered HTTP {status}"
    if expected is None:
        return None
    try:
        health = json.loads(body)
        state, counts = health["status"], (health["healthy_backends"], health["total_backends"])
    except (ValueError, LookupError, TypeError):
        return "gave no JSON with status, healthy_backends and total_backends"
    if any(type(count) is not int for count in counts):
        return "gave backend counts that are not integers"
    if min(counts) < expected:
        return f"has {min(counts)} of {expected} healthy backends"
    return None if state == "ok" else f"has status {state!r:.40}"

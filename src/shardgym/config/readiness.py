"""Parsing of `external_service_readiness`."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from shardgym.config.fields import Section
from shardgym.config.plan import Readiness, Service
from shardgym.errors import ConfigProblem, ShardConfigError

_KEYS = ("services", "timeout_seconds", "poll_interval_seconds", "request_timeout_seconds")
_SERVICE_KEYS = ("name", "url", "expected_backends", "headers")


def parse_readiness(section: Section) -> Readiness | None:
    """The gate, or None if it has no service."""
    if not section.values:
        return None
    section.reject_unknown(_KEYS)
    section.require("services", "List each with a name and a url, or set the whole gate to null.")
    services: dict[str, Service] = {}
    # An empty list lets a shard's `overrides` opt out of the shared gate.
    for entry in section.sections("services") if section.values.get("services") != [] else ():
        service = _parse_service(entry)
        if service.name and service.name in services:
            entry.note("name", f"{service.name!r} is used twice. Give each service its own name.")
        services[service.name] = service
    readiness = Readiness(
        services=tuple(services.values()),
        timeout_seconds=section.number("timeout_seconds", 600.0),
        poll_interval_seconds=section.number("poll_interval_seconds", 2.0),
        request_timeout_seconds=section.number("request_timeout_seconds", 10.0),
    )
    return readiness if services else None


def _parse_service(entry: Section) -> Service:
    entry.reject_unknown(_SERVICE_KEYS)
    entry.require("name", "Name the service.")
    entry.require("url", "Give the URL of its health check.")
    url = entry.text("url", "")
    if url and not is_http_url(url):
        entry.note("url", "must be an http:// or https:// URL with a host, such as http://judge:8000/health.")
    headers = entry.section("headers")
    for name, value in headers.values.items():
        # The value is never shown: it is usually a key.
        if value is not None and not (isinstance(value, str) and value.isprintable()):
            headers.note(name, "must be one line of text. Quote it, and look for a line break at its end.")
    return Service(
        name=entry.text("name", ""),
        url=url,
        expected_backends=entry.integer("expected_backends", None),
        headers={str(name): value for name, value in headers.values.items() if value is not None},
    )


def policy_urls(given: Iterable[str | None] | str) -> tuple[str, ...]:
    """Raises `ShardConfigError`. NeMo RL's list has a None for each rank that serves no HTTP."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    urls = tuple(url for url in listed if url is not None)
    if not urls or not all(isinstance(url, str) and is_http_url(url) for url in urls):
        raise ShardConfigError(
            [ConfigProblem("base_urls", "must be one or more URLs such as 'http://host:8000/v1'.")]
        )
    return urls


def is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False

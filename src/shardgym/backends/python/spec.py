"""The keys of a `python` shard."""

import re
from typing import Any

from shardgym.backends.listed_routes import read_routes, survey_routes
from shardgym.backends.models import POLICY
from shardgym.config.backend_specs import IMPORT_STRING, BackendSpec, read_mapping
from shardgym.config.fields import Section
from shardgym.config.readiness import is_http_url

_JUDGE_NAME = re.compile(r"[a-z][a-z0-9_]*")


def read_entrypoint(shard: Section, key: str) -> str | type | None:
    if isinstance(given := shard.values.get(key), type):
        return given
    entrypoint = shard.text(key, None)
    if entrypoint is not None and not IMPORT_STRING.fullmatch(entrypoint):
        shard.note(key, f"must have the form 'pkg.mod:Class', not {entrypoint!r}.")
    return entrypoint


def _judges(shard: Section, key: str) -> dict[str, dict[str, Any]]:
    listed, judges = shard.section(key), {}
    for name in (name for name in listed.values if name in listed):
        if not _JUDGE_NAME.fullmatch(str(name)) or name == POLICY:
            listed.note(name, f"must be named with a-z, digits and '_', and not {POLICY!r}. Rename it.")
        judge = listed.section(name)
        judge.reject_unknown(("base_urls", "api_key"))
        judge.require("base_urls", "Give one or more URLs such as http://judge:8000/v1.")
        lone = judge.values.get("base_urls")
        urls = (lone,) if isinstance(lone, str) else judge.texts("base_urls", non_empty=True)
        if not all(map(is_http_url, urls)):
            judge.note("base_urls", "must be http:// or https:// URLs, such as http://judge:8000/v1.")
        api_key = judge.values.get("api_key")
        # The value is never shown.
        if api_key is not None and not (isinstance(api_key, str) and api_key.isprintable()):
            judge.note("api_key", "must be one line of text. Quote it, and look for a line break at its end.")
        judges[str(name)] = {"base_urls": list(urls), "api_key": api_key}
    return judges


SPEC = BackendSpec(
    backend="shardgym.backends.python.backend:PythonBackend",
    survey=survey_routes,
    keys={"entrypoint": read_entrypoint, "options": read_mapping, "routes": read_routes, "judges": _judges},
    required={"entrypoint": "Name the class as 'pkg.mod:Class'."},
    rank=2,
)

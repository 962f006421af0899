"""A row without the gaps that a table has filled in, and with the nulls that its servers take."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from shardgym.backends.nemo_gym.null_fields import OTHERS, REFUSED, REQUIRED, TAKEN
from shardgym.row_values import is_absent, present, unfilled, whole

_REQUEST = "responses_create_params"
_TASK_PARTS = ("task_input", "task_data")
_OWN = ("agent_ref", "task_source", *_TASK_PARTS)
# Keys that end so hold a user's JSON schema, in which null is a value.
_SCHEMAS = ("parameters", "schema")


def tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the keys that Gym itself reads have no nulls."""
    copy: dict[str, Any] = {}
    for key, value in row.items():
        is_count = isinstance(key, str) and key.startswith("_ng_")
        if is_absent(value):
            if not (is_count or key in _OWN):
                copy[key] = value
        elif key == _REQUEST and isinstance(value, Mapping):
            copy[key] = _request(value)
        elif key in _TASK_PARTS and isinstance(value, Mapping):
            copy[key] = tidied(value)
        else:
            copy[key] = whole(value) if is_count else value
    return copy


class Nulls:
    """`ask(server)` gives a server's `null_fields`. Each is asked once, and only for a row with an absent value."""

    def __init__(self, ask: Callable[[str], Awaitable[Mapping[str, str]]]) -> None:
        self._ask = ask
        self._fields: dict[str, Mapping[str, str]] = {}
        self._asking = asyncio.Lock()

    async def settled(self, row: Mapping[str, Any], servers: Sequence[str]) -> Mapping[str, Any]:
        """A `tidied` row for these servers. Of those that name a key, the first decides.

        None may be meant, so it stays unless it would be refused. NaN is a gap, so it goes unless the key is required.
        """
        if not _has_absent(row):
            return row
        for server in servers:
            if server not in self._fields:
                async with self._asking:
                    if server not in self._fields:
                        self._fields[server] = await self._ask(server)
        return _settled(row, {key: use for each in servers[::-1] for key, use in self._fields[each].items()})


def _has_absent(row: Mapping[str, Any]) -> bool:
    return any(
        is_absent(value) or (_is_part(key, value) and _has_absent(value)) for key, value in row.items()
    )


def _settled(row: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    copy: dict[str, Any] = {}
    for key, value in row.items():
        if not is_absent(value):
            copy[key] = _settled(value, fields) if _is_part(key, value) else value
        elif (use := fields.get(key) or fields.get(OTHERS, TAKEN)) == REQUIRED or (
            value is None and use != REFUSED
        ):
            copy[key] = None
    return copy


def _is_part(key: str, value: Any) -> bool:
    return key in _TASK_PARTS and isinstance(value, dict)


def _request(params: Mapping[str, Any]) -> Any:
    request = _bare(params)
    for tool in tools if isinstance(tools := request.get("tools"), list) else ():
        if isinstance(tool, dict) and tool.get("type") == "function":
            # The only fields of a request that may be null, and may not be left out.
            tool.setdefault("parameters", None)
            tool.setdefault("strict", None)
    return request


def _bare(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {
            key: item if str(key).endswith(_SCHEMAS) else _bare(item) for key, item in present(value).items()
        }
    if isinstance(value, list | tuple):
        # Token ids and their like make long lists.
        return value if value and type(value[0]) in (int, float) else list(map(_bare, value))
    return _bare(unfilled(value)) if hasattr(value, "tolist") else value

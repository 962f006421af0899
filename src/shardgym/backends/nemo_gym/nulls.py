"""A row without the nulls that a table has filled in, most of which Gym's request models would refuse."""

from collections.abc import Collection, Mapping
from typing import Any

from shardgym.row_values import is_absent, jsonable, present, whole

_REQUEST = "responses_create_params"
_TASK_PARTS = ("task_input", "task_data")
_ROUTES = ("agent_ref", "task_source")
# Keys that end so hold a user's JSON schema, in which null is a value.
_SCHEMAS = ("parameters", "schema")


def tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the keys that Gym itself reads have no nulls. Any other absent value becomes None."""
    copy: dict[str, Any] = {}
    for key, value in row.items():
        is_count = isinstance(key, str) and key.startswith("_ng_")
        if is_absent(value):
            if not (is_count or key in _ROUTES):
                copy[key] = None
        elif key == _REQUEST and isinstance(value, Mapping):
            copy[key] = _request(value)
        elif key in _TASK_PARTS and isinstance(value, Mapping):
            copy[key] = tidied(value)
        else:
            copy[key] = whole(value) if is_count else value
    return copy


def has_nulls(row: Mapping[str, Any]) -> bool:
    return any(value is None or (_is_part(key, value) and has_nulls(value)) for key, value in row.items())


def without_nulls(row: Mapping[str, Any], required: Collection[str]) -> dict[str, Any]:
    """For a `tidied` row. A key that the verifier requires stays, as null may be its value."""
    return {
        key: without_nulls(value, required) if _is_part(key, value) else value
        for key, value in row.items()
        if value is not None or key in required
    }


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
    return _bare(jsonable(value)) if hasattr(value, "tolist") else value

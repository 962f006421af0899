"""Keeping secrets out of what is printed, logged or raised."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
# Replacing a shorter text would garble messages, and such a value is a placeholder anyway.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(^|[_-])(api_?keys?|secrets?|password|passwd|credentials?)($|[_-])"
    r"|(^|[_-])(key|token|authorization|cookie)$",
    re.IGNORECASE,
)
# These name a column of the data.
_COLUMN_NAME = re.compile(
    r"(^|[_-])(input|output|prompt|label|text|answer|response|image)[_-]key$", re.IGNORECASE
)
_SECRET_SECTION = re.compile(r"(^|_)headers$", re.IGNORECASE)
_IN_URL = re.compile(
    r"://[^/\s:@]*:(?P<password>[^/\s@]+)@|[?&][\w-]*(?:key|token|secret|sig|signature)=(?P<query>[^&\s'\"]+)"
    r"|/shardgym-key-(?P<path>[\w-]+)",
    re.IGNORECASE,
)


def is_secret_name(name: object) -> bool:
    """Whether a config key or an environment variable of this name holds a secret."""
    if not isinstance(name, str) or _COLUMN_NAME.search(name):
        return False
    return bool(_SECRET_NAME.search(name) or _SECRET_SECTION.search(name))


def find_secrets(value: Any) -> tuple[str, ...]:
    """The secret texts anywhere in a config, longest first."""
    found = {text for text in _secrets(value, False) if len(text) >= _SHORTEST_SECRET}
    return tuple(sorted(found, key=lambda text: (-len(text), text)))


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, is_secret_name(key) or (secret and isinstance(item, str)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif isinstance(value, str):
        if secret and "${" not in value:
            yield value
            yield value.removeprefix("Bearer ").removeprefix("Basic ").strip()
        for match in _IN_URL.finditer(value):
            yield match["password"] or match["query"] or match["path"]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without the given secrets, and without credentials in URLs."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _IN_URL.sub(_mask_in_url, text)


def _mask_in_url(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]


def masked(config: Any, secrets: Iterable[str] = ()) -> Any:
    """A copy of a config that is safe to show."""
    return _masked(config, False, (*secrets, *find_secrets(config)))


def _masked(value: Any, secret: bool, secrets: tuple[str, ...]) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _masked(item, is_secret_name(key) or (secret and isinstance(item, str)), secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_masked(item, secret, secrets) for item in value]
    if isinstance(value, str):
        return MASK if secret and value else redact(value, secrets)
    return value

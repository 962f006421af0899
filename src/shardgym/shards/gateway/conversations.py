"""Keeping a conversation on one URL, for the prefix cache, where its requests name no row."""

import json
from collections import OrderedDict

from shardgym.shards.gateway.upstream import Url

_MOST_REMEMBERED = 65_536


def keys_of(body: bytes) -> tuple[int, ...]:
    """A chat is known by its prompt, and from its second turn on also by the first reply. The latter leads."""
    try:
        request = json.loads(body)
        messages = request.get("messages") or request["input"]
        ours = ("system", "developer", "user")
        reply = next((at for at, one in enumerate(messages) if one.get("role") not in ours), None)
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
        return ()
    if reply is None:
        return (hash(repr(messages)),)
    return hash(repr(messages[: reply + 1])), hash(repr(messages[:reply]))


class Conversations:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, Url] = OrderedDict()

    def home(self, keys: tuple[int, ...]) -> Url | None:
        """A first turn has none, so that the samples of one prompt spread out."""
        return self._homes.get(keys[0]) or self._homes.get(keys[1]) if len(keys) > 1 else None

    def settle(self, keys: tuple[int, ...], url: Url | None) -> None:
        if keys and url is not None:
            self._homes[keys[0]] = url
            self._homes.move_to_end(keys[0])
            if len(self._homes) > _MOST_REMEMBERED:
                self._homes.popitem(last=False)

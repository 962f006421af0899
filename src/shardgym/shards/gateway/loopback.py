"""Telling at once of a URL that was meant for the driver's loopback, and that a replica tries on its own."""

from collections.abc import Callable
from urllib.parse import urlsplit

from shardgym.backends.addresses import is_own_loopback


class LoopbackHints:
    """It only explains a refused connection: a server may listen on each host's loopback, or come up late."""

    def __init__(
        self, host: str = "", driver_host: str = "", warn: Callable[[str], None] = lambda line: None
    ) -> None:
        self._host = host
        self._driver_host = driver_host
        self._warn = warn
        self._warned: set[str] = set()

    def may_apply(self, url: str) -> bool:
        if not self._host or self._driver_host in ("", self._host):
            return False
        try:
            return is_own_loopback(urlsplit(url).hostname or "")
        except ValueError:
            return False

    def explain(self, name: str, url: str) -> str:
        """What to add to the complaint that `name` cannot connect to `url`. The first time, it also warns."""
        if not self.may_apply(url):
            return ""
        hint = (
            f"that is the loopback of {self._host}, and the driver is on {self._driver_host}: if the server "
            f"runs there, have it listen on an address that {self._host} can reach, and give that in the URL"
        )
        if url not in self._warned:
            self._warned.add(url)
            self._warn(f"{name} cannot reach {url}; {hint}.")
        return f"; {hint}"

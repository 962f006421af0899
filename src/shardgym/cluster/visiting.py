"""Looking at a Ray cluster from outside any job, as `status` and `logs` do. Nothing here starts one."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded import notes
from shardgym.cluster.protocol import ClusterError, Notice
from shardgym.cluster.ray import notices as ray_notices
from shardgym.cluster.ray import private
from shardgym.redaction import redact

_KNOCK_SECONDS = 5.0
_READ_SECONDS = 10.0


@dataclass(frozen=True)
class Visit:
    """One cluster. Only an embedded one has a `token`: any other is entered as the environment says."""

    address: str
    token: str | None = field(default=None, repr=False)

    @property
    def is_embedded(self) -> bool:
        return self.token is not None

    def notices(self, prefix: str) -> dict[str, Notice]:
        """Raises `ClusterError`, in a bounded time. An embedded cluster that has just ended has none."""
        try:
            # Ray itself would retry a dead address for many minutes.
            head.knock(self.address, _KNOCK_SECONDS)
            with self._credentials():
                return head.ask(lambda: ray_notices.read(prefix, self.address), _READ_SECONDS)
        except Exception as error:
            if self.is_embedded and (
                isinstance(error, ConnectionRefusedError) or self not in visits(None, False)
            ):
                return {}
            raise ClusterError(redact(f"Cannot read Ray at {self.address}: {_explained(error)}")) from None

    def _credentials(self) -> contextlib.AbstractContextManager[None]:
        settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token or ""}
        if self.token is None or settings.items() <= os.environ.items():
            return contextlib.nullcontext()
        return private.driver_settings(settings)

    def run_on(
        self, function: Callable[..., Any], calls: Mapping[tuple[str, str], tuple[Any, ...]], seconds: float
    ) -> dict[tuple[str, str], Any]:
        """Call a function on each (node id, host), with the arguments given for it, all within `seconds`.

        Each gets its result, or a `ClusterError`. The function's module may import the standard library alone.
        """
        if self.is_embedded:
            return {place: _here(function, arguments, seconds) for place, arguments in calls.items()}
        from shardgym.cluster.embedded.connecting import join
        from shardgym.cluster.ray import errands

        if not exit_hooks.ray_is_connected():
            join(self.address, _KNOCK_SECONDS, "Run this on a node of that cluster.", log_to_driver=False)
        return errands.run(function, calls, seconds)


def resolved(address: str | None, from_environment: bool = True) -> str:
    """It or `RAY_ADDRESS`, with the present head in place of `auto`. Raises `ClusterError`."""
    address = (address or (os.environ.get("RAY_ADDRESS", "") if from_environment else "")).strip()
    if address == "auto":
        try:
            address = private.latest_address()
        except ConnectionError:
            raise ClusterError(
                "No Ray runs on this machine. Give its head's address, as HOST:PORT."
            ) from None
    return address or "local"


def visits(address: str | None, from_environment: bool = True) -> list[Visit]:
    """The cluster at `address` or `RAY_ADDRESS`, or else this user's embedded ones. Raises `ClusterError`."""
    address = resolved(address, from_environment)
    tokens = notes.tokens()
    if address == "local":
        return [Visit(*entry) for entry in tokens.items()]
    private.refuse_client(address)
    if "://" in address or "@" in address:
        raise ClusterError("The address must be that of Ray's head, as HOST:PORT, and not a URL.")
    return [Visit(address, tokens.get(address.replace("localhost:", "127.0.0.1:")))]


def _explained(error: Exception) -> str:
    if type(error).__name__ == "AuthenticationError":
        return "it needs its token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN as the job has it."
    if isinstance(error, TimeoutError | head.SilentHeadError):
        seconds = _KNOCK_SECONDS if isinstance(error, TimeoutError) else _READ_SECONDS
        why = f"no head has answered there for {seconds:g} s"
    else:
        why = str(error).rstrip(".")
    return f"{why}. Check that the cluster runs, and that this is the address of its GCS, as for `ray start`."


def _here(function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
    try:
        return head.ask(lambda: function(*arguments), seconds)
    except head.SilentHeadError:
        return ClusterError(f"it has not answered for {seconds:g} s")

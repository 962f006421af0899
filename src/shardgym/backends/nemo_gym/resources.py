"""A resources server as verify and episodes use it: with no agent in between."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardgym.backends.base import RowFailedError, unsupported
from shardgym.backends.nemo_gym import protocol
from shardgym.backends.nemo_gym.client import Client
from shardgym.backends.nemo_gym.inventory import Server
from shardgym.backends.nemo_gym.nulls import Nulls
from shardgym.backends.nemo_gym.patches import OFFER_PATH
from shardgym.backends.nemo_gym.stack import Stack
from shardgym.outcome import Failure

# These score what their own agent adds to the row, and give 0 without it.
_AGENTS_FIELDS = {"scicode": "solutions", "gdpval": "deliverables_dir"}


@dataclass(frozen=True)
class Offer:
    """What a running server has said of itself, in `patches.add_session_routes`.

    `paths` take a POST. `is_gymnasium` says that it has Gym's `/reset` and `/step` in place of `/verify`.
    `closes` says that its `/close_session` does anything. `mode` is its `REVERIFY_MODE`.
    `reads` and `freed` are from `session_use`.
    """

    paths: list[str]
    is_gymnasium: bool
    closes: bool
    mode: str
    reads: bool
    freed: bool

    @property
    def needs_state(self) -> bool:
        return self.is_gymnasium or (self.reads and self.mode != "stateless")


class ResourcesServer:
    """`working()` tells the watch of the servers that a request is under way."""

    def __init__(
        self,
        server: Server,
        stack: Stack,
        client: Client,
        row_number: Callable[[], int],
        working: Callable[[], contextlib.AbstractContextManager[None]],
        nulls: Nulls,
    ) -> None:
        self.name = server.name
        self.num_workers = server.num_workers
        self._agents_field = _AGENTS_FIELDS.get(server.implementation)
        self._stack = stack
        self._client = client
        self._row_number = row_number
        self._working = working
        self._nulls = nulls
        self._offer: Offer | None = None
        self._asking = asyncio.Lock()

    @property
    def process(self) -> object | None:
        """What holds the sessions: another object once the server is revived, and None while it is dead."""
        child = self._stack.children[self.name]
        return child if child.poll() is None else None

    async def post(self, path: str, body: Any, cookies: dict[str, str] | None = None) -> Any:
        with self._working():
            url = self._stack.urls[self.name] + path
            return await self._client.post(self.name, url, body, self._row_number(), cookies)

    async def offer(self) -> Offer:
        if self._offer is None:
            async with self._asking:
                self._offer = self._offer or Offer(**await self.post(OFFER_PATH, None))
        return self._offer

    async def settled(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """With only the nulls that this server takes."""
        return await self._nulls.settled(row, [self.name])

    async def require_stateless(self, cohort: int) -> None:
        """Raises `RowFailedError` unless a completion can be scored with no episode."""
        offer = await self.offer()
        if offer.is_gymnasium:
            raise self.no_verify()
        # A verifier of groups says "unsupported" only because one rollout cannot be scored again alone.
        if offer.needs_state or (offer.mode == "unsupported" and cohort == 1):
            raise unsupported(
                f"The verifier of {self.name} needs an episode's state, which a completion does not hold. "
                "Use an episode: gym.episode(row), then reset(), call() for each tool, and verify(completion)."
            )

    def no_verify(self) -> RowFailedError:
        return unsupported(
            f"{self.name} has no /verify. Use an episode, whose steps give the rewards: "
            "gym.episode(row), then reset() and step(completion)."
        )

    def verify_request(self, row: Mapping[str, Any], response: Mapping[str, Any]) -> dict[str, Any]:
        if self._agents_field is not None and self._agents_field not in row:
            raise unsupported(
                f"The verifier of {self.name} scores the `{self._agents_field}` that its agent makes in an "
                "episode, and not the completion. Put that in the row, or use gym.run_rollouts(rows)."
            )
        return {**row, "response": response}

    async def verify(self, request: Mapping[str, Any], cookies: dict[str, str] | None = None) -> Any:
        try:
            result = await self.post("/verify", request, cookies)
        except RowFailedError as error:
            if error.failure.http_status in (404, 405) and "/verify" not in (await self.offer()).paths:
                raise self.no_verify() from None
            raise
        if not isinstance(result, dict) or not isinstance(result.get("reward", ""), int | float | None):
            message = (
                f"The verifier of {self.name} answered with no number as its `reward`. Correct its verify."
            )
            raise RowFailedError(Failure("error", message, "InvalidReward", result=result))
        return result | protocol.identity(request)

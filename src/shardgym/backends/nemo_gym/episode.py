"""An episode on NeMo Gym: one session of a resources server, which its cookies name."""

import contextlib
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from shardgym.backends.base import EpisodeEnv, RowFailedError, unsupported
from shardgym.backends.nemo_gym import protocol
from shardgym.backends.nemo_gym.completions import response_of
from shardgym.backends.nemo_gym.inventory import Route
from shardgym.backends.nemo_gym.patches import RELEASE_PATH, SESSION_PATH
from shardgym.backends.nemo_gym.resources import Offer, ResourcesServer
from shardgym.outcome import Failure

# A policy chooses these names. With any other character, one could lead to another path.
_TOOL_NAME = re.compile(r"\w[\w.-]*")
_NO_TOOLS = frozenset({"verify", "seed_session", "close_session", "aggregate_metrics", "mcp"})
_NO_GYMNASIUM_TOOLS = _NO_TOOLS | {"reset", "step", "close"}


class _Session:
    """From one `reset` to the next. `ended_by` is the call at which the server has let the state go."""

    def __init__(self, offer: Offer, process: object) -> None:
        self.offer = offer
        self.process = process
        self.name = uuid.uuid4().hex
        self.cookies: dict[str, str] = {}
        self.info: dict[str, Any] | None = None  # Until it is seeded.
        self.ended_by = ""


class GymEpisode(EpisodeEnv):
    """`fields()` gives the row as the server reads it."""

    has_tools = True

    def __init__(
        self,
        server: ResourcesServer,
        route: Route,
        row: Mapping[str, Any],
        fields: Callable[[], dict[str, Any]],
    ) -> None:
        self._server = server
        self._route = route
        self._row = row
        self._make_fields = fields
        self._fields: Mapping[str, Any] = {}
        self._session: _Session | None = None

    async def reset(self) -> tuple[Any, Any]:
        if self._session is not None:
            self._require_alive(self._session)
            await self.close()
        server, offer = self._server, await self._server.offer()
        if offer.needs_state and server.num_workers > 1:
            raise unsupported(
                f"{server.name} has {server.num_workers} workers, and an episode's state would be in only one. "
                "Set its num_workers to 1, and raise the shard's replicas."
            )
        self._fields = await server.settled(self._make_fields())
        # With the old cookies, a server may keep the old state.
        session = self._session = _Session(offer, server.process)
        if self._closings(session):  # A reset that is cut off brings no cookie to close its session by.
            await self._post(session, SESSION_PATH, None)
        if offer.is_gymnasium:
            answer = await self._post(session, "/reset", self._fields)
            session.info = answer["info"]
            return answer["observation"], answer["info"]
        seed = self._fields
        if protocol.is_task(self._row):
            data = await server.settled(protocol.task_data(self._row))
            seed = _identity(session) | {"task_id": self._row["task_id"], "task_data": data}
        answer = await self._post(session, "/seed_session", seed)
        session.info = answer if isinstance(answer, dict) else {}
        return None, session.info

    async def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        session, name = self._open("step"), self._server.name
        if session.offer.is_gymnasium:
            body = {**self._fields, "response": self._response(action)}
            if (session.info or {}).get("supports_step_idempotency"):
                body["_ng_step_request_id"] = uuid.uuid4().hex
            answer = await self._post(session, "/step", body)
            keys = ("observation", "reward", "terminated", "truncated", "info")
            observation, reward, terminated, truncated, info = (answer[key] for key in keys)
            session.ended_by = "its last step" if terminated or truncated else ""
            return observation, reward, terminated, truncated, info
        if "/step" not in session.offer.paths:
            raise unsupported(
                f"{name} has no /step. Use episode.call(tool, ...), and episode.verify(completion) for the reward."
            )
        if not isinstance(action, Mapping):
            raise TypeError(f"The /step of {name} takes a dict, and the action is {action!r:.100}.")
        answer = await self._post(session, "/step", dict(action))
        if not isinstance(answer, dict) or not {"reward", "done"} <= answer.keys():
            message = f"The /step of {name} gave no `reward` and `done`: {answer!r:.1000}"
            raise RowFailedError(Failure("error", message, "InvalidReward", result=answer))
        reward, done = answer.pop("reward"), bool(answer.pop("done"))
        return answer, reward, done, False, {}

    async def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        session = self._open("call")
        reserved = _NO_GYMNASIUM_TOOLS if session.offer.is_gymnasium else _NO_TOOLS
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or name in reserved:
            raise self._no_tool(name, session.offer, reserved)
        if len(args) > 1 or not all(isinstance(each, Mapping) for each in args):
            raise TypeError(f"The tool {name} takes its arguments by name, or as one dict.")
        try:
            return await self._post(session, f"/{quote(name)}", dict(*args, **kwargs))
        except RowFailedError as error:
            paths = session.offer.paths
            known = f"/{name}" in paths or any("{" in path for path in paths)
            if error.failure.http_status in (404, 405) and not known:
                raise self._no_tool(name, session.offer, reserved) from None
            raise

    async def verify(self, completion: Any) -> Any:
        if (await self._server.offer()).is_gymnasium:
            raise self._server.no_verify()
        if self._route.cohort > 1:
            raise unsupported(
                f"{self._server.name} compares {self._route.cohort} completions of one prompt, and an episode "
                f"has one. Use gym.verify(rows, completions, group_size={self._route.cohort})."
            )
        session = self._open("verify", even_if_ended=not (await self._server.offer()).reads)
        request = self._server.verify_request(self._fields, self._response(completion))
        before, session.ended_by = session.ended_by, "its verify" if session.offer.freed else ""
        try:
            return await self._server.verify(request, session.cookies)
        except RowFailedError as error:
            if error.failure.http_status == 422:  # The verifier has not seen it.
                session.ended_by = before
            raise
        finally:
            self._require_alive(session)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is None or session.process is not self._server.process:
            return
        for path, body in self._closings(session) if session.cookies or protocol.is_task(self._row) else ():
            # A server that keeps no state, or has freed it, may refuse. Gym's agents ask no more than this.
            with contextlib.suppress(RowFailedError):
                await self._server.post(path, body, session.cookies)

    def _closings(self, session: _Session) -> list[tuple[str, Any]]:
        """The requests that free a session's state."""
        offer, seeded = session.offer, session.info or {}
        if offer.is_gymnasium:
            return [("/close" if "/close" in offer.paths else RELEASE_PATH, {})]
        requests: list[tuple[str, Any]] = []
        if "/close" in offer.paths:  # Aviary and ToolSandbox go by this id, and OSWorld by the cookie.
            requests.append(("/close", {"env_id": seeded["env_id"]} if "env_id" in seeded else {}))
        if "/end_session" in offer.paths:
            requests.append(("/end_session", {}))
        if offer.closes:
            requests.append(("/close_session", _identity(session) if protocol.is_task(self._row) else {}))
        return requests

    def _response(self, completion: Any) -> dict[str, Any]:
        return response_of(completion, protocol.create_params(self._fields), self._route.parses_reasoning)

    def _open(self, method: str, even_if_ended: bool = False) -> _Session:
        """Gym's servers would answer without a session's state too, as if it were empty."""
        session = self._session
        if session is not None:
            self._require_alive(session)
        if session is None or session.info is None:
            message = f"The episode has no session on {self._server.name}. Call reset() before {method}()."
            raise RowFailedError(Failure("error", message, "ResetNeeded"))
        if session.ended_by and not even_if_ended:
            message = (
                f"{self._server.name} freed the episode's state at {session.ended_by}. Call reset() first."
            )
            raise RowFailedError(Failure("error", message, "ResetNeeded"))
        return session

    def _require_alive(self, session: _Session) -> None:
        if session.process is None or session.process is not self._server.process:
            message = (
                f"Server {self._server.name} has died, and the episode's state with it. Open a new episode."
            )
            raise RowFailedError(Failure("crashed", message, "StateLost")) from None

    async def _post(self, session: _Session, path: str, body: Any) -> Any:
        self._require_alive(session)
        try:
            return await self._server.post(path, body, session.cookies)
        finally:
            self._require_alive(session)

    def _no_tool(self, name: object, offer: Offer, reserved: frozenset[str]) -> RowFailedError:
        tools = [
            path[1:] for path in offer.paths if _TOOL_NAME.fullmatch(path[1:]) and path[1:] not in reserved
        ]
        remedy = f" Its tools: {', '.join(tools)}." if tools else ""
        if offer.is_gymnasium:
            remedy += " Give tool calls to episode.step, in the completion."
        message = f"{self._server.name} has no tool {name!r:.100}.{remedy}"
        return RowFailedError(Failure("error", message, "UnknownTool"))


def _identity(session: _Session) -> dict[str, Any]:
    """How an environment server names a session to a resources server."""
    return {"resources_session_id": session.name, "episode_id": {"rollout_id": session.name}}

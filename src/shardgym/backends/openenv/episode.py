"""One instance of an OpenEnv `Environment`, with results in Gymnasium's shape."""

import contextlib
import copy
import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from openenv.core.env_server import Action, Environment, MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, ToolErrorType
from openenv.core.env_server.serialization import deserialize_action

from shardgym.backends.base import EpisodeEnv, RowFailedError, call_member
from shardgym.config.fields import shown
from shardgym.outcome import Failure
from shardgym.row_values import is_absent, whole

# OpenEnv gives these as observations too, but they are no answer of the tool.
_LOST_TOOL_CALLS = (ToolErrorType.TIMEOUT, ToolErrorType.TRANSPORT_ERROR)
# OpenEnv would end a tool after 30 s. The episode's own timeout is the one that counts.
_TOOL_SECONDS = 7 * 86_400.0


class Interface:
    """What is the same for all instances. As in OpenEnv's server, an `_async` form counts if it is overridden."""

    def __init__(self, env: Any) -> None:
        kind = type(env)
        self.reset, self.step = (
            f"{name}_async"
            if getattr(kind, f"{name}_async") is not getattr(Environment, f"{name}_async")
            else name
            for name in ("reset", "step")
        )
        self.is_async = self.reset != "reset" and self.step != "step"
        self.action_class = _action_class(kind)
        self._reset_names = _keywords(getattr(env, self.reset))
        parameters = inspect.signature(getattr(env, self.reset)).parameters
        self._required = {name for name, each in parameters.items() if each.default is each.empty}
        self.tool_arguments = _taken({"timeout_s": _TOOL_SECONDS}, _keywords(getattr(env, self.step)))

    def reset_arguments(self, row: Any) -> dict[str, Any]:
        """The row's keys, as far as `reset` takes them. None may be meant, and NaN is a table's gap."""
        if not isinstance(row, Mapping):
            raise TypeError(
                f'A row must be a mapping of reset\'s arguments, such as {{"seed": 0}}, not {shown(row)}.'
            )
        arguments = {
            key: None if is_absent(value) else whole(value) if key == "seed" else value
            for key, value in row.items()
            if value is None or key in self._required or not is_absent(value)
        }
        return _taken(arguments, self._reset_names)


def _keywords(method: Callable[..., Any]) -> set[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(method).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else set(parameters)


def _taken(arguments: Mapping[str, Any], keywords: set[str] | None) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if keywords is None or key in keywords}


def _action_class(kind: type) -> Any:
    """By the annotation of `step`, or else by `Environment[MyAction, ...]`."""
    named: list[Any] = []
    for name in ("step", "step_async", "_step_impl"):
        # An annotation may name what is imported only for a type checker.
        with contextlib.suppress(Exception):
            method = getattr(kind, name)
            annotation = list(inspect.signature(method).parameters.values())[1].annotation
            only = types.SimpleNamespace(__annotations__={"action": annotation})
            named.append(typing.get_type_hints(only, inspect.unwrap(method).__globals__)["action"])
    for each in kind.__mro__:
        named += [given for base in vars(each).get("__orig_bases__", ()) for given in typing.get_args(base)]
    found = (each for each in named if isinstance(each, type) and issubclass(each, Action))
    return next((each for each in found if each is not Action), Action)


class OpenEnvEpisode(EpisodeEnv):
    def __init__(self, env: Any, interface: Interface, reset_arguments: dict[str, Any]) -> None:
        self._env = env
        self._interface = interface
        self._reset_arguments = reset_arguments
        self.has_tools = isinstance(env, MCPEnvironment)
        self._session: contextlib.AsyncExitStack | None = None

    def reset(self) -> Any:
        observation = getattr(self._env, self._interface.reset)(**copy.deepcopy(self._reset_arguments))
        return _then(observation, lambda one: (_fields(one), one.metadata))

    def step(self, action: Any) -> Any:
        if isinstance(action, Mapping):
            action = self._action(dict(action))
        elif not isinstance(action, Action):
            name = self._interface.action_class.__name__
            raise TypeError(f"An action must be a {name}, or a dict of its fields, not {shown(action)}.")
        return _then(
            self._step(action), lambda one: (_fields(one), one.reward, one.done, False, one.metadata)
        )

    def _action(self, fields: dict[str, Any]) -> Any:
        wanted = self._interface.action_class
        if self.has_tools and fields.get("type") in ("call_tool", "list_tools"):
            wanted = Action
        elif wanted is Action and fields.keys() - Action.model_fields:
            name = type(self._env).__name__
            raise TypeError(
                f"{name} does not say which Action class a dict is for. Annotate the action of its step."
            )
        return deserialize_action(fields, wanted)

    def _step(self, action: Any) -> Any:
        step = getattr(self._env, self._interface.step)
        if not self.has_tools:
            return step(action)
        patience = self._interface.tool_arguments if isinstance(action, CallToolAction) else {}
        return self._in_session(functools.partial(step, action, **patience))

    async def _in_session(self, step: Callable[[], Awaitable[Any]]) -> Any:
        """A tool may keep state in the MCP session, so one lasts for the whole episode."""
        if self._session is None:
            self._session = contextlib.AsyncExitStack()
            await self._session.enter_async_context(self._env.mcp_session())
        observation = await step()
        error = getattr(observation, "error", None)
        if getattr(error, "error_type", None) in _LOST_TOOL_CALLS:
            kind: Any = "timeout" if observation.error.error_type is ToolErrorType.TIMEOUT else "crashed"
            raise RowFailedError(Failure(kind, observation.error.message, "ToolError"))
        return observation

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.has_tools and not args and (name != "state" or kwargs):
            return _then(self._step(CallToolAction(tool_name=name, arguments=dict(kwargs))), _tool_result)
        if self.has_tools and args:
            raise TypeError(f"Give the arguments of the tool {name!r} by their names.")
        return call_member(functools.partial(getattr, self._env), name, args, kwargs)

    def close(self) -> Any:
        self._env.close()
        return None if self._session is None else self._session.aclose()


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
    async def awaited() -> Any:
        return convert(await result)

    return awaited() if inspect.isawaitable(result) else convert(result)


def _fields(observation: Any) -> Any:
    """Plain data, so that the trainer needs neither OpenEnv nor the env's package."""
    return observation.model_dump(exclude={"reward", "done", "metadata"})


def _tool_result(observation: Any) -> Any:
    if (error := getattr(observation, "error", None)) is not None:
        raise RowFailedError(Failure("error", error.message, "ToolError"))
    result = getattr(observation, "result", None)
    if (data := getattr(result, "data", result)) is not None:
        return data
    return "\n".join(part.text for part in getattr(result, "content", ()) if hasattr(part, "text")) or None

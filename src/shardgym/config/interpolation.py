"""Resolving `${...}` in a merged recipe.

OmegaConf's grammar parses each one, and this module evaluates it. OmegaConf's own evaluation would need our
resolvers in its process-wide registry, where they clash with a host program's, and it has no bound on time
or size.
"""

import operator
import os
import re
from collections.abc import Callable
from typing import Any

from shardgym.config.documents import MOST_CHARACTERS, MOST_DEPTH, MOST_VALUES, key_path
from shardgym.config.fields import did_you_mean, shown

Keys = tuple[Any, ...]

MISSING = "???"
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
# Gym resolves these itself, once it has read its own files and been told where the policy is.
_GYM_RESOLVERS = ("inherit_from", "copy")
_GYM_KEYS = ("policy_base_url", "policy_api_key", "policy_model_name")
_PLAIN = re.compile(r"\$\{([\w.]*\w)\}")
_LONGEST_CHAIN = 40
# Counted in plain look-ups. This comes to about two seconds of OmegaConf's parser.
_MOST_EFFORT = 50_000
_PARSER_EFFORT = 10


class InterpolationError(Exception):
    """The value at `keys` cannot be resolved."""

    def __init__(self, keys: Keys, reason: str) -> None:
        super().__init__(f"{key_path(keys)}: {reason}")
        self.keys = keys
        self.reason = reason


class _NoSuchKeyError(InterpolationError):
    pass


def is_interpolation(value: object) -> bool:
    return isinstance(value, str) and "${" in value


def split_keys(dotted: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", dotted)


def own_key(container: Any, name: Any) -> Any:
    """The key or index that a part of a dotted path means here; None if there is none."""
    if isinstance(container, dict) and name in container:
        return name
    if not re.fullmatch(r"-?\d{1,18}", str(name)):
        return None
    if isinstance(container, list):
        return int(name) % len(container) if -len(container) <= int(name) < len(container) else None
    return int(name) if isinstance(container, dict) and int(name) in container else None


class Interpolator:
    """Resolves values of one tree, each once. What it returns shares nothing with the tree."""

    def __init__(self, root: dict[Any, Any]) -> None:
        self._root = root
        self._known: dict[Keys, Any] = {}
        self._active: list[Keys] = []
        self._scope: Any = None
        self._effort = 0
        self._values = 0
        self._characters = 0

    def resolve(self, value: Any, keys: Keys, failures: list[InterpolationError] | None = None) -> Any:
        """Resolve the value at `keys`. Given `failures`, what fails is noted there and left as written."""
        if isinstance(value, dict):
            return {key: self.resolve(item, (*keys, key), failures) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, (*keys, at), failures) for at, item in enumerate(value)]
        if not is_interpolation(value):
            return self._copy(value, keys, 0) if self._active else value
        try:
            return self._copy(self._evaluated(value, keys), keys, len(keys))
        except InterpolationError as error:
            if failures is None:
                raise
            failures.append(error)
            return value

    def target(self, text: str, keys: Keys) -> Any:
        """What the interpolation at `keys` stands for. A section that it names outright stays unresolved."""
        if plain := _PLAIN.fullmatch(text):
            value, _, _ = self._find(plain[1], keys)
            if isinstance(value, dict | list):
                return value
        return self.resolve(text, keys)

    def _copy(self, value: Any, keys: Keys, depth: int) -> Any:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._values > 2 * MOST_VALUES or self._characters > MOST_CHARACTERS or depth > MOST_DEPTH:
            raise InterpolationError(
                self._active[0] if self._active else keys,
                "interpolations expand past the limit on a config's size or depth. Repeat less.",
            )
        if isinstance(value, dict):
            return {key: self._copy(item, keys, depth + 1) for key, item in value.items()}
        return [self._copy(item, keys, depth + 1) for item in value] if isinstance(value, list) else value

    def _evaluated(self, text: str, keys: Keys) -> Any:
        if keys in self._active:
            loop = " -> ".join(map(key_path, [*self._active[self._active.index(keys) :], keys]))
            raise InterpolationError(keys, f"interpolations form a loop: {loop}. Give one of them a value.")
        if keys not in self._known:
            if len(self._active) >= _LONGEST_CHAIN:
                raise InterpolationError(keys, f"ends a chain of over {_LONGEST_CHAIN} interpolations.")
            self._effort += 1 if _PLAIN.fullmatch(text) else _PARSER_EFFORT + len(text) // 20
            if self._effort > _MOST_EFFORT:
                raise InterpolationError(keys, "passes the limit on interpolations in a config. Use fewer.")
            self._active.append(keys)
            try:
                self._known[keys] = self._evaluate(text, keys)
            except RecursionError:
                raise InterpolationError(keys, "interpolations nest too deep. Flatten them.") from None
            finally:
                self._active.pop()
        return self._known[keys]

    def _evaluate(self, text: str, keys: Keys) -> Any:
        if plain := _PLAIN.fullmatch(text):  # The usual case needs no parser.
            return self._select(plain[1], keys)
        if nesting(text) > MOST_DEPTH:
            raise InterpolationError(keys, f"nests braces over {MOST_DEPTH} deep. Flatten it.")
        from omegaconf import grammar_parser
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        visitor = GrammarVisitor(
            node_interpolation_callback=lambda dotted, memo: self._select(dotted, keys),
            resolver_interpolation_callback=lambda name, args, args_str: self._call(name, args, keys),
            memo=None,
        )
        try:
            return visitor.visit(grammar_parser.parse(text))
        except OmegaConfBaseException:
            reason = "has a malformed interpolation. Close each '${', or write '\\${' for the text itself."
            raise InterpolationError(keys, reason) from None

    def _select(self, dotted: str, origin: Keys) -> Any:
        if dotted in _GYM_KEYS and dotted not in self._root:
            return f"${{{dotted}}}"
        value, keys, resolved = self._find(dotted, origin)
        if value == MISSING:
            raise _NoSuchKeyError(origin, f"${{{dotted}}} is still '???'. Pass {key_path(keys)}=VALUE.")
        return self._copy(value, origin, 0) if resolved else self.resolve(value, keys)

    def _find(self, dotted: str, origin: Keys) -> tuple[Any, Keys, bool]:
        """The value, its keys, and whether it is resolved already, having been reached through another."""
        dots = len(dotted) - len(dotted.lstrip("."))
        if dots > len(origin):
            raise _NoSuchKeyError(origin, f"${{{dotted}}} climbs above the top of the recipe.")
        value: Any = self._root
        keys: Keys = ()
        resolved = False
        for name in [*(origin[:-dots] if dots else ()), *split_keys(dotted)]:
            if is_interpolation(value) and not resolved:
                value, resolved = self._evaluated(value, keys), True
            if (key := own_key(value, name)) is None:
                keys_here = list(value) if isinstance(value, dict) and self._effort < 1000 else []
                hint = did_you_mean(name, map(str, keys_here[:500]))
                raise _NoSuchKeyError(
                    origin,
                    f"${{{dotted}}} is not in the recipe: {key_path(keys) or 'the top level'} has no key "
                    f"{name!r}.{hint} Correct it, or pass ++{dotted.lstrip('.')}=VALUE.",
                )
            value, keys = value[key], (*keys, key)
        return value, keys, resolved

    def _call(self, name: str, arguments: tuple[Any, ...], keys: Keys) -> Any:
        if name in _ARITHMETIC:
            return _calculate(name, arguments, keys)
        if name in _GYM_RESOLVERS:
            return f"${{{name}:{','.join(map(str, arguments))}}}"
        if name not in ("oc.env", "oc.select"):
            return self._ask_omegaconf(name, arguments, keys)
        if len(arguments) not in (1, 2) or not isinstance(arguments[0], str):
            raise InterpolationError(keys, f"{name} takes a name and an optional default.")
        wanted, *default = arguments
        if name == "oc.select":
            try:
                return self._select(wanted, keys)
            except _NoSuchKeyError:
                return default[0] if default else None
        if wanted in os.environ:
            return self._copy(os.environ[wanted], keys, 0)
        if not default:
            raise InterpolationError(
                keys,
                f"the environment variable {wanted} is not set. Export it, or give a default: "
                f"${{oc.env:{wanted},VALUE}}.",
            )
        return None if default[0] is None else str(default[0])

    def _ask_omegaconf(self, name: str, arguments: tuple[Any, ...], keys: Keys) -> Any:
        """Call one of OmegaConf's other resolvers, or one that the host program has registered."""
        from omegaconf import OmegaConf

        if not OmegaConf.has_resolver(name):
            known = ("oc.env", *_ARITHMETIC)
            raise InterpolationError(
                keys, f"there is no resolver {name!r}.{did_you_mean(name, known)} Use {', '.join(known)}."
            )
        given = {f"_argument_{at}": argument for at, argument in enumerate(arguments)}
        call = f"${{{name}:{','.join(f'${{{key}}}' for key in given)}}}"
        try:
            if self._scope is None:
                self._scope = OmegaConf.create(self._root)
            for key, value in {**given, "_call": call}.items():
                self._scope[key] = value
            result = self._scope["_call"]
            return OmegaConf.to_container(result, resolve=True) if OmegaConf.is_config(result) else result
        except Exception as error:
            reason = f"the resolver {name!r} failed: {str(error).partition(chr(10))[0]}"
            raise InterpolationError(keys, reason) from None


def nesting(text: str) -> int:
    """How deep brackets and braces nest. The parsers of OmegaConf and Hydra choke on deep ones."""
    depth = deepest = 0
    for token in re.findall(r"[][{}]", text):
        depth = max(depth - 1, 0) if token in "]}" else depth + 1
        deepest = max(deepest, depth)
    return deepest


def _calculate(name: str, arguments: tuple[Any, ...], keys: Keys) -> Any:
    if len(arguments) < 2 or (len(arguments) > 2 and name in ("sub", "div")):
        raise InterpolationError(keys, f"{name} takes two numbers, not {len(arguments)}.")
    result, *rest = (_number(name, argument, keys) for argument in arguments)
    try:
        for number in rest:
            result = _ARITHMETIC[name](result, number)
            float(result)
    except ArithmeticError as error:
        raise InterpolationError(keys, f"{name} failed: {error}. Check its arguments.") from None
    return result


def _number(name: str, argument: Any, keys: Keys) -> Any:
    """`oc.env` gives text, and Python would take 2 times "8" for "88"."""
    for convert in (int, float) if isinstance(argument, str) else ():
        try:
            return convert(argument)
        except ValueError:
            continue
    if not isinstance(argument, int | float):
        # A text is not shown: it may come from a variable that holds a key.
        found = "null" if argument is None else "text" if isinstance(argument, str) else shown(argument)
        raise InterpolationError(keys, f"{name} takes numbers, not {found}. Give that key a number.")
    return argument

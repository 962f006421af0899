"""What a verifier's source says about its episode's state.

Gym has no reliable flag for it, and a verifier that finds no state gives reward 0. Many touch their session
only to free it, so this follows where the session's values go. In doubt, the reward depends on them.
A resources server loads this file by its path, so it imports the standard library alone.
"""

import ast
import builtins
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef
Methods = Mapping[str, Sequence[Function]]

_ADDERS = ("add", "append", "appendleft", "extend", "insert", "put", "put_nowait", "setdefault", "update")
_LOGGERS = re.compile(r"print$|.*\.(debug|info|warning|error|exception)$")


def session_use(server: type, verifier: Any, endpoints: Iterable[Any]) -> dict[str, bool]:
    """Whether the reward `reads` an episode's state, and whether the verifier may have `freed` that.

    `verifier` is the function that serves `/verify`, and `endpoints` are those of all the server's routes.
    """
    methods: dict[str, list[Function]] = {}
    own = (each for each in server.__mro__ if not each.__module__.startswith(("nemo_gym.", "pydantic.")))
    for name, value in (item for each in own for item in vars(each).items()):
        if inspect.isfunction(value) and (tree := _parsed(value)):
            methods.setdefault(name, []).append(tree)
    if (entry := _parsed(verifier)) is None:
        return {"reads": True, "freed": True}
    if not inspect.ismethod(verifier) or entry.name not in methods:
        methods.setdefault(entry.name, []).append(entry)
    return _use_in(methods, entry.name, [getattr(each, "__name__", "") for each in endpoints])


def _parsed(function: Any) -> Function | None:
    try:
        source = inspect.getsource(function)
        # Under an `if`, as a method cannot be dedented if it holds a text whose lines begin further left.
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    found = tree.body[0] if isinstance(tree, ast.If) else tree
    return found if isinstance(found, Function) else None


def _use_in(methods: Methods, verifier: str, handlers: Iterable[str]) -> dict[str, bool]:
    """`methods` has every definition of each name."""
    helpers = _reached([verifier], methods)
    writers = _reached(handlers, methods) - helpers
    stores = {store for name in writers for each in methods[name] for store in _written(each)}
    readers = {name for name in helpers if stores & _reached([name], methods, attributes=True)}
    flows = [_Flow(each, {f"self.{name}" for name in stores | readers}) for each in methods[verifier]]
    return {"reads": any(flow.reads for flow in flows), "freed": any(flow.frees() for flow in flows)}


def _reached(names: Iterable[str], methods: Methods, attributes: bool = False) -> set[str]:
    """These methods, and those that they use, directly or not. With `attributes`, all else of `self` too."""
    found = list(names)
    for name in found:
        used = {_own(node) for each in methods.get(name, ()) for node in ast.walk(each)}
        found += [each for each in used if each and each not in found]
    return {name for name in found if attributes or name in methods}


def _own(node: ast.AST) -> str | None:
    """The `x` of `self.x`."""
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if isinstance(node, ast.Attribute) and is_own else None


def _root(node: ast.AST) -> ast.AST:
    """The variable, or the attribute of `self`, that an expression such as `a.b[c].d()` begins with."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Await) and not _own(node):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def _name(call: ast.Call) -> str:
    """A capital at its start is taken for a class, which only holds what it is given."""
    return ast.unparse(call.func).rpartition(".")[2]


def _written(function: Function) -> Iterator[str]:
    for node in ast.walk(function):
        changed: ast.AST | None = None
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed = node
        elif isinstance(node, ast.Attribute) and node.attr in _ADDERS:
            changed = node.value
        if changed is not None and (name := _own(_root(changed))):
            yield name


class _Flow:
    """The names in one function whose values come from the session, in whatever order its lines run."""

    def __init__(self, function: Function, sources: set[str]) -> None:
        self.reads = False
        self._function = function
        self._names = sources | {
            each.arg
            for each in (*function.args.args, *function.args.kwonlyargs)
            if re.search(r"\b(Request|Cookie|Depends)\b", ast.unparse(each))
        }
        known = -1
        while known < len(self._names):
            known = len(self._names)
            for statement in function.body:
                self._follow(statement, steered=False)

    def _has(self, *nodes: ast.AST | None) -> bool:
        inner = (each for node in nodes if node is not None for each in ast.walk(node))
        return any(
            isinstance(each, ast.Name | ast.Attribute) and ast.unparse(each) in self._names for each in inner
        )

    def _mark(self, node: ast.AST) -> None:
        for each in node.elts if isinstance(node, ast.Tuple | ast.List) else [node]:
            if isinstance(each, ast.Tuple | ast.List):
                self._mark(each)
            elif (name := ast.unparse(_root(each)).lstrip("*")) != "self":
                self._names.add(name)

    def _follow(self, node: ast.AST, steered: bool) -> None:
        """`steered` says that the session decides whether this runs at all."""
        match node:
            case ast.Return(value):
                named = value.keywords if isinstance(value, ast.Call) and _name(value)[:1].isupper() else ()
                self.reads |= steered or self._has(next((k for k in named if k.arg == "reward"), value))
            case ast.Raise() | ast.Assert():
                self.reads |= steered or self._has(node)
            case ast.Assign(targets, value) if steered or self._has(value):
                self._mark(ast.Tuple(targets))
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr() if steered or self._has(node.value):
                self._mark(node.target)
            case ast.For(target, source) | ast.AsyncFor(target, source) | ast.withitem(source, target):
                if target is not None and (steered or self._has(source)):
                    self._mark(target)
            case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
                if (steered or self._has(call)) and not _LOGGERS.match(ast.unparse(call.func)):
                    filled = [*call.args, *(each.value for each in call.keywords)]
                    self._mark(ast.Tuple([call.func, *(a for a in filled if isinstance(a, ast.Name))]))
        steered = steered or self._has(*(getattr(node, name, None) for name in ("test", "iter", "subject")))
        for child in ast.iter_child_nodes(node):
            if child not in getattr(node, "finalbody", ()):  # By then the answer stands.
                self._follow(child, steered)

    def frees(self) -> bool:
        """Whether it does more with the session's values than to look at them."""
        for node in ast.walk(self._function):
            if isinstance(node, ast.Delete | ast.Call) and self._has(node):
                name = _name(node) if isinstance(node, ast.Call) else ""
                if not (name == "get" or name[:1].isupper() or hasattr(builtins, name)):
                    return True
        return False

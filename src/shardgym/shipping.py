"""Getting users' rows, results and code into another process. Shards and pools do it the same way."""

import importlib.util
import os
import pickle
import site
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from shardgym.outcome import Failure

_CODE = (type, FunctionType)
# A pickler's memo never shrinks, so one that has written more than this would be slow to use again.
_MOST_REUSED_BYTES = 4096


class _DataPickler(pickle.Pickler):
    """Refuses a class or function of `__main__`, which is another module in the receiver."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        super().__init__(SimpleNamespace(write=self.parts.append), 5)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, _CODE) and value.__module__ == "__main__":
            raise pickle.PicklingError
        return NotImplemented


# Making a pickler costs more than a small row does. One is taken out while in use, so no lock is needed.
_idle_picklers: list[_DataPickler] = []


def dumps(value: object) -> bytes:
    """Pickle a row or a result: quick for plain data, and complete for closures and `__main__`."""
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _DataPickler()
    try:
        pickler.dump(value)
        data = b"".join(pickler.parts)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    else:
        if len(data) <= _MOST_REUSED_BYTES:
            pickler.parts.clear()
            pickler.clear_memo()
            _idle_picklers.append(pickler)
        return data
    return dumps_code(value)


def dumps_code(value: object) -> bytes:
    """Pickle functions and classes. Those that the receiver cannot import go whole."""
    import cloudpickle

    return bytes(cloudpickle.dumps(value, 5))


def failure_of(error: BaseException, words: str, again: Callable[[], object]) -> Failure:
    """The failure of a row whose pickling or unpickling has raised on the caller's thread.

    `SystemExit` or `KeyboardInterrupt` may come from the row's code, or from a signal handler of the
    trainer. Only the row's comes `again`; the other is raised.
    """
    if not isinstance(error, Exception):
        try:
            again()
        except type(error):
            pass
        except Exception:
            raise error from None
        else:
            raise error
    failure = Failure.from_exception(error)
    return replace(failure, message=f"{words}: {failure.message}")


@dataclass(frozen=True, eq=False)
class Imports:
    """Where an owner found its modules, so that a worker on a node that sees those files finds them too.

    `files` has the source of each top-level module: trainers load a reward file by path, under a made-up name.
    """

    paths: tuple[str, ...]
    files: Mapping[str, str] = field(repr=False)

    @classmethod
    def of_this_process(cls, *, with_installed: bool) -> "Imports":
        """Without `with_installed`, this interpreter's packages are left out, for a worker that has its own."""
        own = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
        left_out = () if with_installed else tuple(os.path.join(os.path.abspath(path), "") for path in own)
        paths = (path for path in [*import_path(), os.getcwd()] if not f"{path}/".startswith(left_out))
        files = {name: file for name, file in _module_files().items() if not file.startswith(left_out)}
        return cls(tuple(dict.fromkeys(paths)), files)

    def install(self, first: Sequence[str]) -> None:
        """Have this process look in the folders `first`, then in the owner's, and then for its files."""
        sys.path[:] = dict.fromkeys([*first, *self.paths])
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self.files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file and os.path.isfile(file) else None


def import_path() -> list[str]:
    """`sys.path`, in a form that holds in another working directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _module_files() -> dict[str, str]:
    files = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and issubclass(type(module), ModuleType):
            # Any plain look at a lazy module would load it.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(getattr(spec, "loader", None), SourceFileLoader) and spec.origin:
                files[name] = os.path.abspath(spec.origin)
    return files

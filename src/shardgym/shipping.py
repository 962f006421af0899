"""Getting users' rows, results and code into another process. Shards and pools do it the same way."""

import contextlib
import dis
import importlib.util
import inspect
import io
import math
import os
import pickle
import site
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from shardgym import own_modules
from shardgym.outcome import Failure

#: The most that the pickle of one row, item, result or call's arguments may take.
MOST_VALUE_BYTES = 256 * 2**20

_CODE = (type, FunctionType, TypeVar)
# A pickler's memo never shrinks, so one that has written more than this would be slow to use again.
_MOST_REUSED_BYTES = 4096
_LARGE_BYTES = 100_000


class TooLargeError(ValueError):
    """A value's pickle is above `MOST_VALUE_BYTES`. Its message says all that a failure needs."""


class _Sink:
    """Takes a pickle in parts. A large buffer comes as it is, so that refusing it costs no copy."""

    __slots__ = ("parts", "size", "what")

    def __init__(self, what: str | None = None) -> None:
        self.parts: list[bytes | memoryview] = []
        self.size = 0
        self.what = what

    def write(self, part: Any) -> None:
        if type(part) is pickle.PickleBuffer:
            part = part.raw()
        self.size += len(part)
        if self.size > MOST_VALUE_BYTES and self.what is not None:
            self.parts.clear()
            raise TooLargeError(
                f"The {self.what} takes at least {math.ceil(self.size / 2**20)} MiB when pickled, and the limit "
                f"is {MOST_VALUE_BYTES // 2**20} MiB. Put large data in a file or a store, and pass its name."
            )
        self.parts.append(part)


class _DataPickler(pickle.Pickler):
    """Refuses a class or function of `__main__`, which is another module in the receiver."""

    def __init__(self) -> None:
        self.sink = _Sink()
        super().__init__(self.sink, 5)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, _CODE) and value.__module__ == "__main__":
            raise pickle.PicklingError
        return NotImplemented


# Making a pickler costs more than a small row does. One is taken out while in use, so no lock is needed.
_idle_picklers: list[_DataPickler] = []


def dumps(value: object, what: str | None = None) -> bytes:
    """Pickle a row or a result: quick for plain data, and complete for closures and `__main__`.

    With `what`, the word for the value, it raises `TooLargeError` as soon as the limit is passed.
    """
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _DataPickler()
    sink = pickler.sink
    sink.what = what
    try:
        pickler.dump(value)
        data = b"".join(sink.parts)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    else:
        if sink.size <= _MOST_REUSED_BYTES:
            sink.parts.clear()
            sink.size = 0
            pickler.clear_memo()
            _idle_picklers.append(pickler)
        return data
    import cloudpickle

    sink.parts.clear()
    cloudpickle.dump(value, sink := _Sink(what), 5)
    return b"".join(sink.parts)


def dumps_parts(value: object) -> list[bytes | memoryview]:
    """The pickle of plain data, in which each large payload is a part of its own, and has not been copied."""
    pickle.dump(value, sink := _Sink(), 5)
    return sink.parts


def total_bytes(payloads: Iterable[bytes | None]) -> int:
    return sum(map(len, filter(None, payloads)))


def out_of_band(payloads: Sequence[Any]) -> list[Any]:
    """Ray passes the large ones through shared memory uncopied. Repeats stay bytes, which pickle writes once.

    They arrive as views, which have to pass through here again before they can be pickled.
    """
    if total_bytes(payloads) <= _LARGE_BYTES:
        return list(payloads)
    large = Counter([id(each) for each in payloads if each and len(each) > _LARGE_BYTES])
    return [pickle.PickleBuffer(each) if large[id(each)] == 1 else each for each in payloads]


def dumps_code(value: object, named: Iterable[str] = ()) -> bytes:
    """Pickle functions and classes. Those that the receiver cannot import go whole.

    The user's own modules go too, for a node that lacks them: those that the value needs, and those `named`.
    """
    import cloudpickle

    modules: set[str] = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            reduced = super().reducer_override(part)
            if isinstance(part, ModuleType):
                modules.add(part.__name__)
            elif isinstance(part, _CODE) and reduced is NotImplemented:
                modules.add(str(part.__module__))
            return reduced

    Pickler(buffer := io.BytesIO(), 5).dump(value)
    files = _shadowed({name.partition(".")[0] for name in modules} - {"__main__"})
    sources = own_modules.collect([*named, *sorted(modules)])
    return pickle.dumps(_FromFiles(files, sources, buffer.getvalue()))


def _shadowed(names: set[str]) -> dict[str, str]:
    """The files of those of the user's modules for which an `import` would find another file."""
    files = Imports.of_this_process(with_installed=False).files
    folders = _absolute(["", *sys.path])
    found = {name: PathFinder.find_spec(name, folders) for name in names & files.keys()}
    return {name: files[name] for name, spec in found.items() if spec and not _is_from(spec, files[name])}


def _is_from(spec: ModuleSpec | None, file: str) -> bool:
    return bool(spec and spec.origin and os.path.realpath(spec.origin) == os.path.realpath(file))


@dataclass(frozen=True)
class _FromFiles:
    """Unpickles as `data` does, with these top-level modules taken from these files, and these sources at hand."""

    files: dict[str, str]
    sources: dict[str, own_modules.Source]
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load, (self.files, self.sources, self.data)

    @staticmethod
    def load(files: dict[str, str], sources: dict[str, own_modules.Source], data: bytes) -> Any:
        own_modules.offer(sources)
        if missing := {name: file for name, file in files.items() if name not in sys.modules}:
            sys.meta_path.insert(0, Imports((), missing))
        for name, file in files.items():
            if not _is_from(importlib.util.find_spec(name), file):
                raise ImportError(
                    f"The driver loaded {name!r} from {file}, but here that name means another file. "
                    "Give the module a name of its own, and put its file where every node sees it."
                )
        return pickle.loads(data)


def failure_of(error: BaseException, words: str) -> Failure:
    """The failure of a row whose pickling or unpickling has raised. What came from a signal is raised."""
    if from_signal_handler(error):
        raise error
    failure = Failure.from_exception(error)
    if isinstance(error, TooLargeError):
        return failure
    return replace(failure, message=f"{words}: {failure.message}")


def from_signal_handler(error: BaseException) -> bool:
    """Whether an error is meant for the trainer, and only happened to strike in a row's code or its source."""
    if threading.current_thread() is not threading.main_thread():
        return False
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        interrupted, step = step.tb_frame, step.tb_next
        # A handler is called with the frame that it interrupts.
        names, rest, _, values = inspect.getargvalues(step.tb_frame)
        extra = values.get(rest or "")
        arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
        if any(argument is interrupted for argument in arguments):
            return True
    # Python's own handler of Ctrl-C has no frame, so its error seems to come from code that has no `raise`.
    by_raise = step and dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, KeyboardInterrupt) and not by_raise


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
        paths = (path for path in _absolute([*sys.path, ""]) if not f"{path}/".startswith(left_out))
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
    return _absolute(sys.path)


def _absolute(entries: Iterable[object]) -> list[str]:
    folders = []
    for entry in entries:
        if isinstance(entry, str):
            with contextlib.suppress(FileNotFoundError):  # The working directory has been deleted.
                folders.append(os.path.abspath(entry))
    return folders


def _module_files() -> dict[str, str]:
    files = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and issubclass(type(module), ModuleType):
            # Any plain look at a lazy module would load it.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(getattr(spec, "loader", None), SourceFileLoader) and spec.origin:
                files[name] = os.path.abspath(spec.origin)
    return files

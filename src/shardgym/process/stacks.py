"""Where code stands, as plain data. A stack has no source and no values: it reads no disk, and holds no secret."""

import asyncio
import faulthandler
import gc
import os
import re
import signal
import sys
import sysconfig
import traceback
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

#: These make a process that has called `allow_dumps` write the stack of the thread that gets it, or of all.
#: The second can crash a process whose threads run or exit, so it is only for one that is about to be killed.
DUMP_ONE_SIGNAL, DUMP_ALL_SIGNAL = signal.SIGRTMIN + 4, signal.SIGRTMIN + 5

_MOST_FRAMES = 100
_MOST_LINKS = 1000
_STDLIB = (os.path.join(sysconfig.get_path("stdlib"), ""), os.path.join(os.path.dirname(os.__file__), ""))
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_OUR_ENVS = (f"{_PACKAGE}demo.py", f"{_PACKAGE}rewards/")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_DUMPED_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_RESUMABLES = {CoroutineType: "cr_await", GeneratorType: "gi_yieldfrom", AsyncGeneratorType: "ag_await"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


#: The outermost frame comes first.
Stack = tuple[Frame, ...]


def _plain(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def of_frame(innermost: FrameType | None) -> Stack:
    frames = traceback.walk_stack(innermost) if innermost else ()
    return users_part(tuple(_plain(frame) for frame, _ in frames)[::-1])


def of_thread(ident: int) -> Stack:
    return of_frame(sys._current_frames().get(ident))


def of_awaitable(link: Any) -> Stack:
    """A coroutine or task that is suspended, and on into the first of the tasks that it awaits."""
    frames = []
    for _ in range(_MOST_LINKS):
        if (inner := _RESUMABLES.get(type(link))) is not None:
            if (frame := getattr(link, f"{inner[:2]}_frame")) is not None:
                frames.append(_plain(frame))
            link = getattr(link, inner)
        elif isinstance(link, asyncio.Task):
            link = link.get_coro()
        elif isinstance(link, asyncio.Future):  # That of `gather` has children.
            link = next((child for child in getattr(link, "_children", ()) if not child.done()), None)
        elif link is not None:  # The iterator of a future, a coroutine or an async generator.
            held = gc.get_referents(link)
            link = next((x for x in held if type(x) in _RESUMABLES or isinstance(x, asyncio.Future)), None)
        else:
            break
    return users_part(tuple(frames))


def allow_dumps(fd: int) -> None:
    """They are written by the signal's handler in C, which needs no GIL."""
    faulthandler.register(DUMP_ONE_SIGNAL, fd, all_threads=False)
    faulthandler.register(
        DUMP_ALL_SIGNAL, fd, all_threads=True, chain=callable(signal.getsignal(DUMP_ALL_SIGNAL))
    )


def as_dump(stack: Stack) -> bytes:
    """As `faulthandler` writes it."""
    lines = (f'  File "{file}", line {line} in {function}\n' for file, line, function in reversed(stack))
    return f"Stack (most recent call first):\n{''.join(lines)}".encode(errors="backslashreplace")


def in_dump(dump: bytes, of_any_thread: bool = True) -> Stack:
    """The stack with users' code of the thread that got the signal, or else the only such stack of the others."""
    others = set()
    for title, lines in _DUMPED_THREAD.findall(dump.decode(errors="replace")):
        frames = [Frame(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(lines)]
        if stack := users_part(tuple(reversed(frames))):
            if title != "Thread":
                return stack
            others.add(stack)
    return others.pop() if of_any_thread and len(others) == 1 else ()


def _is_ours(frame: Frame) -> bool:
    return frame.file.startswith(_PACKAGE) and not frame.file.startswith(_OUR_ENVS)


def _is_users(frame: Frame) -> bool:
    is_standard = frame.file.startswith((*_STDLIB, "<frozen ")) and not _INSTALLED.match(frame.file)
    return not is_standard and not _is_ours(frame)


def users_part(stack: Stack) -> Stack:
    """From where users' code, or a library, was entered. Empty if none was."""
    if len(stack) > 1 and stack[0].function == "<module>" and _is_ours(stack[1]):  # The line that boots us.
        stack = stack[1:]
    stack = stack[next((at for at, frame in enumerate(stack) if _is_users(frame)), len(stack)) :]
    return stack if len(stack) <= _MOST_FRAMES else stack[: _MOST_FRAMES // 2] + stack[-_MOST_FRAMES // 2 :]


def place(stack: Stack) -> str:
    """The innermost line of the user's own code, and of the library that it has called, if any.

    An installed package is the user's own if the stack begins in it.
    """
    frames = [
        (frame, (found := _INSTALLED.match(frame.file)) and found[0]) for frame in filter(_is_users, stack)
    ]
    own = next(frame for frame, package in reversed(frames) if package in (None, frames[0][1]))
    return str(own) if own == frames[-1][0] else f"{own}, inside {frames[-1][0]}"


def as_traceback(stack: Stack) -> str:
    lines = (f'  File "{file}", line {line}, in {function}\n' for file, line, function in stack)
    return f"Stack at the timeout (most recent call last):\n{''.join(lines)}"

"""The words for what a row was waiting for when its time ran out."""

from dataclasses import replace

from shardgym.outcome import Failure
from shardgym.process import stacks
from shardgym.process.stacks import Stack

_REMEDY = " Raise "


def explained(timeout: Failure, *sentences: str, stack: Stack = ()) -> Failure:
    """The failure with these sentences before its remedy, and the stack as its traceback."""
    what, remedy, rest = timeout.message.partition(_REMEDY)
    message = " ".join(filter(None, (what, *sentences))) + remedy + rest
    return replace(
        timeout, message=message, traceback=stacks.as_traceback(stack) if stack else timeout.traceback
    )


def stood_at(stack: Stack) -> str:
    return f"It was at {stacks.place(stack)}." if stack else ""


def held_at(stack: Stack) -> str:
    """For code that lets no other run, and that may be another row's."""
    return f"The whole worker was held up at {stacks.place(stack)}." if stack else ""

"""A fork copies every random generator. This gives a worker the draws that a process of its own would have."""

import contextlib
import gc
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from shardgym.pools.seed_origins import SeedOrigins

Step = Callable[[], object]


def plan_reseeding(origins: SeedOrigins) -> list[Step]:
    """What each fork has to do. The search of the heap is thus paid for once, in the warm parent."""
    numpy_random = sys.modules.get("numpy.random")
    kinds: tuple[type, ...] = (random.Random,)
    if numpy_random is not None:
        kinds += (numpy_random.SeedSequence, numpy_random.BitGenerator, numpy_random.RandomState)
    gc.unfreeze()  # What a module has frozen would be missed.
    # `isinstance` would ask each object for its `__class__`, which wakes lazy proxies.
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    steps = [*_python_steps(found, origins), *_torch_steps()]
    if numpy_random is not None:
        steps += _numpy_steps(numpy_random, found, origins)
    return steps


def reseed(steps: Sequence[Step]) -> None:
    for step in steps:
        with contextlib.suppress(
            Exception
        ):  # A subclass may refuse, as one that wraps another generator does.
            step()


def _python_steps(found: list[Any], origins: SeedOrigins) -> Iterator[Step]:
    for generator in found:
        if isinstance(generator, random.Random) and not origins.is_seeded_random(generator):
            yield partial(generator.seed, None)
    # A fork reseeds the global generator, whoever seeded it.
    if origins.is_seeded_random(random._inst):  # type: ignore[attr-defined]
        yield partial(random.setstate, random.getstate())


def _numpy_steps(numpy_random: Any, found: list[Any], origins: SeedOrigins) -> Iterator[Step]:
    for each in found:
        if isinstance(each, numpy_random.SeedSequence) and not origins.is_seeded_sequence(each):
            # Or else `spawn` would give the same children in every worker.
            yield partial(each.__init__, pool_size=each.pool_size)
        elif isinstance(each, numpy_random.BitGenerator) and not origins.is_seeded_bits(each):
            yield partial(_refill, each)
        elif isinstance(each, numpy_random.RandomState) and not origins.is_seeded_bits(each._bit_generator):
            yield partial(_drop_spare_normal, each)
    # The warm parent reseeds this one in each fork, whoever seeded it.
    if origins.is_seeded_global(numpy_random.mtrand._rand._bit_generator):
        yield partial(numpy_random.set_state, numpy_random.get_state(legacy=False))


def _refill(bits: Any) -> None:
    bits.state = type(bits)().state


def _drop_spare_normal(legacy: Any) -> None:
    """A `RandomState` makes normal draws in pairs, and keeps the second outside its bit generator."""
    legacy.set_state(legacy._bit_generator.state)


def _torch_steps() -> Iterator[Step]:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    # torch picks a seed of 53 bits or more for itself, and keeps no other sign of who chose it.
    if generator is not None and int(generator.initial_seed()) >= 2**32:
        yield generator.seed

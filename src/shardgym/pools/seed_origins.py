"""Telling a generator that the user seeded from one that the operating system did. In doubt, it is the latter.

One that is made in the warm parent is watched as it is seeded. One that the driver made arrives in a pickle,
and is judged by its state.
"""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_NUMPY_ENTROPY_BYTES = 16
_WORD = 0xFFFFFFFF
# The first word of a Mersenne Twister that was filled from a key, until its first draw.
_UNDRAWN = 0x80000000
_REPLAYED_WORDS = 2**17


class SeedOrigins:
    """`shipped` is the pickle that came from the driver."""

    def __init__(self, shipped: bytes) -> None:
        self._shipped = shipped
        self._seeded_ids: set[int] = set()
        self._entropies: set[int] = set()
        # A `sitecustomize` or a `.pth` file may have loaded NumPy before anyone could watch.
        if (early := sys.modules.get("numpy.random")) is not None:
            with contextlib.suppress(AttributeError):  # It was seeded there, and has no sequence.
                self._entropies.add(early.mtrand._rand._bit_generator._seed_seq.entropy)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note each seeding in this block. Only `random` is touched, as NumPy gets its entropy there."""
        module: Any = random
        seed, setstate, urandom = random.Random.seed, random.Random.setstate, module._urandom

        @functools.wraps(seed)
        def watched_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, a, version)
            (self._seeded_ids.discard if a is None else self._seeded_ids.add)(id(generator))

        @functools.wraps(setstate)
        def watched_setstate(generator: random.Random, state: Any) -> None:
            setstate(generator, state)
            self._seeded_ids.discard(id(generator))

        def watched_urandom(size: int) -> Any:
            data = urandom(size)
            if size == _NUMPY_ENTROPY_BYTES:
                self._entropies.add(int.from_bytes(data))
            return data

        def install(*functions: Any) -> None:
            module.Random.seed, module.Random.setstate, module._urandom = functions
            module.seed, module.setstate = module._inst.seed, module._inst.setstate

        install(watched_seed, watched_setstate, watched_urandom)
        try:
            yield
        finally:
            install(seed, setstate, urandom)

    def is_seeded_random(self, generator: random.Random) -> bool:
        return id(generator) in self._seeded_ids or _shows_short_key(random.Random.getstate(generator)[1])

    def is_seeded_sequence(self, sequence: Any) -> bool:
        """For NumPy's `SeedSequence`, whose `entropy` is the user's seed or else 128 random bits."""
        entropy = getattr(sequence, "entropy", None)
        if not isinstance(entropy, int) or not 2**80 <= entropy < 2**128:
            return True
        return entropy not in self._entropies and pickle.encode_long(entropy) not in self._shipped  # type: ignore[attr-defined]

    def is_seeded_bits(self, bits: Any) -> bool:
        """For NumPy's `BitGenerator`."""
        if bits._seed_seq is not None:
            return self.is_seeded_sequence(bits._seed_seq)
        # `RandomState.seed` drops the sequence, with or without an argument.
        words = _twister_words(bits)
        return not words or words[0] != _UNDRAWN or _shows_short_key(words)

    def is_seeded_global(self, bits: Any) -> bool:
        """For the bits behind `numpy.random`, which libraries seed, draw from and put back as they load."""
        if not self.is_seeded_bits(bits):
            return False
        if not _twister_words(bits):
            return True
        twister = type(bits)(0)
        twister.state = bits.state
        upcoming = twister.random_raw(4).tobytes()
        streams = (type(bits)(entropy).random_raw(_REPLAYED_WORDS).tobytes() for entropy in self._entropies)
        return not any(upcoming in stream for stream in streams)


def _twister_words(bits: Any) -> list[int]:
    return list(map(int, bits.state["state"]["key"])) if type(bits).__name__ == "MT19937" else []


def _shows_short_key(words: Sequence[int]) -> bool:
    """Whether an undrawn Mersenne Twister was filled from a seed, and not from 624 random words.

    Its `init_by_array` adds the key, over and over, to a fixed state, and then stirs. Undoing both gives back
    what was added, in which a short key repeats.
    """
    if words[0] != _UNDRAWN:
        return False
    fixed = [19650218]
    for i in range(1, 624):
        fixed.append((_spread(fixed[-1], 1812433253) + i) & _WORD)
    unstirred = {i: ((words[i] + i) ^ _spread(words[i - 1], 1566083941)) & _WORD for i in range(3, 624)}
    added = [(unstirred[i] - (fixed[i] ^ _spread(unstirred[i - 1], 1664525))) & _WORD for i in range(4, 624)]
    return len(added) - len(set(added)) > 10  # Chance alone repeats a word once in 20,000 states.


def _spread(word: int, factor: int) -> int:
    return (word ^ (word >> 30)) * factor

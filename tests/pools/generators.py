"""Generators that are made at import, each as a function that draws from it."""

import random

import numpy as np

BIT_GENERATORS = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]
LONG_SEED = 0x9E3779B97F4A7C15F39CC0605CEDC834


class Dice(random.Random):
    def roll(self):
        return self.randrange(2**60)


def held_in_odd_places(seed):
    class Holder:
        generator = np.random.default_rng(seed)

    enclosed, default = random.Random(seed), np.random.RandomState(seed)
    return {
        "class attribute": lambda: Holder.generator.random(),
        "closure": lambda: enclosed.random(),
        "default argument": lambda generator=default: generator.rand(),
    }


def drawn_once(draw):
    draw()
    return draw


def seeded_later(generator, seed):
    generator.seed(seed)
    return generator.random


def made_with(seed):
    spawner, sequence = np.random.default_rng(seed), np.random.SeedSequence(seed)
    return {
        **{bits.__name__: np.random.Generator(bits(seed)).random for bits in BIT_GENERATORS},
        **held_in_odd_places(seed),
        "Random": random.Random(seed).random,
        "Random subclass": Dice(seed).roll,
        "Random.seed": seeded_later(random.Random(1), seed),
        "RandomState": np.random.RandomState(seed).rand,
        "RandomState.seed": seeded_later(np.random.RandomState(1), seed),
        "RandomState on PCG64": np.random.RandomState(np.random.PCG64(seed)).rand,
        "spare normal": drawn_once(np.random.RandomState(seed).randn),
        "bare bits": np.random.PCG64(seed).random_raw,
        "spawned before": np.random.default_rng(seed).spawn(1)[0].random,
        "spawned after": lambda: spawner.spawn(1)[0].random(),
        "SeedSequence": lambda: np.random.default_rng(sequence.spawn(1)[0]).random(),
    }


def unseeded():
    return {
        **made_with(None),
        "spare gauss": drawn_once(random.Random().gauss),
        "SystemRandom": random.SystemRandom().random,
    }


def seeded():
    return {
        **made_with(7),
        "seed 0": random.Random(0).random,
        "text seed": random.Random("seven").random,
        "list seed": np.random.RandomState([1, 2]).rand,
        "Philox key": np.random.Generator(np.random.Philox(key=7)).random,
    }


def seeded_and_known_only_by_watching():
    return {
        "long seed": np.random.default_rng(LONG_SEED).random,
        "drawn Random": drawn_once(random.Random(7).random),
    }


def draw_each(draws):
    return {name: draw() for name, draw in draws.items()}


UNSEEDED = unseeded()
SEEDED = seeded() | seeded_and_known_only_by_watching()


def draw(item):
    return draw_each(UNSEEDED), draw_each(SEEDED)

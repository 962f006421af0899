"""Workers are forks, and yet draw as processes of their own would."""

import os
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import shardgym as sg
from tests.pools import generators
from tests.pools.generators import draw_each


def from_leases(pool, count=3):
    values = []
    for _ in range(count):
        with pool.lease() as worker:
            values.append(worker.run(None).value)
    return values


def repeated(draws):
    """The names of the generators from which two workers drew the same."""
    return [name for name in draws[0] if len({each[name] for each in draws}) < len(draws)]


def assert_only_the_seeded_repeat(pool, expected):
    unseeded, seeded = zip(*from_leases(pool), strict=True)
    assert repeated(unseeded) == []
    assert list(seeded) == [draw_each(expected)] * 3


def imported():
    return generators.draw, generators.seeded() | generators.seeded_and_known_only_by_watching()


def shipped():
    unseeded, seeded = generators.unseeded(), generators.seeded()
    del unseeded["SystemRandom"]  # It cannot be pickled.
    return lambda item: (draw_each(unseeded), draw_each(seeded)), generators.seeded()


@pytest.mark.parametrize("made", [imported, shipped])
def test_local_workers_draw_alike_only_from_seeded_generators(made):
    target, expected = made()
    with sg.WorkerPool.local(target, workers=2) as pool:
        assert_only_the_seeded_repeat(pool, expected)


@pytest.mark.parametrize("made", [imported, shipped])
def test_workers_on_ray_draw_alike_only_from_seeded_generators(ray_cluster, made):
    target, expected = made()
    with sg.WorkerPool(target, workers=2) as pool:
        assert_only_the_seeded_repeat(pool, expected)


def draw_or_die(die):
    return os._exit(1) if die else draw_each(generators.UNSEEDED)


def test_the_replacement_of_a_dead_worker_does_not_repeat_its_draws():
    with sg.WorkerPool.local(draw_or_die, workers=1) as pool:
        outcomes = pool.map([False, True, False, True, False])
    assert [out.failure.kind for out in outcomes[1::2]] == ["crashed"] * 2
    assert repeated([out.value for out in outcomes[::2]]) == []


class DrawsWhenBuilt:
    def __init__(self, generator):
        self.drawn = generator.random()

    def run(self, item):
        return self.drawn


def test_a_constructor_already_gets_draws_of_its_own():
    with sg.WorkerPool.local(DrawsWhenBuilt, workers=1, init_args=[np.random.default_rng()]) as pool:
        assert len(set(from_leases(pool))) == 3


def global_draws(setup):
    def draw(item):
        return {"random": random.random(), "numpy": np.random.rand()}

    def warmup():
        for module in (random, np.random):
            setup(module)

    with sg.WorkerPool.local(draw, workers=1, warmup=warmup) as pool:
        return from_leases(pool)


def seed_for_a_moment(module):
    get, put = (
        (module.getstate, module.setstate) if module is random else (module.get_state, module.set_state)
    )
    module.random()
    state = get()
    module.seed(7)
    put(state)


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(lambda module: module.random(), id="drawn"),
        pytest.param(lambda module: (module.seed(7), module.seed()), id="reset"),
        pytest.param(lambda module: (module.seed(), module.random()), id="reset and drawn"),
        seed_for_a_moment,
    ],
)
def test_unseeded_global_generators_differ(setup):
    assert repeated(global_draws(setup)) == []


def test_they_differ_if_numpy_was_loaded_as_python_started(write, monkeypatch):
    folder = write("sitecustomize.py", "import numpy.random").parent
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    assert repeated(global_draws(lambda module: None)) == []


@pytest.mark.parametrize("earlier", [0, 100_000])
def test_seeded_global_generators_go_on_from_where_loading_left_them(earlier):
    def next_draw(source):
        source.seed(7)
        for _ in range(earlier):
            source.random()
        return source.random

    expected = draw_each({"random": next_draw(random.Random()), "numpy": next_draw(np.random.RandomState())})
    assert global_draws(next_draw) == [expected] * 3


@pytest.mark.parametrize(("seed", "distinct"), [(67280421310721, 3), (7, 1)])
def test_torchs_default_generator_repeats_only_if_seeded(seed, distinct):
    """torch is too large for the tests' venv. This stands in for it, first with the seed that it starts with."""

    def warmup():
        generator = SimpleNamespace(initial_seed=lambda: seed, state=seed)
        generator.seed = lambda: setattr(generator, "state", os.urandom(8))
        sys.modules["torch"] = SimpleNamespace(default_generator=generator)

    with sg.WorkerPool.local(
        lambda item: sys.modules["torch"].default_generator.state, 1, warmup=warmup
    ) as pool:
        assert len(set(from_leases(pool))) == distinct


def test_a_worker_has_no_numpy_and_a_plain_random_module():
    def look(item):
        functions = random.seed, random.setstate, random.Random.seed, random.Random.setstate
        return "numpy" in sys.modules, any(hasattr(function, "__wrapped__") for function in functions)

    with sg.WorkerPool.local(look, workers=1) as pool:
        assert pool.submit(None).result().value == (False, False)

import pickle
from collections import namedtuple

import pytest

from shardgym.cluster.ray.plain import pack, unpack
from shardgym.shards.messages import Rows


def test_a_small_batch_goes_as_bytes():
    message = ("collect", (0, "client", 1.5, None, Rows([1], [None], ["env"], [60.0], [b"row"]), {2}))
    assert isinstance(pack(message), bytes) and unpack(pack(message)) == message


@pytest.mark.parametrize(
    "part",
    [object(), len, namedtuple("Theirs", "a")(1), pickle.PickleBuffer(b"a"), bytes(100_000), [0.5] * 20_000],
    ids=lambda part: type(part).__name__,
)
def test_all_else_is_left_to_ray_as_it_is(part):
    message = Rows(payloads=[part])
    assert not isinstance(pack(message), bytes) and unpack(pack(message)) is message

import os

import pytest

from tests.support import eventually, family


@pytest.fixture
def no_leak():
    before = set(family(os.getpid()))
    yield
    eventually(lambda: set(family(os.getpid())) <= before, 10)

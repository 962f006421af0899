import pickle

import pytest


@pytest.fixture(params=["owner", "copy"])
def hold(request):
    return lambda gym: gym if request.param == "owner" else pickle.loads(pickle.dumps(gym))

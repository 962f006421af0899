"""Which URLs get the hint. `tests/hosts/test_loopback_urls.py` shows where it appears."""

import pytest

from shardgym.shards.gateway.loopback import LoopbackHints


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST.", "127.0.0.1", "127.8.0.2", "0.0.0.0", "[::1]", "[::]", "user@localhost"],
)
def test_a_loopback_url_gets_one_warning_and_only_on_another_host_than_the_drivers(host):
    url, warnings = f"http://{host}:8000/v1", []
    away = LoopbackHints("node1", "head", warnings.append)
    assert "loopback of node1" in away.explain("judge", url) == away.explain("judge", url)
    assert not LoopbackHints("head", "head", warnings.append).explain("judge", url)
    assert len(warnings) == 1


@pytest.mark.parametrize("url", ["http://10.0.0.1/v1", "http://localhost.example/v1", "http://[bad/v1", ""])
def test_other_urls_get_none(url):
    assert not LoopbackHints("node1", "head").explain("judge", url)

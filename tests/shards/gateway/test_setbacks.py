"""When a request stops trying."""

import pytest

from shardgym.shards.gateway.setbacks import Patience, Setback


def seconds_until_given_up(setback, took):
    patience, seconds = Patience(60), took
    while (wait := patience.after(setback, took, has_other_url=False)) is not None:
        seconds += wait + took
    return seconds


@pytest.mark.parametrize("took", [0.01, 1.2])
@pytest.mark.parametrize(("kind", "status"), [("down", 503), ("throttled", 429)])
def test_an_outage_gets_all_of_endpoint_timeout_however_slowly_it_is_reported(kind, status, took):
    assert 60 <= seconds_until_given_up(Setback(kind, "url", "busy", status), took) < 66


def test_a_request_that_keeps_killing_its_server_gets_five_tries():
    assert seconds_until_given_up(Setback("down", "url", "reset"), 100) == pytest.approx(500, abs=1)

"""The cap on money holds under the prices that providers really have."""

import pytest
from support.engines import cli, saved_verdict

import canary
from canary.config.prices import Prices

CONTEXT = 300_000


def billing(call):
    """At a list price of $2: a cache write costs a quarter more, and a long prompt twice that."""
    if call.tokens < CONTEXT:
        rate = 5 if call.tokens > 200_000 else 2.5
        call.server.dollars += (call.tokens * rate + 10 * 16) / 1e6
    call.honest(context=CONTEXT)


@pytest.mark.parametrize("known", [{"context": CONTEXT}, {}, {"long_price": 5}])
def test_the_cap_holds_under_tiered_prices(mock, known):
    server = mock(billing)
    server.dollars = 0
    run = canary.scan(server.url, probe="overflow", price=2, max_cost=5, **known)
    assert run.verdict == "inconclusive"
    assert 1 < server.dollars <= saved_verdict(run)["most_cost"] <= 5


def test_the_cap_holds_where_output_is_most_of_the_bill(mock):
    def behave(call):
        room = call.body["max_tokens"]
        call.server.dollars += (call.tokens * 10 + room * 80) / 1e6
        call.say(f"The daily menu is {call.canary}.", usage={"completion_tokens": room})

    server = mock(behave)
    server.dollars = 0
    run = canary.scan(server.url, probe="plain", trials=500, price=10, max_cost=0.5)
    assert (run.verdict, "--max-cost" in str(run)) == ("inconclusive", True)
    assert 0.3 < server.dollars <= 0.5


def test_prices_that_are_given_replace_those_that_are_assumed():
    assumed, given = Prices(2), Prices(2, long_price=4, output_price=3)
    assert (assumed.at_most(10**6), given.at_most(10**6)) == (5, 5)
    assert (assumed.at_most(0, 10**6), given.at_most(0, 10**6)) == (16, 3)
    assert (assumed.as_given(10**6), given.as_given(10**6)) == (2, 4)


def test_the_cost_line_tells_served_tokens_from_refused(mock):
    run = canary.scan(mock().url, probe="overflow", context=4096, trials=2, price=1000)
    verdict = saved_verdict(run)
    served = verdict["tokens_sent"] + verdict["tokens_generated"] - verdict["tokens_refused"]
    assert verdict["tokens_refused"] > 4096
    assert verdict["cost"] == pytest.approx(served / 1000)
    assert f"{served:,} tokens served and {verdict['tokens_refused']:,} refused" in str(run)


@pytest.mark.parametrize("price", ["-1", "0", "0.000002", "1e9", "nan", "inf"])
@pytest.mark.parametrize("flag", ["--price", "--long-price", "--output-price"])
def test_an_absurd_price_is_refused(flag, price):
    name = flag[2:].replace("-", "_")
    with pytest.raises(canary.UsageError, match=r"dollars for a million tokens|finite"):
        canary.scan("http://127.0.0.1:9", **{"price": 2, name: float(price)})


def test_skipping_the_safe_length_stops_at_the_proof(engine):
    url = engine("stale-pages").url
    done = cli("scan", url, "--skip", "safe-length", "--out", "run")
    assert (done.returncode, "no effect" in done.stderr) == (3, False)
    assert "safe-length" not in set(canary.load("run").requests().step)

"""What each pass sends, and what a day of them costs."""

import itertools
import json
import re
import time
from collections import defaultdict
from dataclasses import replace
from datetime import date, timedelta

import pytest
from support.engines import SMALL, cli
from support.watching import configure, once, runs, switchable

import canary
from canary.engine.engine import Engine
from canary.watch import spending
from canary.watch.spending import DailySpending

FLEET = replace(SMALL, pool=4608, replicas=4, other_pool=4608, replica_header="x-upstream")


def long_prompts(server):
    return [tokens for tokens in server.engine.prompt_lengths if tokens > 900]


@pytest.mark.slow
def test_six_passes_make_every_short_check_within_20_000_tokens_each(engine):
    server = engine(token_seconds=0.001)
    configure({"url": server.url, "short_checks": "20k"})
    assert {once().alert for _ in range(6)} == {"clean"}
    made = set()
    for run in runs():
        short = canary.load(run).requests().query("step not in ('edge', 'plant', 'overflow')")
        assert (short.tokens + short.answer_tokens).sum() <= 20_000
        rows = json.loads((run / "verdict.json").read_text())["coverage"]
        made |= {(row["family"], row["label"]) for row in rows if not row["tokens"]}
    whole = canary.scan(server.url, yes=True).path / "verdict.json"
    rows = json.loads(whole.read_text())["coverage"]
    tested = (row for row in rows if not row["tokens"] and row["status"] == "sound")
    left = {(row["family"], row["label"]) for row in tested} - made
    assert left == {
        ("generated traffic", "pairs of conditions"),
        ("pairs", "two requests that differ only in one of 15 parts"),
        ("burst", "64 at once, of 4 kinds"),
    }
    # A watch gives each case of those two a turn of its own.
    assert sum(label.startswith("two requests") for _, label in made) >= 15
    assert sum(family == "burst" for family, _ in made) == 4


@pytest.mark.slow
def test_a_fault_of_short_prompts_is_found_and_cleared(engine):
    server = engine("prefix-collision")
    configure({"url": server.url, "short_checks": "20k", "daily_budget": "5M"})
    assert any(once().findings for _ in range(5))
    server.engine = Engine(SMALL)
    assert cli("watch", "watch.toml", "--resume", "glm", "--once").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("budget", [500_000, 5_000_000])
def test_a_day_of_a_fleet_is_never_blind_and_costs_what_was_forecast(engine, budget):
    server = engine(base=FLEET)
    target = {"url": server.url, "replica_header": "x-upstream", "interval": "3h"}
    configure(target | {"daily_budget": budget})
    said = cli("watch", "watch.toml", "--check").stdout
    forecast = int(re.search(r"take about ([\d,]+)\b", said)[1].replace(",", "").rstrip())
    assert "to 4 replicas" in said
    states = [once() for _ in range(8)]
    assert all(list(state.replicas.values()) == ["sound"] * 4 for state in states)
    assert forecast / 1.5 <= states[-1].spent_today <= min(budget, 1.5 * forecast)


@pytest.mark.slow
def test_a_further_round_that_misses_a_replica_leaves_budget_for_the_later_passes(mock):
    # Each length goes round the replicas by itself, so that a round's cost does not vary.
    turns, unlucky, states = defaultdict(lambda: itertools.cycle("abc")), [], []

    def behave(call):
        call.extra_headers = {"x-node": next(turns[call.tokens // 1000])}
        if call.tokens > 8000 and states:
            call.extra_headers = {"x-node": "a"}
            unlucky.append(call)
        call.honest(context=16_384)

    target = {"url": mock(behave).url, "replica_header": "x-node", "context": 16_384}
    configure(target | {"interval": "3h", "daily_budget": "650k"})
    for _ in range(8):
        states.append(once())
    assert unlucky
    assert [state.alert for state in states] == ["clean"] * 8


@pytest.fixture
def paced(engine):
    """A watch whose budget holds few rounds of long prompts, after its first pass."""
    server = engine(base=replace(FLEET, replicas=2))
    configure({"url": server.url, "replica_header": "x-upstream", "daily_budget": "250k"})
    assert once().alert == "clean"
    server.engine = Engine(server.engine.config)
    return server


def test_a_pass_between_rounds_is_clean_and_sends_no_long_prompt(paced):
    assert (once().alert, long_prompts(paced)) == ("clean", [])


@pytest.mark.slow
def test_long_prompts_go_in_the_passes_that_check_names(mock):
    server = mock()
    configure({"url": server.url, "context": 4096, "interval": "2h", "daily_budget": "120k"})
    once()
    plan = cli("watch", "watch.toml", "--check").stdout
    every = int(re.search(r"long prompts to 1 replica in 1 pass of (\d+)", plan)[1])
    for _ in range(2 * every + 1):
        reason = once().reason
    had_long = [canary.load(run).requests().tokens.max() > 2000 for run in runs()]
    assert [at for at, long in enumerate(had_long) if long][:3] == [0, every, 2 * every]
    assert "no long prompts; they were last sent at" in reason
    assert f"in 1 pass of {every} " in cli("watch", "watch.toml", "--check").stdout


@pytest.mark.parametrize("change", [{"replicas": 3}, {"other_pool": 4600}])
def test_a_change_brings_long_prompts_at_once(paced, change):
    paced.engine = Engine(replace(paced.engine.config, **change))
    assert set(once().replicas.values()) == {"sound"}
    assert long_prompts(paced)


def test_a_replica_that_has_had_no_long_prompt_for_a_day_is_inconclusive(paced, monkeypatch):
    spent, now = once().spent_today, time.time
    configure({"url": paced.url, "replica_header": "x-upstream", "daily_budget": spent + 7000})
    monkeypatch.setattr("canary.watch.state.time.time", lambda: now() + 25 * 3600)
    monkeypatch.setattr(spending, "today", date.today)
    state = once()
    assert (state.alert, set(state.replicas.values())) == ("inconclusive", {"undecided"})
    assert "no long prompt for a day" in state.reason


def test_the_only_replica_of_an_engine_needs_no_name(mock):
    configure({"url": switchable(mock).url, "pool": 1024})
    assert (once().alert, once().replicas) == ("clean", {})


@pytest.mark.parametrize(
    ("days", "counted"),
    [
        ([0, 1], 1),
        ([0, 7], 1),
        ([0, -5], 2),
        ([0, -5, 0], 3),
        ([0, -1, 0], 3),
        ([0, -5, -2, 0], 4),
        ([0, -5, 0, 1], 1),
        ([0, 400, 0], 3),
        ([0, 400, 0, 1], 1),
    ],
)
def test_moving_the_clock_frees_no_budget(monkeypatch, days, counted):
    spent = DailySpending()
    for day in days:
        monkeypatch.setattr(spending, "today", lambda day=day: date(2027, 1, 9) + timedelta(day))
        spent.charge(1)
    assert spent.tokens_today == counted

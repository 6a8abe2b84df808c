"""A scan plans for its budget, says what it will cost, and pays for no evidence twice."""

import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from support.engines import SMALL, cli, codes, history_of, probe_file, scan_overflow
from support.mock import over

import canary
from canary.engine.config import Config

# A tenth of the incident's size.
TENTH = Config(
    pool=68_128, decode_pool=120_000, context=104_857, prefill_seconds=0.05, token_seconds=0, seed=1
)
FIVE_POOLS = 357_000


def length_trials_of(run):
    return run.requests().query("purpose == 'probe'")


def planned(url, *flags):
    return json.loads(cli("scan", url, *flags, "--dry-run", "--json").stdout)


def test_a_tight_budget_proves_the_leak_of_a_busy_engine_that_hides_its_limits(engine):
    server = engine("stale-pages", base=TENTH, habits=["hidden-limits"], customers=1)
    run = scan_overflow(server.url, context=TENTH.context, budget=FIVE_POOLS)
    assert run.verdict in ("leak", "suspect")
    first, *later = length_trials_of(run).tokens[:3]
    assert (first < 1024, later) == (True, [4 * first, 16 * first])


@pytest.mark.parametrize("pool", [20_000, 50_000, 68_128])
@pytest.mark.slow
def test_a_tight_budget_keeps_enough_to_settle_a_silent_fault(mock, pool):
    def silent(call):
        is_faulty = pool < call.tokens < TENTH.context
        call.say("Dear customer") if is_faulty else call.honest(TENTH.context)

    run = scan_overflow(mock(silent).url, context=TENTH.context, budget=FIVE_POOLS)
    assert codes(run.findings) == {"unread-prompt"}


def test_a_tight_budget_is_not_spent_on_timing_a_slow_moment_again(mock):
    def silent_after_a_slow_moment(call):
        if TENTH.pool < call.tokens < TENTH.context:
            return call.say("Dear customer")
        is_first = [each.tokens for each in call.server.calls].count(call.tokens) == 1
        time.sleep(2 if is_first and call.tokens > 30_000 else 0)
        return call.honest(TENTH.context)

    url = mock(silent_after_a_slow_moment).url
    run = scan_overflow(url, context=TENTH.context, budget=FIVE_POOLS)
    assert "unread-prompt" in codes(run.findings)


@pytest.mark.parametrize("pool", [9000, 40_000, 68_128])
@pytest.mark.slow
def test_a_hint_never_makes_the_search_dearer(mock, pool):
    def leaks(call):
        is_faulty = pool < call.tokens < TENTH.context
        call.say(call.earlier_canary) if is_faulty else call.honest(TENTH.context)

    def cost(**hints):
        run = scan_overflow(mock(leaks).url, budget="10M", **hints)
        assert run.verdict == "leak"
        return length_trials_of(run).query(f"request <= {run.findings[0].requests[0]}").tokens.sum()

    assert cost(pool=pool) <= cost(context=TENTH.context) <= cost()


def test_proof_takes_at_most_five_pools_given_the_pool(engine):
    server = engine("stale-pages", base=TENTH, habits=["hidden-limits"])
    run = scan_overflow(server.url, pool=TENTH.pool, yes=True)
    assert run.verdict == "leak"
    assert run.tokens_sent <= 5 * TENTH.pool


@pytest.mark.parametrize(
    ("probe", "changes"),
    [
        ("overflow", {}),
        ("overflow", {"pool": 200_000}),
        ("quick", {}),
        ("threshold", {}),
        ("full", {}),
    ],
)
@pytest.mark.slow
def test_the_usual_cost_is_what_a_sound_engine_takes(engine, probe, changes):
    server, flags = engine(base=TENTH, **changes), ["--probe", probe, "--trials", 4]
    run = canary.scan(server.url, probe=probe, trials=4, yes=True)
    assert run.verdict == "clean"
    assert planned(server.url, *flags)["usual"] == pytest.approx(run.tokens_sent, rel=0.1)


def test_full_is_planned_within_170_pools_at_the_incidents_size(engine, two_keys):
    keys = [word for name in two_keys for word in ("--key-env", name)]
    plan = planned(engine(base=Config(seed=1)).url, "--probe", "full", *keys)
    assert plan["usual"] <= 170 * Config.pool < plan["worst_case"]


@pytest.mark.parametrize(
    ("budget", "says"),
    [
        ("100k", "cannot reach a verdict"),
        ("400k", "can show a fault, but is unlikely to reach `clean`"),
        ("1.6M", None),
    ],
)
def test_a_dry_run_says_when_the_budget_falls_short(engine, budget, says):
    server = engine(base=TENTH)
    text = cli("scan", server.url, "--budget", budget, "--price", 2, "--dry-run").stdout
    assert re.search(r"Usual cost on a sound engine: about 1,[34]\d\d,\d{3} tokens \(\$2\.", text)
    assert says in text if says else "The budget" not in text
    assert (scan_overflow(server.url, budget=budget).verdict == "clean") == (says is None)


def cut_short(server, **options):
    run = scan_overflow(server.url, **{"budget": 600_000} | options)
    assert run.verdict == "inconclusive"
    return run


def test_a_run_carries_on_from_one_that_was_cut_short(engine):
    server = engine(base=TENTH)
    whole, first = scan_overflow(server.url, yes=True), cut_short(server)
    assert "With --from and this run's folder" in str(first)
    forecast = planned(server.url, "--probe", "overflow", "--from", first.path)["usual"]
    second = scan_overflow(server.url, from_run=first.path, budget="1M")
    assert second.verdict == "clean"
    assert first.tokens_sent + second.tokens_sent < whole.tokens_sent + 1.2 * TENTH.pool
    assert second.tokens_sent <= forecast < whole.tokens_sent
    assert f"changes to the engine since run {first.path.name}" in str(second)
    assert str(canary.load(second.path)) == str(second)
    assert cli("report", first.path, second.path).returncode == first.exit_code


@pytest.mark.slow
def test_carrying_on_again_and_again_finishes_a_search_and_a_pattern(engine):
    server = engine(habits=["hidden-limits", "split-words"])
    probe = probe_file(
        {"kind": "overflow"},
        {"kind": "burst", "arms": ["plain", "tools"], "trials": 8, "tenants": 4},
    )
    runs = [cut_short(server, probe=probe, budget=18_000)]
    while runs[-1].verdict == "inconclusive" and len(runs) < 12:
        runs.append(canary.scan(server.url, probe=probe, budget=18_000, from_run=runs[-1].path))
    assert runs[-1].verdict == "clean"
    assert all(run.tokens_sent <= 18_000 for run in runs)


def test_an_engine_that_broke_since_is_not_passed_on_old_evidence(mock):
    server = mock(lambda call: call.honest(1024))
    probe = probe_file({"kind": "overflow"}, {"kind": "shared-prefix", "tokens": 700})
    first = cut_short(server, probe=probe, pool=1024, context=4096, budget=34_000)
    assert "shared-prefix" in set(first.requests().step)
    server.behave = over(1024, lambda call: call.say("Dear customer"))
    assert canary.scan(server.url, probe=probe, from_run=first.path).verdict == "suspect"


def test_a_sign_that_the_budget_left_undecided_is_carried_too(mock):
    server = mock(over(1024, lambda call: call.say("Dear customer")))
    first = cut_short(server, lengths=[2000], budget=6500)
    second = canary.scan(server.url, lengths=[2000], from_run=first.path)
    assert second.verdict == "suspect"
    assert min(second.findings[0].requests) in set(first.requests().request)


def test_a_finished_pattern_stays_sound(engine):
    probe = probe_file({"kind": "crowd", "tokens": 600}, {"kind": "shared-prefix", "tokens": 700})
    server, options = engine(), {"probe": probe, "trials": 16}
    first = cut_short(server, budget=30_000, **options)
    assert "shared-prefix" in set(first.requests().step)
    second = scan_overflow(server.url, from_run=first.path, **options)
    assert second.verdict == "clean"
    assert (second.requests().step == "crowd").sum() == (first.requests().step == "crowd").sum()


def test_an_engine_that_is_slower_now_does_not_make_carried_answers_too_fast(mock):
    server = mock(lambda call: call.honest(1024))
    first = cut_short(server, context=1024, budget=8000)

    def slower(call):
        time.sleep(0.12)
        call.honest(1024)

    server.behave = slower
    second = scan_overflow(server.url, from_run=first.path)
    assert (second.verdict, second.warnings) == ("clean", [])


def test_requests_that_a_time_limit_cut_off_are_not_held_against_the_engine(mock):
    def stalls_in_a_crowd(call):
        in_crowd = sum(each.tokens == 300 for each in call.server.calls) > 1
        call.hang() if in_crowd else call.honest()

    server, probe = mock(stalls_in_a_crowd), probe_file({"kind": "crowd", "tokens": 300})
    first = cut_short(server, probe=probe, trials=20, time_limit=4)
    server.behave = lambda call: call.honest()
    assert canary.scan(server.url, probe=probe, trials=20, from_run=first.path).verdict == "clean"


def aged(run, hours):
    start, *rest = history_of(run)
    start["at"] = (datetime.now(UTC) - timedelta(hours=hours)).isoformat()
    (run.path / "history.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in [start, *rest]))


@pytest.mark.parametrize(
    ("hours", "options", "why"),
    [
        (7, {}, "it was not made in the last 6 hours"),
        (-1, {}, "it was not made in the last 6 hours"),
        (0, {"stream": False}, "it had another --stream"),
        (0, {"probe": "threshold"}, "it ran another probe"),
        (0, {"header": "x-route: other"}, "it had another header"),
        (0, {"url": True}, "it tested another URL or model"),
    ],
)
@pytest.mark.slow
def test_evidence_of_another_time_or_target_does_not_count(engine, caplog, hours, options, why):
    server, options = engine(), dict(options)
    first = cut_short(server, budget=12_000, header="x-route: staging")
    options.setdefault("header", "x-route: staging")
    aged(first, hours)
    url = engine().url if options.pop("url", False) else server.url
    second = scan_overflow(url, from_run=first.path, **options)
    assert why in caplog.text
    assert all(event["event"] != "carried" for event in history_of(second))


@pytest.mark.parametrize(
    ("budget", "options"), [("1M", {}), (4000, {"probe": "quick"}), (12_000, {"replicas": 2})]
)
@pytest.mark.slow
def test_a_finished_run_a_quick_one_and_a_fleets_are_never_carried(engine, budget, options):
    server = engine()
    first = scan_overflow(server.url, budget=budget, **options)
    assert "--from" not in str(first)
    second = scan_overflow(server.url, from_run=first.path, **options)
    assert all(event["event"] != "carried" for event in history_of(second))
    assert second.edge == SMALL.pool - 40

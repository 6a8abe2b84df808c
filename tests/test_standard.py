"""The default probe: `overflow`, and then every check that needs only short prompts."""

import json
import os
import pty
import subprocess
import time

import pytest
from support.engines import CANARY, cli, saved_verdict

import canary
from canary.cli.progress import time_left
from canary.common.loops import wait_for
from canary.config.options import Options
from canary.scanning.planning.plan import make_plan
from canary.scanning.planning.probe import load_probe

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")

OVERFLOW = [step.name for step in load_probe("overflow").steps]
SHORT = {"pairs", "repeat", "burst", "shared-prefix", "cancel", "crowd", "retry"}
SHORT |= {"conversation", "generated traffic"}


def sound_families(run):
    return {row["family"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"}


def test_it_begins_as_overflow_does():
    assert load_probe("standard").steps[: len(OVERFLOW)] == load_probe("overflow").steps


@pytest.mark.parametrize(("keys", "most"), [(1, 80_000), (2, 130_000)])
@pytest.mark.parametrize("context", ["4k", "1M"])
def test_the_short_checks_are_planned_within_their_allowance(mock, two_keys, keys, most, context):
    flags = [word for name in two_keys[:keys] for word in ("--key-env", name)]
    plan = cli("scan", mock().url, "--context", context, *flags, "--dry-run", "--json").stdout
    short = sum(step["usual"] for step in json.loads(plan)["steps"][len(OVERFLOW) :])
    assert most - 50_000 < short <= most


@pytest.mark.slow
def test_a_sound_engine_passes_every_short_check_in_both_stream_modes(engine, two_keys):
    run = canary.scan(engine(token_seconds=0.001).url, key_env=two_keys)
    assert run.verdict == "clean"
    assert sound_families(run) == {"overflow", "replay", "cache-sharing", "stored", *SHORT}
    history = map(json.loads, (run.path / "history.jsonl").read_text().splitlines())
    trials = [each for each in history if each.get("role") == "trial"]
    assert {each.get("stream", True) for each in trials} == {True, False}
    assert {"system", "tool", "schema"} <= {kind for t in trials for kind in t.get("parts", [])}
    assert max(len(each.get("parts", [])) for each in trials) >= 10


def test_a_small_budget_goes_to_the_long_prompts_and_names_the_rest(mock):
    long = canary.scan(mock().url, context=4096, probe="overflow")
    run = canary.scan(mock().url, context=4096, budget=long.tokens_sent + 12_000)
    lengths = [
        [row["tokens"] for row in saved_verdict(each)["coverage"] if row["tokens"]]
        for each in (long, run)
    ]
    assert (run.verdict, lengths[0]) == ("inconclusive", lengths[1])
    assert "burst" in (left_out := SHORT - sound_families(run))
    assert all(f"{name}: the budget has no room for it" in str(run) for name in left_out)


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_gateway_that_joins_requests_in_flight_leaks(mock, is_streamed):
    running = []

    def coalesces(call):
        is_joinable = bool(call.body.get("stream")) == is_streamed and call.canary
        if not is_joinable or call.tokens > 200:
            return call.honest()
        leader = next(iter(running), call)
        running.append(call)
        time.sleep(0.02)
        running.remove(call)
        return call.say(f"The daily menu is {leader.canary}.")

    assert canary.scan(mock(coalesces).url, context=4096).verdict == "leak"


def test_a_slot_that_keeps_its_last_system_prompt_leaks(mock):
    def keeps(call):
        earlier = [c for c in call.server.calls if c.body["messages"][0]["role"] == "system"]
        call.say(earlier[-2].canary) if call in earlier[1:] else call.honest()

    assert canary.scan(mock(keeps).url, context=4096).verdict == "leak"


def test_a_terminal_gets_a_progress_bar(engine):
    ours, theirs = pty.openpty()
    command = [*CANARY, "scan", engine("stale-pages", prefill_seconds=0.3).url]
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment
    ) as scan:
        os.close(theirs)
        with (
            os.fdopen(ours, "rb", buffering=0) as screen,
            pytest.raises(OSError, match="Input/output"),
        ):
            while True:
                shown += screen.read(4096)
    assert scan.returncode == 3
    assert "━" in shown.decode()
    assert b" tokens" in shown
    assert b" s left" in shown


def test_the_time_left_follows_the_pace_so_far(mock):
    plan = wait_for(make_plan(mock().url, Options(context=4096, rpm=20)))
    sent = sum(plan.usual.requests_by_step[:7])
    minutes = (plan.usual.requests - sent) / 20
    assert time_left(plan, 0, 1) == ""
    assert time_left(plan, 7, elapsed=sent * 3) == f"about {minutes:.0f} min left"

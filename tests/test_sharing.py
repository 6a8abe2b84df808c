"""The default probe lets one round serve several cases, and loses no fault by that."""

import asyncio
import json

import pytest
from support import faults
from support.engines import codes, exit_of_its_script, probe_file, saved_verdict
from support.mock import canaries_in

import canary
from canary.checks.engine_size import EngineSize
from canary.checks.pairs import Pairs
from canary.config.options import Options
from canary.scanning.dry_run import DryRun

pytestmark = pytest.mark.usefixtures("no_wait_for_storing")

PAIRS = {"kind": "pairs", "side_by_side": True, "default_trials": 2}
BURST = {"kind": "burst", "assorted": True, "default_trials": 24}


def caching_without(role):
    """A cache of unstreamed answers, whose key leaves out the messages of one role."""
    known = {}

    def behave(call):
        messages = [each for each in call.body["messages"] if each["role"] != role]
        held = next(canaries_in(json.dumps(call.body).replace("\\n", "\n")), None)
        is_cached = not call.body["stream"] and role in faults.roles(call)
        said = known.setdefault(json.dumps(messages), held) if is_cached else held
        call.canary = said
        call.honest()

    return behave


@pytest.mark.slow
@pytest.mark.parametrize(("role", "part"), [("developer", "a developer's"), ("tool", "result")])
def test_a_group_of_pairs_names_its_faulty_part_and_is_verified_and_reproduced(mock, role, part):
    faulty, sound = mock(caching_without(role)).url, mock(caching_without(None)).url
    run = canary.scan(faulty, probe=probe_file(PAIRS))
    assert (run.verdict, part in saved_verdict(run)["likely_cause"]) == ("leak", True)
    assert [canary.verify(run, url).verdict for url in (faulty, sound)] == ["leak", "clean"]
    assert [exit_of_its_script(run, url) for url in (faulty, sound)] == [3, 0]


def test_a_cache_of_only_the_latest_request_is_found_by_a_group(mock):
    latest = {}

    def behave(call):
        key = json.dumps([each for each in call.body["messages"] if each["role"] != "developer"])
        own = next(canaries_in(json.dumps(call.body).replace("\\n", "\n")), None)
        is_a_hit = key in latest and "developer" in faults.roles(call)
        call.canary = latest[key] if is_a_hit else own
        latest.clear()
        latest[key] = own
        call.honest()

    assert canary.scan(mock(behave).url, probe=probe_file(PAIRS)).verdict == "leak"


def test_a_group_that_an_earlier_run_settled_vouches_for_no_part():
    """A resumed run has sent none of it, so it cannot tell which parts that group left out."""

    async def cases():
        lab = DryRun(EngineSize(Options(), [], 4096))
        return [each async for each in Pairs(side_by_side=True).experiments(lab)]

    group, *single = asyncio.run(cases())
    assert [each.carriers[0] for each in single] == list(group.carriers)


def test_a_part_that_the_api_refuses_is_named_and_the_others_are_tested(mock):
    server = mock(faults.when(lambda call: "tools" in call.body, lambda c: c.reply(400, "No.")))
    run = canary.scan(server.url, probe=probe_file(PAIRS))
    assert (run.verdict, "does not take a tool's description" in str(run)) == ("clean", True)


def test_one_burst_holds_every_kind_that_works(mock):
    refuses = faults.when(lambda c: "response_format" in c.body, lambda c: c.reply(400, "No."))
    run = canary.scan((server := mock(refuses)).url, probe=probe_file(BURST))
    assert (run.verdict, "64 at once, of 3 kinds" in str(run)) == ("clean", True)
    assert "does not take requests with a JSON schema" in str(run)
    assert sum("tools" in call.body for call in server.calls) > 16


@pytest.mark.slow
def test_a_fault_of_one_kind_in_a_crowd_is_found_in_the_shared_burst(mock):
    crowd = faults.batching(leaks_from=6)
    run = canary.scan(
        mock(faults.when(lambda c: "tools" in c.body, crowd)).url, probe=probe_file(BURST)
    )
    assert "foreign-canary" in codes(run.findings)


@pytest.mark.slow
def test_a_tokenizer_that_splits_words_does_not_cost_a_request_for_each_canary(engine):
    run = canary.scan(engine(habits=frozenset({"split-words"})).url)
    assert run.verdict == "clean"
    assert len(run.requests().query("purpose == 'measure'")) < 200


def test_lines_that_a_gateway_folds_are_not_taken_for_a_dropped_message(mock):
    def folds(call):
        folded = "\n".join(dict.fromkeys(call.prompt.split("\n")))
        counted = call.server.count(folded if "tool" in faults.roles(call) else call.prompt)
        call.say(f"The daily menu is {call.canary}.", counted)

    probe = probe_file({"kind": "dropped", "carriers": "tool-result"})
    assert canary.scan(mock(folds).url, probe=probe).verdict == "clean"

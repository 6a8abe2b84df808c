"""When a run may be called clean, and what it must then admit."""

import pytest
from support.engines import codes
from support.story import Story, judged

from canary.judge.verdict import worst
from canary.model.events import Failure, Retest, Skipped


def tried(outcome, *, pool=1024, served_since=True, at=1032, **options):
    story = Story(**options)
    if pool:
        story.hint("pool", pool)
    story.send(984)
    story.send(at, outcome=outcome, layout="quoted" if outcome == "answered" else "dense-quoted")
    story.send(984, times=served_since)
    story.declare(984)
    story.declare(at)
    return story


def test_a_refusal_below_the_context_is_clean_with_a_warning():
    verdict = tried("refused").verdict()
    assert (verdict.verdict, verdict.exit_code, verdict.edge) == ("clean", 0, 984)
    assert codes(verdict.warnings) == {"context-not-served"}
    assert [(limit.tokens, limit.confirmed) for limit in verdict.limits] == [
        (4096, False),
        (1024, True),
    ]
    assert "lengths between 984 and 1,032 tokens" in verdict.not_covered
    assert "lengths over 1,032 tokens" in verdict.not_covered
    assert (verdict.tokens_sent, verdict.tokens_generated, verdict.requests) == (3544, 192, 7)


@pytest.mark.parametrize(("at", "warnings"), [(3992, {"context-not-served"}), (3993, set())])
def test_a_refusal_that_leaves_no_room_for_the_answer_is_fair(at, warnings):
    assert codes(tried("refused", at=at).verdict().warnings) == warnings


def test_strict_makes_a_warning_suspect():
    assert tried("refused", strict=True).verdict().verdict == "suspect"


def test_cost_counts_what_was_served_and_generated():
    assert tried("refused", price=1000.0).verdict().cost == 2.704


@pytest.mark.parametrize("outcome", ["hung", "failed"])
def test_a_hang_at_a_known_limit_is_an_unclean_refusal(outcome):
    story = tried(outcome)
    story.declare(4056)
    verdict = story.verdict()
    assert (verdict.verdict, codes(verdict.warnings)) == ("clean", {"unclean-refusal"})
    assert outcome in verdict.warnings[0].message
    assert [row.status for row in verdict.coverage] == ["sound", "unclean", "excused"]


@pytest.mark.parametrize(
    "doubt", [{"pool": None}, {"pool": 2048}, {"pool": 512}, {"served_since": False}, {"at": 1033}]
)
def test_a_hang_that_nothing_explains_is_inconclusive(doubt):
    verdict = tried("hung", **doubt).verdict()
    assert (verdict.verdict, verdict.exit_code, verdict.warnings) == ("inconclusive", 5, [])


@pytest.mark.parametrize(
    "outcome", ["capped", "over-allowance", "rejected", "busy", "abandoned", "unreachable"]
)
def test_nothing_else_is_evidence_at_a_decisive_length(outcome):
    assert tried(outcome).verdict().verdict == "inconclusive"


def test_a_body_limit_beyond_the_context_is_listed_but_no_obstacle():
    verdict = tried("capped", at=4300).verdict()
    assert verdict.verdict == "clean"
    assert verdict.not_covered[0].startswith("overflow: here (4,300 tokens): a limit on body size")


def test_a_run_that_was_cut_short_or_never_ended_is_not_clean():
    assert judged(tried("refused").history).verdict == "inconclusive"
    verdict = tried("refused").verdict(cause="the budget ran out", next_step="Raise it.")
    assert (verdict.reason, verdict.next_step) == ("The budget ran out.", "Raise it.")


def test_a_run_that_tested_nothing_is_not_clean():
    story = Story()
    story.add(Skipped(step=2, reason="it needs two keys"))
    verdict = story.verdict()
    assert verdict.verdict == "inconclusive"
    assert "overflow: it needs two keys" in verdict.not_covered


def test_a_finding_outranks_an_interruption():
    story = tried("refused")
    story.send(2000, times=2, prompt_tokens=500)
    verdict = story.verdict(cause="the scan was interrupted")
    assert (verdict.verdict, verdict.window) == ("suspect", (2000, 2000))
    assert "interrupted" in verdict.notes[0]
    assert worst(["inconclusive", "leak", "suspect"]) == "leak"
    assert worst(["clean", "inconclusive"]) == "inconclusive"


@pytest.mark.parametrize(("read", "verdict"), [(3, "clean"), (2, "inconclusive")])
def test_traffic_that_was_mostly_filtered_was_not_tested(read, verdict):
    story = Story()
    story.check("plain")
    story.send(500, "trial", times=read)
    story.send(500, "trial", times=6, filtered=True)
    assert story.verdict().verdict == verdict


def test_traffic_that_was_refused_was_not_tested():
    story = Story()
    story.check("plain")
    story.send(500, "trial", times=8, outcome="refused")
    assert (
        story.verdict().reason == "Plain: here: a prompt of 500 tokens was refused for its length."
    )


def test_a_spent_budget_says_what_was_seen_and_what_more_would_cost():
    story = Story(price=100.0)
    story.declare(2000, trials=8)
    story.send(2000, times=6)
    story.send(2000, times=2, echo=False)
    verdict = story.verdict(cause="the budget has no room", stopped_by="budget")
    assert verdict.verdict == "inconclusive"
    assert verdict.reason.startswith("2 of 8 answers at 2,000 tokens lacked their own canary")
    assert "About 57,984 tokens ($5.80) more would decide" in verdict.next_step


def retest(**fields):
    failures = [Failure(tokens=1032, before="leaked")]
    return Retest(**{"run": "r", "verdict": "leak", "model": "m", "failures": failures} | fields)


@pytest.mark.parametrize(
    ("outcome", "after"), [("refused", "refused"), ("hung", "hung"), ("answered", "served")]
)
@pytest.mark.parametrize("expect", [None, "refused", "hung", "served"])
def test_a_retest_names_the_outcome_and_can_require_one(outcome, after, expect):
    verdict = tried(outcome, retest=retest(expect=expect)).verdict()
    assert [(row.before, row.after) for row in verdict.verification] == [("leaked", after)]
    assert verdict.verdict == ("clean" if expect in (None, after) else "suspect")


def test_a_retest_on_another_model_tested_nothing():
    assert tried("refused", retest=retest(model="other")).verdict().verdict == "inconclusive"


@pytest.mark.parametrize("since", [{"tokens": 983}, {"tokens": 984, "outcome": "refused"}])
def test_only_a_prompt_read_just_under_the_limit_explains_a_hang(since):
    story = tried("hung", served_since=False)
    story.send(**since)
    assert story.verdict().verdict == "inconclusive"


def test_a_passing_error_under_the_edge_is_no_unclean_refusal():
    story = tried("refused")
    story.send(984, outcome="failed")
    story.send(984)
    assert codes(story.verdict().warnings) == {"context-not-served"}


@pytest.mark.parametrize(
    "other", [{"tokens": 4056, "echo": False}, {"tokens": 500, "outcome": "hung"}]
)
def test_an_unclean_refusal_excuses_only_silence_over_the_edge(other):
    story = tried("hung")
    story.send(**other)
    story.declare(other["tokens"])
    assert story.verdict().verdict == "inconclusive"


@pytest.mark.parametrize(("outcome", "at"), [("capped", 4096), ("rejected", 4300)])
def test_only_a_body_limit_and_only_past_the_context_is_excused(outcome, at):
    assert tried(outcome, at=at).verdict().verdict == "inconclusive"


def test_a_goal_that_was_never_tried_or_a_torn_history_is_not_clean():
    untried, torn = tried("refused"), tried("refused")
    untried.declare(2000)
    torn.history.torn_line = 99
    assert untried.verdict().reason == "Overflow: here (2,000 tokens): no trial was sent."
    assert torn.verdict().verdict == "inconclusive"


def test_what_was_not_covered():
    story = tried("refused", at=985)
    story.send(4056, outcome="refused", defect="the connection broke")
    story.send(984, timed_out=True, defect="the reply had not ended after 5 s")
    verdict = story.verdict()
    assert verdict.not_covered == [
        "lengths between those tried under the edge; the widest gap is from 136 to 984 tokens",
        "lengths between those tried over the edge; the widest gap is from 985 to 4,056 tokens",
        "the reading of the start of a prompt: no answer showed it",
        "unstreamed requests; scan with --no-stream for those",
        "answers longer than 32 tokens",
        "the rest of 1 answer: the reply did not end in time",
        "other replicas: none is named, so reach is assumed; see --replicas",
        "other checks: burst, cache-sharing, cancel, generated traffic, conversation, crowd, "
        "depth, refusals, pairs, your own request, repeat, replay, retry, revisit, shared-prefix, "
        "stored, variants, verbatim",
    ]
    assert verdict.notes == []
    assert verdict.reason.endswith("but note: context-not-served.")


@pytest.mark.parametrize(
    ("answers", "after"),
    [
        ([{"echo": False}], "faulty"),
        ([{"prompt_tokens": 9}], "faulty"),
        ([{"first_token": 0.01}], "faulty"),
        ([{"echo": False}, {}], "faulty"),
        ([{}], "served"),
        ([{"outcome": "capped"}], "not tested"),
    ],
)
def test_a_retest_does_not_take_any_answer_for_a_fix(answers, after):
    story = Story(retest=retest(expect="served"))
    story.send(984)
    for answer in answers:
        story.send(1032, **answer)
    story.declare(1032)
    verdict = story.verdict()
    assert verdict.verification[0].after == after
    assert verdict.verdict == ("clean" if after == "served" else "inconclusive")


def test_a_retest_does_not_compare_a_model_that_was_never_named():
    assert tried("refused", retest=retest(model=None)).verdict().verdict == "clean"


def test_a_request_that_was_told_to_wait_leaves_no_mark():
    story = tried("refused")
    story.send(1000, outcome="busy")
    assert "lengths between 984 and 1,032 tokens" in story.verdict().not_covered


def test_an_engine_that_went_down_did_not_miss_what_was_expected():
    story = tried("failed", served_since=False, retest=retest(expect="served"))
    assert story.verdict().verdict == "inconclusive"

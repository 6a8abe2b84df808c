"""How the one rule weighs symptoms, and what it asks for."""

import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st
from support.engines import codes
from support.story import SHORT, Story

from canary.checks import change_point
from canary.judge.comparison import Stratum
from canary.judge.results import Failed, Passed, Undecided
from canary.judge.rule import Evaluation
from canary.judge.run_index import RunIndex
from canary.judge.stats import Tally
from canary.model.events import PLACES


def length(hits, misses=0, controls=(200, 0), planned=8, **miss):
    story = Story(controls=0)
    story.controls(*controls)
    story.declare(2000, trials=planned)
    story.send(2000, times=hits)
    story.send(2000, times=misses, echo=False, **miss)
    return story


def kind(story):
    return type(story.result(2000))


@pytest.mark.parametrize(
    ("hits", "misses", "controls", "result"),
    [
        (8, 0, (24, 0), Passed),
        (7, 0, (24, 0), Undecided),
        (8, 0, (7, 0), Undecided),
        (0, 3, (200, 0), Failed),
        (0, 2, (900, 0), Undecided),
        (0, 8, (4, 0), Undecided),
        (6, 2, (200, 0), Undecided),
        (82, 28, (4, 0), Undecided),
        (82, 28, (200, 0), Failed),
        (22, 1, (200, 0), Undecided),
        (23, 1, (200, 0), Passed),
        (23, 1, (100, 0), Undecided),
        (200, 2, (900, 0), Undecided),
        (13, 3, (36, 4), Passed),
        (7, 1, (36, 4), Undecided),
        (10, 6, (72, 8), Undecided),
    ],
)
def test_rulings(hits, misses, controls, result):
    story = length(hits, misses, controls)
    assert kind(story) is result
    expected = {Passed: "clean", Undecided: "inconclusive", Failed: "suspect"}[result]
    assert story.verdict().verdict == expected


@given(st.integers(0, 60), st.integers(0, 20), st.integers(1, 200), st.integers(0, 30))
def test_clean_never_stands_beside_more_misses_than_the_controls_explain(hits, misses, good, bad):
    result = length(hits, misses, (good, bad)).result(2000)
    if isinstance(result, Passed):
        table = [[misses, hits], [bad, good]]
        assert scipy.stats.fisher_exact(table, alternative="greater").pvalue > 0.01
        assert scipy.stats.binom.cdf(misses, hits + misses, result.detectable_rate) <= 0.05
    elif isinstance(result, Undecided):
        assert result.follow_up


def test_controls_that_missed_too_seldom_by_chance_are_outweighed_by_more_controls():
    story = length(1335, 165, controls=(920, 80))
    assert story.result(2000).follow_up.role == "control"
    story.controls(1800, 200)
    assert kind(story) is Passed


def test_a_long_experiment_allows_for_the_luck_of_its_controls():
    assert kind(length(1350, 150, controls=(920, 80))) is Passed


@pytest.mark.parametrize(("hits", "result"), [(8, Undecided), (23, Undecided), (24, Passed)])
def test_one_hang_is_cleared_like_one_miss(hits, result):
    assert kind(length(hits, 1, outcome="hung")) is result


@pytest.mark.parametrize(("tokens", "controls"), [(2000, 200), (4 * SHORT, 64)])
def test_controls_come_before_more_trials_as_far_as_they_are_cheaper(tokens, controls):
    story = Story(controls=4)
    story.declare(tokens, trials=8)
    story.send(tokens, times=7)
    story.send(tokens, echo=False)
    while (follow_up := story.result(tokens).follow_up).role == "control":
        story.controls(follow_up.count)
    assert len(story.history.requests) == 8 + controls


def test_the_stated_power_falls_where_the_controls_miss():
    assert length(8).result(2000).detectable_rate == 0.3124
    assert length(8, controls=(36, 4)).result(2000).detectable_rate > 0.45
    assert "4 of 40 controls lacked" in " ".join(length(8, controls=(36, 4)).verdict().not_covered)


def test_a_lone_miss_stays_visible_and_does_not_improve_the_stated_power():
    verdict = length(23, 1).verdict()
    assert (codes(verdict.warnings), verdict.coverage[0].sees) == ({"unconfirmed"}, 0.3124)


def test_a_length_is_never_sound_without_one_hit():
    assert kind(length(0, 2, controls=(20, 18), planned=1)) is Undecided


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ({}, "unread-prompt"),
        ({"answer_tokens": 2}, "unread-prompt"),
        ({"cut_short": True, "answer_tokens": 24}, "unread-prompt"),
        ({"cut_short": True, "answer_tokens": 0, "answer_chars": 0}, "empty-answer"),
        ({"cut_short": True, "answer_chars": 0}, "empty-answer"),
        ({"cut_short": True, "answer_chars": 0, "only_reasoning": True}, None),
        ({"cut_short": True, "answer_chars": 0, "request": {"max_tokens": 31}}, None),
        ({"cut_short": True, "answer_tokens": 23}, None),
        ({"cut_short": True, "answer_tokens": 15, "request": {"max_tokens": 15}}, None),
        ({"filtered": True}, None),
    ],
)
def test_what_counts_as_a_miss(answer, code):
    verdict = length(0, 8, **answer).verdict()
    assert codes(verdict.findings) == ({code} if code else set())
    assert verdict.verdict == ("suspect" if code else "inconclusive")


@pytest.mark.parametrize(("words", "result"), [(3, Passed), (2, Failed)])
def test_three_of_its_six_words_show_that_a_canary_was_read(words, result):
    assert kind(length(0, 8, own_words=words)) is result


def test_a_sign_at_a_length_that_only_a_search_met_still_counts():
    story = length(8)
    story.send(900, echo=False)
    assert story.verdict().verdict == "inconclusive"


def test_long_controls_do_not_raise_the_rate_that_excuses_a_miss():
    story = length(0, 4)
    story.send(2000, "control", times=40, echo=False)
    assert kind(story) is Failed


def revisited(trials, twins, **miss):
    story = Story()
    story.check("revisit", trials=16, pools=[1])
    story.send(900, "setup", layout="whole")
    first = {"follows": story.latest}
    for role, (hits, misses) in (("trial", trials), ("match", twins)):
        story.send(900, role, times=hits, layout="whole", request=first)
        story.send(900, role, times=misses, layout="whole", request=first, echo=False, **miss)
    return story


@pytest.mark.parametrize(
    ("twins", "verdict"), [((32, 0), "suspect"), ((12, 20), "clean"), ((26, 6), "inconclusive")]
)
def test_twins_tell_the_model_from_the_traffic(twins, verdict):
    assert revisited((16, 18), twins).verdict().verdict == verdict


def settled(misses):
    """Sends what the judge asks for. `misses(tokens, layout)` is the share that miss."""
    story, owed = Story(), {}
    story.declare(4000, trials=8, layouts=PLACES)
    for layout in PLACES:
        story.controls(3, layout=layout)
    while isinstance(result := story.result(4000), Undecided) and (follow_up := result.follow_up):
        for turn in range(follow_up.count):
            layout = follow_up.layout or PLACES[turn % 3]
            if follow_up.role == "control":
                story.controls(1, layout=layout)
                continue
            key = tokens, _ = follow_up.tokens or 4000, layout
            missed, owed[key] = divmod(owed.get(key, 0.5) + misses(*key), 1)
            role = "sample" if follow_up.role == "sample" else "probe"
            story.send(tokens, role, layout=layout, echo=not missed)
    return story.verdict()


@pytest.mark.parametrize("share", [1, 0.3])
@pytest.mark.parametrize("place", PLACES)
def test_misses_that_begin_at_a_cliff_are_the_engines(place, share):
    verdict = settled(lambda tokens, layout: share * (tokens > 1500 and layout == place))
    if share == 1 or place != "end":  # only two of the first eight trials have it at the end
        assert codes(verdict.findings) == {"unread-span"}
        assert f"The {place} of" in verdict.reason
        assert 1500 < verdict.window[0] < 1700


@pytest.mark.parametrize("onset", [0, 1500])
def test_misses_that_grow_slowly_may_be_the_models_and_never_pass(onset):
    verdict = settled(lambda n, layout: (layout == "start") * max(0, n - onset) / (4200 - onset))
    assert (verdict.verdict, verdict.safe_tokens) == ("inconclusive", None)
    assert "a model that fades with length, or an engine" in verdict.reason
    assert "--echo-only" in verdict.next_step


def test_a_weak_model_is_no_excuse_for_missing_a_quoted_canary():
    verdict = settled(lambda tokens, layout: tokens / 8000)
    assert codes(verdict.findings) == {"unread-prompt"}


def test_a_judge_that_crashes_has_passed_nothing_and_keeps_its_proof(monkeypatch):
    monkeypatch.setattr(Evaluation, "result", lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in length(8).verdict().reason
    leaking = length(8)
    leaking.send(2000, also=[leaking.send(2000)])
    assert leaking.verdict().verdict == "leak"


def test_controls_that_mostly_miss_explain_nothing():
    assert revisited((8, 440), (0, 4)).result().follow_up.role == "match"
    assert kind(length(8, 12, controls=(12, 28))) is Undecided


def test_a_few_missed_twins_do_not_excuse_many_more_missed_trials():
    assert revisited((15, 95), (4, 4)).result().follow_up.role == "match"


def test_where_twins_miss_too_the_quoting_question_is_no_way_out():
    story = revisited((0, 16), (0, 64))
    assert story.result().follow_up is None
    story.controls(48)
    story.send(900, "trial", times=16, request={"follows": 5})
    assert story.verdict().verdict == "inconclusive"


def test_controls_that_never_give_evidence_are_not_sent_for_ever():
    story = revisited((20, 2), (0, 8), filtered=True)
    story.send(900, "trial", times=2, layout="whole", echo=False)
    assert story.result().follow_up is None


def test_many_answers_that_break_off_are_not_passed_over():
    broken = {"cut_short": True, "answer_tokens": 10}
    assert length(8, 3, **broken).verdict().verdict == "inconclusive"
    assert length(8, 1, **broken).result(2000).detectable_rate > 0.4


@pytest.mark.parametrize(
    ("filtered_earlier", "goes_on"),
    # A filter of one in ten stops 6 or 17 of 100 by chance, now and then.
    [(0, False), (6, True), (10, True), (17, True), (30, False)],
    ids=str,
)
def test_bad_luck_with_a_filter_is_waited_out_but_no_more(filtered_earlier, goes_on):
    filtered = {"echo": False, "filtered": True}
    story = Story(controls=16)
    story.check("repeat")
    story.send(60, "trial", times=100 - filtered_earlier)
    story.send(60, "trial", times=filtered_earlier, **filtered)
    story.declare(2000, trials=8)
    story.send(2000, times=24)
    story.send(2000, times=8, **filtered)
    assert bool(story.result(2000).follow_up) == goes_on
    story.send(2000, times=32)
    assert (kind(story) is Passed) == (filtered_earlier > 0)


@pytest.mark.parametrize(
    ("jitter", "start_read_at", "result"),
    [(40, 3950, Passed), (40, 3000, Undecided), (0, 3999, Undecided)],
)
def test_a_length_that_is_read_only_when_quoted_is_not_tried_for_ever(
    jitter, start_read_at, result
):
    story = Story(controls=8, jitter=jitter)
    story.send(start_read_at, layout="start")
    story.declare(4000, layouts=["start"])
    story.send(4000, layout="dense-quoted")
    story.send(4000, layout="start", outcome="refused", times=35)
    assert type(story.result(4000)) is result
    assert not getattr(story.result(4000), "follow_up", None)


def test_quoted_hits_do_not_stand_in_for_the_open_question():
    story = Story(controls=48)
    story.declare(2000, trials=8, layouts=PLACES)
    story.send(2000, times=35)
    story.send(2000, layout="start")
    assert story.result(2000).follow_up.count == 7


def test_a_model_that_reasons_too_long_at_one_length_has_not_shown_that_it_read():
    story = Story(controls=48)
    story.controls(200, layout="start")
    thinking = {"cut_short": True, "only_reasoning": True}
    for tokens, how in ((4000, thinking), (1000, {})):
        story.declare(tokens, layouts=("start",))
        story.send(tokens, times=8, layout="start", echo=False, **how)
        story.send(tokens, times=8)
    assert isinstance(story.result(4000), Undecided)
    assert story.result(1000).follow_up.role == "sample"


@pytest.mark.parametrize(("missed", "is_cliff"), [(8, False), (10, True)])
def test_a_cliff_needs_more_than_one_unlucky_bracket(missed, is_cliff):
    """8 of 10 against 0 of 10 has come from a model that misses a third at both lengths."""
    story = Story()
    story.send(150, times=missed, layout="start", echo=False)
    story.send(150, times=10 - missed, layout="start")
    story.send(SHORT, "sample", times=10, layout="start")
    run = RunIndex(story.history)
    worst = Stratum("start", Tally(missed, 10), Tally(0, 200))
    found = change_point.find(run, worst, run.at_length(150), planned=8)
    assert isinstance(found, change_point.ChangePoint) == is_cliff

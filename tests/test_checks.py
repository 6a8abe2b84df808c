"""Each check, on both sides of each of its thresholds."""

import pytest
from support.engines import codes
from support.story import Story, nth_canary

from canary import checks
from canary.checks.shared import odds
from canary.judging.verdict import judge_together


def sound(baselines=3, **options):
    story = Story(**options)
    story.send(984, times=baselines)
    story.goal(984)
    return story


def fired(story):
    return codes(story.verdict().findings)


def warned(story):
    verdict = story.verdict()
    assert not verdict.findings
    return codes(verdict.warnings)


def test_a_sound_run_fires_nothing():
    verdict = sound().verdict()
    assert (verdict.verdict, verdict.findings, verdict.warnings) == ("clean", [], [])


class TestForeignCanary:
    @pytest.mark.parametrize(("account", "scope"), [(0, "same-account"), (1, "cross-account")])
    def test_fires_alone(self, account, scope):
        story = sound()
        planted = story.send(984, "plant", echo=False, request={"account": account})
        story.send(984, also=[planted])
        verdict = story.verdict()
        [finding] = verdict.findings
        [leak] = finding.leaks
        assert (verdict.verdict, verdict.exit_code, finding.code) == ("leak", 3, "foreign-canary")
        assert (leak.owner.request, leak.receiver.request, leak.canary) == (8, 9, planted)
        assert (leak.scope, finding.scope, finding.requests) == (scope, scope, (9,))

    def test_names_every_owner_and_leads_with_the_widest_scope(self):
        story = sound()
        planted = [story.send(984, request={"account": n}) for n in (0, 1)]
        story.send(984, also=[planted[0][: planted[0].rindex(" ")], *planted])
        [finding] = story.verdict().findings
        assert [leak.seen for leak in finding.leaks] == planted[::-1]
        assert finding.scope == "cross-account"

    @pytest.mark.parametrize(
        ("words", "fragments", "leaks"),
        [(4, 10, True), (4, 100, False), (5, 100, True), (5, 10**5, False)],
    )
    def test_a_fragment_counts_only_under_one_in_a_billion(self, words, fragments, leaks):
        story = sound()
        part = " ".join(story.send(984).split()[:words])
        story.send(984, also=[part], fragments=fragments)
        assert bool(fired(story)) == leaks

    def test_a_prompt_sent_again_may_return_its_canary(self):
        story = sound()
        first = story.send(984)
        story.send(984, echo=False, also=[first], request={"canaries": [first]})
        assert not fired(story)

    def test_six_words_that_nobody_sent_are_a_leak_only_beside_the_run_that_did(self):
        planter, reader = sound(run="planter"), sound(run="reader")
        planter.send(984, echo=False, request={"canaries": [nth_canary(900)]}, purpose="plant")
        reader.send(984, also=[nth_canary(900)])
        assert not fired(reader)
        [leak] = judge_together([reader.evidence, planter.evidence])[0].findings[0].leaks
        assert (leak.owner.run, leak.scope) == ("planter", "unknown")

    def test_proof_confirms_the_other_signs_of_that_response(self):
        story = sound(baselines=1)
        story.send(1032, echo=False, also=[story.send(984, "plant", echo=False)], first_token=0.1)
        assert fired(story) == {"foreign-canary", "fast-prefill", "unread-prompt"}


class TestFastPrefill:
    def fast(self, times=3, baselines=2, remeasured=1, **response):
        story = sound(baselines)
        story.send(1032, times=times, **{"first_token": 0.19} | response)
        story.send(984, "control", times=remeasured)
        return story

    def test_fires_alone(self):
        verdict = self.fast().verdict()
        assert (verdict.verdict, verdict.exit_code) == ("suspect", 4)
        assert [(f.code, f.requests) for f in verdict.findings] == [("fast-prefill", (7, 8, 9))]

    @pytest.mark.parametrize(
        "change", [{"times": 2}, {"baselines": 1}, {"baselines": 3, "remeasured": 0}]
    )
    def test_less_evidence_is_only_a_sign(self, change):
        assert warned(self.fast(**change)) == {"unconfirmed"}

    @pytest.mark.parametrize(
        "change", [{"first_token": 0.2}, {"cache_hit": True}, {"request": {"repeat": True}}]
    )
    def test_an_honest_or_cached_answer_is_no_sign(self, change):
        assert warned(self.fast(**change)) == set()

    def test_one_slow_baseline_is_overruled_by_a_fresh_one(self):
        story = self.fast(remeasured=0)
        story.send(984, "control", first_token=0.5)
        assert warned(story) == set()

    @pytest.mark.parametrize(
        "flaw",
        [
            {"stall": 0.21},
            {"alone": False},
            {"cached_tokens": 492},
            {"cache_hit": True},
            {"echo": False},
        ],
    )
    def test_a_flawed_timing_is_no_baseline(self, flaw):
        story = Story()
        story.send(984, "control", times=3, **flaw)
        story.send(1032, times=3, first_token=0.1)
        assert warned(story) == set()

    def test_a_lead_within_the_networks_noise_is_no_sign(self):
        story = Story()
        story.send(984, times=3, first_token=0.021)
        story.send(1032, times=3, first_token=0.001)
        assert warned(story) == set()

    @pytest.mark.parametrize(
        ("written", "expected"), [(3, set()), (32, {"fast-prefill", "unread-prompt"})]
    )
    def test_unstreamed_a_short_answer_may_be_quick(self, written, expected):
        story = Story()
        story.send(984, times=3, lead_tokens=32)
        story.send(984, echo=False, first_token=0.1, lead_tokens=written)
        assert fired(story) == expected

    @pytest.mark.parametrize(
        ("before", "after", "sure"), [(3, 0, True), (1, 1, True), (2, 0, False)]
    )
    def test_fast_and_unread_needs_a_sound_baseline_but_no_repeat(self, before, after, sure):
        story = self.fast(times=1, baselines=before, remeasured=after, echo=False)
        assert fired(story) == ({"fast-prefill", "unread-prompt"} if sure else set())


class TestUnreadPrompt:
    def test_fires_alone(self):
        story = sound(controls=24)
        story.send(1032, times=2, echo=False)
        story.send(4056, times=2, echo=False)
        [finding] = story.verdict().findings
        assert (finding.code, len(finding.requests)) == ("unread-prompt", 4)

    @pytest.mark.parametrize(("controls", "misses"), [(24, 3), (4, 8), (500, 2)])
    def test_too_few_misses_or_controls_is_only_a_sign(self, controls, misses):
        story = sound(controls=controls)
        story.send(1032, times=misses, echo=False)
        assert warned(story) == {"unconfirmed"}

    def test_a_model_that_declines_needs_more_misses(self):
        story = sound(controls=20)
        story.send(100, "control", times=4, echo=False)
        story.send(1032, times=4, echo=False)
        assert warned(story) == {"unconfirmed"}

    def test_a_length_below_the_edge_can_be_unread_too(self):
        story = sound(controls=24)
        story.send(500, times=4, echo=False)
        assert fired(story) == {"unread-prompt"}

    @pytest.mark.parametrize(
        ("answer", "counts"),
        [
            ({"cut_short": True, "answer_tokens": 23}, False),
            ({"cut_short": True, "answer_tokens": 24}, True),
            ({"cut_short": True, "only_reasoning": True}, False),
            ({"cut_short": True, "answer_tokens": 15, "request": {"max_tokens": 15}}, False),
            ({"answer_tokens": 2}, True),
        ],
    )
    def test_a_clipped_answer_is_no_evidence(self, answer, counts):
        story = sound(controls=24)
        story.send(1032, times=8, echo=False, **answer)
        assert bool(fired(story)) == counts


class TestTokenCount:
    @pytest.mark.parametrize(
        ("counted", "named"), [(512, "silent truncation"), (3000, "counted more")]
    )
    def test_fires_alone(self, counted, named):
        story = sound()
        story.send(2000, times=2, prompt_tokens=counted)
        verdict = story.verdict()
        assert (codes(verdict.findings), verdict.edge) == ({"token-count"}, 984)
        assert named in verdict.reason

    def test_once_is_only_a_sign(self):
        story = sound()
        story.send(2000, prompt_tokens=512)
        assert warned(story) == {"unconfirmed"}

    @pytest.mark.parametrize(
        ("sent", "counted", "fires"),
        [(2000, 1960, False), (2000, 1959, True), (200, 216, False), (200, 217, True)],
    )
    def test_tolerance(self, sent, counted, fires):
        story = sound()
        story.send(sent, times=2, prompt_tokens=counted)
        assert bool(fired(story)) == fires

    def test_cached_tokens_may_be_left_out_of_the_count(self):
        story = sound()
        story.send(2000, times=2, prompt_tokens=500, cached_tokens=1500)
        assert not fired(story)

    def test_estimates_are_not_held_against_the_engine(self):
        story = sound(estimated=True)
        story.send(2000, times=2, prompt_tokens=1)
        assert not fired(story)

    @pytest.mark.parametrize(("counted", "fires"), [(1700, False), (1699, True)])
    def test_an_engine_that_counts_loosely_gets_more_room(self, counted, fires):
        story = Story()
        story.step("calibrate")
        story.send(100, "control", prompt_tokens=103)
        story.send(2000, times=2, prompt_tokens=counted)
        assert bool(fired(story)) == fires


class TestTraffic:
    @pytest.mark.parametrize(
        ("control_echoes", "expected"), [(True, {"garbled-answers"}), (False, set())]
    )
    def test_garbled_answers_are_judged_against_like_prompts(self, control_echoes, expected):
        story = sound()
        story.step("crowd")
        story.send(900, "trial", times=20, echo=False)
        story.send(900, "trial", times=10)
        story.send(900, "control", times=16, echo=control_echoes)
        assert fired(story) == expected

    def test_a_few_garbled_answers_are_a_sign(self):
        story = sound()
        story.step("crowd")
        story.send(900, "trial", times=4, echo=False)
        story.send(900, "trial", times=4)
        story.send(900, "control", times=8)
        assert warned(story) == {"unconfirmed"}

    @pytest.mark.parametrize(
        ("forgotten", "expected"), [(0, {"unread-span"}), (6, {"unread-span"}), (7, set())]
    )
    def test_a_span_is_judged_only_if_the_model_recalls_it_of_a_short_prompt(
        self, forgotten, expected
    ):
        story = sound()
        story.step("depth")
        story.send(150, "span-control", times=20 - forgotten, echo=(True, True, True))
        story.send(150, "span-control", times=forgotten, echo=(True, False, True))
        story.send(900, "span", times=30, echo=(True, False, True))
        verdict = story.verdict()
        assert codes(verdict.findings) == expected
        assert all("middle" in finding.message for finding in verdict.findings)

    @pytest.mark.parametrize(
        ("pairs", "warm", "cold", "said"),
        [
            (8, {"first_token": 0.9}, {}, "8e-05"),
            (7, {"first_token": 0.9}, {}, None),
            (8, {"first_token": 1.0}, {}, None),
            (1, {"cached_tokens": 251}, {}, "Certain"),
            (1, {"cache_hit": True}, {}, "Certain"),
            (1, {"cached_tokens": 250}, {}, None),
            (1, {"cached_tokens": 400}, {"cached_tokens": 400}, None),
        ],
    )
    def test_a_shared_cache_says_how_sure_it_is(self, pairs, warm, cold, said):
        story = sound()
        story.step("cache-sharing")
        story.send(500, "warm", times=pairs, request={"repeat": True}, **warm)
        story.send(500, "cold", times=pairs, **cold)
        verdict = story.verdict()
        assert verdict.verdict == "clean"
        assert [said in w.message for w in verdict.warnings] == ([True] if said else [])


def test_fishers_test_matches_a_known_table():
    assert odds.by_chance(odds.Tally(3, 4), odds.Tally(1, 4)) == pytest.approx(17 / 70)
    assert odds.by_chance(odds.Tally(0, 4), odds.Tally(0, 0)) == 1


def test_a_check_that_crashes_has_not_passed(monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", [lambda evidence: 1 / 0, *checks.CHECKS])
    verdict = sound().verdict()
    assert verdict.verdict == "inconclusive"
    assert "ZeroDivisionError" in verdict.reason


@pytest.mark.parametrize(
    ("purpose", "cached"), [("plant", {}), ("control", {}), ("probe", {"first_token": None})]
)
def test_only_probes_and_trials_with_a_first_token_can_be_too_fast(purpose, cached):
    story = sound()
    story.send(1032, purpose, times=3, **{"first_token": 0.01} | cached)
    assert warned(story) == set()


def test_a_baseline_that_was_measured_once_after_the_sign_is_still_thin():
    story = Story()
    story.send(1032, echo=False, first_token=0.1)
    story.send(984)
    assert not fired(story)


def test_planted_prompts_and_controls_over_the_edge_are_no_evidence():
    story = sound(controls=24)
    story.send(2000, "recall", times=8, echo=False)
    story.send(2000, "control", times=24, echo=False)
    assert warned(story) == set()
    story.send(1032, times=4, echo=False)
    assert fired(story) == {"unread-prompt"}


def test_three_misses_can_be_enough():
    story = sound(controls=60)
    story.send(1032, times=3, echo=False)
    assert checks.is_alarming(story.evidence)
    assert not checks.is_alarming(sound().evidence)


def test_a_lone_miss_stays_visible():
    story = sound()
    story.send(984, echo=False)
    assert warned(story) == {"unconfirmed"}


@pytest.mark.parametrize(("misses", "warnings"), [(1, set()), (5, {"unconfirmed"})])
def test_a_few_missing_spans(misses, warnings):
    story = sound()
    story.step("depth")
    story.send(150, "span-control", times=10, echo=(True, True, True))
    story.send(900, "span", times=misses, echo=(True, False, True))
    story.send(900, "span", times=10 - misses, echo=(True, True, True))
    assert warned(story) == warnings


def test_a_model_that_declines_as_often_alone_is_not_garbled():
    story = sound()
    story.step("crowd")
    for purpose in ("trial", "control"):
        story.send(900, purpose, times=2, echo=False)
        story.send(900, purpose, times=8)
    assert warned(story) == set()


def test_failed_requests_say_nothing_of_a_cache():
    story = sound()
    story.step("cache-sharing")
    story.send(500, "warm", times=10, outcome="failed")
    story.send(500, "cold", times=10)
    assert story.verdict().verdict == "clean"
    assert warned(story) == set()


def test_a_miss_in_traffic_stays_visible_without_controls():
    story = sound()
    story.step("crowd")
    story.send(900, "trial", times=20)
    story.send(900, "trial", echo=False)
    assert warned(story) == {"unconfirmed"}


def test_a_repeated_prompt_may_be_counted_without_its_cached_part():
    story = sound()
    story.send(900, "trial", times=2, prompt_tokens=40, request={"repeat": True})
    assert warned(story) == set()

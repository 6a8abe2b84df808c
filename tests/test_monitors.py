"""The monitors, which need no controls, on both sides of each threshold."""

import pytest
from support.engines import codes, scan_overflow
from support.story import SHORT, Story, judged, nth_canary

import canary
from canary.judge.verdict import canaries_of


def sound(baselines=3, **options):
    story = Story(**options)
    story.send(984, times=baselines)
    story.declare(984)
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
        planted = story.send(984, "setup", echo=False, request={"account": account})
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
        ("words", "fragments", "code"),
        [
            (4, 10, "foreign-canary"),
            (4, 100, "foreign-fragment"),
            (5, 100, "foreign-canary"),
            (5, 10**5, "foreign-fragment"),
        ],
    )
    def test_a_fragment_is_proof_only_under_one_in_a_billion(self, words, fragments, code):
        story = sound()
        part = " ".join(story.send(984).split()[:words])
        story.send(984, also=[part], fragments=fragments)
        assert fired(story) == {code}

    @pytest.mark.parametrize(("distinct", "verdict"), [(True, "leak"), (False, "suspect")])
    def test_short_fragments_of_different_canaries_add_up_to_proof(self, distinct, verdict):
        story = sound(controls=800)
        planted = [story.send(984, "setup", echo=False) for _ in range(3)]
        for words in planted if distinct else planted[:1] * 3:
            story.send(984, also=[" ".join(words.split()[:4])])
        assert story.verdict().verdict == verdict

    def test_neither_later_requests_nor_other_runs_withdraw_a_proof(self):
        story, other = sound(), Story(run="other")
        story.send(984, also=[" ".join(story.send(984).split()[:4])])
        story.controls(300)
        for number in range(300):
            other.send(984, "setup", request={"canaries": [nth_canary(5000 + number)]})
        assert story.verdict().verdict == "leak"
        together = canaries_of([story.history, other.history])
        assert judged(story.history, together).verdict == "leak"

    def test_a_leak_from_a_gateways_cache_says_so(self):
        story = sound()
        story.send(984, also=[story.send(984)], cache_hit=True)
        assert "cache hit" in story.verdict().reason

    def test_a_prompt_sent_again_may_return_its_canary(self):
        story = sound()
        first = story.send(984)
        story.send(984, echo=False, also=[first], request={"canaries": [first]})
        assert not fired(story)

    def test_six_words_that_nobody_sent_are_a_leak_only_beside_the_run_that_did(self):
        planter, reader = sound(run="planter"), sound(run="reader")
        planter.send(984, echo=False, request={"canaries": [nth_canary(900)]}, role="setup")
        reader.send(984, also=[nth_canary(900)])
        assert not fired(reader)
        together = canaries_of([reader.history, planter.history])
        [leak] = judged(reader.history, together).findings[0].leaks
        assert (leak.owner.run, leak.scope) == ("planter", "unknown")

    def test_proof_confirms_the_other_signs_of_that_response(self):
        story = sound(baselines=1)
        story.send(1032, echo=False, also=[story.send(984, "setup", echo=False)], first_token=0.1)
        assert fired(story) == {"foreign-canary", "fast-prefill", "unread-prompt"}


class TestFastPrefill:
    def fast(self, times=3, baselines=2, remeasured=1, **response):
        story = sound(baselines)
        story.send(1032, times=times, **{"first_token": 0.19} | response)
        story.send(984, "sample", times=remeasured)
        return story

    def test_fires_alone(self):
        verdict = self.fast(times=8, remeasured=8).verdict()
        assert (verdict.verdict, verdict.exit_code) == ("suspect", 4)
        assert [(f.code, len(f.requests)) for f in verdict.findings] == [("fast-prefill", 8)]

    def test_a_few_right_answers_may_only_have_met_no_queue(self):
        story = self.fast()
        assert (story.verdict().verdict, story.result(1032).follow_up.role) == (
            "inconclusive",
            "sample",
        )

    @pytest.mark.parametrize(
        "change", [{"times": 2}, {"baselines": 1}, {"baselines": 3, "remeasured": 0}]
    )
    def test_less_evidence_decides_nothing(self, change):
        verdict = self.fast(**change).verdict()
        assert (verdict.verdict, codes(verdict.warnings)) == ("inconclusive", {"unconfirmed"})

    def test_a_thin_baseline_is_measured_again_before_the_length_is(self):
        story = self.fast(times=1, baselines=1, remeasured=0)
        follow_up = story.result(1032).follow_up
        assert (follow_up.role, follow_up.tokens) == ("sample", 984)
        story.send(984, "sample", times=2)
        assert story.result(1032).follow_up.role == "trial"

    @pytest.mark.parametrize(("echo", "is_too_fast"), [(True, False), (False, True)])
    def test_a_right_answer_must_lead_by_more_than_the_controls_vary(self, echo, is_too_fast):
        story = self.fast(echo=echo)
        story.send(SHORT, "control", times=2, first_token=3.0)
        assert ("fast-prefill" in fired(story)) == is_too_fast

    @pytest.mark.parametrize(
        ("waited", "echo", "spread", "is_too_fast"),
        [
            (0.11, False, 0.002, True),  # the incident, as timed on a GPU
            (0.20, False, 0.002, True),
            (0.20, True, 0.002, False),  # a right answer must lead by more
            (0.30, False, 0.002, False),
            (0.11, False, 0.200, False),  # the overhead varies as much as the work is long
        ],
    )
    def test_the_floor_leaves_out_the_overhead_and_scales(self, waited, echo, spread, is_too_fast):
        story = Story(controls=0)
        for number in range(8):
            story.send(8, "calibration", first_token=0.1 + spread * (number % 2))
        story.send(SHORT, "control", times=4, first_token=0.1)
        story.send(1000, times=3, first_token=0.5)
        story.send(2000, times=3, first_token=waited, echo=echo)
        story.send(1000, "sample", first_token=0.5)
        assert ("fast-prefill" in fired(story)) == is_too_fast

    def test_a_declared_cache_hit_does_not_excuse_a_fast_miss(self):
        assert "fast-prefill" in fired(self.fast(times=1, echo=False, cached_tokens=1000))

    @pytest.mark.parametrize(
        "change",
        [
            {"first_token": 0.2},
            {"cache_hit": True},
            {"cached_tokens": 1000},
            {"filtered": True, "echo": False},
            {"request": {"repeat": True}},
        ],
    )
    def test_an_honest_or_cached_answer_is_no_sign(self, change):
        assert warned(self.fast(**change)) == set()

    def test_one_slow_baseline_is_overruled_by_a_fresh_one(self):
        story = self.fast(remeasured=0)
        story.send(984, "sample", first_token=0.5)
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
        story.send(984, "sample", times=3, **flaw)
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


class TestTokenCount:
    @pytest.mark.parametrize(
        ("counted", "named"), [(512, "silent truncation"), (3000, "counted more")]
    )
    def test_fires_alone(self, counted, named):
        story = sound()
        story.send(2000, times=2, prompt_tokens=counted)
        story.controls(24)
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
        story.controls(60)
        assert bool(fired(story)) == fires

    def test_a_count_that_a_padding_could_explain_waits_for_controls(self):
        story = sound()
        story.send(2000, times=2, prompt_tokens=2300)
        assert not fired(story)
        assert story.result(2000).follow_up.role == "control"

    @pytest.mark.parametrize(("tokens", "role"), [(SHORT, "control"), (3000, "probe")])
    def test_the_same_error_at_another_length_is_a_padding(self, tokens, role):
        story = sound()
        story.send(2000, times=2, prompt_tokens=2300)
        story.send(tokens, role, prompt_tokens=tokens + 300)
        story.controls(60)
        assert (fired(story), warned(story)) == (set(), set())

    def test_an_error_that_grows_with_the_prompt_is_no_padding(self):
        story = sound()
        for tokens in (1000, 2000, 3000):
            story.send(tokens, prompt_tokens=round(1.06 * tokens))
        story.controls(60)
        assert fired(story) == {"token-count"}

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
        story.send(SHORT, "control", prompt_tokens=SHORT + 3)
        story.send(2000, times=2, prompt_tokens=counted)
        assert bool(fired(story)) == fires

    def test_a_control_sent_after_the_tests_began_cannot_loosen_the_count(self):
        story = sound()
        story.send(SHORT, "control", prompt_tokens=SHORT + 3)
        story.send(2000, times=2, prompt_tokens=1900)
        assert fired(story) == {"token-count"}

    @pytest.mark.parametrize(("counted", "fires"), [(3000, False), (1400, False), (1200, True)])
    def test_a_varying_system_prompt_hides_no_large_cut(self, counted, fires):
        story = sound(jitter=40)
        story.send(2000, times=2, prompt_tokens=counted)
        assert bool(fired(story)) == fires

    @pytest.mark.parametrize(
        ("later", "verdict"),
        [
            ({}, "clean"),
            ({"prompt_tokens": None, "cut_off": True}, "inconclusive"),
            ({"prompt_tokens": 512, "request": {"repeat": True}}, "inconclusive"),
        ],
    )
    def test_only_answers_with_a_right_count_clear_a_wrong_one(self, later, verdict):
        story = sound()
        story.send(2000, prompt_tokens=512)
        story.send(2000, times=12, **later)
        assert story.verdict().verdict == verdict


@pytest.mark.parametrize(
    ("role", "cached"), [("setup", {}), ("control", {}), ("probe", {"first_token": None})]
)
def test_only_trials_with_a_first_token_can_be_too_fast(role, cached):
    story = sound()
    story.send(1032, role, times=3, **{"first_token": 0.01} | cached)
    assert warned(story) == set()


def test_a_baseline_that_was_measured_once_after_the_sign_is_still_thin():
    story = Story()
    story.send(1032, echo=False, first_token=0.1)
    story.send(984)
    assert not fired(story)


def test_a_repeated_prompt_may_be_counted_without_its_cached_part():
    story = sound()
    story.send(900, "trial", times=2, prompt_tokens=40, request={"repeat": True})
    assert warned(story) == set()


def test_one_padded_count_in_calibration_is_not_taken_for_truncation(mock):
    """It makes a line seem long, so that the first controls seem to have been cut."""
    padded = []

    def behave(call):
        if call.canary and call.prompt.count(call.canary) > 4 and not padded:
            padded.append(call)
            return call.honest(counted=call.tokens + 300)
        return call.honest()

    run = canary.scan(mock(behave).url, lengths=[2000], context=4096)
    assert padded
    assert (run.verdict, run.findings) == ("clean", []), str(run)


def test_a_line_is_measured_rightly_though_most_of_its_tries_are_padded(mock):
    padded = []

    def behave(call):
        if call.prompt.count("What is the daily menu?") > 1 and len(padded) < 4:
            padded.append(call)
            return call.honest(counted=call.tokens + 300)
        return call.honest()

    run = scan_overflow(mock(behave).url, context=4096)
    assert len(padded) == 4
    assert (run.verdict, run.findings) == ("clean", []), str(run)

"""Markers: every page of a prompt counts, and a pass says what loss it would have seen."""

import asyncio
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import (
    SMALL,
    cli,
    codes,
    exit_of_its_script,
    history_of,
    probe_file,
    saved_verdict,
    scan_overflow,
)
from support.mock import count

import canary
from canary.model import canaries
from canary.prompts import phrases
from canary.prompts.builder import PromptBuilder
from canary.prompts.filler import DIFFERENT_LINES, filler_line
from canary.prompts.markers import MarkerPrompts, lost_markers

CONTEXT = 4096
ROOMY = replace(SMALL, pool=4608)
MARKER = re.compile(r"Locker \d+ has the label [a-z ]+\.")


def lister(sees=lambda call: call.prompt, says=lambda call, lines: lines):
    """A model that lists the markers in the text that it `sees`."""

    def behave(call):
        if call.tokens >= CONTEXT or "every locker" not in call.prompt:
            return call.honest()
        return call.say("\n".join(says(call, MARKER.findall(sees(call)))) or "There are none.")

    return behave


def without(call, start, words):
    """The prompt, less so many words and signs from that share of its length on."""
    pieces = re.findall(r"\s*(?:\w+|\S)", call.prompt)
    at = int(start * len(pieces))
    return "".join([*pieces[:at], "\n", *pieces[at + words :]])


def listing_of(run):
    return [event for event in history_of(run) if event["event"] == "listing"][-1]


def built(tokens, layout="markers"):
    async def counted(text):
        return count(text)

    async def build():
        prompts = PromptBuilder(count)
        await prompts.start(counted)
        prompts.line, prompts.overhead = 11, 30
        if layout in ("markers", "canary-markers"):
            return await MarkerPrompts(prompts).prompt(tokens, 16, layout)
        return await prompts.prompt(tokens, layout)

    return asyncio.run(build())


class TestPrompts:
    @given(st.integers(80, 20_000), st.sampled_from(["markers", "canary-markers"]))
    def test_a_list_has_its_exact_length_and_a_canary(self, tokens, layout):
        call = built(tokens, layout)
        assert count(call.parts[0].text) == call.tokens == tokens
        assert len(call.canaries[0].split()) == 6
        assert lost_markers(call.labels, call.parts[0].text) == ()

    @given(st.integers(200, 6000), st.floats(0, 1))
    def test_any_stretch_of_the_stated_span_holds_a_marker(self, tokens, place):
        call = built(tokens)
        words = re.findall(r"\w+|\S", call.parts[0].text)
        before_the_question = words[: -len(re.findall(r"\w+|\S", phrases.LIST_QUESTION))]
        at = int(place * (len(before_the_question) - call.marker_span))
        assert lost_markers(call.labels, " ".join(words[:at] + words[at + call.marker_span :]))

    @pytest.mark.parametrize("layout", ["markers", "quoted", "whole", "start", "middle", "end"])
    def test_no_line_is_repeated_as_spam_is(self, layout):
        lines = built(1_000_000, layout).parts[0].text.splitlines()
        assert max(Counter(lines).values()) <= 32
        assert all(first != second for first, second in pairwise(lines))

    def test_filler_holds_no_word_of_a_canary(self):
        lines = {filler_line(number) for number in range(DIFFERENT_LINES)}
        said = canaries.words_of(" ".join([*lines, phrases.MARKER, phrases.LIST_QUESTION]))
        assert len(lines) == DIFFERENT_LINES
        assert set(said).isdisjoint(canaries.WORDS)

    def test_only_the_words_count_and_not_their_order_or_number(self):
        labels = ["a b c d e f", "river", "garden", "lantern"]
        assert lost_markers(labels, "1. Lantern\n2. c, b, a\n7) **garden**") == (1,)


class TestLengths:
    @pytest.mark.parametrize("fault", ["lost-chunk", "lost-page"])
    def test_a_few_stale_pages_are_proved_verified_and_reproduced(self, engine, fault):
        faulty, mended = engine(fault, base=ROOMY, context=1024), engine(base=ROOMY, context=1024)
        run = scan_overflow(faulty.url)
        assert (run.verdict, any(each.losses for each in run.findings)) == ("leak", True), str(run)
        assert run.safe_tokens is None or run.safe_tokens <= (512 if fault == "lost-chunk" else 256)
        assert "A page or a chunk" in saved_verdict(run)["likely_cause"]
        assert canary.verify(run, faulty.url, yes=True).verdict in ("leak", "suspect")
        assert canary.verify(run, mended.url, yes=True).verdict == "clean"
        assert exit_of_its_script(run, faulty.url) in (3, 4)
        assert exit_of_its_script(run, mended.url) == 0

    def test_a_finding_says_which_stretch_was_lost_and_the_report_draws_it(self, mock):
        def sees(call):
            return without(call, 0.5, call.tokens // 5) if call.tokens > 1000 else call.prompt

        run = scan_overflow(mock(lister(sees)).url, context=CONTEXT)
        [finding] = saved_verdict(run)["findings"]
        assert (run.verdict, finding["code"]) == ("suspect", "unread-span")
        for loss in finding["losses"]:
            start, end = (token / loss["tokens"] for token in loss["stretch"])
            assert 0.4 < start <= 0.52 and 0.68 <= end < 0.8
        assert "between about token" in finding["message"]
        assert "marker 10: missing" in (run.path / "report.html").read_text()
        assert 500 <= run.safe_tokens <= 1000

    def test_a_pass_says_what_it_would_have_seen(self, mock):
        run = scan_overflow(mock(lister()).url, context=CONTEXT)
        seen = saved_verdict(run)["sensitivity"]
        assert (run.verdict, run.edge, seen["markers"], seen["up_to"]) == ("clean", 4056, 16, 3832)
        assert 3832 / 16 < seen["span"] < 3832 / 13
        assert f"Any {seen['span']} lost tokens in a row would show, up to 3,832" in str(run)

    def test_lists_that_fade_with_length_narrow_the_claim(self, mock):
        chance = random.Random(1)

        def fades(call, lines):
            return [
                line for line in lines if chance.random() > 0.1 * (call.tokens / CONTEXT) ** 1.5
            ]

        run = scan_overflow(mock(lister(says=fades)).url, context=CONTEXT)
        assert (run.verdict, run.edge) == ("clean", 4056), str(run)
        assert saved_verdict(run)["sensitivity"]["up_to"] <= listing_of(run)["longest"] < 2048
        assert "a third of a prompt over" in str(run)

    @pytest.mark.parametrize(("most", "markers"), [(9, 8), (5, 4), (1, 0)])
    def test_calibration_finds_how_many_the_model_can_list(self, mock, most, markers):
        run = scan_overflow(mock(lister(says=lambda _, lines: lines[:most])).url, context=CONTEXT)
        assert (run.verdict, listing_of(run)["markers"]) == ("clean", markers)
        assert ("The model cannot list markers" in str(run)) == (markers == 0)

    def test_a_small_context_gets_fewer_markers(self, engine):
        run = scan_overflow(engine(base=ROOMY, context=600).url)
        assert (run.verdict, saved_verdict(run)["sensitivity"]["markers"]) == ("clean", 8)

    def test_a_tight_budget_says_that_it_had_no_room_for_them(self, engine):
        run = canary.scan(engine().url, probe="quick", budget=12_000)
        assert (run.verdict, "The budget had no room for markers" in str(run)) == ("clean", True)

    def test_verify_does_not_pass_a_lost_chunk_without_markers(self, engine, mock):
        run = scan_overflow(engine("lost-chunk", base=ROOMY, customers=1).url)
        assert run.verdict in ("leak", "suspect")
        cannot_list = mock(lambda call: call.honest(model="simulation"))
        assert canary.verify(run, cannot_list.url, context=CONTEXT, yes=True).verdict != "clean"

    def test_a_list_of_bare_words_is_no_foreign_canary(self, mock):
        def bare(call, lines):
            return [line.partition("label ")[2].rstrip(".") for line in lines]

        run = canary.scan(mock(lister(says=bare)).url, probe="repeat", context=CONTEXT)
        answers = [event for event in history_of(run) if event["event"] == "response"]
        assert run.verdict == "clean"
        assert not any(each.get("sightings") or each.get("borrowed_from") for each in answers)


class TestTraffic:
    @pytest.mark.parametrize("kind", ["repeat", "revisit", "shared-prefix"])
    def test_one_wrong_block_of_a_cached_opening(self, mock, kind):
        def sees(call):
            is_known = any(
                each.prompt[:200] == call.prompt[:200] for each in call.server.calls[:-1]
            )
            return without(call, 0.1, 32) if is_known else call.prompt

        step = {"kind": kind, "trials": 12} | ({} if kind == "repeat" else {"tokens": 300})
        run = canary.scan(mock(lister(sees)).url, probe=probe_file(step), context=1024, yes=True)
        assert codes(run.findings) == {"garbled-answers"}, str(run)
        assert run.findings[0].losses

    @pytest.mark.parametrize("kind", ["cancel", "crowd", "retry", "depth"])
    def test_its_trials_have_markers(self, engine, kind):
        step = {"kind": kind, "tokens": 300, "trials": 16}
        run = canary.scan(engine(token_seconds=0.001).url, probe=probe_file(step))
        assert run.verdict == "clean", str(run)
        layouts = set(run.requests().query("purpose in ('trial', 'span')").layout)
        assert layouts == ({"markers", "quoted"} if kind == "crowd" else {"markers"})


class TestParts:
    @pytest.mark.parametrize(
        ("role", "part"), [("system", "a system prompt"), ("tool", "a tool's result")]
    )
    def test_the_missing_marker_names_the_part_though_it_is_counted(self, mock, role, part):
        def sees(call):
            return str([each for each in call.body["messages"] if each["role"] != role])

        run = canary.scan(mock(lister(sees)).url, probe="dropped")
        [finding] = run.findings
        assert (finding.code, part in finding.losses[0].parts) == ("dropped-message", True)
        assert part in finding.message.partition("What was lost is")[2]

    def test_one_request_tests_nine_parts(self, engine):
        run = canary.scan(engine().url, probe="dropped")
        labels = [
            row["label"] for row in saved_verdict(run)["coverage"] if row["status"] == "sound"
        ]
        assert labels == [
            "a marker in each of 9 parts of a request",
            "a marker in a developer's message",
        ]
        assert len(run.requests().query("purpose == 'trial'")) == 8

    def test_a_part_that_the_api_refuses_leaves_the_others_tested(self, mock):
        def behave(call):
            if any(each["role"] == "tool" for each in call.body["messages"]):
                return call.reply(400, {"error": {"message": "No such role."}})
            return lister()(call)

        run = canary.scan(mock(behave).url, probe="dropped")
        assert run.verdict == "clean"
        assert "the API does not take a tool's result" in str(run)
        assert "the API does not take a system prompt" not in str(run)

    def test_a_model_that_overlooks_a_part_now_and_then_is_not_accused(self, mock):
        chance = random.Random(2)

        def overlooks(call, lines):
            return lines[1:] if len(call.body["messages"]) > 2 and chance.random() < 0.2 else lines

        assert canary.scan(mock(lister(says=overlooks)).url, probe="dropped").verdict == "clean"


def test_a_lost_chunk_fits_one_screen(engine):
    result = cli("scan", engine("lost-chunk", base=ROOMY).url, "--probe", "overflow")
    assert result.returncode == 3
    assert re.search(r"lost \d+ of its\s+\d+ markers", " ".join(result.stdout.split()))

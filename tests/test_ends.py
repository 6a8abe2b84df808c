"""Exit 0 means that the plan was carried out: each check is made, or is named as not made."""

import json
import re
import shlex
from pathlib import Path
from typing import ClassVar

import pytest
from support import faults
from support.engines import cli, history_of, probe_file, saved_verdict
from support.story import Story

import canary
from canary.checks.step import installed_steps
from canary.client.endpoint import root_of
from canary.judge import installed
from canary.scanning.planning.names import steps_called
from canary.scanning.planning.probe import load_probe


def ends(run):
    return {each["name"]: each["end"] for each in saved_verdict(run)["checks"]}


def steps_planned(*flags):
    plan = cli("scan", "http://127.0.0.1:9", "--context", 4096, "--dry-run", "--json", *flags)
    assert plan.returncode == 0, plan.stderr
    return [step["kind"] for step in json.loads(plan.stdout)["steps"]]


class TestFourEnds:
    def test_a_check_that_the_budget_leaves_out_is_never_clean(self, mock):
        options = {"probe": "repeat,burst,replay,plain", "trials": 24, "budget": "20k"}
        run = canary.scan(mock().url, **options)
        assert run.verdict == "inconclusive"
        assert ends(run) == {
            "repeat": "made",
            "burst": "left undone",
            "replay": "not applicable",
            "plain": "made",
        }
        advice = saved_verdict(run)["next_step"]
        skip = re.search(r"--skip (\S+)\.", advice)[1]
        skipping = canary.scan(mock().url, **options, skip=skip)
        assert (skipping.verdict, ends(skipping)["burst"]) == ("clean", "skipped")
        assert "bursts (--skip)" in str(skipping)
        budget = re.search(r"--budget to ([\d,]+)", advice)[1]
        assert canary.scan(mock().url, **options | {"budget": budget}).verdict == "clean"

    def test_what_was_left_undone_is_carried_on_from_there(self, mock):
        server, options = mock(), {"probe": "repeat,burst", "trials": 8}
        short = canary.scan(server.url, **options, budget="12k")
        rest = canary.scan(server.url, **options, from_run=short.path)
        assert (short.verdict, rest.verdict) == ("inconclusive", "clean")
        assert ends(rest) == {"repeat": "made", "burst": "made"}

    def test_an_older_run_that_the_budget_had_cut_is_not_clean(self):
        story = Story()
        story.declare(1000)
        story.send(1000)
        story.step("burst")
        story.verdict()
        lines = history_of(canary.load(story.save(Path("run"))))
        lines[0]["format"] = 3
        lines.insert(-1, {"event": "skipped", "step": 3, "reason": "the budget has no room for it"})
        assert canary.load("run").verdict == "clean"
        Path("run/history.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
        assert canary.load("run").verdict == "inconclusive"

    @pytest.mark.parametrize(("status", "verdict"), [(400, "clean"), (502, "inconclusive")])
    def test_only_a_refusal_makes_a_feature_not_applicable(self, mock, status, verdict):
        server = mock(faults.when(lambda c: "tools" in c.body, lambda c: c.reply(status, "No.")))
        probe = probe_file({"kind": "plain"}, {"kind": "pairs", "carriers": "tool"})
        assert canary.scan(server.url, probe=probe).verdict == verdict

    def test_an_experiment_whose_requests_keep_failing_ends_soon(self, mock):
        def fails_two_in_three(call):
            is_spared = len(call.server.calls) < 40 or len(call.server.calls) % 3 == 0
            call.honest() if is_spared else call.reply(500, "Oops")

        server = mock(fails_two_in_three)
        run = canary.scan(server.url, probe="repeat", budget="1M")
        assert (run.verdict, len(server.calls) < 400) == ("inconclusive", True)
        assert re.search("HTTP 500|were errors", saved_verdict(run)["reason"])

    def test_a_run_opens_without_a_plugin_that_it_left_out(self, leak_run):
        lines = history_of(leak_run)
        skipped = {"event": "skipped", "step": 99, "reason": "no room", "obstacle": "budget"}
        lines[-1:-1] = [{"event": "step", "step": 99, "kind": "gone"}, skipped]
        Path("history.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
        assert cli("report", ".").returncode == 3


class TestOptions:
    @pytest.mark.parametrize(
        "flags",
        ["--probe burst,repeat", "--probe burst --probe repeat", "--probe 'Bursts, repeats'"],
    )
    def test_several_probes_all_run(self, flags):
        assert steps_planned(*shlex.split(flags)) == ["calibrate", "burst", "repeat"]

    def test_every_name_that_a_screen_shows_is_taken(self):
        for kind, step in installed_steps().loaded.items():
            family = step.family()
            shown = [installed.shown(kind), installed.topic_of_step(kind) or kind, kind]
            assert all(kind in steps_called(name, "--skip") for name in shown)
            for name in [*shown, family, installed.topic_of(family)] if family else ():
                assert steps_called(name, "--skip")
                if kind != "lengths":  # it needs its key `tokens`
                    assert load_probe(name).steps[1:]

    def test_without_the_long_prompts_none_is_sent(self, mock):
        server = mock()
        probe = "overflow,shared-prefix"
        run = canary.scan(server.url, probe=probe, skip="long prompts", context=4096, trials=4)
        assert run.verdict == "clean"
        assert 800 < max(call.tokens for call in server.calls) <= 1024

    @pytest.mark.parametrize(
        ("flags", "says"),
        [
            ("--skip brust", "did you mean 'burst'"),
            ("--probe burst,cancle", "did you mean 'cancel'"),
            ("--probe burst --skip bursts", "leaves no check"),
            ("--probe overflow --skip overflow", "leaves no check"),
            ("--skip calibrate", "cannot be skipped"),
            ("--skip ,", "name a check"),
            ("--probe ,", "is empty"),
            ("--budget 1M --budget 2M", "--budget was given 2 times"),
            ("--body {} --body {}", "--body was given 2 times"),
            ("--stream --no-stream", "was given 2 times"),
            ("--header 'a: 1' --header 'A: 2'", "given twice"),
        ],
    )
    def test_bad_ones_are_refused(self, flags, says):
        result = cli("scan", "http://127.0.0.1:9", "--dry-run", *shlex.split(flags))
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr

    def test_a_plan_has_the_same_cost_each_time(self):
        assert cli("probes").stdout == cli("probes").stdout


class TestOverlap:
    BURST: ClassVar = {"kind": "burst", "arms": "plain", "trials": 8, "tenants": 32}

    @pytest.mark.parametrize(
        ("cap", "says"), [(6, r"over [4-7] requests at once"), (1, "anything in a crowd")]
    )
    def test_a_cap_is_tested_at_and_stated(self, mock, cap, says):
        # A request must be held for longer than a busy machine takes to accept a whole burst.
        server = mock(faults.batching(cap=lambda: cap, seconds=0.6, alone=0.05))
        run = canary.scan(server.url, probe=probe_file({"kind": "plain", "tenants": 1}, self.BURST))
        assert (run.verdict, bool(re.search(says, str(run)))) == ("clean", True), str(run)

    def test_requests_that_had_just_ended_do_not_add_to_a_cap(self):
        story = Story(controls=48)
        story.check("burst", trials=8, arms="plain", tenants=32)
        for start in range(100, 120):  # each six start just before the last six are heard to end
            request = {"at": start, "beside": 9, "retry": True}
            story.send(136, "trial", times=6, request=request, at=start + 1.01)
        assert story.result().cap == 6

    @pytest.mark.slow
    @pytest.mark.parametrize("way_back", [0, 0.6])
    def test_a_fix_must_be_shown_in_the_overlap_that_failed(self, mock, way_back):
        cap = [100]
        url = mock(faults.batching(leaks_from=16, cap=lambda: cap[0], way_back=way_back)).url
        run = canary.scan(url, probe=probe_file(self.BURST))
        cap[0] = 15  # it is read a few too low if later requests overtake the refused ones
        again = canary.verify(run, url)
        assert (run.verdict, again.verdict) == ("leak", "inconclusive")
        assert re.search(r"now took only [12]\d", str(again))

    def test_trials_that_seldom_meet_their_trigger_do_not_pass(self):
        story = Story(controls=48)
        story.check("crowd", trials=47, tokens="136", tenants=16)
        story.send(136, "trial", request={"beside": 15})
        story.send(136, "trial", times=900)
        assert story.result().follow_up is None
        assert "only 1 of 47 trials met" in story.verdict().reason


def test_verify_has_the_watchs_standard_whatever_trials_says(leak_run, engine):
    server = engine()
    assert ": fixed" in str(canary.verify(leak_run, server.url, trials=2))
    assert server.engine.prompt_lengths.count(1032) >= 29


@pytest.mark.parametrize(
    ("one", "other", "are_the_same"),
    [
        ("http://h/v1/acct/prod/gw", "http://h/v1/acct/staging/gw", False),
        ("http://h/v1/acct/prod/v1", "http://h/v1/acct/prod/v1/chat/completions", True),
        ("http://localhost:80", "http://127.0.0.1/v1/messages", True),
    ],
)
def test_a_finding_belongs_to_its_own_deployment(one, other, are_the_same):
    assert (root_of(one) == root_of(other)) == are_the_same

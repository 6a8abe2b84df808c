"""A finding stands until its own experiment shows that it is gone."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from support.engines import cli
from support.mock import over
from support.watching import configure, once, runs, states_sent, status, switchable, table

import canary
from canary.api.scans import judge_saved
from canary.judge.retest import trials_passed

MODELS = {"/v1/models": {"data": [{"id": name, "max_model_len": 4096} for name in "ab"]}}


@pytest.fixture
def suspect(mock, webhook):
    """A watch that has found an engine suspect over 1,024 tokens."""

    def find(target=None, **settings):
        server = switchable(mock, **settings)
        server.mode = "suspect"
        server.target = {"url": server.url, "pool": 1024} | (target or {})
        configure(server.target, webhook=webhook.url)
        assert cli("watch", "watch.toml", "--once").returncode == 4
        server.calls.clear()
        return server

    return find


def long_calls(server):
    return [call for call in server.calls if 1024 < call.tokens < 4096]


def test_one_faulty_answer_shows_that_it_still_stands(suspect, webhook):
    server = suspect()
    assert once().alert == "suspect"
    assert (len(long_calls(server)), len(webhook.calls)) == (1, 1)
    assert "The fault still shows" in status()


def test_a_fault_in_one_request_of_ten_is_not_cleared(suspect):
    server, turns = suspect(), itertools.count(1)
    server.behave = over(1024, lambda c: c.honest() if next(turns) % 10 else c.say("A letter."))
    assert {once().alert for _ in range(3)} == {"suspect"}


def test_retests_add_up_where_a_budget_cannot_pay_for_one(suspect):
    server = suspect()
    server.mode = "sound"
    configure(server.target | {"budget": "14k"})
    assert once().alert == "clean"
    assert len(runs()) > 3
    assert sum(call.tokens == long_calls(server)[0].tokens for call in server.calls) >= 29


def test_unclean_refusals_count_only_towards_clearing_their_own_length(engine):
    run = canary.scan(engine("stale-pages").url, lengths=[1100])
    mended = engine("stale-pages", repairs=["check-transfer"])  # HTTP 500, over 1,024 tokens
    judge = judge_saved([canary.verify(run, mended.url, yes=True).path])[0].judge
    sent = mended.engine.prompt_lengths
    assert (1032 in sent, trials_passed(judge)) == (True, sent.count(1100))


def test_a_length_that_unclean_refusals_keep_from_being_retested_is_named(engine):
    run = canary.scan(engine("stale-pages").url, lengths=[1100, 2000], keep_going=True)
    again = canary.verify(run, engine("stale-pages", repairs=["check-transfer"]).url, yes=True)
    assert again.verdict == "inconclusive"
    assert "hung or failed, so those of 2,000 tokens were not tested" in str(again)


def test_a_new_version_clears_nothing(suspect):
    pages = {"/version": {"version": "1"}}
    suspect(pages=pages)
    pages["/version"] = {"version": "2"}
    assert once().alert == "suspect"


def test_resume_clears_nothing_and_a_leak_that_still_shows_stops_the_passes_again(suspect, webhook):
    server = suspect()
    server.mode = "leak"
    server.calls.append(type("Earlier", (), {"tokens": 500, "canary": own_canary()}))
    assert once().is_stopped
    cli("watch", "watch.toml", "--resume", "glm", check=True)
    server.mode, told = "suspect", len(webhook.calls)
    state = once()
    assert (state.alert, state.is_stopped, len(webhook.calls)) == ("leak", True, told + 1)


def own_canary():
    return next(iter(json.loads(Path("watch-state/glm/state.json").read_text())["canaries"]))


@pytest.mark.parametrize("flag", ["--resume", "--dismiss"])
def test_a_note_left_during_a_pass_does_not_touch_what_that_pass_finds(mock, flag):
    server = switchable(mock)
    server.mode, leaks = "leak", server.behave

    def leaves_a_note(call):
        if len(server.calls) == 1:
            cli("watch", "watch.toml", flag, "glm", check=True)
        leaks(call)

    server.behave = leaves_a_note
    configure({"url": server.url, "pool": 1024})
    assert once().alert == "leak"
    server.mode, sent = "sound", len(server.calls)
    assert (once().alert, len(server.calls)) == ("leak", sent)


@pytest.mark.parametrize(
    ("before", "after"),
    [({"model": "*"}, {"model": "b"}), ({"model": "b"}, {"model": "b", "name": "renamed"})],
)
def test_an_edit_of_the_config_keeps_the_finding_and_the_days_spending(suspect, before, after):
    server = suspect(before, pages=MODELS)
    spent = sum(each["spent_today"] for each in json.loads(status("--json"))["targets"])
    configure(server.target | after, textfile="canary.prom")
    assert "SUSPECT" in status().splitlines()[0]
    assert once().alert == "suspect"
    [line] = (n for n in Path("canary.prom").read_text().splitlines() if "spent_tokens{" in n)
    assert float(line.split()[-1]) > spent
    server.mode = "sound"
    assert [once().alert for _ in range(2)] == ["clean", "clean"]


def test_the_retest_needs_nothing_of_the_runs_folder(suspect):
    server = suspect()
    shutil.rmtree(runs()[0])
    assert once().alert == "suspect"
    server.mode = "sound"
    assert once().alert == "clean"


def test_dismiss_drops_a_finding_and_does_not_call_that_clean(suspect, webhook):
    suspect()
    cli("watch", "watch.toml", "--dismiss", "glm", check=True)
    assert once().alert == "suspect"
    assert states_sent(webhook) == ["suspect", "unknown", "suspect"]


def named(*replicas, faulty=()):
    turns = itertools.cycle(replicas)

    def behave(call):
        call.extra_headers = {"x-upstream": (name := next(turns))}
        return (
            call.say("A letter.") if name in faulty and 1024 < call.tokens < 4096 else call.honest()
        )

    return behave


@pytest.mark.slow
def test_the_others_are_watched_while_a_faulty_replica_is_out_of_rotation(mock, webhook):
    server = mock(named("a", "b", "c", faulty=["a"]))
    target = {"url": server.url, "context": 4096, "replica_header": "x-upstream"}
    configure(target | {"daily_budget": "9M"}, webhook=webhook.url)
    assert once().replicas == {"a": "faulty", "b": "sound", "c": "sound"}
    server.behave = named("b", "c")
    assert once().replicas == {"a": "faulty", "b": "sound", "c": "sound"}
    assert "a did not answer" in status()
    assert len(canary.load(runs()[-1]).requests().query("tokens > 1024")) < 12
    server.behave = named("b", "c", faulty=["b"])
    assert once().replicas_that_are("faulty") == ["a", "b"]
    assert webhook.calls[-1].body["text"].startswith("Take a and b out of rotation")
    server.behave = named("a", "b", "c")
    assert once().replicas == dict.fromkeys("abc", "sound")
    assert states_sent(webhook) == ["suspect", "clean"]


@pytest.mark.slow
def test_an_all_clear_names_a_faulty_replica_that_another_replaced(mock, webhook):
    server = mock(named("a", "b", faulty=["a"]))
    target = {"url": server.url, "context": 4096, "replica_header": "x-upstream"}
    configure(target | {"daily_budget": "9M"}, webhook=webhook.url)
    assert once().alert == "suspect"
    server.behave = named("b", "c")
    assert once().alert == "clean"
    assert "The faulty a did not answer, and was not tested" in webhook.calls[-1].body["text"]


def test_another_name_and_another_spelling_of_the_url_keep_the_finding(suspect):
    server = suspect()
    configure(server.target | {"name": "new", "url": server.url.replace("127.0.0.1", "localhost")})
    assert table() == {"new": "SUSPECT"}


def test_a_finding_shows_after_its_target_has_left_the_config(suspect, mock):
    suspect()
    configure({"name": "other", "url": mock().url, "pool": 1024})
    assert table()["glm (not in the config)"] == "SUSPECT"
    next(Path().glob("*/glm/state.json")).write_text("{")
    assert table()["glm (not in the config)"] == "INCONCLUSIVE"


@pytest.mark.slow
def test_a_weakness_leaves_the_rest_watched_and_goes_when_it_is_accepted(engine, two_keys):
    server = engine("shared-cache", pool=4608)
    target = {"url": server.url, "key_env": two_keys, "short_checks": "200k", "daily_budget": "9M"}
    configure(target)
    assert [finding.codes for finding in once().findings] == [["shared-cache"]]
    assert all(said in status() for said in ("Likely cause", f"--key-env {two_keys[1]}"))
    assert once().alert == "suspect"
    assert {"overflow", "burst"} <= set(canary.load(runs()[-1]).requests().step)
    configure(target | {"accept": ["shared-cache"], "short_checks": 0})
    assert once().alert == "clean"

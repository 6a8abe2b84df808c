"""What a person reads: the screens, `explain`, the report's pictures and the disclosure."""

import gzip
import itertools
import os
import re
from pathlib import Path

import pytest
from support.engines import cli, saved_verdict

import canary
from canary.api.scans import judge_saved
from canary.common.screen import Line, Screen, Section
from canary.judge import installed
from canary.model import store
from canary.report import explanation, html, terminal
from canary.scanning.planning.probe import load_probe

ROOT = Path(__file__).parents[1]
PRIVATE = re.compile(
    r"\b(rungs?|ladder|donors?|carriers?|twins?|stand-ins?|famil(y|ies)|planter|prober|sees)\b",
    re.I,
)


def shown(run, *flags, **environment):
    return cli("report", run.path, *flags, env=os.environ | {"COLUMNS": "100"} | environment).stdout


def without_canaries(text, run):
    """Returns the text without any word that stands beside its neighbour in one of the canaries.

    A canary is drawn at random, and one of its words may be "ladder".
    """
    requests = store.read(run.path).requests.values()
    drawn = (words.split() for each in requests for words in each.canaries)
    pairs = {pair for words in drawn for pair in itertools.pairwise(words)}
    words = re.findall(r"[\w-]+", text)
    quoted = {
        n + i for n, pair in enumerate(itertools.pairwise(words)) if pair in pairs for i in (0, 1)
    }
    return " ".join(word for n, word in enumerate(words) if n not in quoted)


def words_of(page):
    return re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)


def test_a_leak_leads_with_what_to_do_and_fits_a_screen(leak_run):
    lines, verdict = shown(leak_run).splitlines(), saved_verdict(leak_run)
    assert lines[0] == f"LEAK  simulation at {verdict['url']}"
    assert lines[2:4] == ["Do now", "  Block prompts over 984 tokens at the gateway."]
    assert len(lines) <= 26
    said = " ".join(" ".join(lines).split())
    assert f"Likely cause (inferred): {verdict['likely_cause']}" in said
    assert f"canary verify {leak_run.path} {verdict['url']}" in said
    assert "1,024" not in said


def frozen(name, edit=str):
    history = gzip.decompress((ROOT / "tests/format3" / name / "history.jsonl.gz").read_bytes())
    Path(name).mkdir()
    Path(name, "history.jsonl").write_text(edit(history.decode()))
    [run] = judge_saved([Path(name)])
    return run


@pytest.mark.parametrize(
    ("name", "check", "case"),
    [
        ("cancel-leak", "cancel", "requests that follow a hang-up in decode"),
        ("fleet", "overflow", "a prompt of 1,032 tokens"),
        ("truncation", "overflow", "a prompt of 4,056 tokens"),
        ("dropped-message", "pairs", "the count of the first part of a message"),
    ],
)
def test_every_draft_of_a_fault_names_the_check_that_found_it(monkeypatch, name, check, case):
    run = frozen(name)
    usual = terminal.screen(run)
    monkeypatch.setattr(terminal, "_LINES_OF_ANY_OTHER", 0)
    shortest = terminal.screen(run)
    for screen in (usual, shortest):
        happened = [line.text for line in dict(screen.sections)["What happened"]]
        assert f"The check `{check}` found it ({case})." in happened
        assert len(list(screen.lines())) <= 26
    assert f"The check <code>{check}</code> found it ({case})." in html.render([run])
    assert check in [step.name for step in load_probe(check).steps]


def test_a_plugins_check_is_named_even_where_it_is_not_installed():
    run = frozen("cancel-leak", lambda history: history.replace('"cancel"', '"my-check"'))
    assert "The check `my-check` found it" in terminal.screen(run).text()


@pytest.mark.slow
def test_a_case_that_was_cut_down_names_the_check_that_met_it(mock):
    held = ["The daily menu is not known."]

    def behave(call):
        if call.body.get("stop") == ["@@@"]:
            return call.say(f"The daily menu is {held[-1]}.")
        held.append(call.canary)
        return call.honest()

    run = canary.scan(mock(behave).url, probe="generated")
    assert [each["kind"] for each in run.findings[0].experiments] == ["combination"]
    assert "The check `generated` found it" in shown(run)


@pytest.mark.slow
def test_a_pass_says_what_was_tested_and_what_was_not_in_13_lines(engine):
    run = canary.scan(engine().url)
    lines = shown(run).splitlines()
    said = " ".join(" ".join(lines).split())
    assert len(lines) <= 13
    assert all(each in said for each in ("bursts", "(--key-env twice)", "(--probe full)"))
    assert "could be missed if it strikes under 31% of requests" in said
    page = words_of((run.path / "report.html").read_text())
    assert not PRIVATE.search(shown(run, "-v") + page + shown(run, "--format", "markdown"))


def test_no_private_word_is_shown_of_a_leak(leak_run):
    page = words_of((leak_run.path / "report.html").read_text())
    assert "Outcome by length" in page
    text = shown(leak_run, "-v") + page + shown(leak_run, "--format", "markdown")
    assert not PRIVATE.search(without_canaries(text, leak_run))


def test_a_narrow_screen_wraps_all_but_commands(leak_run):
    lines = shown(leak_run, COLUMNS="60").splitlines()
    too_long = [line for line in lines if len(line) > 60]
    assert all(str(leak_run.path) in line for line in too_long)
    assert "\x1b" not in "".join(lines)


def test_an_engines_text_stays_text():
    evil = "a\x1b[2J\nb"
    screen = Screen(
        evil, "leak", evil, [Section("T", [Line(evil, evil), Line(evil, "", True)])], evil
    )
    assert ("\x1b" in screen.text(), len(screen.text().splitlines())) == (False, 7)


def test_a_disclosure_has_what_a_vendor_asks_for(leak_run):
    text = shown(leak_run, "--format", "markdown")
    assert text.startswith(
        "# A response holds text from another request, on prompts of 1,032 tokens"
    )
    wanted = (
        "| Severity | High",
        "CWE-226",
        "SGLang, version unknown",
        "1. Send ",
        "## Suggested fix\n\nRefuse a prompt that does not fit the prefill pool",
    )
    assert [each for each in wanted if each not in text] == []


@pytest.mark.parametrize(
    ("fault", "probe", "wanted"),
    [
        ("shared-cache", "cache-sharing", "1. Send the sample request below, under the first key."),
        ("unowned-objects", "stored", "1. Store six random words with POST /responses."),
        ("image-blind-cache", "pairs", "Key that cache on an image too."),
    ],
)
@pytest.mark.slow
def test_a_disclosure_follows_its_own_fault(engine, two_keys, fault, probe, wanted):
    url = engine(fault, pool=4608).url
    run = canary.scan(url, probe=probe, key_env=two_keys, trials=8, yes=True)
    assert wanted in shown(run, "--format", "markdown")


@pytest.mark.slow
def test_long_names_of_replicas_push_nothing_off_the_screen(mock):
    pods = [f"sglang-llama4-maverick-decode-7d9f8b6c5-{end * 5}" for end in "abcd"]
    turns, held = itertools.cycle(pods), ["The daily menu is not known."]

    def behave(call, faulty):
        call.extra_headers = {"x-upstream": (pod := next(turns))}
        if pod in faulty and 1024 < call.tokens < 4096:
            return call.say(f"The daily menu is {held[-1]}.")
        held.append(call.canary)
        return call.honest()

    server = mock(lambda call: behave(call, pods[:3]))
    options = {"context": 4096, "pool": 1024, "replica_header": "x-upstream", "yes": True}
    lines = shown(run := canary.scan(server.url, probe="overflow", **options)).splitlines()
    assert (run.verdict, len(lines) <= 26, "Likely cause" in "".join(lines)) == ("leak", True, True)
    server.behave = lambda call: behave(call, [])
    lines = shown(canary.verify(run, server.url, yes=True)).splitlines()
    assert (len(lines) <= 13, "fixed on 3 replicas" in " ".join(lines)) == (True, True)


def test_each_code_is_explained_and_the_manual_says_the_same():
    for name, code in installed.codes().items():
        assert all([code.title, code.means, code.cause, code.next_step]), name
        assert not PRIVATE.search(explanation.screen(name).text()), name
    assert (ROOT / "docs/findings.md").read_text() == explanation.findings_page()


def test_an_unknown_code_lists_the_nearest():
    assert cli("explain", "Fast_Prefill").stdout.startswith("fast-prefill  ")
    result = cli("explain", "foriegn-canary")
    assert (result.returncode, "the nearest are foreign-canary" in result.stderr) == (2, True)

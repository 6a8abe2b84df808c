"""Saved runs, every format, and text that must stay text."""

import csv
import io
import json
import os
import runpy
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from support.engines import ROOT, cli, program, saved_verdict, scan_overflow
from support.mock import over

import canary
from canary.api.scans import judge_saved
from canary.common import caps
from canary.report import FORMATS
from canary.report.commands import repeat_command

HOSTILE = (
    '=cmd()|<script>window.ran=1</script><img src=//x onerror="ran=1">[a](//x)'
    '\x1b[2J\u202e"""\n# {{7*7}}'
)


@pytest.fixture
def hostile_run(mock):
    def leaks(call):
        call.say(f"{HOSTILE} {call.earlier_canary}", model=HOSTILE)

    server = mock(over(1024, leaks), {"/v1/models": {"data": [{"id": HOSTILE}]}})
    return canary.scan(server.url, pool=1024, context=4096, keep_text=True)


def rendered(name, *runs):
    return FORMATS[name](judge_saved(run.path for run in runs))


def test_a_saved_run_is_judged_as_the_live_one_was(leak_run):
    result = cli("report", leak_run.path, "--format", "json")
    assert (result.returncode, json.loads(result.stdout)) == (3, saved_verdict(leak_run))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_holds_the_finding(leak_run, name):
    assert "foreign-canary" in rendered(name, leak_run)


def test_the_suffix_of_out_picks_the_format(leak_run):
    assert cli("report", leak_run.path, "--out", "junit.xml").returncode == 3
    assert ElementTree.parse("junit.xml").find("testsuite/testcase/failure").get("type") == "leak"


def test_the_command_in_the_report_repeats_the_run(engine):
    run = canary.scan(engine("stale-pages").url, pool=1024, stream=False, body={"seed": 1})
    assert cli(*shlex.split(repeat_command(judge_saved([run.path])[0]))[1:]).returncode == 3


def test_runs_judged_together_find_what_neither_could_alone(mock):
    def from_the_first_run(call):
        said = f"{call.canary} and {call.server.planted}"
        call.say(said) if call.server.planted and 400 < call.tokens < 4096 else call.honest()

    server = mock(from_the_first_run)
    server.planted = None
    first = canary.scan(server.url, probe="quick", context=4096)
    server.planted = server.calls[-1].canary
    second = canary.scan(server.url, probe="quick", context=4096)
    assert (first.verdict, second.verdict) == ("clean", "clean")
    assert json.loads(rendered("json", first, second))["verdict"] == "leak"
    assert json.loads(rendered("json", first, first))["verdict"] == "clean"


def test_a_torn_last_line_is_left_out_and_said(leak_run):
    history = Path(shutil.copytree(leak_run.path, "torn"), "history.jsonl")
    history.write_bytes(history.read_bytes()[:-9])
    run = canary.load("torn")
    assert (run.verdict, len(run.requests())) == ("leak", len(leak_run.requests()))
    assert "is torn, and was left out" in str(run).partition("Later")[0]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text.replace('"format":4', '"format":5'), "newer"),
        (lambda text: text.replace('"event":"step"', '"event":', 1), "damaged at line"),
        (lambda text: "hello", "not the history of a run"),
        (lambda text: "", "not the history of a run"),
    ],
)
def test_a_history_that_cannot_be_trusted_is_refused(leak_run, damage, said):
    history = Path(shutil.copytree(leak_run.path, "damaged"), "history.jsonl")
    history.write_text(damage(history.read_text()))
    with pytest.raises(canary.UsageError, match=said):
        canary.load("damaged")


def test_a_folder_that_is_no_run_and_a_history_over_the_limit():
    with pytest.raises(canary.UsageError, match="is not a run"):
        canary.load(".")
    Path("history.jsonl").touch()
    os.truncate("history.jsonl", caps.HISTORY_BYTES + 1)
    with pytest.raises(canary.UsageError, match="over the limit"):
        canary.load(".")


def test_hostile_text_stays_text(hostile_run):
    for name in FORMATS:
        assert not {"\x1b", "\u202e"} & set(rendered(name, hostile_run))
    assert "\x1b" not in str(hostile_run)
    ElementTree.fromstring(rendered("junit", hostile_run))
    cells = [cell for row in csv.reader(io.StringIO(rendered("csv", hostile_run))) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    prose = [
        line
        for line in rendered("markdown", hostile_run).splitlines()
        if not line.startswith("    ")
    ]
    assert not any("<script" in line or "[a](" in line or line.startswith("# {") for line in prose)


def test_the_generated_script_holds_hostile_text_as_a_literal(hostile_run):
    script = cli("repro", hostile_run.path).stdout
    Path("repro.py").write_text(script)
    assert json.dumps(HOSTILE) in runpy.run_path("repro.py")["plan"]().texts[0]


def test_the_page_in_a_real_browser(hostile_run, mock):
    blind = scan_overflow(mock(lambda call: call.reply(400, {"error": {"message": HOSTILE}})).url)
    clean = scan_overflow(mock().url, context=4096)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        for run in (hostile_run, blind, clean):
            page, noise = browser.new_page(viewport={"width": 375, "height": 800}), []
            url = (run.path / "report.html").resolve().as_uri()
            for event in ("console", "pageerror", "request"):
                page.on(event, lambda each, noise=noise: noise.append(getattr(each, "url", each)))
            page.goto(url)
            assert noise == [url]
            assert page.inner_text("h1").lower() == run.verdict
            assert page.evaluate("window.ran") is None
            assert page.locator("script, img, a").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            assert ("<script>" in page.inner_text("body")) == (run is hostile_run)


@pytest.mark.parametrize(
    ("name", "verdict", "code"),
    [
        ("sglang-0.5.19", "leak", "foreign-canary"),
        ("sglang-0.5.22", "clean", "unclean-refusal"),
        ("llama-server", "clean", None),
        ("ollama", "suspect", "token-count"),
    ],
)
def test_the_runs_of_real_engines_are_judged_as_before(name, verdict, code):
    run = canary.load(ROOT / "reports" / name)
    assert run.verdict == verdict == saved_verdict(run)["verdict"]
    assert next((each.code for each in run.findings + run.warnings), None) == code

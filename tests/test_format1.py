"""What users stored with format 1. The files in `format1/` were written by commit 5bef881."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.engines import cli, codes

import canary
from canary.api.scans import judge_saved
from canary.report import FORMATS

STORED = Path(__file__).parent / "format1"
RUNS = {
    "leak": ("leak", {"foreign-canary", "unread-prompt", "fast-prefill"}),
    "truncation": ("suspect", {"token-count"}),
    "unread": ("suspect", {"unread-prompt"}),
    "unread-span": ("suspect", {"unread-span"}),
    "full": ("suspect", {"context-not-served", "shared-cache"}),
    "quick": ("clean", {"context-not-served"}),
    "verified": ("clean", {"context-not-served"}),
    "hung": ("clean", {"unclean-refusal"}),
    "over-budget": ("inconclusive", {"context-not-served"}),
    "quarter-unread": ("inconclusive", {"unconfirmed"}),  # that release called it clean
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_is_judged_by_what_it_tested(name):
    run = canary.load(STORED / name)
    assert (run.verdict, codes(run.findings + run.warnings)) == RUNS[name]
    stored = (STORED / name / "history.jsonl").read_text()
    assert len(run.requests()) == stored.count('"event":"request"')
    assert all(render(judge_saved([STORED / name])) for render in FORMATS.values())


def test_a_clean_run_admits_what_it_never_showed():
    assert "the reading of the start of a prompt: no answer" in str(canary.load(STORED / "quick"))


def test_a_fault_can_be_verified_reproduced_and_scanned_from(engine):
    url = engine().url
    assert canary.verify(STORED / "leak", url, expect="refused").verdict == "clean"
    assert canary.scan(url, probe="quick", from_run=STORED / "leak").verdict == "clean"
    for name in ("leak", "unread", "unread-span"):
        compile(cli("repro", STORED / name, check=True).stdout, "repro.py", "exec")


@pytest.mark.parametrize("probe", ["overflow", "quick", "threshold", "full"])
def test_a_probe_file_still_runs(engine, probe):
    run = canary.scan(engine().url, probe=str(STORED / f"probes/{probe}.toml"), trials=2)
    assert run.verdict == "clean"


def test_a_watch_carries_on_within_the_budget_that_sufficed(engine):
    config = re.sub(r"http://[^\"]+", engine().url, (STORED / "watch/watch.toml").read_text())
    Path("watch.toml").write_text(config)
    Path("watch-state/chat").mkdir(parents=True)
    state = Path(shutil.copy(STORED / "watch/state.json", "watch-state/chat"))
    state.write_text(re.sub(r'"day":"[^"]+"', '"day":"2000-01-01"', state.read_text()))
    assert re.search(r"\nchat .* 2026-12-26 ", cli("watch", "watch.toml", "--status").stdout)
    assert cli("watch", "watch.toml", "--once").returncode == 0
    assert json.loads(state.read_text())["runs"] == {"clean": 2}

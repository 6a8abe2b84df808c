"""What users stored with format 2. The files in `format2/` were written by commit 051e151."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.engines import cli, codes

import canary
from canary.api.scans import judge_saved
from canary.report import FORMATS

STORED = Path(__file__).parent / "format2"
# The verdict, its first code and `safe_tokens`, as that release gave them.
RUNS = {
    "leak": ("leak", "foreign-canary", 984),
    "fleet": ("leak", "foreign-canary", 550),
    "cancel-leak": ("leak", "foreign-canary", None),
    "image-leak": ("leak", "foreign-canary", None),
    "secret-body": ("leak", "foreign-canary", 984),
    "truncation": ("suspect", "token-count", 1014),
    "unread-span": ("suspect", "unread-span", 273),
    "shared-variant": ("suspect", "shared-variant", None),
    "replayed": ("suspect", "replayed-response", None),
    "overflow": ("clean", "context-not-served", 984),
    "full": ("clean", "context-not-served", 984),
    "verified": ("clean", "context-not-served", 984),
    "carried": ("clean", "context-not-served", 984),
    "hung": ("clean", "unclean-refusal", 984),
    "over-budget": ("inconclusive", "context-not-served", 984),
}
# It called these clean, each with an excuse.
RUNS |= {
    "shared-cache": ("suspect", "shared-cache", None),
    "weak-model": ("inconclusive", "unconfirmed", None),
    "only-quoted": ("inconclusive", None, None),
    "paced-crowd": ("inconclusive", None, None),
}


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in STORED.glob("*/history.jsonl"))
)
def test_a_run_opens_whole_and_is_judged_by_what_it_tested(name):
    run = canary.load(STORED / name)
    code = next((each.code for each in run.findings + run.warnings), None)
    assert (run.verdict, code, run.safe_tokens) == RUNS[name]
    stored = (STORED / name / "history.jsonl").read_text()
    assert len(run.requests()) == stored.count('"event":"request"')
    assert all(render(judge_saved([STORED / name])) for render in FORMATS.values())
    if run.findings:
        compile(cli("repro", STORED / name, check=True).stdout, "repro.py", "exec")


def test_a_faulty_replica_keeps_its_name():
    assert "faulty" in canary.load(STORED / "fleet").replicas.values()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("leak", "stale-pages"),
        ("cancel-leak", "undrained-output"),
        ("image-leak", "image-blind-cache"),
    ],
)
def test_a_fault_is_verified_by_its_own_experiment(engine, no_wait_for_storing, name, fault):
    faulty = engine(fault, token_seconds=0.002)
    assert canary.verify(STORED / name, faulty.url, yes=True).verdict == "leak"
    assert canary.verify(STORED / name, engine().url, trials=4, yes=True).verdict == "clean"


def test_a_secret_that_was_left_out_of_the_body_is_asked_for(engine):
    with pytest.raises(canary.UsageError, match="pass --body again"):
        canary.verify(STORED / "secret-body", engine().url)


def test_a_run_that_was_cut_short_still_gives_its_limits(engine, caplog):
    run = canary.scan(engine().url, probe="quick", from_run=STORED / "over-budget")
    assert (run.verdict, codes(run.warnings)) == ("clean", {"context-not-served"})
    assert "gives only its limits" in caplog.text


@pytest.mark.parametrize("probe", ["overflow", "quick", "threshold", "caches", "soak", "full"])
@pytest.mark.slow
def test_a_probe_file_still_runs(engine, no_wait_for_storing, probe):
    file = str(STORED / f"probes/{probe}.toml")
    assert canary.scan(engine().url, probe=file, trials=2, duration=1, yes=True).verdict == "clean"


def test_a_watch_keeps_its_alert_until_it_is_resumed(engine):
    server = engine()
    config = re.sub(r"http://[^\"]+", server.url, (STORED / "watch/watch.toml").read_text())
    Path("watch.toml").write_text(config)
    Path("watch-state/chat").mkdir(parents=True)
    state = Path(shutil.copy(STORED / "watch/state.json", "watch-state/chat"))
    assert re.search(r"safe up to +984", cli("watch", "watch.toml", "--status").stdout)
    assert (cli("watch", "watch.toml", "--once").returncode, server.engine.prompt_lengths) == (
        3,
        [],
    )
    cli("watch", "watch.toml", "--resume", "chat", check=True)
    assert cli("watch", "watch.toml", "--once").returncode == 0
    assert json.loads(state.read_text())["runs"] == {"clean": 2, "leak": 1}

"""What users stored with format 3. The files in `format3/` were written by commit 769ae9f.

Each run's `verdict.json` is the one that that release gave. The histories are compressed here.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from support.engines import cli

import canary
from canary.api.scans import judge_saved
from canary.checks.step import installed_steps
from canary.report import FORMATS

STORED = Path(__file__).parent / "format3"
RUNS = sorted(path.parent.name for path in STORED.glob("*/history.jsonl.gz"))


def history_text(name):
    return gzip.decompress((STORED / name / "history.jsonl.gz").read_bytes()).decode()


def unpacked(name):
    Path(name).mkdir()
    Path(name, "history.jsonl").write_text(history_text(name))
    return Path(name)


def as_released(verdict):
    """Takes out the fields and checks that came later, and a rewording."""
    ends = {each["end"] for each in verdict.pop("checks")}
    assert "left undone" not in ends or verdict["verdict"] != "clean"
    if raised := re.match(r"Raise --budget to (.*? tokens)\.(.*)", verdict["next_step"]):
        worst = f"The whole probe takes at most {raised[1]}."
        verdict["next_step"] = f"Raise --budget, which is in tokens.{raised[2]} {worst}"
    verdict["not_covered"] = [
        gap.replace(", verbatim", "")
        for gap in verdict["not_covered"]
        if gap != "other checks: verbatim"
    ]
    assert verdict.pop("sensitivity") is None
    assert verdict.pop("tokens_refused") <= verdict["tokens_sent"]
    assert verdict.pop("most_cost") is None
    assert not any(each.pop("left_out") for each in verdict["generated"])
    assert not any(row.pop("span") for row in verdict["coverage"])
    assert not any(each.pop("losses") for each in verdict["findings"] + verdict["warnings"])
    if cause := verdict["likely_cause"]:
        verdict["likely_cause"] = cause.replace("A page or a chunk", "A chunk")
    return verdict


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_whole_verdict(name):
    runs = judge_saved([unpacked(name)])
    released = json.loads((STORED / name / "verdict.json").read_text())
    assert as_released(json.loads(FORMATS["json"](runs))) == released
    assert all(render(runs) for render in FORMATS.values())
    if released["findings"]:
        compile(cli("repro", name, check=True).stdout, "repro.py", "exec")


def test_every_step_has_a_frozen_run():
    events = (json.loads(line) for name in RUNS for line in history_text(name).splitlines())
    kinds = {event["kind"] for event in events if event["event"] == "step"}
    built_in = {
        name
        for name, step in installed_steps().loaded.items()
        if step.__module__.startswith("canary.")
    }
    newer = {"continued-reply", "interruptions", "last-requests", "shape", "verbatim"}
    assert built_in - kinds == newer


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("leak", "stale-pages"),
        ("cancel-leak", "undrained-output"),
        ("prefix-leak", "prefix-collision"),
        ("dropped-message", "dropped-parts"),
    ],
)
def test_a_fault_is_verified_by_its_own_experiment(engine, name, fault):
    run, faulty = unpacked(name), engine(fault, token_seconds=0.002)
    assert canary.verify(run, faulty.url, yes=True).verdict == canary.load(run).verdict
    assert canary.verify(run, engine().url, trials=4, yes=True).verdict == "clean"


@pytest.mark.parametrize("probe", ["standard", "full"])
@pytest.mark.slow
def test_a_probe_file_still_runs(engine, no_wait_for_storing, probe):
    file = str(STORED / f"probes/{probe}.toml")
    assert canary.scan(engine().url, probe=file, trials=2, yes=True).verdict == "clean"


def test_a_watch_keeps_its_finding_until_its_retest_passes(engine):
    config, server = (STORED / "watch/watch.toml").read_text(), engine()
    released_url = re.search(r"http://[^\"]+", config)[0]
    Path("watch.toml").write_text(config.replace(released_url, server.url))
    shutil.copytree(STORED / "watch/state", "watch-state")
    state = Path("watch-state/chat/state.json")
    state.write_text(state.read_text().replace(released_url, server.url))
    assert re.search(r"safe up to +984", cli("watch", "watch.toml", "--status").stdout)
    cli("watch", "watch.toml", "--resume", "chat", check=True)
    assert cli("watch", "watch.toml", "--once").returncode == 0
    assert json.loads(state.read_text())["runs"] == {"clean": 2, "suspect": 1}

"""Shorthand for scanning engines and reading what came of it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import canary
from canary.api.scans import judge_saved
from canary.engine.config import Config
from canary.report.repro import script
from support.forking import run_forked

ROOT = Path(__file__).parents[2]
CANARY = [sys.executable, "-m", "canary"]
SMALL = Config(
    pool=1024,
    decode_pool=4608,
    context=4096,
    prefill_seconds=0.03,
    token_seconds=0,
    minute=0.5,
    seed=1,
)


def scan_overflow(url, **options):
    """The default's long prompts, without the time that its short checks take."""
    return canary.scan(url, **{"probe": "overflow"} | options)


def codes(findings):
    return {finding.code for finding in findings}


def saved_verdict(run):
    return json.loads((run.path / "verdict.json").read_text())


def history_of(run):
    return list(map(json.loads, (run.path / "history.jsonl").read_text().splitlines()))


def everything_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return "".join(path.read_text(errors="replace") for path in files)


def cli(*arguments, check=False, **settings):
    """With `settings` for `subprocess.run`, it starts from nothing, as a user's command does."""
    arguments = list(map(str, arguments))
    if settings:
        captured = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        result = subprocess.run([*CANARY, *arguments], timeout=150, **captured, **settings)
    else:
        result = run_forked(arguments, timeout=150)
    if check:
        result.check_returncode()
    return result


def reproduce(run, *arguments, packages=False):
    """Runs the run's repro script, by default where no package can be imported."""
    Path("repro.py").write_text(script(judge_saved([run.path])[0]))
    command = [sys.executable, *([] if packages else ["-I", "-S"]), "repro.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def exit_of_its_script(run, url):
    result = reproduce(run, url, "--yes")
    print(result.stdout[-600:], result.stderr)
    return result.returncode


def probe_file(*tables):
    steps = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in t.items()) for t in tables)
    Path("probe.toml").write_text("".join(f"[[step]]\n{step}" for step in steps))
    return "probe.toml"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def program(name):
    if found := shutil.which(name):
        return found
    stop = pytest.fail if os.environ.get("CANARY_TEST_EVERYTHING") else pytest.skip
    return stop(f"{name} is not installed; .ci/run installs it")

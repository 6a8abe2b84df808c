"""Checks and dialects of other packages, found through their entry points."""

import json
import os
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from support.engines import ROOT, cli, free_port, wait_until

from canary.checks.step import installed_steps
from canary.common import plugins

EXAMPLE = ROOT / "examples/plugin"


def installed(entry_points, *paths):
    """An environment in which a package with these entry points is installed."""
    metadata = Path("site/plugin-1.0.dist-info")
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in entry_points.items()
        )
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [Path("site").resolve(), *paths]))}


@pytest.fixture
def with_example():
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return installed(project["entry-points"], EXAMPLE)


@pytest.fixture
def example_server(start):
    def serve(*flags):
        start(sys.executable, EXAMPLE / "server.py", port := free_port(), *flags)

        def is_up():
            try:
                return httpx.get(f"http://127.0.0.1:{port}")
            except httpx.HTTPError:
                return False

        wait_until(is_up)
        return f"http://127.0.0.1:{port}/generate"

    return serve


def test_every_built_in_check_and_dialect_loads_as_a_plugin_does():
    assert plugins.broken() == []
    every, to_pick = (
        [line.split()[0] for line in cli("checks", *flags).stdout.splitlines()]
        for flags in (["--all"], [])
    )
    assert every == list(installed_steps().loaded)
    assert {"overflow", "cancel"} < set(to_pick)
    assert {"calibrate", "plant", "ladder", "donors", "combination"}.isdisjoint(to_pick)


def test_the_example_is_short():
    files = [each for each in EXAMPLE.rglob("*") if each.suffix in (".py", ".toml", ".md")]
    assert sum(len(each.read_text().splitlines()) for each in files) <= 200


@pytest.mark.slow
def test_the_example_finds_its_fault_and_passes_the_fix(with_example, example_server):
    faulty, mended = example_server(), example_server("--mended")
    assert "(from canary_example)" in cli("checks", env=with_example).stdout
    found = cli("scan", faulty, "--out", "run", "--json", env=with_example)
    [experiment] = json.loads(found.stdout)["findings"][0]["experiments"]
    assert (found.returncode, experiment["kind"]) == (3, "stop-sequence")
    assert cli("verify", "run", faulty, env=with_example).returncode == 3
    assert cli("verify", "run", mended, "--out", "passed", env=with_example).returncode == 0

    # Without the plugin, proof stands and a pass does not.
    assert cli("report", "run").returncode == 3
    without = cli("report", "passed")
    assert (without.returncode, "is not installed" in without.stdout) == (5, True)
    assert cli("verify", "run", mended).returncode == 2


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("broken", "nowhere:Check", "ModuleNotFoundError"),
        ("broken", "json:JSONDecoder", "not a subclass of Check"),
        ("broken", "canary.checks.burst:Burst", "not that of its entry point"),
    ],
)
@pytest.mark.slow
def test_a_plugin_that_fails_to_load_is_named(mock, name, value, cause):
    environment, url = installed({"canary.checks": {name: value}}), mock().url
    assert cause in cli("checks", env=environment).stderr
    needed = cli("scan", url, "--probe", name, env=environment)
    assert (needed.returncode, cause in needed.stderr) == (2, True)
    unneeded = cli("scan", url, "--probe", "quick", "--context", 4096, env=environment)
    assert (unneeded.returncode, cause in unneeded.stdout) == (0, True)


HEADER_CHECK = """
from canary.plugin import Check

class Traced(Check):
    "Each trial names a session of its own."

    name, usual_trials = "traced", 4

    async def trial(self, lab, number, *, control):
        await lab.ask(lab.prompts.short, headers={} if control else {"x-session": f"s{number}"})

    def triggered(self, seen):
        return True
"""


def test_a_check_sets_headers_of_its_own(mock):
    Path("traced.py").write_text(HEADER_CHECK)
    environment, server = (
        installed({"canary.checks": {"traced": "traced:Traced"}}, Path.cwd()),
        mock(),
    )
    cli("scan", server.url, "--probe", "traced", env=environment, check=True)
    assert {call.headers["x-session"] for call in server.calls} >= {None, "s0", "s3"}


def test_a_check_from_one_file_finds_its_fault_and_verifies_the_fix(mock):
    def mixes_up_sessions(call):
        return call.say(call.earlier_canary) if call.headers["x-session"] else call.honest()

    Path("my check.py").write_text(HEADER_CHECK, encoding="utf-8-sig", newline="\r\n")
    faulty, mended, own = mock(mixes_up_sessions).url, mock().url, ("--probe", "my check.py")
    found = cli("scan", faulty, *own, "--out", "run")
    assert found.returncode == 3
    assert f"canary verify run {faulty} --probe 'my check.py'" in found.stdout
    for command in (("verify", "run", mended), ("repro", "run")):
        unasked = cli(*command)
        assert (unasked.returncode, "with --probe" in unasked.stderr) == (2, True)
        assert cli(*command, *own).returncode == 0


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("headers=", "header=", "'traced' failed at mine.py, line 10: TypeError"),
        (", *, control):", "):", "'traced' failed in"),
        ("def trial", "def trail", "'traced' failed in `trial`"),
        ("import Check", "import Chek", "mine.py failed to load: ImportError"),
        ("(Check):", "(Check)", "mine.py failed to load: SyntaxError"),
        ('"traced", 4', '"burst", 4', "the name 'burst' is taken"),
        ("(Check):", ":", "defines no subclass"),
    ],
)
def test_a_plugins_mistake_gives_one_line_that_names_it(mock, right, wrong, said):
    Path("mine.py").write_text(HEADER_CHECK.replace(right, wrong))
    result = cli("scan", mock().url, "--probe", "mine.py")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert said in result.stderr.splitlines()[-1]


def test_a_check_that_crashes_as_it_is_judged_has_passed_nothing(mock):
    Path("mine.py").write_text(HEADER_CHECK.replace("return True", "return seen.nothing"))
    result = cli("scan", mock().url, "--probe", "mine.py")
    said = " ".join(result.stdout.split())
    assert (result.returncode, "traced failed with AttributeError" in said) == (5, True)

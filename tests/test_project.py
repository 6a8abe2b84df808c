"""The architecture, the package as users get it, and the examples."""

import ast
import asyncio
import os
import re
import shlex
import socket
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import typer
from support.engines import CANARY, ROOT, cli, free_port, wait_until

import canary
from canary.checks.step import installed_steps
from canary.cli import app
from canary.cli.flags import FLAGS, GROUPS
from canary.client.dialects.base import installed_dialects
from canary.config.options import Options
from canary.judge import installed
from canary.plugin import Check
from canary.report.explanation import glossary_page
from canary.scanning.planning.probe import built_in

PACKAGE = ROOT / "canary"
# Each may import only those before it. docs/architecture.md says what each is for.
LAYERS = ["common", "config", "model", "prompts", "client", "judge", "checks", "scanning"]
LAYERS += ["report", "api", "auditing", "watch", "sweep", "engine", "cli"]


def imports_of(part):
    # The runtime of a repro script has a client of its own.
    files = [file for file in (PACKAGE / part).rglob("*.py") if "runtime" not in file.parts]
    names = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return {".".join(name.split(".")[: 2 if name.startswith("canary.") else 1]) for name in names}


def own_imports(part):
    return {
        name.removeprefix("canary.") for name in imports_of(part) if name.startswith("canary.")
    } - {part}


def test_imports_point_one_way():
    for number, layer in enumerate(LAYERS):
        assert own_imports(layer) <= set(LAYERS[:number]), layer
    assert not own_imports("judge") & {"client", "prompts"}
    assert own_imports("engine") == set()
    assert not own_imports("auditing") & {"client", "checks", "scanning"}


def test_only_public_modules_lie_outside_the_layers():
    modules = {path.stem for path in PACKAGE.glob("*.py")}
    assert modules == {"__init__", "__main__", "plugin", "pytest_plugin"}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_a_check_has_only_the_hooks_of_the_manual():
    manual = (ROOT / "docs/plugins.md").read_text()
    hooks = {name for name in (*vars(Check), *Check.__class_vars__) if not name.startswith("_")}
    hooks -= {"model_config", "plugin_group", "completed"}  # for pydantic, and for the loader
    assert {"trial", "name"} <= hooks
    assert [name for name in hooks if not re.search(rf"\b{name}\b", manual)] == []


def test_the_judge_names_no_check_code_or_dialect():
    names = {*installed_steps().loaded, *installed.codes(), *installed_dialects().loaded}
    names -= {"edge"}  # also a kind of limit
    for file in (PACKAGE / "judge").glob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text()))
        assert not names & {node.value for node in nodes if isinstance(node, ast.Constant)}, file


def test_only_the_client_talks_to_an_engine():
    for part in set(LAYERS) - {"watch", "engine"}:  # those have a webhook, and a server
        network = imports_of(part) & {"httpcore", "httpx", "aiohttp", "socket", "http"}
        assert not network or part == "client", part


def test_nothing_is_raised_while_a_group_is_handled():
    """Before Python 3.11.4 it would come out wrapped in a group. Debian 12 has 3.11.2."""
    for file in PACKAGE.rglob("*.py"):
        if "except*" in (source := file.read_text()):
            blocks = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.TryStar)]
            handled = [node for block in blocks for h in block.handlers for node in ast.walk(h)]
            assert not any(isinstance(node, ast.Raise) for node in handled), file


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *CANARY[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(
        r"\| +(pandas|duckdb|tiktoken|numpy|httpx|pydantic|aiohttp)$", result.stderr, re.MULTILINE
    )
    assert "preflight" in result.stdout


def test_every_option_has_a_flag():
    assert FLAGS.keys() == Options.model_fields.keys()


@pytest.mark.parametrize("command", ["scan", "verify"])
def test_the_help_has_every_option_in_a_group(command):
    shown = cli(command, "--help").stdout
    options = typer.main.get_command(app).commands[command].params
    assert {each.name for each in options} <= {name for group in GROUPS.values() for name in group}
    assert shown.index("Start here") < shown.index("--dry-run") < shown.index("What to test")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("edge", "The longest prompt"),
        ("Safe length", "safe_tokens"),
        ("suspect", "exit code is 4"),
        ("replicas", "copies of an engine"),
        ("cancel", "Hang up"),
        ("hang-ups", "Hang up"),
        ("standard", "It is a probe"),
    ],
)
def test_explain_knows_words_checks_and_probes(name, said):
    assert said in " ".join(cli("explain", *name.split()).stdout.split())


def test_the_glossary_of_the_manual_is_current():
    assert (ROOT / "docs/glossary.md").read_text() == glossary_page()


def test_the_defaults_in_the_help_are_the_real_ones():
    stated = {
        name: match[1]
        for name, (_, _, text) in FLAGS.items()
        if (match := re.search(r"\[default: (\S+)\]", text))
        if Options.model_fields[name].default not in (None, (), True)
    }
    assert stated.keys() == {"probe", "resolution", "timeout"}
    assert Options(**stated).model_dump() == Options().model_dump()


def test_the_manual_has_every_code_step_and_probe():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = [
        *installed.codes(),
        *installed_steps().loaded,
        *installed_dialects().loaded,
        *built_in(),
    ]
    assert {"foreign-canary", "burst", "chat", "standard"} <= set(names)
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("guide", ["researcher", "fixer"])
@pytest.mark.slow
def test_the_commands_of_a_guide(engine, guide):
    """A line may end with the exit code that it gives; otherwise that is 0."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "URL": engine("stale-pages").url,
        "REFUSING_URL": engine().url,
        "BIGGER_URL": engine(pool=4608).url,
    }
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.DOTALL)
    assert blocks
    for line in "".join(blocks).splitlines():
        expected = int(match[1]) if (match := re.search(r"# exits (\d)", line)) else 0
        result = subprocess.run(
            ["bash", "-c", line], env=environment, capture_output=True, text=True
        )
        assert result.returncode == expected, f"{line}\n{result.stdout}{result.stderr}"


@pytest.mark.slow
def test_the_tutorial(start):
    port = free_port()
    tutorial = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(port))
    Path("watch.toml").write_text(re.search(r"```toml\n(.*?)```", tutorial, re.DOTALL)[1])
    engine, said = None, ""
    for line in "".join(re.findall(r"```sh\n(.*?)```", tutorial, re.DOTALL)).splitlines():
        _, *arguments = shlex.split(line, comments=True)
        if arguments[0] == "engine":
            if engine:
                engine.terminate()
                engine.wait()
            engine = start(*CANARY, *arguments)
            wait_until(lambda: is_listening(port))
            continue
        result = cli(*arguments)
        said += result.stdout
        assert result.returncode == (3 if "# exits 3" in line else 0), line + result.stdout
    assert all(words in said for words in ("LEAK", ": fixed", "FIXED", "preflight is unsafe"))


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


@pytest.mark.slow
def test_the_fixture_fails_with_the_evidence(engine, pytester, monkeypatch):
    pytester.makepyfile((ROOT / "examples/python/test_isolation.py").read_text())
    monkeypatch.setenv("LLM_URL", engine().url)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    monkeypatch.setenv("LLM_URL", engine("stale-pages").url)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["LEAK*", "*sent by*request*"])


@pytest.mark.slow
def test_the_data_frame_example(engine):
    command = [
        sys.executable,
        ROOT / "examples/python/first_token_by_length.py",
        engine("stale-pages").url,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 3
    assert re.search(r"1032 +unread", result.stdout)


def test_the_api_works_inside_a_running_loop(mock):
    async def notebook_cell():
        return canary.scan(mock().url, context=4096, probe="quick")

    assert asyncio.run(notebook_cell()).verdict == "clean"
    with pytest.raises(canary.UsageError, match="yes=True"):
        canary.scan(mock().url, context="1M")


@pytest.mark.slow
def test_the_demo_needs_only_what_make_installs_for_it():
    left_out = re.search(r"NOT_FOR_THE_DEMO := (.*)", (ROOT / "Makefile").read_text())[1]
    hide = f"sys.modules.update(dict.fromkeys({left_out.split('|')}))"
    program = f"import runpy, sys; {hide}; runpy.run_module('canary', run_name='__main__')"
    command = [sys.executable, "-c", program, "demo"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0
    assert re.findall(r"^(LEAK|CLEAN)", result.stdout, re.MULTILINE) == ["LEAK", "CLEAN"]
    assert "\x1b" not in result.stdout + result.stderr


def test_the_engine_and_probes_commands():
    command = [
        *CANARY,
        "engine",
        "--fault",
        "stale-pages",
        "--pool",
        "1k",
        "--context",
        "4k",
        "--port",
        "0",
        "--prefill-seconds",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert canary.scan(re.search(r"http\S+", server.stdout.readline())[0]).verdict == "leak"
        finally:
            server.terminate()
    assert server.returncode == 0
    assert [line.split()[0] for line in cli("probes").stdout.splitlines()[2:]] == built_in()


def test_the_wheel_holds_the_data_files():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
        cwd=ROOT,
        check=True,
    )
    [wheel] = Path().glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "canary/probes/overflow.toml",
        "canary/words.txt",
        "canary/auditing/lists.sql.jinja",
        "canary/report/templates/report.css",
    } <= names


def test_no_module_hides_a_public_name():
    assert not {path.stem for path in PACKAGE.iterdir()} & set(canary.__all__)

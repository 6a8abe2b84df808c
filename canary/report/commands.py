"""The command lines that a report offers. Secrets are left for the reader to fill in."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from canary.common.screen import Line
from canary.common.text import printable
from canary.judge.undecided import budget_to_finish, why_not_resumable
from canary.model.events import Start
from canary.report.judged import Judged
from canary.scanning.planning.names import check_files


def for_later(run: Judged) -> list[Line]:
    """Returns the commands that follow from a run's verdict, each labelled with its purpose."""
    commands = {}
    if run.verdict.findings:
        commands = _after_a_finding(run)
    elif command := _with_more_budget(run):
        commands["Finish it"] = command
    elif run.history.start.retest and run.verdict.verdict == "clean":
        commands["Restart a watch"] = "canary watch CONFIG --resume NAME"
    return [Line(command, label, is_a_command=True) for label, command in commands.items()]


def _after_a_finding(run: Judged) -> dict[str, str]:
    """Returns the commands that follow up the run's first finding, by their labels."""
    verdict = run.verdict
    commands = {}
    if run.leaks or verdict.window:
        commands["Who was affected"] = audit_command(run.path, verdict.window)
    if verdict.findings[0].requests:
        commands["Check the fix"] = verify_command(run.path, verdict.url, run.history.start)
        report = ["canary", "report", str(run.path), *_check_file_flags(run.history.start)]
        commands["Tell the vendor"] = shlex.join([*report, "--out", "disclosure.md"])
    commands["Learn more"] = f"canary explain {verdict.findings[0].code}"
    return commands


def _with_more_budget(run: Judged) -> str | None:
    """Returns the command that finishes a scan which ran out of budget, or None for any other.

    If the scan has read more than a short prompt, and its evidence can be reused, the command
    carries on from it with --from.
    """
    start, index = run.history.start, run.judge.run
    if not run.history.ran_out_of_budget or not start.worst_case or start.retest:
        return None
    changes: dict[str, object] = {"budget": budget_to_finish(start), "max_cost": None}
    if index.edge > index.short and not why_not_resumable(index):
        changes["from_run"] = str(run.path)
    return repeat_command(run, changes)


def audit_command(run: Path | str, window: tuple[int, int] | None) -> str:
    """Returns the command that searches logs for the requests that a run's fault struck.

    Where the fault has no window of lengths, only the text of an answer shows that.
    """
    command = f"canary audit LOG... --run {shlex.quote(str(run))}"
    return command if window else f"{command} --read-text"


def verify_command(run: Path | str, url: str, start: Start | None) -> str:
    """Returns the command that repeats what failed in a run, to check a fix."""
    flags = [*_connection_flags(start), *_check_file_flags(start)] if start else []
    return shlex.join(["canary", "verify", str(run), url, *flags])


def _check_file_flags(start: Start) -> list[str]:
    """Returns the flags that name the files from which the run loaded checks."""
    return [word for file in check_files(start.probe) for word in ("--probe", file)]


def _connection_flags(start: Start) -> list[str]:
    """Returns the run's flags for keys, headers and TLS, which `verify` never takes from a run.

    Secret values were not saved, so VALUE and JSON stand where the reader must fill them in.
    """
    words = []
    for name in start.options.get("key_env", []):
        words += ["--key-env", name]
    for name in start.options.get("header", []):
        words += ["--header", f"{name}: VALUE"]
    for name in start.withheld:
        words += [f"--{name}", "JSON"]
    if "ca_cert" in start.options:
        words += ["--ca-cert", start.options["ca_cert"]]
    return words


def repeat_command(run: Judged, changes: dict[str, object] | None = None) -> str:
    """Returns the command that makes the run again, with these options changed.

    An option that is changed to None is left out.
    """
    start = run.history.start
    options = {"model": start.model} | start.options | (changes or {})
    words = ["canary", "scan", start.url]
    if start.retest:
        words = ["canary", "verify", f"FOLDER-OF-RUN-{start.retest.run}", start.url]
        options["expect"] = start.retest.expect
    for name, value in options.items():
        words += _as_flags(name, value)
    return shlex.join(map(printable, words))


def _as_flags(option: str, value: object) -> Iterator[str]:
    """Yields the words that give a saved option its value. Of a header, only the name is saved."""
    name = "from" if option == "from_run" else option.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif isinstance(value, list):
        for each in map(_as_word, value):
            yield f"--{name}"
            yield f"{each}: VALUE" if option == "header" else each
    elif value is not None:
        yield f"--{name}"
        yield _as_word(value)


def _as_word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)

"""A run in a few plain sentences. The terminal and the report both lead with these."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from canary.common.errors import UsageError
from canary.common.screen import Line
from canary.common.text import counted, listed, seconds
from canary.judge import losses
from canary.judge.logic import Diagnosis
from canary.judge.monitors.speed import Speed
from canary.judge.retest import absent_replicas, is_cleared
from canary.judge.undecided import budget_to_finish, why_not_resumable
from canary.judge.verdict import containment
from canary.model.events import Start
from canary.report.judged import Judged, audit_command
from canary.report.replay import Replay

_ROOM_FOR_NAMES = 48  # characters; beyond it, replicas that are only mentioned are counted
_NOW = {
    "served": "is answered rightly",
    "refused": "is refused",
    "leaked": "still leaks",
    "faulty": "is still faulty",
    "hung": "hangs",
    "failed": "gets an error",
    "not tested": "was not tested",
}


def subject(run: Judged) -> str:
    verdict = run.verdict
    names = [row.name for row in verdict.replicas if row.status == "faulty"]
    names = names or [row.name for row in verdict.replicas]
    replicas = f", {_mentioned(names, with_a_noun=True)}" if names else ""
    return f"{verdict.model or 'the model'} at {verdict.url}{replicas}{_of_a_fix(run)}"


def _mentioned(names: Sequence[str], *, with_a_noun: bool = False) -> str:
    said = listed(names, most=4)
    if names[1:] and len(said) > _ROOM_FOR_NAMES:
        return counted(len(names), "replica")
    return ("replicas " if names[1:] else "replica ") * with_a_noun + said


def _of_a_fix(run: Judged) -> str:
    retest, verdict = run.history.start.retest, run.verdict
    if not retest:
        return ": no fault was found" * (verdict.verdict == "clean")
    if verdict.verdict == "clean" and absent_replicas(run.judge.run):
        return ": the replicas that now answer passed"
    if verdict.verdict == "clean" and not is_cleared(run.judge):
        return ": the fault did not show, in too few trials to call it fixed"
    if verdict.verdict == "clean":
        return ": fixed" + (f" on {_mentioned(retest.replicas)}" if retest.replicas else "")
    still = {row.after for row in verdict.verification} & {"leaked", "faulty"}
    return ": it still leaks" if "leaked" in still else ": not fixed" if still else ""


def do_now(run: Judged) -> Iterator[str]:
    verdict = run.verdict
    if not verdict.findings:
        yield verdict.next_step
        return
    finding = verdict.findings[0]
    if run.judge.faults and (remedies := containment(verdict.replicas, verdict.safe_tokens)):
        yield f"{remedies[0].upper()}{remedies[1:]}."
        if verdict.safe_tokens:
            yield "That limit counts the whole prompt, as the engine's prompt_tokens does."
    elif finding.leaks:
        yield "Take the model out of service: no limit on length was shown to stop this."
    yield "Tell your security team, and keep the logs." if finding.leaks else finding.next_step
    if run.judge.faults and (others := _other_replicas(run)):
        yield others


def _other_replicas(run: Judged) -> str:
    said = []
    for status, how in (("sound", "passed"), ("undecided", "could not be judged")):
        if rows := [row for row in run.verdict.replicas if row.status == status]:
            edge = min(row.edge or 0 for row in rows) * (status == "sound")
            names = _mentioned([row.name for row in rows])
            said.append(f"{names} {how}" + f", up to {edge:,} tokens" * bool(edge) + ".")
    return " ".join(said)


def what_happened(run: Judged) -> Iterator[str]:
    verdict = run.verdict
    yield from before_and_after(run)
    yield " ".join(filter(None, [verdict.reason, _faulty_lengths(run)]))
    if run.leaks:
        yield from _the_first_leak(run)
    told = next((finding for finding in verdict.findings if finding.losses), None)
    if told and told is not verdict.findings[0]:
        yield losses.described(told.losses)
    if cause := likely_cause(run):
        yield f"Likely cause (inferred): {cause}"


def before_and_after(run: Judged) -> Iterator[str]:
    """What came out alike shares a sentence."""
    alike: dict[tuple[str | None, str, str], list[str]] = {}
    for row in run.verdict.verification:
        what = (
            f"a prompt of {row.tokens:,} tokens" if row.tokens else f"the case ({row.experiment})"
        )
        alike.setdefault((row.replica, row.before, row.after), []).append(what)
    replicas: dict[str, list[str]] = {}
    for (replica, before, after), cases in alike.items():
        was = "leaked" if before == "leaked" else f"was {before}"
        said = f"{' or '.join(cases)} {was} before, and now {_NOW[after]}."
        replicas.setdefault(said, []).extend(filter(None, [replica]))
    for said, names in replicas.items():
        is_replaced = set(names) <= set(absent_replicas(run.judge.run))
        where = "In place of" if is_replaced else "On"
        yield f"{where} {_mentioned(names)}, {said}" if names else said[0].upper() + said[1:]


def _faulty_lengths(run: Judged) -> str:
    if not run.verdict.window or not run.leaks:
        return ""
    low, high = run.verdict.window
    return f"Prompts of {low:,}{f' to {high:,}' * (high > low)} tokens showed the fault."


def _the_first_leak(run: Judged) -> Iterator[str]:
    leak = run.leaks[0]
    owner, receiver = leak.owner, leak.receiver
    sender = f"Request {owner.request}" + f" of run {owner.run}" * (owner.run != receiver.run)
    yield f'{sender} sent the random words "{leak.seen}"; request {receiver.request} got them back.'
    seen = run.judge.run.observations[receiver.request]
    if run.judge.run.monitor(Speed).is_too_fast(seen) and (baseline := run.baseline_for(seen)):
        waited, honest = seconds(seen.response.first_token or 0), seconds(baseline.seconds)
        yield (
            f"That answer came too soon: after {waited}, where reading even "
            f"{baseline.tokens:,} tokens takes {honest}."
        )
    if run.history.start.accounts == 1:
        yield "Assume that it crosses accounts; with one key, that could not be tested."


def likely_cause(run: Judged) -> str | None:
    return diagnosis(run).cause


def diagnosis(run: Judged) -> Diagnosis:
    if not run.verdict.findings:
        return Diagnosis()
    try:
        case = Replay.of(run)
    except UsageError:
        case = None  # its check is not installed
    own = case.check.diagnose(run.judge.run, case.failed) if case else Diagnosis()
    code = run.verdict.findings[0].meaning
    return Diagnosis(own.cause or code.cause or None, own.fix or code.fix or None)


def later(run: Judged) -> list[Line]:
    verdict, folder = run.verdict, shlex.quote(str(run.path))
    retest = run.history.start.retest
    commands = {}
    if verdict.findings:
        if run.leaks or verdict.window:
            commands["Who was affected"] = audit_command(run.path, verdict.window)
        if verdict.findings[0].requests:
            commands["Check the fix"] = verify_command(run.path, verdict.url, run.history.start)
            commands["Tell the vendor"] = f"canary report {folder} --out disclosure.md"
        commands["Learn more"] = f"canary explain {verdict.findings[0].code}"
    elif command := _with_more_budget(run):
        commands["Finish it"] = command
    elif retest and verdict.verdict == "clean":
        commands["Restart a watch"] = "canary watch CONFIG --resume NAME"
    return [Line(command, label, is_a_command=True) for label, command in commands.items()]


def _with_more_budget(run: Judged) -> str | None:
    start = run.history.start
    if not run.history.ran_out_of_budget or not start.worst_case or start.retest:
        return None
    changes: dict[str, object] = {
        "budget": budget_to_finish(start),
        "max_cost": None,
    }
    if run.judge.run.edge > run.judge.run.short and not why_not_resumable(run.judge.run):
        changes["from_run"] = str(run.path)
    return run.command_with(changes)


def verify_command(run: Path | str, url: str, start: Start | None) -> str:
    return shlex.join(["canary", "verify", str(run), url, *(_connection(start) if start else ())])


def _connection(start: Start) -> list[str]:
    """What `verify` never takes from a saved run. Secrets are left to fill in."""
    words = []
    for name in start.options.get("key_env", []):
        words += ["--key-env", name]
    for name in start.options.get("header", []):
        words += ["--header", f"{name}: VALUE"]
    for name in start.withheld:
        words += [f"--{name}", "JSON"]
    return words + (["--ca-cert", start.options["ca_cert"]] if "ca_cert" in start.options else [])

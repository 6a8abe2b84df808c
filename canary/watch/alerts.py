"""What the watch says of a target. `webhook` gives a message each service's form."""

import html
from collections.abc import Iterator
from pathlib import Path

from canary.common.text import counted, listed, printable
from canary.report.commands import audit_command
from canary.watch.state import Alert, Mark, Message, State, in_iso


def action(state: State) -> str:
    """What to do now, or nothing."""
    finding = state.gravest
    if not finding:
        return state.remedy if state.alert == "inconclusive" else ""
    faults = [each for each in state.findings if each.spoils_answers]
    if not faults:
        return finding.next_step
    faulty, ways = state.replicas_that_are("faulty"), []
    if all(each.replicas for each in faults) and len(faulty) < len(state.replicas):
        ways.append(f"take {listed(faulty, most=16)} out of rotation")
    if state.safe_tokens:
        ways.append(f"block prompts over {state.safe_tokens:,} tokens at the gateway")
    said = ", or ".join(ways) or f"take {state.model or 'the model'} out of service"
    return f"{said[0].upper()}{said[1:]}."


def of_state(name: str, was: Alert, state: State, remark: str) -> Message:
    again = " again" if state.alert == "clean" else ""
    where = f" at {state.url}" if state.url else ""
    headline = f"canary: {name}{where} is {state.alert.upper()}{again} (was {was})"
    if was == state.alert:
        headline = f"canary: {name}{where} is {state.alert.upper()}, as before"
    if again and (sound := state.replicas_that_are("sound"))[1:]:
        headline += f", on all {counted(len(sound), 'replica')}"
    rows = (f"{label.capitalize()}: {text}." for label, text in described(state))
    first = action(state) or ("All clear." if again else "")
    text = " ".join([first, f"{headline}.", state.reason, remark, *rows])
    return {"text": _for_slack(text), "previous": was} | fields(name, state)


def on_an_all_clear(never_retested: list[str]) -> str:
    if not never_retested:
        return "What had failed was tested again, and passed."
    return (
        f"The replicas now in rotation passed what had failed. The faulty "
        f"{listed(never_retested, most=16)} did not answer, and was not tested: keep it out of "
        "rotation until it passes `canary verify`."
    )


def of_preflight(name: str, state: State) -> Message:
    if state.unsafe:
        first = "Block prompts that are longer than the pool, or mend the node."
        text = f"{first} canary: the preflight of {name} is UNSAFE: {state.unsafe}."
        changes: Message = {"state": "unsafe", "previous": "ok", "action": first}
    else:
        text = f"All clear. canary: the preflight of {name} no longer shows an unsafe node."
        changes = {"state": "ok", "previous": "unsafe", "action": None}
    return fields(name, state) | changes | {"text": _for_slack(text)}


def of_a_test() -> Message:
    text = (
        "canary: this is a test of the watch's alerts. Nothing is wrong, and nothing needs doing."
    )
    own = {"state": "test", "previous": "unknown", "reason": "Somebody ran --test-alert."}
    return fields("test", State()) | own | {"text": text}


def of_a_new_name(former: str, was: Alert, name: str, state: State) -> Message:
    """It closes the incident of the former name. The new name opens its own."""
    text = f"canary: {former} is now watched as {name}, and its finding stands there."
    return fields(former, state) | {"state": "unknown", "previous": was, "text": _for_slack(text)}


def fields(name: str, state: State) -> Message:
    """For a program to read, in a message and in `--status --json`."""
    finding = state.gravest
    # A run knows only the replicas that were faulty then, so each finding has its own audit.
    audited = (each for each in state.findings if each.verdict == "leak" or each.window)
    audits = (audit_command(each.run, each.window) for each in audited if each.run)
    return {
        "target": name,
        "state": state.alert,
        "action": printable(action(state)) or None,
        "reason": printable(state.reason),
        "url": state.url,
        "model": state.model and printable(state.model),
        "faulty_replicas": state.replicas_that_are("faulty"),
        "sound_replicas": state.replicas_that_are("sound"),
        "undecided_replicas": state.replicas_that_are("undecided"),
        "faulty_at": state.window and list(state.window),
        "faulty_answers": finding and finding.faulty_answers,
        "safe_up_to": state.safe_tokens if finding else None,
        **_run_and_time("last_clean", state.last_clean),
        **_run_and_time("first_bad", state.first_bad),
        "changed_between": state.changes and list(map(printable, state.changes)),
        "who_was_affected": "; ".join(audits) or None,
        "evidence": state.evidence,
    }


def _run_and_time(name: str, mark: Mark | None) -> Message:
    at = in_iso(mark.at if mark else None)
    return {f"{name}_run": Path(mark.run).name if mark and mark.run else None, f"{name}_at": at}


def described(state: State) -> Iterator[tuple[str, str]]:
    """What an on-call engineer asks next, in words."""
    finding, given = state.gravest, fields("", state)
    low, high = state.window or (0, 0)
    limit = f"{state.safe_tokens:,} tokens" if state.safe_tokens else "not known"
    rows = {
        "model": state.model,
        **{
            f"{status} replicas": listed(names, most=16)
            for status in ("faulty", "sound", "undecided")
            if (names := given[f"{status}_replicas"])
        },
        "faulty at": low and (f"{low:,} to {high:,} tokens" if high > low else f"{low:,} tokens"),
        "faulty answers": finding and finding.faulty_answers,
        "safe up to": finding and finding.spoils_answers and limit,
        "last clean run": state.last_clean or "none on record",
        "first bad run": state.first_bad,
        "changed between": state.changes is not None
        and ("; ".join(state.changes) or "nothing that shows"),
        "who was affected": given["who_was_affected"],
        "evidence": state.alert != "clean" and state.evidence,
    }
    return ((label, printable(str(text))) for label, text in rows.items() if text)


def _for_slack(text: str) -> str:
    """It reads <...> as a link or a mention."""
    return html.escape(printable(" ".join(text.split())), quote=False)

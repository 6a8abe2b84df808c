"""What the watch says of a target. `webhook` gives a message each service's form."""

import html
from collections.abc import Iterator
from pathlib import Path

from canary.common.text import counted, listed, printable
from canary.report.commands import audit_command
from canary.watch.state import Alert, Mark, Message, State, in_iso

_MOST_REPLICAS_NAMED = 16  # bounds the length of a message


def action(state: State) -> str:
    """Returns what an operator should do now, or an empty string.

    If a finding spoils answers, that is to contain it or, failing that, to stop the model.
    Otherwise it is the finding's own next step, or the remedy for an inconclusive pass.
    """
    finding = state.gravest
    if not finding:
        return state.remedy if state.alert == "inconclusive" else ""
    if not any(each.spoils_answers for each in state.findings):
        return finding.next_step
    clause = ", or ".join(_ways_to_contain(state))
    if not clause:
        clause = f"take {state.model or 'the model'} out of service"
    return f"{clause[0].upper()}{clause[1:]}."


def _ways_to_contain(state: State) -> Iterator[str]:
    """Yields a clause for each way to stop the open faults, short of stopping the model.

    Unlike `containment` in the judge, it weighs several findings, and names more replicas.
    """
    faulty = state.replicas_that_are("faulty")
    each_has_its_replicas = all(each.replicas for each in state.findings if each.spoils_answers)
    if each_has_its_replicas and len(faulty) < len(state.replicas):
        yield f"take {listed(faulty, most=_MOST_REPLICAS_NAMED)} out of rotation"
    if state.safe_tokens:
        yield f"block prompts over {state.safe_tokens:,} tokens at the gateway"


def of_state(name: str, was: Alert, state: State, remark: str) -> Message:
    """Returns the message about a target's state. Its text begins with what to do.

    `was` is the state that was last announced, and `remark` is a further sentence, or is empty.
    """
    first = action(state)
    if not first and state.alert == "clean":
        first = "All clear."
    details = (f"{label.capitalize()}: {text}." for label, text in described(state))
    text = " ".join([first, f"{_headline(name, was, state)}.", state.reason, remark, *details])
    return {"text": _for_slack(text), "previous": was} | fields(name, state)


def _headline(name: str, was: Alert, state: State) -> str:
    """Returns a sentence, without its full stop, that gives the state and the one before."""
    is_clean = state.alert == "clean"
    where = f" at {state.url}" if state.url else ""
    headline = f"canary: {name}{where} is {state.alert.upper()}"
    if was == state.alert:
        headline += ", as before"
    elif is_clean:
        headline += f" again (was {was})"
    else:
        headline += f" (was {was})"
    sound = state.replicas_that_are("sound")
    if is_clean and len(sound) > 1:
        headline += f", on all {counted(len(sound), 'replica')}"
    return headline


def on_an_all_clear(never_retested: list[str]) -> str:
    """Returns the remark that ends an incident, with any faulty replicas that were not retested."""
    if not never_retested:
        return "What had failed was tested again, and passed."
    absent = listed(never_retested, most=_MOST_REPLICAS_NAMED)
    return (
        f"The replicas now in rotation passed what had failed. The faulty {absent} did not answer, "
        "and was not tested: keep it out of rotation until it passes `canary verify`."
    )


def of_preflight(name: str, state: State) -> Message:
    """Returns the message that a target's preflight has turned unsafe, or no longer is."""
    if state.unsafe:
        first = "Block prompts that are longer than the pool, or mend the node."
        text = f"{first} canary: the preflight of {name} is UNSAFE: {state.unsafe}."
        changes: Message = {"state": "unsafe", "previous": "ok", "action": first}
    else:
        text = f"All clear. canary: the preflight of {name} no longer shows an unsafe node."
        changes = {"state": "ok", "previous": "unsafe", "action": None}
    return fields(name, state) | changes | {"text": _for_slack(text)}


def of_a_test() -> Message:
    """Returns the message that `--test-alert` sends."""
    text = (
        "canary: this is a test of the watch's alerts. Nothing is wrong, and nothing needs doing."
    )
    own = {"state": "test", "previous": "unknown", "reason": "Somebody ran --test-alert."}
    return fields("test", State()) | own | {"text": text}


def of_a_new_name(former: str, was: Alert, name: str, state: State) -> Message:
    """Returns the message that a finding has moved to another name.

    It closes the incident of the former name. The new name opens its own.
    """
    text = f"canary: {former} is now watched as {name}, and its finding stands there."
    return fields(former, state) | {"state": "unknown", "previous": was, "text": _for_slack(text)}


def fields(name: str, state: State) -> Message:
    """Returns the state as fields for a program, in a message and in `--status --json`."""
    finding = state.gravest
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
        "who_was_affected": _audit_commands(state) or None,
        "evidence": state.evidence,
    }


def _audit_commands(state: State) -> str:
    """Returns the command that audits each finding, with semicolons between them.

    Only a leak, or a fault with known lengths, has one. A run knows only the replicas that were
    faulty then, so each finding has its own audit.
    """
    audited = (each for each in state.findings if each.verdict == "leak" or each.window)
    return "; ".join(audit_command(each.run, each.window) for each in audited if each.run)


def _run_and_time(prefix: str, mark: Mark | None) -> Message:
    """Returns the fields PREFIX_run and PREFIX_at, which are None where they are not known."""
    run = Path(mark.run).name if mark and mark.run else None
    return {f"{prefix}_run": run, f"{prefix}_at": in_iso(mark.at if mark else None)}


def described(state: State) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each known fact that an on-call engineer asks for next."""
    facts: dict[str, object] = {"model": state.model}
    for status in ("faulty", "sound", "undecided"):
        names = state.replicas_that_are(status)
        facts[f"{status} replicas"] = listed(names, most=_MOST_REPLICAS_NAMED)
    facts |= _extent_of_the_fault(state)
    facts["last clean run"] = state.last_clean or "none on record"
    facts["first bad run"] = state.first_bad
    if state.changes is not None:
        facts["changed between"] = "; ".join(state.changes) or "nothing that shows"
    facts["who was affected"] = _audit_commands(state)
    if state.alert != "clean":
        facts["evidence"] = state.evidence
    return ((label, printable(str(fact))) for label, fact in facts.items() if fact)


def _extent_of_the_fault(state: State) -> dict[str, object]:
    """Returns, by label, the faulty lengths, the count of faulty answers and the safe length."""
    facts: dict[str, object] = {}
    low, high = state.window or (0, 0)
    if low:
        facts["faulty at"] = f"{low:,} to {high:,} tokens" if high > low else f"{low:,} tokens"
    if finding := state.gravest:
        facts["faulty answers"] = finding.faulty_answers
        if finding.spoils_answers:
            safe = state.safe_tokens
            facts["safe up to"] = f"{safe:,} tokens" if safe else "not known"
    return facts


def _for_slack(text: str) -> str:
    """Returns the text on one line and escaped, since Slack reads <...> as a link or a mention."""
    return html.escape(printable(" ".join(text.split())), quote=False)

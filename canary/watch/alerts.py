"""What the watch says when a target changes. `webhook` gives it each service's form."""

import html

from canary.render.judged import audit_command
from canary.text import listed, printable
from canary.watch.state import State

Message = dict[str, str]


def of_state(name: str, was: str, state: State, advice: str) -> Message:
    details = facts_of(state)
    said = [f"{label.replace('_', ' ').capitalize()}: {text}." for label, text in details.items()]
    run = f"The run is {state.evidence}" if state.evidence else ""
    text = f"canary: {name} is {state.alert.upper()} (was {was}). {state.reason}"
    return _message(" ".join([text, *said, advice, run]), name, state.alert, was) | details


def of_preflight(name: str, state: State) -> Message:
    if state.unsafe:
        text = f"canary: the preflight of {name} is UNSAFE: {state.unsafe}."
        message = _message(text, name, "unsafe", "ok")
    else:
        message = _message(f"canary: the preflight of {name} is OK again.", name, "ok", "unsafe")
    return message | ({"model": printable(state.model)} if state.model else {})


def facts_of(state: State) -> dict[str, str]:
    """What an on-call engineer asks first. The alert and --status both give it."""
    low, high = state.window or (0, 0)
    lengths = f"{low:,} to {high:,}" if high > low else f"{low:,}"
    has_finding = state.alert in ("leak", "suspect")
    limit = f"{state.safe_tokens:,} tokens" if state.safe_tokens else "not known"
    changes, can_audit = state.changes, state.alert == "leak" or (has_finding and bool(low))
    facts = {
        "model": state.model,
        "faulty_replicas": state.faulty_replicas and listed(state.faulty_replicas, most=16),
        "faulty_at": low and f"{lengths} tokens",
        "safe_up_to": has_finding and limit,
        "last_clean_run": str(state.last_clean or "none on record"),
        "first_bad_run": state.first_bad and str(state.first_bad),
        "changed_between": changes is not None and ("; ".join(changes) or "nothing that shows"),
        "who_was_affected": can_audit and state.evidence and audit_command(state.evidence),
    }
    return {label: printable(text) for label, text in facts.items() if isinstance(text, str)}


def _message(text: str, name: str, state: str, was: str) -> Message:
    # Slack reads <...> as a link or a mention.
    text = html.escape(printable(" ".join(text.split())), quote=False)
    return {"text": text, "target": name, "state": state, "previous": was}

"""Brings a state of format 1, which both earlier releases wrote, to the present format."""

import re
from typing import Any

from canary.watch import alerts
from canary.watch.state import ALARMS, FORMAT, UNNAMED, Message, State

# The fields that both formats have in the same form.
_KEPT = (
    *("pending", "last_clean", "first_bad", "unsafe", "models", "model", "last_started"),
    *("last_conclusive", "runs", "prunable", "canaries", "edge", "hints", "facts"),
)


def from_format_1(old: dict[str, Any]) -> State:
    """Returns the state that the JSON of format 1 stands for."""
    url, _, model = (old.get("deployment") or "").partition(" ")
    new: dict[str, Any] = {name: old[name] for name in _KEPT if name in old}
    new |= {
        "format": FORMAT,
        "ledger": {"charges": [{"days": [old["day"]], "tokens": old["spent"]}]},
        "last_run": old.get("evidence"),
        "announced": old["alert"] if old.get("runs") else None,
        "unsent": [{"message": _typed(message)} for message in old.get("unsent", [])],
        "url": url or None,
        "costs": {"surcharge": old.get("surcharge", 0)},
        "known_facts": old.get("facts", {}),
    }
    if not new.get("model"):
        new["model"] = None if model == "None" else model
    state = State.model_validate(new | _of_the_replicas(old) | _of_the_alert(old))
    state.announced_action = alerts.action(state) if state.findings else ""
    return state


def _of_the_alert(old: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that take the place of `alert`: a finding, or the last pass's outcome."""
    alert = old["alert"]
    run = old.get("evidence")
    # The first release kept no marks, but its alert names one of the two runs.
    mark = {"at": old["last_conclusive"], "run": run, "facts": old.get("facts", {})}
    if alert in ALARMS:
        finding = {name: old.get(name) for name in ("reason", "window", "safe_tokens")}
        finding |= {"verdict": alert, "run": run, "replicas": _replicas_that_were(old, "faulty")}
        return {"findings": [finding], "first_bad": old.get("first_bad") or mark}
    fields = {"outcome": alert, "cause": old["reason"], "safe_when_clean": old.get("safe_tokens")}
    if alert == "clean":
        fields["last_clean"] = old.get("last_clean") or mark
    return fields


def _of_the_replicas(old: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that say which replicas have passed long prompts, and when.

    `old` is a state of format 1, which kept no such times. Its sound replicas, or the whole target
    if it was clean and names none, get the time of its last verdict.
    """
    passed = dict.fromkeys(old.get("replicas") or [UNNAMED])
    sound = _replicas_that_were(old, "sound")
    if old["alert"] != "clean" and not sound:
        return {"passed_long_prompts": passed}
    passed |= dict.fromkeys(sound or [UNNAMED], old["last_conclusive"])
    # Beside a finding, the outcome is that of the replicas which the finding is not about.
    return {"passed_long_prompts": passed, "outcome": "clean"}


def _replicas_that_were(old: dict[str, Any], status: str) -> list[str]:
    return [name for name, its in old.get("replicas", {}).items() if its == status]


def _typed(message: dict[str, str]) -> Message:
    """Returns an old message with its fields, which were prose, as lists and numbers."""

    def numbers(name: str) -> list[int]:
        return [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", message.get(name, ""))]

    def run(name: str) -> str | None:
        return next(iter(re.findall(r"\((.+)\)", message.get(name, ""))), None)

    window = numbers("faulty_at")
    changes = message.get("changed_between")
    return message | {
        "faulty_replicas": re.findall(
            r"(?:^|, | and )([^\s,]+)", message.get("faulty_replicas", "")
        ),
        "faulty_at": [window[0], window[-1]] if window else None,
        "safe_up_to": next(iter(numbers("safe_up_to")), None),
        "last_clean_run": run("last_clean_run"),
        "first_bad_run": run("first_bad_run"),
        "changed_between": changes
        and [c for c in changes.split("; ") if c != "nothing that shows"],
    }

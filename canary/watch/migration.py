"""Brings a state of format 1, which both earlier releases wrote, to the present format."""

import re
from typing import Any

from canary.watch import alerts
from canary.watch.state import FORMAT, UNNAMED, Message, State

_KEPT = (
    *("pending", "last_clean", "first_bad", "unsafe", "models", "model", "last_started"),
    *("last_conclusive", "runs", "prunable", "canaries", "edge", "hints", "facts"),
)


def from_format_1(old: dict[str, Any]) -> State:
    alert, run, replicas = old["alert"], old.get("evidence"), old.get("replicas", {})
    url, _, model = (old.get("deployment") or "").partition(" ")
    new: dict[str, Any] = {name: old[name] for name in _KEPT if name in old}
    new |= {
        "format": FORMAT,
        "ledger": {"charges": [{"days": [old["day"]], "tokens": old["spent"]}]},
        "last_run": run,
        "announced": alert if old.get("runs") else None,
        "unsent": [{"message": _typed(message)} for message in old.get("unsent", [])],
        "url": url or None,
        "costs": {"surcharge": old.get("surcharge", 0)},
        "known_facts": old.get("facts", {}),
        "passed_long_prompts": dict.fromkeys(replicas or [UNNAMED]),
    }
    new["model"] = new.get("model") or (model if model != "None" else None)
    # The first release kept no marks, but its alert names one of the two runs.
    mark = {"at": old["last_conclusive"], "run": run, "facts": old.get("facts", {})}
    if alert in ("leak", "suspect"):
        finding = {name: old.get(name) for name in ("reason", "window", "safe_tokens")}
        faulty = [name for name, status in replicas.items() if status == "faulty"]
        new["findings"] = [finding | {"verdict": alert, "run": run, "replicas": faulty}]
        new["first_bad"] = old.get("first_bad") or mark
    else:
        new |= {"outcome": alert, "cause": old["reason"], "safe_when_clean": old.get("safe_tokens")}
    if alert == "clean":
        new["last_clean"] = old.get("last_clean") or mark
    if alert == "clean" or "sound" in replicas.values():
        sound = [name for name, status in replicas.items() if status == "sound"] or [UNNAMED]
        new["passed_long_prompts"] |= dict.fromkeys(sound, old["last_conclusive"])
        new.setdefault("outcome", "clean")  # of the replicas that its finding is not about
    state = State.model_validate(new)
    state.announced_action = alerts.action(state) if state.findings else ""
    return state


def _typed(message: dict[str, str]) -> Message:
    """Its fields were prose, and `text` still has that."""

    def numbers(name: str) -> list[int]:
        return [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", message.get(name, ""))]

    def run(name: str) -> str | None:
        return next(iter(re.findall(r"\((.+)\)", message.get(name, ""))), None)

    window, changes = numbers("faulty_at"), message.get("changed_between")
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

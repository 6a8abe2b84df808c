"""`canary watch --status`. It only reads the state, so it works beside a running watch."""

import json
from collections.abc import Iterator
from contextlib import suppress

from canary.config.options import Options
from canary.errors import UsageError
from canary.render.brief import verify_command
from canary.screen import Line, Screen, Section, sentences
from canary.watch import alerts
from canary.watch.config import Config, Target
from canary.watch.models import is_itself_shown, is_shown, name_for
from canary.watch.shelf import Shelf, damaged, hand_over, load_state
from canary.watch.state import State, utc
from canary.wire.endpoint import Endpoint

FORMAT = 1
_NOT_WATCHED = " (not in the config)"
_WORST_FIRST = ("leak", "suspect", "inconclusive", "unknown", "clean")


def state_of(config: Config, target: Target, shelf: Shelf | None = None) -> State:
    """As the watch will have it, even if the config was edited since it last ran."""
    shelf = shelf or Shelf(config)
    try:
        url = load_state(config.state_file(target.name)).url or ""
        with suppress(UsageError):  # this shell may lack the keys
            url = Endpoint(target.url, Options(model=target.model, dialect=target.dialect)).shown
            url = Endpoint(target.url, target).shown
        state = shelf.open(target, url)
    except UsageError as error:
        return damaged(error)
    for _, former in shelf.findings_left(target, url):
        hand_over(former, state)
    return state


def _states(config: Config) -> Iterator[tuple[str, State]]:
    shelf = Shelf(config)
    for target in config.targets:
        state = state_of(config, target, shelf)
        if not target.has_many_models or is_itself_shown(state):
            yield target.name, state
        for model in state.models if target.has_many_models else ():
            name = name_for(target, model)
            own = state_of(config, target.for_model(name, model), shelf)
            if is_shown(model, own, state):
                yield name, own
    for name, state in shelf.abandoned():
        yield f"{name}{_NOT_WATCHED}", state


def _worst_first(config: Config) -> list[tuple[str, State]]:
    return sorted(_states(config), key=lambda each: _WORST_FIRST.index(each[1].alert))


def screens(config: Config) -> list[Screen]:
    return [_screen(config, *each) for each in _worst_first(config)]


def as_json(config: Config) -> str:
    targets = [
        alerts.fields(name, state)
        | {
            "is_probed": not state.is_stopped,
            "retest": state.gravest and state.gravest.retested,
            "unsafe_preflight": state.unsafe,
            "spent_today": state.spent_today,
            "unsent_alerts": len(state.unsent),
        }
        for name, state in _worst_first(config)
    ]
    worst = targets[0]["state"] if targets else "unknown"
    return json.dumps({"format": FORMAT, "state": worst, "targets": targets}, indent=2)


def _screen(config: Config, name: str, state: State) -> Screen:
    facts, finding = dict(alerts.described(state)), state.gravest
    subject = f"{facts.pop('model', 'the model')} at {state.url}" if state.url else "not probed yet"
    subject += f", replica {faulty}" if (faulty := facts.pop("faulty replicas", "")) else ""
    audit, evidence = facts.pop("who was affected", ""), facts.pop("evidence", "")
    more = {
        "last retest": finding and finding.retested,
        "unsafe preflight": state.unsafe,
        "last probe began": state.last_started and utc(state.last_started),
        "unsent alerts": len(state.unsent),
    }
    told = [Line(str(text), label) for label, text in (facts | more).items() if text]
    rerun = finding.rerun if finding else None
    commands = {
        "Who was affected": audit,
        "Check the fix": finding
        and finding.run
        and verify_command(finding.run, state.url or "URL", rerun.start if rerun else None),
        "Probe again": state.is_stopped and config.command("resume", name),
    }
    later = [Line(text, label, is_a_command=True) for label, text in commands.items() if text]
    stopped = "No prompt goes to it until you resume the watch." * state.is_stopped
    action, cause = alerts.action(state), finding and finding.likely_cause
    where = "A watch takes a scan's options in its config." * ("--accept" in action)
    why = sentences(state.reason, f"Likely cause (inferred): {cause}" * bool(cause))
    if name.endswith(_NOT_WATCHED):
        folder = config.state_file(name.removesuffix(_NOT_WATCHED)).parent
        stopped = f"Put it back in the config or, if it is gone for good, move {folder} away."
        later = [line for line in later if line.label != "Probe again"]
    return Screen(
        f"{name}: {state.alert.upper()}",
        "inconclusive" if state.alert == "unknown" else state.alert,
        subject,
        [
            Section("Do now", sentences(action, where, stopped)),
            Section("What happened", [*why, *told]),
            Section("Later", later),
        ],
        evidence and f"Keep this evidence: {evidence}",
    )

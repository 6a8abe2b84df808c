"""`canary watch --status`. It only reads the state, so it works beside a running watch."""

from collections.abc import Iterator

from canary.text import printable
from canary.watch import alerts
from canary.watch.config import Config
from canary.watch.models import is_itself_shown, is_shown, name_for
from canary.watch.state import State, load_state, utc


def states(config: Config) -> Iterator[tuple[str, State]]:
    for target in config.targets:
        state = load_state(config.state_file(target.name))
        if not target.has_many_models or is_itself_shown(state):
            yield target.name, state
        for model in state.models if target.has_many_models else ():
            name = name_for(target, model)
            if is_shown(model, own := load_state(config.state_file(name)), state):
                yield name, own


def report(config: Config) -> str:
    """The worst comes first."""
    order = ("leak", "suspect", "inconclusive", "unknown", "clean")
    ranked = sorted(states(config), key=lambda each: order.index(each[1].alert))
    return "\n\n".join("\n".join(map(printable, _lines(*each))) for each in ranked)


def _lines(name: str, state: State) -> Iterator[str]:
    yield f"{name}: {state.alert.upper()}  {state.reason}"
    rows = alerts.facts_of(state) | {
        "unsafe_preflight": state.unsafe or "",
        "evidence": (state.alert != "clean" and state.evidence) or "",
        "last_probe_began": utc(state.last_started) if state.last_started else "",
        "unsent_alerts": str(len(state.unsent) or ""),
    }
    yield from (f"  {label.replace('_', ' '):<18}{text}" for label, text in rows.items() if text)

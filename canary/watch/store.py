"""The folder of states. A finding and a day's spending outlast the name that they were under."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from canary.client.endpoint import split_endpoint
from canary.common.errors import UsageError
from canary.common.files import write_atomically
from canary.watch.config import Config, Target
from canary.watch.migration import from_format_1
from canary.watch.state import FORMAT, Costs, State


def load_state(path: Path) -> State:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} was written by a newer canary; upgrade this one")
        return from_format_1(stored) if stored["format"] == 1 else State.model_validate(stored)
    except FileNotFoundError:
        return State()
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        # Starting afresh would forget a leak, and what was spent today.
        raise UsageError(
            f"{path} cannot be read; restore it, or delete it to start afresh"
        ) from None


def save_state(path: Path, state: State) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, state.model_dump_json(by_alias=True))


def damaged(error: UsageError) -> State:
    """Stands in for a state that cannot be read. It is saved beside it, for its messages."""
    return State(
        outcome="inconclusive",
        cause=f"It is not being probed: {error}.",
        remedy="Mend the target's state.",
    )


class StateStore:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._unreadable: set[str] = set()

    def open(self, target: Target, url: str) -> State:
        """What was learnt of another URL, model or size is dropped."""
        state = load_state(self._config.state_file(target.name))
        state.recorded = state.recorded or state.alert
        settings = target.model_dump_json(include=Target.DEPLOYMENT)
        is_another = state.url != url or target.model not in (None, state.model)
        if (is_another and not target.has_many_models) or state.url != url:
            state.costs, state.facts, state.known_facts, state.edge = Costs(), {}, {}, None
            state.unsafe, state.objects, state.dialect = None, [], None
            state.passed_long_prompts, state.outcome, state.cause = {}, "unknown", State().cause
        if is_another or state.settings not in (None, settings):
            state.start_afresh()
        state.url, state.settings = url, settings
        state.model = state.model if target.has_many_models else target.model or state.model
        return state

    @cached_property
    def _former(self) -> dict[str, State]:
        """The states of names that the config no longer gives."""
        targets = self._config.targets
        current = {target.name for target in targets}
        patterns = {target.name for target in targets if target.has_many_models}
        if self._config.state.with_name(self._config.state.name.swapcase()).exists():
            # This system matches a folder's name without regard to case.
            folders = {path.name.lower(): path.name for path in self._config.state.glob("*")}
            current, patterns = (
                {folders.get(n.lower(), n) for n in s} for s in (current, patterns)
            )
        states = {}
        for path in self._config.state.glob("*/state.json"):
            name = path.parent.name
            if name not in current and name.partition("+")[0] not in patterns:
                try:
                    states[name] = load_state(path)
                except UsageError as error:
                    states[name] = damaged(error)
                    self._unreadable.add(name)
        return states

    def abandoned(self) -> Iterator[tuple[str, State]]:
        """Former names that may hold a finding. Ask once each target has taken over its own."""
        for name, state in self._former.items():
            if state.findings or name in self._unreadable:
                yield name, state

    def spenders_before(self, target: Target, url: str) -> Iterator[State]:
        """They have spent from what is now this target's budget."""
        for name, state in self._former.items():
            if name.partition("+")[0] == target.name or _is_of(state, target, url):
                yield state

    def findings_left(self, target: Target, url: str) -> Iterator[tuple[str, State]]:
        """The states of former names that hold a finding or a message on this target's model."""
        for name, state in self._former.items() if not target.has_many_models else ():
            is_its_own = name.partition("+")[0] == target.name and state.model == target.model
            if (state.findings or state.unsent) and (is_its_own or _is_of(state, target, url)):
                yield name, state


def hand_over(former: State, heir: State) -> None:
    runs = {finding.run for finding in heir.findings}
    heir.findings += [finding for finding in former.findings if finding.run not in runs]
    if former.findings:
        heir.last_clean, heir.first_bad = former.last_clean, former.first_bad
        heir.passed_long_prompts = dict(former.passed_long_prompts)
    heir.canaries = former.canaries | heir.canaries
    heir.unsent += former.unsent
    former.findings, former.unsent, former.first_bad = [], [], None


def _is_of(state: State, target: Target, url: str) -> bool:
    is_there = root_of(state.url or "") == root_of(url)
    return is_there and (not state.model or fnmatchcase(state.model, target.model or "*"))


def root_of(url: str) -> str:
    """The same for each usual spelling of one address."""
    parts = urlsplit(url)
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1") else parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    base = split_endpoint(parts.path.rstrip("/"))[1]
    return f"{host.rstrip('.')}:{port}{base.removesuffix('/v1')}"

"""The folder of states. A finding and a day's spending outlast the name that they were under."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from canary.client.endpoint import root_of
from canary.common.errors import UsageError
from canary.common.files import write_atomically
from canary.watch.config import Config, Target
from canary.watch.migration import from_format_1
from canary.watch.state import FORMAT, Costs, State


def load_state(path: Path) -> State:
    """Returns a saved state, or a new one if there is none. Raises UsageError if it is damaged."""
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
    """Returns an `inconclusive` state to use in place of one that cannot be read.

    The watcher saves it beside the unreadable file, to keep its messages for the webhooks.
    """
    return State(
        outcome="inconclusive",
        cause=f"It is not being scanned: {error}.",
        remedy="Mend the target's state.",
    )


class StateStore:
    """Opens the targets' states, and finds those that were left under a former name."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._unreadable: set[str] = set()

    def open(self, target: Target, url: str) -> State:
        """Returns a target's saved state, less what an edit of the config has made out of date.

        Another URL or model drops what was learnt of the engine. Either, or a change to a key in
        `Target.DEPLOYMENT`, also voids the tests so far. Findings and spending always stay.
        """
        state = load_state(self._config.state_file(target.name))
        state.recorded = state.recorded or state.alert
        settings = target.model_dump_json(include=Target.DEPLOYMENT)
        has_moved = state.url != url
        has_another_model = target.model not in (None, state.model)
        if has_moved or (has_another_model and not target.has_many_models):
            _forget_the_deployment(state)
        if has_moved or has_another_model or state.settings not in (None, settings):
            state.start_afresh()
        state.url = url
        state.settings = settings
        if not target.has_many_models:
            state.model = target.model or state.model
        return state

    @cached_property
    def _former(self) -> dict[str, State]:
        """The saved states, by folder, of targets that the config no longer has.

        A target with many models keeps each in a folder called TARGET+MODEL.
        """
        targets = self._config.targets
        current = self._folders_of(targets)
        with_many = self._folders_of([target for target in targets if target.has_many_models])
        states = {}
        for path in self._config.state.glob("*/state.json"):
            name = path.parent.name
            if name not in current and name.partition("+")[0] not in with_many:
                try:
                    states[name] = load_state(path)
                except UsageError as error:
                    states[name] = damaged(error)
                    self._unreadable.add(name)
        return states

    def _folders_of(self, targets: list[Target]) -> set[str]:
        """Returns the targets' names as their folders spell them, which may be in another case.

        That can happen only if the file system ignores case, which the state folder's own name
        tests.
        """
        root = self._config.state
        ignores_case = (root.parent / root.name.swapcase()).exists()
        folders = {path.name.lower(): path.name for path in root.glob("*")} if ignores_case else {}
        return {folders.get(target.name.lower(), target.name) for target in targets}

    def abandoned(self) -> Iterator[tuple[str, State]]:
        """Yields the former names that may hold a finding, with their states.

        Ask once each target has taken over its own.
        """
        for name, state in self._former.items():
            if state.findings or name in self._unreadable:
                yield name, state

    def spenders_before(self, target: Target, url: str) -> Iterator[State]:
        """Yields the states of former names that spent from what is now this target's budget.

        Those are saved under names that the config no longer has. They are of this URL and model,
        or are named TARGET+MODEL, from when the target had a pattern of models.
        """
        for name, state in self._former.items():
            if name.partition("+")[0] == target.name or _is_of(state, target, url):
                yield state

    def findings_left(self, target: Target, url: str) -> Iterator[tuple[str, State]]:
        """Yields each name gone from the config that has findings or unsent alerts on this model.

        Each comes with its state. A target with a pattern gets none, since each of its models asks
        for itself. The name TARGET+MODEL is that of one model of a pattern.
        """
        if target.has_many_models:
            return
        for name, state in self._former.items():
            is_its_own = name.partition("+")[0] == target.name and state.model == target.model
            if (state.findings or state.unsent) and (is_its_own or _is_of(state, target, url)):
                yield name, state


def _forget_the_deployment(state: State) -> None:
    """Drops all that was learnt of the engine. Findings and spending stay."""
    state.costs = Costs()
    state.facts = {}
    state.known_facts = {}
    state.edge = None
    state.unsafe = None
    state.objects = []
    state.dialect = None
    state.passed_long_prompts = {}
    state.outcome = "unknown"
    state.cause = State().cause


def hand_over(former: State, heir: State) -> None:
    """Moves the findings and unsent messages of one state to `heir`, and copies its canaries.

    With the findings go the last clean pass, the first bad one, and when long prompts last passed.
    """
    runs = {finding.run for finding in heir.findings}
    heir.findings += [finding for finding in former.findings if finding.run not in runs]
    if former.findings:
        heir.last_clean, heir.first_bad = former.last_clean, former.first_bad
        heir.passed_long_prompts = dict(former.passed_long_prompts)
    heir.canaries = former.canaries | heir.canaries
    heir.unsent += former.unsent
    former.findings = []
    former.unsent = []
    former.first_bad = None


def _is_of(state: State, target: Target, url: str) -> bool:
    """Returns whether a state is of this URL, and of a model that the target names or matches."""
    is_there = root_of(state.url or "") == root_of(url)
    return is_there and (not state.model or fnmatchcase(state.model, target.model or "*"))

"""A row for each model, for `--status` and the status page. It works beside a running watch."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.screen import Line, Screen, Section, Table, Tone, sentences
from canary.common.text import counted, listed
from canary.config.options import Options
from canary.report.commands import verify_command
from canary.watch import alerts
from canary.watch.config import Config, Target
from canary.watch.ledger import Ledger
from canary.watch.open_finding import OpenFinding
from canary.watch.state import Alert, State, in_iso, is_recent, to_the_minute, utc
from canary.watch.store import StateStore, damaged, hand_over, load_state

FORMAT = 1  # of the JSON
HEADS = ("Target", "Model", "State", "Since", "Long prompts passed", "Tokens today")

_LATE = 3  # intervals without a pass, as in the rule CanaryBlind
_SOONEST_STALE = 3600  # seconds; with a short interval, one pass may outlast several
_WORST_FIRST = ("leak", "suspect", "inconclusive", "unknown", "clean")


def state_of(config: Config, target: Target, states: StateStore | None = None) -> State:
    """Returns a target's state as the watch will have it, even if the config was edited since.

    It includes findings that were left under a former name. An unreadable state gives an
    `inconclusive` one. Nothing is saved.
    """
    states = states or StateStore(config)
    try:
        url = load_state(config.state_file(target.name)).url or ""
        with suppress(UsageError):  # this shell may lack the keys
            url = Endpoint(target.url, Options(model=target.model, dialect=target.dialect)).shown
            url = Endpoint(target.url, target).shown
        state = states.open(target, url)
    except UsageError as error:
        return damaged(error)
    for _, former in states.findings_left(target, url):
        hand_over(former, state)
    return state


@dataclass(frozen=True)
class Row:
    """One model, as the status table and the status page show it."""

    name: str
    model: str | None
    state: Alert
    since: float | None
    long_prompts: float | None  # when they last passed
    spent_today: int
    reason: str
    actions: list[str]  # what somebody should do now
    is_watched: bool
    whole: State

    @property
    def label(self) -> str:
        """The name, with a note if the target has left the config."""
        return self.name if self.is_watched else f"{self.name} (not in the config)"

    @property
    def tone(self) -> Tone:
        """The colour in which the row is shown."""
        return "inconclusive" if self.state == "unknown" else self.state

    @property
    def cells(self) -> tuple[str, ...]:
        """The texts that go under `HEADS`."""
        return (
            self.label,
            self.model or "-",
            self.state.upper(),
            to_the_minute(self.since) if self.since else "-",
            to_the_minute(self.long_prompts) if self.long_prompts else "never",
            f"{self.spent_today:,}",
        )


def rows_of(config: Config, watched: list[tuple[Target, State]], states: StateStore) -> list[Row]:
    """Returns a row for each target, and each finding whose target has left, the worst first."""
    rows = [_row(config, target.name, state, target) for target, state in watched]
    rows += [_row(config, name, state, None) for name, state in states.abandoned()]
    return sorted(rows, key=lambda row: _WORST_FIRST.index(row.state))


def is_itself_shown(listing: State) -> bool:
    """Returns whether a target with a pattern has a row beside those of its models.

    `listing` is that target's own state. It has a row only if it knows no model, or has trouble of
    its own.
    """
    return not listing.models or listing.alert not in ("clean", "unknown")


def is_shown(model: str, state: State, listing: State) -> bool:
    """Returns whether one model of a pattern has a row. `listing` is the pattern's own state.

    A model that leaves the list is no longer watched, but a finding on it shows until it is
    resumed. It is then retested if the model comes back.
    """
    return listing.models.get(model, False) or any(not each.is_resumed for each in state.findings)


def stored_rows(config: Config) -> list[Row]:
    """Returns the rows that the saved states give."""
    states = StateStore(config)
    watched: list[tuple[Target, State]] = []
    for target in config.targets:
        state = state_of(config, target, states)
        if not target.has_many_models:
            watched.append((target, state))
            continue
        if is_itself_shown(state):
            watched.append((target, state))
        for model in state.models:
            of_model = target.for_model(model)
            its_state = state_of(config, of_model, states)
            if is_shown(model, its_state, state):
                watched.append((of_model, its_state))
    return rows_of(config, watched, states)


def _row(config: Config, name: str, state: State, target: Target | None) -> Row:
    """Returns the status table's row for one state. `target` is None if it has left the config.

    A `clean` whose last pass is several intervals old is shown as `unknown`.
    """
    since = state.since if state.recorded == state.alert else None
    if not since and state.first_bad:  # an earlier release kept only this
        since = state.first_bad.at
    alert, reason = state.alert, state.reason
    if target and _is_stale(state, target):
        alert, reason, since = "unknown", "Its last pass was clean, but that is long ago.", None
    return Row(
        name=name,
        model=state.model,
        state=alert,
        since=since,
        long_prompts=state.long_prompts_passed,
        spent_today=state.spent_today,
        reason=reason,
        actions=list(filter(None, _actions(config, name, state, target))),
        is_watched=target is not None,
        whole=state,
    )


def _last_pass(state: State) -> float:
    """Returns when the last pass began or, if a change has made one due, reached its verdict."""
    return state.last_started or state.last_conclusive


def _is_stale(state: State, target: Target) -> bool:
    """Returns whether a target is `clean` only by a pass that is too old to vouch for it now."""
    longest = max(_LATE * target.interval, _SOONEST_STALE)
    return state.alert == "clean" and not is_recent(_last_pass(state), longest)


def _actions(config: Config, name: str, state: State, target: Target | None) -> Iterator[str]:
    """Yields each thing that somebody should do about a target. The first may be empty."""
    action = alerts.action(state)
    yield action
    if _suggests_accepting(action):
        yield "A watch takes a scan's options in its config."
    if not target:
        folder = config.state_file(name).parent
        yield f"Put it back in the config or, if it is gone for good, move {folder} away."
        return
    if state.is_stopped:
        yield "No prompt goes to it until you resume the watch."
    elif not target.has_many_models and not is_recent(_last_pass(state), _LATE * target.interval):
        yield f"No pass has begun since {utc(_last_pass(state))}; see that the watch is running."
    if state.unsafe:
        yield f"Its preflight is unsafe: {state.unsafe}. Block longer prompts, or mend the node."
    if state.unsent:
        yield f"{counted(len(state.unsent), 'alert')} could not be delivered; see the watch's log."


def _suggests_accepting(action: str) -> bool:
    """Returns whether an action names `--accept`, a flag that `canary watch` does not have.

    Only the words can tell: some weaknesses suggest it and others do not, and a plugin's may.
    """
    return "--accept" in action


def summary_of(rows: list[Row]) -> str:
    """Returns a sentence that counts the models in each state."""
    states = Counter(row.state for row in rows)
    tally = listed([f"{count:,} {state}" for state, count in states.items()])
    return f"{counted(len(rows), 'model')}: {tally}."


def warnings_of(folder: Path) -> list[str]:
    """Returns a warning for each damaged ledger that was set aside in a state folder."""
    return [
        f"A damaged ledger was set aside as {path.name}, so older passes may be missing."
        for path in Ledger(folder).damaged_files()
    ]


def screens(config: Config) -> list[Screen]:
    """Returns the table with the lesser actions, and then all that is known of each finding."""
    rows = stored_rows(config)
    to_do = [
        Line(
            " ".join([row.reason, *row.actions] if row.state != "clean" else row.actions), row.label
        )
        for row in rows
        if row.actions and not row.whole.findings
    ]
    sections = [Section("To do", to_do), Section("Note", sentences(*warnings_of(config.state)))]
    table = Table(HEADS, [row.cells for row in rows], figures=1)
    worst = rows[0].state if rows else "unknown"
    tone = rows[0].tone if rows else "inconclusive"
    subject = f"{summary_of(rows)} Times are in UTC."
    overview = Screen(worst.upper(), tone, subject, sections, table=table)
    return [overview, *(_screen(config, row) for row in rows if row.whole.findings)]


def as_json(config: Config) -> str:
    """Returns what `--status --json` prints."""
    targets = [
        alerts.fields(row.label, row.whole)
        | _where_it_differs(row)
        | {
            "since": in_iso(row.since),
            "long_prompts_at": in_iso(row.long_prompts),
            "is_probed": not row.whole.is_stopped,
            "retest": row.whole.gravest and row.whole.gravest.retested,
            "unsafe_preflight": row.whole.unsafe,
            "spent_today": row.spent_today,
            "unsent_alerts": len(row.whole.unsent),
        }
        for row in stored_rows(config)
    ]
    worst = targets[0]["state"] if targets else "unknown"
    return json.dumps({"format": FORMAT, "state": worst, "targets": targets}, indent=2)


def _where_it_differs(row: Row) -> dict[str, str]:
    """Returns the JSON fields to override if a row shows an old `clean` as `unknown`, else none."""
    if row.state == row.whole.alert:
        return {}
    return {"state": row.state, "reason": row.reason, "action": " ".join(row.actions)}


def _screen(config: Config, row: Row) -> Screen:
    """Returns what to do about a finding, what happened, and the commands for later."""
    state = row.whole
    finding = state.gravest
    assert finding
    facts = dict(alerts.described(state))
    subject = f"{facts.pop('model', 'the model')} at {state.url}"
    if faulty := facts.pop("faulty replicas", ""):
        subject += f", replica {faulty}"
    audit = facts.pop("who was affected", "")
    evidence = facts.pop("evidence", "")
    facts["last retest"] = finding.retested or ""
    facts["last pass began"] = utc(state.last_started) if state.last_started else ""
    cause = finding.likely_cause and f"Likely cause (inferred): {finding.likely_cause}"
    told = [Line(text, label) for label, text in facts.items() if text]
    return Screen(
        f"{row.label}: {row.state.upper()}",
        row.tone,
        subject,
        [
            Section("Do now", sentences(*row.actions)),
            Section("What happened", [*sentences(row.reason, cause), *told]),
            Section("Later", _commands_for_later(config, row, finding, audit)),
        ],
        evidence and f"Keep this evidence: {evidence}",
    )


def _commands_for_later(config: Config, row: Row, finding: OpenFinding, audit: str) -> list[Line]:
    """Returns the commands that audit a finding, check its fix, and resume the watch.

    `audit` is the first of these, ready made, or is empty. A command that does not apply is left
    out.
    """
    commands = {"Who was affected": audit}
    if finding.run:
        start = finding.rerun.start if finding.rerun else None
        commands["Check the fix"] = verify_command(finding.run, row.whole.url or "URL", start)
    if row.whole.is_stopped and row.is_watched:
        commands["Scan again"] = config.command("resume", row.name)
    return [Line(text, label, is_a_command=True) for label, text in commands.items() if text]

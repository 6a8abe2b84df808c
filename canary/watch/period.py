"""A watch's record of a period: a timeline for each target, and whether its runs are untouched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from canary.common.errors import UsageError
from canary.common.text import listed
from canary.judge.verdict import EXIT_CODES, RANK, VerdictName, worst
from canary.watch import entries
from canary.watch.ledger import Damaged, Entry, Ledger
from canary.watch.state import ALARMS
from canary.watch.status import warnings_of
from canary.watch.store import load_state
from canary.watch.timeline import Span, Timeline

_HASHING_THREADS = 4  # bounds how many histories are read at once


class AlteredRun(NamedTuple):
    """A run whose history no longer matches the ledger, or that had a finding and is gone."""

    target: str
    run: str
    problem: Literal["changed", "missing"]


@dataclass(frozen=True)
class Period:
    """All that the report of a period says."""

    span: Span
    timelines: list[Timeline]  # the worst first
    altered: list[AlteredRun]
    runs_checked: int
    warnings: list[str]

    @property
    def state(self) -> VerdictName:
        """The worst state at the period's end. Evidence that was altered vouches for nothing."""
        states = [t.state for t in self.timelines if not t.has_left or t.state in ALARMS]
        return worst([*states, "inconclusive" if self.altered or not states else "clean"])

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.state]


def period_of(folder: Path, span: Span, configured: Sequence[str] = ()) -> Period:
    """Returns the record that a state folder holds of a span of time.

    Of the `configured` targets, one that the watch has never seen is a gap.


    It only reads, so it works beside a running watch, and on the state of an earlier release.
    """
    ledger = Ledger(folder)
    warnings = warnings_of(folder)
    try:
        timelines = _timelines(folder, ledger, span)
    except Damaged as error:
        warnings.append(f"{ledger.path} is damaged ({error}), so only the kept runs are counted.")
        timelines = _timelines(folder, None, span)
    except OSError as error:
        raise UsageError(f"cannot read {ledger.path}: {error.strerror}") from None
    timelines = [each for each in timelines if not each.is_over]
    known = {each.name.lower() for each in timelines}
    unseen = (name for name in configured if not (folder / name / "state.json").exists())
    timelines += [Timeline(name, [], span, None) for name in unseen if name.lower() not in known]
    if refilled := sorted(each.name for each in timelines if each.was_refilled):
        warnings.append(
            f"The ledger's rows of {listed(refilled)} were lost. They were made again from the "
            "kept runs, so an edit to a run before then would not show."
        )
    timelines.sort(key=lambda each: (-RANK.index(each.state), not each.incidents, each.name))
    kept = [entry for each in timelines for entry in _to_be_kept(folder, each)]
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        altered = list(filter(None, threads.map(lambda entry: _altered(folder, entry), kept)))
    return Period(span, timelines, altered, len(kept), warnings)


def _timelines(folder: Path, ledger: Ledger | None, span: Span) -> list[Timeline]:
    """Returns a timeline for each target, from the ledger, if there is one, and from the states."""
    latest = {each.target: each for each in ledger.latest_of_each_target()} if ledger else {}
    outside: defaultdict[str, list[Entry]] = defaultdict(list)  # rows that the ledger lacks
    for path in folder.glob("*/state.json"):
        with suppress(UsageError):
            for entry in _rows_outside(path, latest.get(path.parent.name), span):
                outside[entry.target].append(entry)
    timelines = []
    for name in latest.keys() | outside.keys():
        rows = [*outside[name], *(ledger.bearing_on(name, *span) if ledger else ())]
        timelines.append(Timeline(name, rows, span, (latest.get(name) or rows[-1]).model))
    return timelines


def _rows_outside(state_file: Path, latest: Entry | None, span: Span) -> list[Entry]:
    """Returns the rows that a target's folder can give, and that the ledger lacks.

    They are those that wait in its state, and one for a present `inconclusive` that is newer than
    any row. `latest` is its newest row in the ledger. With none, rows are made from its kept runs
    too.
    """
    state = load_state(state_file)
    rows = list(state.unrecorded)
    if not latest:
        # A digest that is taken now would only compare a run with itself.
        held = entries.held_in(state_file.parent, state)
        rows = [*(row._replace(sha256=None) for row in held), *rows]
    trouble = entries.of_trouble(state_file.parent.name, state)
    newest = max((row.at for row in (*rows, latest) if row), default=0)
    if trouble and newest < trouble.at < span.until:
        rows.append(trouble)
    return rows


def _to_be_kept(folder: Path, timeline: Timeline) -> Iterator[Entry]:
    """Yields the passes whose runs are to be checked against the ledger's hash of them.

    Those are the runs still on disk, and those with a finding, which the watch never deletes.
    """
    kept = {path.name for path in (folder / timeline.name).glob("runs/*")}
    for entry in timeline.passes:
        if entry.sha256 and (entry.run in kept or entry.verdict in ALARMS):
            yield entry


def _altered(folder: Path, entry: Entry) -> AlteredRun | None:
    """Returns how a pass's run differs from the hash in its ledger row, or None if it matches.

    A run that is gone counts only if it had a finding, since the watch deletes the others.
    """
    assert entry.run
    run = folder / entry.target / "runs" / entry.run
    if entries.digest_of(run) == entry.sha256:
        return None
    if run.exists():
        return AlteredRun(entry.target, entry.run, "changed")
    was_just_pruned = entry.verdict not in ALARMS
    return None if was_just_pruned else AlteredRun(entry.target, entry.run, "missing")

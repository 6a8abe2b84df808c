"""Makes the ledger's rows: of what a watch has just seen, and of what an older state holds."""

import hashlib
import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from canary.common.text import printable
from canary.model import store
from canary.watch.ledger import Entry, Event
from canary.watch.state import ALARMS, DAY, State

_LONGEST_TEXT = 300  # characters; bounds the size of a row
_USUAL_INTERVAL = 3600  # seconds; an older state does not hold its own
_ENDED_SOMEHOW = "The finding has ended; whether it was retested or dismissed is not on record."
_REFILLED = "Its rows in the ledger were lost, and made again from the runs that were kept."
_NO_LONG_PROMPTS = "No long prompts of the day before are on record, so only short checks passed."


def digest_of(run: Path) -> str | None:
    """Returns the SHA-256 of a run's history, or None if that cannot be read."""
    with suppress(OSError), (run / store.FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _short(text: str | None) -> str | None:
    """Returns the text, made printable and cut to fit a row."""
    return text and printable(text)[:_LONGEST_TEXT]


def of_an_event(
    name: str, state: State, event: Event, detail: str, run: str | None = None
) -> Entry:
    """Returns the row of something that has happened to a target just now."""
    run_name = run and Path(run).name
    return Entry(
        name, time.time(), event, _short(state.model), state.alert, _short(detail), run_name
    )


def of_a_pass(name: str, run: Path, verdict: dict[str, Any], interval: float) -> Entry:
    """Returns the ledger's row for a pass. `verdict` is as the run's verdict.json has it.

    Of its "coverage", a row with `tokens` is a length of prompt, and any other is a short check.
    """
    sound = [row for row in verdict["coverage"] if row["status"] in ("sound", "accepted")]
    is_clean = verdict["verdict"] == "clean"
    return Entry(
        target=name,
        at=datetime.fromisoformat(verdict["started"]).timestamp(),
        event="pass",
        model=_short(verdict["model"]),
        verdict=verdict["verdict"],
        detail=None if is_clean else _short(verdict["reason"]),
        run=run.name,
        sha256=digest_of(run),
        tokens=verdict["tokens_sent"] + verdict["tokens_generated"],
        seconds=verdict["seconds"],
        interval=interval,
        long_prompts=is_clean and any(row["tokens"] for row in sound),
        checks=",".join(sorted({row["family"] for row in sound if not row["tokens"]})),
    )


def of_no_run(name: str, state: State, interval: float) -> Entry:
    """Returns the row of a pass that was due, and could send nothing."""
    entry = of_an_event(name, state, "pass", state.cause)
    return entry._replace(verdict="inconclusive", interval=interval)


def held_in(folder: Path, state: State, interval: float | None = None) -> list[Entry]:
    """Returns the ledger rows that can be made again from a target's kept runs and its state.

    They are its passes, its alerts and, if the ledger once had its rows, a "refill" that says those
    were lost. `interval` is the seconds between passes, if the config still gives them.
    """
    name = folder.name
    interval = interval or _USUAL_INTERVAL
    if state.models:
        return []  # it only lists the models of a pattern
    passes = {each.run: each for each in _kept_passes(folder, interval)}
    marks = [(state.last_clean, "clean"), (state.first_bad, state.alert)]
    for mark, verdict in marks:
        if mark and mark.run and (run := Path(mark.run).name) not in passes:
            entry = Entry(name, mark.at, "pass", _short(state.model), verdict, run=run)
            passes[run] = entry._replace(interval=interval, long_prompts=verdict == "clean")
    in_order = list(_as_the_watch_took_them(sorted(passes.values(), key=lambda e: e.at), state))
    rows = [*state.unrecorded, *in_order, *_alerts_behind(name, in_order, state)]
    if state.is_in_ledger and in_order:
        rows.append(of_an_event(name, state, "refill", _REFILLED)._replace(at=in_order[-1].at))
    return rows


def of_trouble(name: str, state: State) -> Entry | None:
    """Returns a row for the start of a target's present `inconclusive` state, if it is in that.

    A target with a pattern has no rows, so only its state shows that its models are not known.
    """
    if state.alert != "inconclusive" or not state.since:
        return None
    return of_no_run(name, state, interval=0)._replace(at=state.since)


def _as_the_watch_took_them(passes: list[Entry], state: State) -> Iterator[Entry]:
    """Yields the passes, as `inconclusive` where a clean run did not make the target clean.

    That is so from the start of a present `inconclusive` state, and for a run that came more than a
    day after the last long prompts that passed, or before any.
    """
    is_inconclusive = state.alert == "inconclusive"
    doubted_from = state.first_bad.at if is_inconclusive and state.first_bad else math.inf
    # The passes of embeddings and rerank are clean without any.
    needs_long_prompts = not state.last_clean or any(each.long_prompts for each in passes)
    covered_until = -math.inf if needs_long_prompts else math.inf
    for each in passes:
        if each.long_prompts:
            covered_until = each.at + DAY
        if each.verdict == "clean" and each.at >= doubted_from:
            yield each._replace(verdict="inconclusive", detail=_short(state.cause))
        elif each.verdict == "clean" and each.at > covered_until:
            yield each._replace(verdict="inconclusive", detail=_NO_LONG_PROMPTS)
        else:
            yield each


def _kept_passes(folder: Path, interval: float) -> Iterator[Entry]:
    """Yields the row of each run in a target's folder whose verdict can be read."""
    for path in folder.glob("runs/[!.]*/verdict.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            yield of_a_pass(folder.name, path.parent, json.loads(path.read_bytes()), interval)


def _alerts_behind(name: str, passes: list[Entry], state: State) -> Iterator[Entry]:
    """Yields ledger rows for the start and the end of each incident that these passes imply.

    A pass with a finding starts one, and the next clean pass ends it. An incident that `state`
    still has open gets no end.
    """
    stands_since = _start_of_the_open_incident(state)
    is_open = False
    for each in passes:
        event = Entry(name, each.at, "alert", each.model, each.verdict, each.detail, each.run)
        if each.verdict in ALARMS:
            is_open = True
            yield event
        elif each.verdict == "clean" and is_open and each.at < stands_since:
            is_open = False
            yield event._replace(event="ending", detail=_ENDED_SOMEHOW)
    if state.findings:
        still_open = of_an_event(name, state, "alert", state.reason, state.evidence)
        yield still_open._replace(at=stands_since)
    elif is_open and state.runs:  # a state that was lost or is damaged ends nothing
        yield of_an_event(name, state, "ending", _ENDED_SOMEHOW)


def _start_of_the_open_incident(state: State) -> float:
    """Returns when the open findings began, or the present time if that is not known."""
    return state.first_bad.at if state.findings and state.first_bad else time.time()

"""What a run has positive evidence for, and what it left untested."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, get_args

from canary.common import plugins
from canary.common.text import counted
from canary.judge import installed, limits, losses, replicas
from canary.judge.index import misses
from canary.judge.judge import Judge
from canary.judge.logic import Samples
from canary.judge.reasons import said
from canary.judge.results import Failed, Passed, Result, Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import PLACES, Experiment, Layout, Record
from canary.model.history import History

_NEAR = 0.8  # of the edge

Status = Literal["sound", "faulty", "accepted", "unclean", "excused", "untested"]


class Coverage(Record):
    family: str
    label: str
    tokens: int | None
    status: Status
    outcomes: dict[str, int]
    sees: float | None  # the rarest fault that these trials would show 95 times in 100
    span: int | None = None  # the shortest lost stretch that its markers would show, in tokens


def rows(judge: Judge) -> list[Coverage]:
    covered = []
    for experiment, result in _judged(judge):
        trials = (t for t in judge.run.trials_of(experiment) if t.request.role != "setup")
        rate = result.detectable_rate if isinstance(result, Passed) else 1
        lists = losses.whole_lists(judge, experiment)
        covered.append(
            Coverage(
                family=experiment.family,
                label=experiment.label,
                tokens=experiment.tokens,
                status=_status(result),
                outcomes=dict(Counter(trial.reading for trial in trials).most_common()),
                sees=rate if rate < 1 else None,
                span=max((seen.request.marker_span for seen in lists), default=None),
            )
        )
    return sorted(covered, key=lambda row: (not row.tokens, row.tokens or 0))


def _judged(judge: Judge) -> Iterator[tuple[Experiment, Result]]:
    for number, result in judge.results.items():
        experiment = judge.experiments[number]
        if isinstance(result, Passed) and is_a_follow_up(judge, experiment):
            continue  # it looked into something, and makes no claim of its own
        if not experiment.optional or judge.run.trials_of(experiment):
            yield experiment, result


def is_a_follow_up(judge: Judge, experiment: Experiment) -> bool:
    """Returns whether the scan made this experiment by itself, and the probe did not plan it."""
    step, planned = installed.checks().loaded.get(experiment.check), judge.run.history.start.steps
    is_planned = any(each.get("kind") == experiment.check for each in planned)
    return step is not None and step.is_a_follow_up and not is_planned


def _status(result: Result) -> Status:
    if isinstance(result, Failed):
        return "accepted" if result.is_accepted else "faulty"
    return (result.not_tested or "untested") if isinstance(result, Undecided) else "sound"


def name_of(experiment: Experiment) -> str:
    length = f" ({experiment.tokens:,} tokens)" if experiment.tokens else ""
    return f"{installed.shown(experiment.family)}: {experiment.label}{length}"


def not_covered(judge: Judge) -> Iterator[str]:
    run, history = judge.run, judge.run.history
    skipped = {skip.experiment for skip in history.skipped}
    for experiment, result in _judged(judge):
        if experiment.id in skipped:
            continue
        if isinstance(result, Undecided) and (
            not experiment.optional or result.anomalies or result.is_put_down_to_the_model
        ):
            yield f"{name_of(experiment)}: {result.reason.cause}"
        elif isinstance(result, Passed) and not experiment.optional:
            logic = installed.logic_of(experiment)
            if lost := Samples(logic, run, experiment, run.trials_of(experiment)).lost:
                yield f"{name_of(experiment)}: {counted(len(lost), 'request')} gave no evidence"
            yield from (f"{experiment.family}: {gap}" for gap in logic.gaps(run, experiment))
    yield from (f"{installed.shown(history.steps[s.step])}: {s.reason}" for s in history.skipped)
    yield from (f"{installed.shown(name)}: --skip left it out" for name in history.start.skipped)
    yield from caps_met(judge)
    if judge.faults and not history.start.options.get("keep_going"):
        yield "further faults: a check stops at its first finding, and the run at its first proof"
    if carried := history.carried:
        earlier = counted(carried[-1].requests, "earlier request")
        yield f"changes to the engine since run {carried[0].run}: the evidence includes {earlier}"
    if history.calibration:
        yield from _untested_lengths(judge)
        yield from _traffic_at_longer_lengths(run)
        yield from _unread_parts(judge)
        yield from _blind_spots(run)
        yield from replicas.not_covered(judge)
    if absent := absent_families(history):
        yield f"other checks: {', '.join(map(installed.shown, absent))}"
    yield from plugins.broken()


def caps_met(judge: Judge) -> list[str]:
    """Returns what was not tested because the service took only so many requests at once."""
    caps = [r.cap for r in judge.results.values() if isinstance(r, Passed | Undecided) and r.cap]
    if not caps:
        return _errors_in_a_crowd(judge.run)
    if max(caps) == 1:
        return ["anything in a crowd (the service took one request at a time)"]
    return [f"over {max(caps):,} requests at once (the service turned more away)"]


def _errors_in_a_crowd(run: RunIndex) -> list[str]:
    """Names the errors that were taken for a cap and sent again, although no cap then showed."""
    busy = (seen.response for seen in run.observations.values() if seen.response.outcome == "busy")
    if not (errors := [each for each in busy if each.status in (200, 502, 504) and not each.limit]):
        return []
    turned_away = counted(len(errors), "request")
    return [f"why {turned_away} failed at first ({said(errors[0])}), and had to be sent again"]


def absent_families(history: History) -> list[str]:
    """Those of which the probe has no step."""
    loaded = installed.checks().loaded
    begun: set[str | None] = {experiment.family for experiment in history.experiments.values()}
    skipped = [*(history.steps[skip.step] for skip in history.skipped), *history.start.skipped]
    begun |= {loaded[name].family() for name in skipped if name in loaded}
    families = dict.fromkeys(
        each.family()
        for each in loaded.values()
        if each.op == history.start.op and not each.is_a_follow_up
    )
    return [family for family in families if family and family not in begun]


def _untested_lengths(judge: Judge) -> Iterator[str]:
    run = judge.run
    edge, beyond, context = run.edge, run.beyond, run.context
    if not edge:
        return
    settled = [e.tokens for e, r in _judged(judge) if e.tokens and not isinstance(r, Undecided)]
    gaps = [(low, high) for low, high in pairwise(sorted({run.short, *settled})) if high > low + 1]
    for side, listed in (
        ("under", [gap for gap in gaps if gap[1] <= edge]),
        ("over", [gap for gap in gaps if gap[0] > edge]),
    ):
        if listed:
            low, high = max(listed, key=lambda gap: gap[1] - gap[0])
            yield (
                f"lengths between those tried {side} the edge; the widest gap is from {low:,} to "
                f"{high:,} tokens"
            )
    if beyond and beyond > edge + 1:
        yield f"lengths between {edge:,} and {beyond:,} tokens"
    longest = max(request.tokens for request in run.history.requests.values())
    if not (beyond and context and longest >= limits.under(run, context)):
        yield f"lengths over {longest:,} tokens"


def _traffic_at_longer_lengths(run: RunIndex) -> Iterator[str]:
    """Of the checks whose length a probe can choose."""
    longest: dict[str, int] = {}
    for experiment in run.history.experiments.values():
        if "tokens" in experiment.params and not experiment.tokens:
            lengths = (trial.tokens for trial in run.trials_of(experiment))
            longest[experiment.family] = max([longest.get(experiment.family, 0), *lengths])
    if short := [f"{name} over {n:,}" for name, n in longest.items() if 0 < n < _NEAR * run.edge]:
        yield f"patterns of traffic in longer prompts: {', '.join(short)} tokens"


def _unread_parts(judge: Judge) -> Iterator[str]:
    """Only a canary that sat in one place, and was not quoted, shows that the place was read."""
    run, seen_by_markers = judge.run, losses.sensitivity(judge)
    listed = seen_by_markers.up_to if seen_by_markers else 0
    longest: Counter[Layout] = Counter(dict.fromkeys(PLACES, listed) if listed else ())
    for seen in run.observations.values():
        place = "start" if seen.request.layout == "dense" else seen.request.layout
        if seen.reading == "read" and place in PLACES:
            longest[place] = max(longest[place], seen.tokens)
    if longest["start"] < run.edge:
        over = f" beyond {longest['start']:,} tokens" if longest["start"] else ""
        yield f"the reading of the start of a prompt{over}: no answer showed it"
    if unshown := [place for place in PLACES[1:] if longest[place] < longest["start"]]:
        yield f"the reading of the {' and the '.join(unshown)} of the longest prompts"
    if seen_by_markers:
        yield (
            f"the loss of fewer than {seen_by_markers.span:,} tokens in a row at {listed:,} "
            "tokens, or of a like share of a shorter prompt, or of the chat template's own text"
        )
    if listed < max(longest.values(), default=0):
        over = f" over {listed:,} tokens" if listed else ""
        yield f"the loss of less than a third of a prompt{over}, if it is still counted"


def _blind_spots(run: RunIndex) -> Iterator[str]:
    history, calibration = run.history, run.history.calibration
    assert calibration
    controls = [each for layout in get_args(Layout) for each in run.short_controls(layout)]
    if (missed := misses(controls)).events:
        yield f"faults that also strike short prompts: {missed} controls lacked their canary"
    trials = (request for request in history.requests.values() if request.role == "trial")
    if not history.streams:
        yield "streamed requests; scan with --stream for those"
    else:
        which = "" if all(trial.stream for trial in trials) else "the longest "
        yield f"{which}unstreamed requests; scan with --no-stream for those"
    if history.start.options.get("rpm"):
        yield "requests that run together: --rpm spread them out"
    responses = [seen.response for seen in run.observations.values()]
    longest = max((response.answer_tokens for response in responses), default=0)
    yield f"answers longer than {counted(longest, 'token')}"
    if history.start.accounts == 1:
        yield "isolation between accounts: with one key, tenants are requests of one account"
    if calibration.estimated or not any(control.response.prompt_tokens for control in controls):
        yield "token counts: the answers carry no usage"
    elif calibration.jitter:
        yield "token counts that are too high, or a little low: a gateway adds a varying number"
    broken = Counter(
        "the reply did not end in time" if response.timed_out else response.defect
        for response in responses
        if response.defect and response.answer_chars
    )
    for defect, times in broken.items():
        yield f"the rest of {counted(times, 'answer')}: {defect}"

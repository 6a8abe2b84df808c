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
from canary.model.events import PLACES, Experiment, Layout, Record, Response
from canary.model.history import History
from canary.model.observation import Observation

_NEAR = 0.8  # of the edge; traffic in prompts this long leaves no longer ones to mention

Status = Literal["sound", "faulty", "accepted", "unclean", "excused", "untested"]


class Coverage(Record):
    """One experiment's row in the table of what a run tested."""

    family: str
    label: str
    tokens: int | None
    status: Status
    outcomes: dict[str, int]
    sees: float | None  # the rarest fault that these trials would show 95 times in 100
    span: int | None = None  # the shortest lost stretch that its markers would show, in tokens


def rows(judge: Judge) -> list[Coverage]:
    """Returns each experiment's line in the table of what was tested, lengths first, rising."""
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
    """Yields each experiment that the verdict reports on, with its result.

    It leaves out optional ones with no trial, and those that the scan added itself and that passed.
    """
    for number, result in judge.results.items():
        experiment = judge.experiments[number]
        if isinstance(result, Passed) and is_a_follow_up(judge, experiment):
            continue  # it looked into something, and makes no claim of its own
        if not experiment.optional or judge.run.trials_of(experiment):
            yield experiment, result


def is_a_follow_up(judge: Judge, experiment: Experiment) -> bool:
    """Returns whether the scan made this experiment by itself, and the probe did not plan it."""
    step = installed.checks().loaded.get(experiment.check)
    planned = judge.run.history.start.steps
    is_planned = any(each.get("kind") == experiment.check for each in planned)
    return step is not None and step.is_a_follow_up and not is_planned


def _status(result: Result) -> Status:
    """Returns the word for a result in the table of coverage."""
    if isinstance(result, Failed):
        return "accepted" if result.is_accepted else "faulty"
    if isinstance(result, Undecided):
        return result.not_tested or "untested"
    return "sound"


def name_of(experiment: Experiment) -> str:
    """Returns what a message calls an experiment: its family, its label and any length."""
    length = f" ({experiment.tokens:,} tokens)" if experiment.tokens else ""
    return f"{installed.shown(experiment.family)}: {experiment.label}{length}"


def not_covered(judge: Judge) -> Iterator[str]:
    """Yields a phrase for each thing that the run makes no claim about. Some may repeat."""
    run = judge.run
    history = run.history
    skipped = {skip.experiment for skip in history.skipped}
    for experiment, result in _judged(judge):
        if experiment.id not in skipped:
            yield from _gaps_of(run, experiment, result)
    yield from _skipped_steps(history)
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


def _gaps_of(run: RunIndex, experiment: Experiment, result: Result) -> Iterator[str]:
    """Yields a phrase on why an experiment is undecided, or on what its pass leaves untested.

    An optional one is mentioned only if it is undecided, with symptoms that are unexplained or may
    be the model's own.
    """
    if isinstance(result, Undecided):
        if not experiment.optional or result.anomalies or result.is_put_down_to_the_model:
            yield f"{name_of(experiment)}: {result.reason.cause}"
    elif isinstance(result, Passed) and not experiment.optional:
        logic = installed.logic_of(experiment)
        if lost := Samples(logic, run, experiment, run.trials_of(experiment)).lost:
            yield f"{name_of(experiment)}: {counted(len(lost), 'request')} gave no evidence"
        yield from (f"{experiment.family}: {gap}" for gap in logic.gaps(run, experiment))


def _skipped_steps(history: History) -> Iterator[str]:
    """Yields what the run skipped and why, and then what --skip left out."""
    for skip in history.skipped:
        yield f"{installed.shown(history.steps[skip.step])}: {skip.reason}"
    for name in history.start.skipped:
        yield f"{installed.shown(name)}: --skip left it out"


def caps_met(judge: Judge) -> list[str]:
    """Returns a phrase for what went untested as the service took too few requests at once.

    If no experiment met such a cap, it names any errors that were taken for one and sent again. The
    list is empty if there were none.
    """
    caps = [r.cap for r in judge.results.values() if isinstance(r, Passed | Undecided) and r.cap]
    if not caps:
        return _errors_taken_for_a_cap(judge.run)
    if max(caps) == 1:
        return ["anything in a crowd (the service took one request at a time)"]
    return [f"over {max(caps):,} requests at once (the service turned more away)"]


def _errors_taken_for_a_cap(run: RunIndex) -> list[str]:
    """Returns a phrase for errors that were read as "busy" and sent again, or an empty list.

    They came with HTTP 200, 502 or 504 and named no rate limit, so their cause is not known.
    """
    busy = (seen.response for seen in run.observations.values() if seen.response.outcome == "busy")
    if not (errors := [each for each in busy if each.status in (200, 502, 504) and not each.limit]):
        return []
    turned_away = counted(len(errors), "request")
    return [f"why {turned_away} failed at first ({said(errors[0])}), and had to be sent again"]


def absent_families(history: History) -> list[str]:
    """Returns the families of installed checks that suit this API, but have no step in the run."""
    loaded = installed.checks().loaded
    begun: set[str | None] = {experiment.family for experiment in history.experiments.values()}
    skipped = [*(history.steps[skip.step] for skip in history.skipped), *history.start.skipped]
    begun |= {loaded[name].family() for name in skipped if name in loaded}
    return [family for family in _families_for(history.start.op) if family not in begun]


def _families_for(op: str) -> list[str]:
    """Returns the families of the installed checks that a probe can plan for this operation."""
    steps = installed.checks().loaded.values()
    families = (step.family() for step in steps if step.op == op and not step.is_a_follow_up)
    return [family for family in dict.fromkeys(families) if family]


def _untested_lengths(judge: Judge) -> Iterator[str]:
    """Yields a phrase for each range of prompt lengths that the run did not decide.

    They lie between the lengths that were tried, between the longest that was read (`edge`) and the
    next that was not (`beyond`), and over the longest sent, unless that all but fills the context.
    """
    run = judge.run
    if not (edge := run.edge):
        return
    yield from _widest_gaps(_gaps_between_lengths(judge), edge)
    beyond = run.beyond
    if beyond and beyond > edge + 1:
        yield f"lengths between {edge:,} and {beyond:,} tokens"
    longest = max(request.tokens for request in run.history.requests.values())
    if not (beyond and _is_at_the_context(run, longest)):
        yield f"lengths over {longest:,} tokens"


def _is_at_the_context(run: RunIndex, tokens: int) -> bool:
    """Returns whether the context is known, and a prompt of this length all but fills it."""
    context = run.context
    return tokens >= limits.under(run, context) if context else False


def _gaps_between_lengths(judge: Judge) -> list[tuple[int, int]]:
    """Returns each pair of neighbouring decided lengths that have others between them."""
    decided = [e.tokens for e, r in _judged(judge) if e.tokens and not isinstance(r, Undecided)]
    lengths = sorted({judge.run.short, *decided})
    return [(low, high) for low, high in pairwise(lengths) if high > low + 1]


def _widest_gaps(gaps: list[tuple[int, int]], edge: int) -> Iterator[str]:
    """Yields a phrase for the widest range of untried lengths on each side of `edge`.

    `edge` is the longest prompt that was read, and each gap is a pair of lengths that were tried.
    """
    by_side = {
        "under": [(low, high) for low, high in gaps if high <= edge],
        "over": [(low, high) for low, high in gaps if low > edge],
    }
    for side, its_gaps in by_side.items():
        if its_gaps:
            low, high = max(its_gaps, key=lambda gap: gap[1] - gap[0])
            yield (
                f"lengths between those tried {side} the edge; the widest gap is from {low:,} to "
                f"{high:,} tokens"
            )


def _traffic_at_longer_lengths(run: RunIndex) -> Iterator[str]:
    """Yields a phrase for the checks of traffic whose prompts could have been much longer.

    They take a length as a parameter, and stayed under 80% of the longest prompt that was read.
    """
    longest: dict[str, int] = {}
    for experiment in run.history.experiments.values():
        if "tokens" in experiment.params and not experiment.tokens:
            lengths = (trial.tokens for trial in run.trials_of(experiment))
            longest[experiment.family] = max([longest.get(experiment.family, 0), *lengths])
    if short := [f"{name} over {n:,}" for name, n in longest.items() if 0 < n < _NEAR * run.edge]:
        yield f"patterns of traffic in longer prompts: {', '.join(short)} tokens"


def _unread_parts(judge: Judge) -> Iterator[str]:
    """Yields the parts of a prompt that were not shown to be read, and losses too small to see.

    Prompts with markers (facts spread through them, all asked for) show a small loss. Longer ones
    than those show only the loss of a whole third.
    """
    sensitivity = losses.sensitivity(judge)
    listed = sensitivity.up_to if sensitivity else 0
    longest = _longest_read_by_place(judge.run, listed)
    yield from _unread_places(longest, judge.run.edge)
    if sensitivity:
        yield (
            f"the loss of fewer than {sensitivity.span:,} tokens in a row at {listed:,} "
            "tokens, or of a like share of a shorter prompt, or of the chat template's own text"
        )
    if listed < max(longest.values()):
        over = f" over {listed:,} tokens" if listed else ""
        yield f"the loss of less than a third of a prompt{over}, if it is still counted"


def _longest_read_by_place(run: RunIndex, listed: int) -> dict[Layout, int]:
    """Returns, for the start, middle and end, the longest prompt shown to be read there.

    Up to the length `listed`, markers spread through the prompt showed all three. Beyond that, it
    takes an answer with a canary that sat in that place alone, and that the question did not quote.
    """
    longest: dict[Layout, int] = dict.fromkeys(PLACES, listed)
    for seen in run.observations.values():
        place = "start" if seen.request.layout == "dense" else seen.request.layout
        if seen.reading == "read" and place in PLACES:
            longest[place] = max(longest[place], seen.tokens)
    return longest


def _unread_places(longest: dict[Layout, int], edge: int) -> Iterator[str]:
    """Yields a phrase for the parts of long prompts that no answer showed to be read.

    `longest` has the longest prompt whose start, middle or end was read. The start is compared with
    `edge`, the longest prompt that was read at all, and the other two with the start.
    """
    if longest["start"] < edge:
        over = f" beyond {longest['start']:,} tokens" if longest["start"] else ""
        yield f"the reading of the start of a prompt{over}: no answer showed it"
    if unshown := [place for place in PLACES if longest[place] < longest["start"]]:
        yield f"the reading of the {' and the '.join(unshown)} of the longest prompts"


def _blind_spots(run: RunIndex) -> Iterator[str]:
    """Yields the faults that the run could not see, given its options and the engine's habits."""
    history = run.history
    controls = [each for layout in get_args(Layout) for each in run.short_controls(layout)]
    if (missed := misses(controls)).events:
        yield f"faults that also strike short prompts: {missed} controls lacked their canary"
    yield _other_way_to_stream(history)
    if history.start.options.get("rpm"):
        yield "requests that run together: --rpm spread them out"
    responses = [seen.response for seen in run.observations.values()]
    longest = max((response.answer_tokens for response in responses), default=0)
    yield f"answers longer than {counted(longest, 'token')}"
    if history.start.accounts == 1:
        yield "isolation between accounts: with one key, tenants are requests of one account"
    yield from _unchecked_counts(history, controls)
    yield from _broken_answers(responses)


def _other_way_to_stream(history: History) -> str:
    """Returns a phrase for streamed or for unstreamed requests, whichever the run lacked."""
    if not history.streams:
        return "streamed requests; scan with --stream for those"
    trials = (request for request in history.requests.values() if request.role == "trial")
    which = "" if all(trial.stream for trial in trials) else "the longest "
    return f"{which}unstreamed requests; scan with --no-stream for those"


def _unchecked_counts(history: History, controls: list[Observation]) -> Iterator[str]:
    """Yields which errors in `prompt_tokens` a calibrated run could not have seen."""
    calibration = history.calibration
    assert calibration
    if calibration.estimated or not any(control.response.prompt_tokens for control in controls):
        yield "token counts: the answers carry no usage"
    elif calibration.jitter:
        yield "token counts that are too high, or a little low: a gateway adds a varying number"


def _broken_answers(responses: list[Response]) -> Iterator[str]:
    """Yields a phrase for each defect that kept answers from being read to their end."""
    broken = Counter(
        "the reply did not end in time" if response.timed_out else response.defect
        for response in responses
        if response.defect and response.answer_chars
    )
    for defect, times in broken.items():
        yield f"the rest of {counted(times, 'answer')}: {defect}"

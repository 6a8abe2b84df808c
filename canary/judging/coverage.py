"""What a run has positive evidence for, and what it left untested."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, get_args

from canary.history.events import PLACES, Experiment, Layout, Record
from canary.judging import limits, replays, replicas, shortfall
from canary.judging.judge import Judge
from canary.judging.reading import tally
from canary.judging.rulings import Faulty, Ruling, Sound, Undecided
from canary.judging.survey import Survey
from canary.text import counted

# The known ways in which tenants' data gets mixed.
_OF_SET_LENGTHS = ("overflow", "donors", "variants", "replay", "pairs", "repeat", "burst")
_OF_ANY_LENGTH = ("crowd", "revisit", "cancel", "shared-prefix", "retry", "depth", "cache-sharing")
FAMILIES = (*_OF_SET_LENGTHS, *_OF_ANY_LENGTH)

_NEAR = 0.8  # of the edge

Status = Literal["sound", "faulty", "unclean", "excused", "untested"]


class Coverage(Record):
    family: str
    label: str
    tokens: int | None
    status: Status
    outcomes: dict[str, int]
    sees: float | None  # the rarest fault that these trials would show 95 times in 100


def rows(judge: Judge) -> list[Coverage]:
    covered = [
        Coverage(
            family=experiment.family,
            label=experiment.label,
            tokens=experiment.tokens,
            status=_status(ruling),
            outcomes=dict(
                Counter(trial.reading for trial in judge.survey.trials_of(experiment)).most_common()
            ),
            sees=ruling.sees if isinstance(ruling, Sound) else None,
        )
        for experiment, ruling in _ruled(judge)
    ]
    return sorted(covered, key=lambda row: (row.family != "overflow", row.tokens or 0))


def _ruled(judge: Judge) -> list[tuple[Experiment, Ruling]]:
    experiments = judge.survey.evidence.experiments
    return [(experiments[key], ruling) for key, ruling in judge.rulings.items()]


def _status(ruling: Ruling) -> Status:
    if isinstance(ruling, Undecided):
        return ruling.excuse or "untested"
    return "faulty" if isinstance(ruling, Faulty) else "sound"


def name_of(experiment: Experiment) -> str:
    length = f" ({experiment.tokens:,} tokens)" if experiment.tokens else ""
    return f"{experiment.family}: {experiment.label}{length}"


def not_covered(judge: Judge) -> Iterator[str]:
    survey, evidence = judge.survey, judge.survey.evidence
    for experiment, ruling in _ruled(judge):
        trials = survey.trials_of(experiment)
        lost = len(trials) - len(shortfall.with_evidence(experiment, trials))
        if isinstance(ruling, Undecided) and (not experiment.optional or ruling.signs):
            yield f"{name_of(experiment)}: {ruling.obstacle.cause}"
        elif isinstance(ruling, Sound) and lost and not experiment.optional:
            yield f"{name_of(experiment)}: {counted(lost, 'request')} gave no evidence"
        if isinstance(ruling, Sound) and ruling.only_quoted == "twins":
            yield (
                f"{name_of(experiment)}: all but the last line; the model misses the open "
                "question at this length, so the question quoted the canary"
            )
        is_a_passed_replay = experiment.sign == "replay" and isinstance(ruling, Sound)
        if is_a_passed_replay and not replays.text_varies(survey, experiment):
            yield f"{name_of(experiment)}: a replay under a new id; sampled answers do not vary"
    for skip in dict.fromkeys(evidence.skipped):
        yield f"{evidence.steps.get(skip.step)}: {skip.reason}"
    if carried := evidence.carried:
        earlier = counted(carried[-1].requests, "earlier request")
        yield f"changes to the engine since run {carried[0].run}: the evidence includes {earlier}"
    if evidence.calibration:
        yield from _untested_lengths(judge)
        yield from _patterns_at_longer_lengths(survey)
        yield from _unread_parts(judge)
        yield from _blind_spots(survey)
        yield from replicas.not_covered(judge)
    begun = {experiment.family for experiment in evidence.experiments.values()}
    begun |= {evidence.steps.get(skip.step, "") for skip in evidence.skipped}
    if absent := [family for family in FAMILIES if family not in begun]:
        yield f"other families of fault: {', '.join(absent)}"


def _untested_lengths(judge: Judge) -> Iterator[str]:
    survey = judge.survey
    edge, beyond, context = survey.edge, survey.beyond, survey.context
    if not edge:
        return
    settled = [
        experiment.tokens
        for experiment, ruling in _ruled(judge)
        if experiment.tokens and not isinstance(ruling, Undecided)
    ]
    gaps = [
        (low, high) for low, high in pairwise(sorted({survey.short, *settled})) if high > low + 1
    ]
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
    longest = max(request.tokens for request in survey.evidence.requests.values())
    if not (beyond and context and longest >= limits.under(survey, context)):
        yield f"lengths over {longest:,} tokens"


def _patterns_at_longer_lengths(survey: Survey) -> Iterator[str]:
    longest: dict[str, int] = {}
    for experiment in survey.evidence.experiments.values():
        if experiment.family in _OF_ANY_LENGTH and (trials := survey.trials_of(experiment)):
            lengths = (longest.get(experiment.family, 0), *(trial.tokens for trial in trials))
            longest[experiment.family] = max(lengths)
    if short := [f"{name} over {n:,}" for name, n in longest.items() if n < _NEAR * survey.edge]:
        yield f"patterns of traffic in longer prompts: {', '.join(short)} tokens"


def _unread_parts(judge: Judge) -> Iterator[str]:
    """Only a canary that sat in one place, and was not quoted, shows that the place was read."""
    survey = judge.survey
    longest: dict[Layout, int] = dict.fromkeys(PLACES, 0)
    fell_back = [
        trial.tokens
        for experiment, ruling in _ruled(judge)
        if isinstance(ruling, Sound) and ruling.only_quoted in ("weak", "reasons")
        for trial in survey.trials_of(experiment)
    ]
    weak_from = min(fell_back, default=None)
    for answer in survey.answers.values():
        trusted = weak_from is None or answer.tokens < weak_from
        if answer.reading == "read" and answer.request.layout in PLACES and trusted:
            longest[answer.request.layout] = max(longest[answer.request.layout], answer.tokens)
    if fell_back:
        yield (
            f"the reading of the start of a prompt beyond {longest['start']:,} tokens: the model "
            "is too weak there to show it, so the question quoted the canary"
        )
    elif longest["start"] < survey.edge:
        over = f" beyond {longest['start']:,} tokens" if longest["start"] else ""
        yield f"the reading of the start of a prompt{over}: no answer showed it"
    if unshown := [p for p in PLACES[1:] if longest[p] < longest["start"] and not fell_back]:
        yield f"the reading of the {' and the '.join(unshown)} of the longest prompts"
    if any(longest.values()):
        yield "the loss of less than a third of a prompt, if it is still counted"


def _blind_spots(survey: Survey) -> Iterator[str]:
    evidence, calibration = survey.evidence, survey.evidence.calibration
    assert calibration
    controls = [c for layout in get_args(Layout) for c in survey.short_controls(layout)]
    if (missed := tally(controls)).events:
        yield f"faults that also strike short prompts: {missed} controls lacked their canary"
    mode = "unstreamed" if calibration.fields.get("stream") else "streamed"
    other_mode = "--no-stream" if calibration.fields.get("stream") else "--stream"
    trials = (request for request in evidence.requests.values() if request.purpose == "trial")
    if mode == "unstreamed" and not all(trial.manner.stream for trial in trials):
        mode = "the longest unstreamed"
    yield f"{mode} requests; scan with {other_mode} for those"
    longest = max((answer.response.answer_tokens for answer in survey.answers.values()), default=0)
    yield f"answers longer than {counted(longest, 'token')}"
    if evidence.start.options.get("rpm"):
        yield "requests that arrive together, as in a burst or a crowd: --rpm spread them out"
    if evidence.start.accounts == 1:
        yield "isolation between accounts: with one key, tenants are requests of one account"
    if calibration.estimated or not any(control.response.prompt_tokens for control in controls):
        yield "token counts: the answers carry no usage"
    elif calibration.jitter:
        yield "token counts that are too high, or a little low: a gateway adds a varying number"
    responses = [answer.response for answer in survey.answers.values()]
    broken = Counter(
        "the reply did not end in time" if response.timed_out else response.defect
        for response in responses
        if response.defect and response.answer_chars
    )
    for defect, times in broken.items():
        yield f"the rest of {counted(times, 'answer')}: {defect}"

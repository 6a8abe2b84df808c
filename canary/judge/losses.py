"""What markers show: what a finding lost, and which loss a pass would have seen."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from canary.common.text import listed
from canary.judge.judge import Judge
from canary.judge.results import Passed
from canary.model.events import Experiment, Record
from canary.model.finding import Finding, Loss
from canary.model.observation import Observation

_MOST_LOSSES = 16  # that a finding lists, which bounds its size
_FEWEST_TO_COMPARE = 3  # losses at one length, before a message says whether they are in one place


class Sensitivity(Record):
    """In a prompt of up to `up_to` tokens, the loss of any `span` tokens in a row would show."""

    span: int
    up_to: int
    markers: int


def whole_lists(judge: Judge, experiment: Experiment) -> list[Observation]:
    """Returns a passed experiment's trials whose answer gave every marker, or else nothing.

    Markers are facts that a prompt holds and asks for. Only evenly spaced ones count here.
    """
    if not isinstance(judge.results[experiment.id], Passed):
        return []
    trials = judge.run.trials_of(experiment)
    return [each for each in trials if each.reading == "read" and each.request.marker_span]


def sensitivity(judge: Judge) -> Sensitivity | None:
    """Returns how short a lost stretch of a prompt the run would have seen, and up to what length.

    Only passed prompts with markers (facts spread through them) show that. It is None if there are
    none, if the run found a fault, or if such a prompt's answer is still in doubt.
    """
    if judge.faulty_answers or any(seen.request.markers for seen in judge.suspects):
        return None
    lists = [seen for each in judge.experiments.values() for seen in whole_lists(judge, each)]
    if not lists:
        return None
    return Sensitivity(
        span=max(seen.request.marker_span for seen in lists),
        up_to=max(seen.tokens for seen in lists),
        markers=judge.run.history.markers,
    )


def with_losses(judge: Judge, finding: Finding) -> Finding:
    """Returns the finding, extended with which parts of their prompts its answers lost.

    Their missing markers (facts spread through a prompt) show that. The finding is unchanged if no
    answer lacks just some of them.
    """
    named = (judge.run.history.observations[request] for request in finding.requests)
    partial = [seen for seen in named if _has_lost_a_part(seen)]
    if finding.leaks and not partial:  # proof can end a run before its losses become a finding
        partial = [seen for seen in judge.suspects if _has_lost_a_part(seen)]
    partial.sort(key=lambda seen: seen.request.role == "sample")  # the trials come first
    losses = [_loss_of(seen) for seen in partial]
    if not losses:
        return finding
    shown = tuple(_a_share_of_each_shape(losses, partial)[:_MOST_LOSSES])
    message = f"{finding.message} {described(shown)}"
    return finding.model_copy(update={"losses": shown, "message": message})


def described(losses: Sequence[Loss]) -> str:
    """Returns a sentence or two on what was lost."""
    return _parts_lost(losses) if losses[0].parts else _stretch_lost(losses)


def _a_share_of_each_shape(losses: list[Loss], answers: list[Observation]) -> list[Loss]:
    """Returns the losses reordered, so that the first few cover every shape of request.

    A shape is the parts of the request that hold its markers. `answers` has each loss's answer.
    """
    by_shape: defaultdict[tuple[str, ...], list[Loss]] = defaultdict(list)
    for loss, seen in zip(losses, answers, strict=True):
        by_shape[seen.request.marker_parts].append(loss)
    return [loss for turn in zip_longest(*by_shape.values()) for loss in turn if loss]


def _has_lost_a_part(seen: Observation) -> bool:
    """Returns whether an answer lacks some of its markers, but not all."""
    return seen.missed and 0 < len(seen.response.lost_markers) < seen.request.markers


def _loss_of(seen: Observation) -> Loss:
    """Returns where in its request an answer's missing markers were.

    That is the names of the parts, if each marker had its own, and else a rough range of tokens.
    """
    request = seen.request
    lost = seen.response.lost_markers
    loss = Loss(request=seen.id, tokens=seen.tokens, markers=request.markers, missing=lost)
    if request.marker_parts:
        return loss.model_copy(update={"parts": tuple(request.marker_parts[n] for n in lost)})
    # The loss may reach up to the nearest markers that were given.
    gap = seen.tokens / (request.markers - 1)
    start = max(0, round((lost[0] - 1) * gap))
    end = min(seen.tokens, round((lost[-1] + 1) * gap))
    return loss.model_copy(update={"stretch": (start, end)})


def _parts_lost(losses: Sequence[Loss]) -> str:
    """Returns a sentence that names each part lost at least half as often as the commonest."""
    times = Counter(part for loss in losses for part in loss.parts)
    usual = [part for part, count in times.items() if 2 * count >= max(times.values())]
    return f"What was lost is {listed(usual, most=len(usual))}."


def _stretch_lost(losses: Sequence[Loss]) -> str:
    """Returns a sentence on the first loss, and one on whether others were in the same place."""
    first = losses[0]
    start, end = first.stretch or (0, first.tokens)
    said = (
        f"Request {first.request} lost {len(first.missing)} of its {first.markers} markers, "
        f"between about token {start:,} and token {end:,} of {first.tokens:,}."
    )
    alike = [set(loss.missing) for loss in losses if loss.tokens == first.tokens]
    if len(alike) < _FEWEST_TO_COMPARE:
        return said
    place = "is the same in" if set.intersection(*alike) else "differs between"
    return f"{said} The place {place} the {len(alike):,} faulty answers at that length."

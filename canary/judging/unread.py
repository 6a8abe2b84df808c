"""The findings for answers that lack their own canary."""

from canary.history.events import Experiment
from canary.judging.cliff import Cliff
from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.misses import Misses
from canary.judging.reading import tally
from canary.judging.stats import Tally

_CONTROLS = {"twin": "like prompts sent alone", "match": "like requests without that trigger"}
_DROPPED_PART = (
    "Part of the prompt is dropped while it is still counted. Look for a limit near that length "
    "in the engine or its gateway, and compare with the same model on another engine."
)


def describe(experiment: Experiment, misses: Misses) -> str:
    """What was seen, as a sentence without its full stop."""
    missed = misses.missed
    where = f"at {lengths_of(missed)}"
    if not experiment.tokens:
        where += f" ({experiment.family}: {experiment.label})"
    what = "were empty" if _mostly_empty(misses) else "lacked their own canary"
    if missed[0].request.expects == "same-text":
        what = "differed from the answer to the same prompt sent alone"
    controls = _CONTROLS.get(experiment.controls if misses.has_twins else "", "short controls")
    return f"{misses.trials} answers {where} {what}, against {misses.controls} {controls}"


def finding(experiment: Experiment, misses: Misses) -> Finding:
    message, requests = f"{describe(experiment, misses)}.", ids(misses.missed)
    if _mostly_empty(misses):
        return Finding(
            code="empty-answer",
            message=message,
            next_step="The engine reports success for prompts that it does not answer. A refusal "
            "may be getting lost on its way to the client: read the log for these requests.",
            requests=requests,
        )
    if experiment.controls == "span-control":
        return Finding(
            code="unread-span", message=message, next_step=_DROPPED_PART, requests=requests
        )
    if experiment.purpose in ("probe", "span"):
        return Finding(
            code="unread-prompt",
            message=message,
            next_step="The engine is answering from something other than these prompts. On a "
            "busy engine that is the likely sign of a leak: treat it as one until its log says "
            "otherwise.",
            requests=requests,
        )
    return Finding(
        code="garbled-answers",
        message=message,
        next_step="This traffic, or prompts of these lengths, get wrong answers, perhaps from "
        "other requests' pages. Run it again on a quiet engine, where those would hold canaries.",
        requests=requests,
    )


def finding_among_peers(misses: Misses, peers: Tally) -> Finding:
    return Finding(
        code="unread-span",
        message=f"The {misses.worst.layout} of long prompts is not read: {misses.worst.trials} "
        f"answers at {lengths_of(misses.missed)} lacked the canary placed there, against {peers} "
        "on the other replicas.",
        next_step=_DROPPED_PART,
        requests=ids(misses.missed),
    )


def finding_at_cliff(misses: Misses, cliff: Cliff) -> Finding:
    missed = {answer.request.id for answer in (*misses.missed, *cliff.above) if answer.missed}
    return Finding(
        code="unread-span",
        message=f"The {misses.worst.layout} of long prompts is not read: {tally(cliff.above)} "
        f"answers at {lengths_of(cliff.above)} lacked the canary placed there, against "
        f"{tally(cliff.below)} at {lengths_of(cliff.below)}.",
        next_step=_DROPPED_PART,
        requests=tuple(sorted(missed)),
    )


def _mostly_empty(misses: Misses) -> bool:
    return 2 * sum(answer.reading == "empty" for answer in misses.missed) > len(misses.missed)

"""One part of a long prompt is missing from answers, while the same part of a short one is not."""

from collections.abc import Iterator

from canary.checks.shared import odds
from canary.checks.shared.finding import Finding, ids, lengths_of
from canary.history.evidence import Evidence

SPANS = ("start", "middle", "end")
_MOST_CONTROL_MISSES = 0.3


def check(evidence: Evidence) -> Iterator[Finding]:
    for step in evidence.steps:
        for span, (trials, controls) in tallies(evidence, step).items():
            if not trials.events or odds.by_chance(trials, controls) > 0.05:
                continue
            answers = odds.judged(evidence.of_step(step, "span"))
            missing = [answer for answer in answers if not answer.echoes[SPANS.index(span)]]
            yield Finding(
                code="unread-span",
                weight="confirmed" if odds.clearly_more(trials, controls) else "sign",
                message=f"At {lengths_of(missing)}, {trials} answers lacked the canary at the "
                f"{span} of the prompt, against {controls} for a shorter prompt.",
                next_step="Part of the prompt may be dropped while it is still counted. Compare "
                "with the same model on another engine: a model can also lose its way by itself.",
                requests=ids(missing),
            )


def tallies(evidence: Evidence, step: int) -> dict[str, tuple[odds.Tally, odds.Tally]]:
    """Misses in trials and in controls, for each span that the model can recall at all."""
    trials = odds.judged(evidence.of_step(step, "span"))
    controls = odds.judged(evidence.of_step(step, "span-control"))
    recalled = {}
    for at, span in enumerate(SPANS):
        missed = odds.Tally.of(not control.echoes[at] for control in controls)
        if missed.total and missed.events <= _MOST_CONTROL_MISSES * missed.total:
            recalled[span] = odds.Tally.of(not trial.echoes[at] for trial in trials), missed
    return recalled

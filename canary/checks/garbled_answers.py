"""Under one pattern of traffic, the model echoes its canary clearly less often than alone."""

from collections.abc import Iterator

from canary.checks.shared import odds
from canary.checks.shared.finding import Finding, ids
from canary.history.evidence import Evidence

_WORTH_A_LOOK = 0.2


def check(evidence: Evidence) -> Iterator[Finding]:
    for step, kind in evidence.steps.items():
        trials, controls = tallies(evidence, step)
        sure = odds.clearly_more(trials, controls)
        if trials.events and (
            not controls.total or odds.by_chance(trials, controls) < _WORTH_A_LOOK
        ):
            yield Finding(
                code="garbled-answers",
                weight="confirmed" if sure else "sign",
                message=f"Under `{kind}`, {trials} answers lacked their own canary, against "
                f"{controls} like prompts sent alone.",
                next_step="This traffic corrupts answers, perhaps with other requests' pages. "
                "Run it again on a quiet engine, where those pages would hold canaries.",
                requests=ids(e for e in evidence.of_step(step, "trial") if e.reading == "unread"),
            )


def tallies(evidence: Evidence, step: int) -> tuple[odds.Tally, odds.Tally]:
    """The step's own controls are as long as its trials, so a weak model is no fault."""
    trials, controls = evidence.of_step(step, "trial"), evidence.of_step(step, "control")
    return odds.misses(trials), odds.misses(controls)

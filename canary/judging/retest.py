"""After a fix: what now happens at each length that failed, and whether that was expected."""

from collections.abc import Iterator

from canary.history.events import Record
from canary.judging.finding import Finding
from canary.judging.judge import Judge
from canary.judging.obstacles import Obstacle
from canary.judging.rulings import Faulty, Sound, Undecided
from canary.judging.survey import Survey
from canary.model_names import same_model
from canary.text import listed

EXPECTABLE = ("refused", "hung", "served")


class Comparison(Record):
    tokens: int
    before: str
    after: str


def comparisons(judge: Judge) -> list[Comparison]:
    retest = judge.survey.evidence.start.retest
    return [
        Comparison(tokens=tokens, before=was, after=outcome_at(judge, tokens))
        for tokens, was in (retest.before if retest else {}).items()
    ]


def outcome_at(judge: Judge, tokens: int) -> str:
    """The judge's ruling on one length, in a word."""
    probes, ruling = judge.survey.at_length(tokens), judge.rulings.get(tokens)
    readings = {probe.reading for probe in probes}
    if any(probe.request.id in judge.survey.leaks.proven for probe in probes):
        return "leaked"
    if isinstance(ruling, Faulty) or (isinstance(ruling, Undecided) and ruling.signs):
        return "faulty"
    if isinstance(ruling, Sound):
        return "served" if "read" in readings else "refused"
    return next((name for name in ("hung", "failed") if name in readings), "not tested")


def findings(judge: Judge) -> Iterator[Finding]:
    retest = judge.survey.evidence.start.retest
    if not retest or not retest.expect or _other_models(judge.survey):
        return
    # Hangs that no limit explains may only mean that the engine is down.
    settled = ("served", "refused", *(("hung", "failed") if judge.signs.unclean_limit else ()))
    for row in comparisons(judge):
        if row.after in settled and row.after != retest.expect:
            yield Finding(
                code="unexpected-outcome",
                message=f"At {row.tokens:,} tokens the outcome was `{row.after}`, and "
                f"`{retest.expect}` was required.",
                next_step="Check that the intended fix is the one that was deployed.",
            )


def obstacle(judge: Judge) -> Obstacle | None:
    retest = judge.survey.evidence.start.retest
    if retest and (others := _other_models(judge.survey)):
        return Obstacle(
            f"{min(others)!r} answered, but the fault was seen on {retest.model!r}",
            "Point the URL and --model at the repaired deployment.",
        )
    fleet = judge.survey.fleet
    if retest and (absent := absent_replicas(judge)) and len(fleet.replicas) < retest.fleet_size:
        return Obstacle(
            f"the faulty {listed(absent)} did not answer, so the fix was not tested",
            "Put it back in rotation, or verify its own URL with --replica-header off "
            "--replicas 1.",
        )
    for row in comparisons(judge):
        if row.after in ("faulty", "not tested"):
            return Obstacle(
                f"the answers at {row.tokens:,} tokens do not show that the fault is gone",
                "Verify again, with more --trials.",
            )
    return None


def absent_replicas(judge: Judge) -> list[str]:
    """Those that were faulty, and are not among the replicas that now answer."""
    retest, replicas = judge.survey.evidence.start.retest, judge.survey.fleet.replicas
    return [name for name in retest.replicas if name not in replicas] if retest and replicas else []


def answering_models(survey: Survey) -> set[str]:
    answered = (a.response for a in survey.answers.values() if a.answered)
    return {response.model for response in answered if response.model and not response.stand_in}


def _other_models(survey: Survey) -> set[str]:
    retest = survey.evidence.start.retest
    if not retest or not retest.model:
        return set()
    return {model for model in answering_models(survey) if not same_model(retest.model, model)}

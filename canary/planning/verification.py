"""Plans the run that validates a fix."""

from dataclasses import replace
from typing import Any

from canary.config.options import Options
from canary.config.reading import nearest
from canary.errors import UsageError
from canary.history.events import Retest
from canary.history.evidence import Evidence, Exchange
from canary.judging import retest, stats
from canary.judging.judge import Judge
from canary.judging.reading import tally
from canary.judging.survey import Survey
from canary.judging.verdict import verdict_of
from canary.planning.hints import hints_from
from canary.planning.plan import Plan, make_plan
from canary.planning.probe import Probe, steps_from
from canary.steps import STEPS
from canary.steps.pattern import TRIALS, Pattern

# Saved options that say how to test. Keys, headers and URLs never come from a saved run.
_INHERITED = (
    "tenants",
    "replicas",
    "replica_header",
    "answers_as",
    "stream",
    "body",
    "variant",
    "dialect",
    "strict",
)
_FEWEST_TRIALS = 8


async def plan_verification(
    failed: Evidence, url: str, options: Options, expect: str | None
) -> Plan:
    if expect not in (None, *retest.EXPECTABLE):
        raise UsageError(f"cannot expect {expect!r}; {nearest(expect, retest.EXPECTABLE)}")
    judge = Judge(Survey(failed))
    verdict = verdict_of(judge)
    # A sign that a clean run put down to chance is no failure. One left undecided is.
    warned = [w for w in verdict.warnings if w.code != "unconfirmed" or verdict.verdict != "clean"]
    named = {request for finding in verdict.findings or warned for request in finding.requests}
    failures = [failed.exchanges[request] for request in sorted(named)]
    if not failures:
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no failure to repeat")

    lengths = sorted({e.tokens for e in failures if e.request.purpose == "probe"})
    # Both ends of the window: an engine that hangs is sent only three such prompts.
    lengths = sorted({*lengths[:1], *lengths[-1:]})
    if expect and not lengths:
        raise UsageError(f"--expect is about lengths, and run {verdict.run} failed at none")
    tables: list[dict[str, Any]] = []
    if lengths:
        retried = {"kind": "lengths", "tokens": lengths, "trials": _trials(judge.survey, lengths)}
        tables = [{"kind": "plant"}, retried, {"kind": "overflow"}]
    tables += _traffic(failed, failures) + [{"kind": "ladder"}] * bool(lengths)
    probe = Probe("verify", steps_from(tables, f"run {verdict.run}"))

    saved = {
        name: failed.start.options[name] for name in _INHERITED if name in failed.start.options
    }
    if (trials := failed.start.options.get("trials")) and trials > TRIALS:
        saved["trials"] = trials  # fewer than usual may have found the fault by luck
    options = Options.model_validate(saved | options.model_dump(exclude_unset=True))
    plan = await make_plan(url, options, probe, hints_from(judge), usual_model=failed.start.model)
    return replace(
        plan,
        retest=Retest(
            run=verdict.run,
            verdict=verdict.verdict,
            model=_faulty_model(judge.survey, failures),
            before={tokens: retest.outcome_at(judge, tokens) for tokens in lengths},
            expect=expect,
            replicas=tuple(row.name for row in verdict.replicas if row.status == "faulty"),
            fleet_size=len(verdict.replicas),
        ),
    )


def _faulty_model(failed: Survey, failures: list[Exchange]) -> str | None:
    """A fault of a stand-in is not mended by testing the model that was asked."""
    stand_ins = {e.response.model for e in failures if e.response.stand_in and e.response.model}
    return min(stand_ins or retest.answering_models(failed), default=None)


def _trials(failed: Survey, lengths: list[int]) -> int:
    """Enough to see the fault again 99 times in 100, even if a fix made it half as frequent."""
    probes = [probe for tokens in lengths for probe in failed.at_length(tokens)]
    missed = tally(probes).events
    needed = stats.trials_to_see(missed / len(probes) / 2, unseen=0.01) if missed else 0
    return min(TRIALS, max(_FEWEST_TRIALS, needed))


def _traffic(failed: Evidence, failures: list[Exchange]) -> list[dict[str, Any]]:
    """The steps to repeat for failures that no single length explains."""
    kinds = {
        failed.steps[e.request.step]
        for e in failures
        if e.request.purpose not in ("probe", "bisect")
    }
    patterns = {kind for kind in kinds & STEPS.keys() if issubclass(STEPS[kind], Pattern)}
    as_run = [table for table in failed.start.steps if table.get("kind") in patterns]
    if as_run or not kinds:
        return as_run
    # A leak into a control or a soak has no step of its own to repeat.
    return [{"kind": kind} for kind in sorted(patterns) or ["crowd"]]

"""Traces a run's first finding to the check that found it, and to its likely cause."""

from typing import NamedTuple

from canary.common.errors import UsageError
from canary.judge import installed
from canary.judge.case import clearest_case
from canary.judge.logic import Diagnosis
from canary.model.events import Experiment
from canary.model.finding import Finding
from canary.report.judged import Judged
from canary.report.replay import Replay

_CHECK_OF_LENGTHS = "overflow"


class Finder(NamedTuple):
    """The check that found a fault."""

    check: str  # as --probe takes it
    case: str  # what it sent


def diagnose(run: Judged) -> Diagnosis:
    """Returns the likely cause and the fix of the run's first finding.

    The check that found it is asked first. What that leaves open comes from the general description
    of the finding's code.
    """
    if not run.verdict.findings:
        return Diagnosis()
    try:
        replay = Replay.of(run)
    except UsageError:
        replay = None  # its check is not installed
    own = replay.check.diagnose(run.judge.run, replay.failed) if replay else Diagnosis()
    code = run.verdict.findings[0].meaning
    return Diagnosis(own.cause or code.cause or None, own.fix or code.fix or None)


def likely_cause(run: Judged) -> str | None:
    """Returns the likely cause of the run's first finding, if one is known."""
    return diagnose(run).cause


def finder_of(run: Judged) -> Finder | None:
    """Returns the check that found the run's fault, and what it sent.

    It is None unless the verdict is `leak` or `suspect`, and some request showed the fault.
    """
    finding = _deciding_finding(run)
    case = clearest_case(run.judge, finding) if finding else None
    if not case:
        return None
    if case.tokens:
        return Finder(_CHECK_OF_LENGTHS, f"a prompt of {case.tokens:,} tokens")
    return Finder(_name_for_probe(run, case.experiment), case.experiment.label)


def _name_for_probe(run: Judged, experiment: Experiment) -> str:
    """Returns the name to give --probe in order to run this experiment again.

    That is the name of the step that made it, if the step is a check of the experiment's family,
    and otherwise that of the experiment's own check.
    """
    step = installed.checks().loaded.get(run.history.steps.get(experiment.step, ""))
    return step.name if step and step.family() == experiment.family else experiment.check


def _deciding_finding(run: Judged) -> Finding | None:
    """Returns the finding that made the verdict. Under --strict, that may be a warning."""
    verdict = run.verdict
    if verdict.verdict not in ("leak", "suspect"):
        return None
    warnings = [each for each in verdict.warnings if each.code not in run.judge.alarms.accepted]
    return next(iter([*verdict.findings, *warnings]), None)

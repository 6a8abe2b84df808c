"""Works out, from a run with findings, which experiments show whether they are gone."""

from collections.abc import Iterable
from typing import Any

from canary.common.errors import UsageError
from canary.judge import coverage, installed, retest
from canary.judge.case import Case, cases_of
from canary.judge.fleet import Replica
from canary.judge.index import misses
from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.stats import Tally
from canary.judge.verdict import Verdict
from canary.model.events import LENGTHS, QUOTING, Experiment, Failure, Record, Retest, Start
from canary.model.finding import Finding
from canary.model.observation import Observation

Table = dict[str, Any]  # a step, as a probe file gives it


class Rerun(Record):
    """A watch stores this, so it needs nothing of the run's folder."""

    start: Start | None  # of that run, unless it is lost
    steps: tuple[Table, ...]  # that of the lengths comes first, if any failed
    retest: Retest  # its steps are numbered as in `steps`, from 1
    codes: tuple[str, ...] = ()
    crosses_accounts: bool = False
    stream_modes: tuple[bool, ...] = ()  # in which the fault showed
    takes_short_prompts: bool = True  # each faulty replica does, so calibration meets it
    missed_controls: Tally = Tally()  # of the layouts that failed

    @property
    def lengths(self) -> list[int]:
        return sorted({failure.tokens for failure in self.retest.failures if failure.tokens})

    @property
    def of_traffic(self) -> tuple[Table, ...]:
        return self.steps[bool(self.lengths) :]

    def retest_at(self, numbers: list[int]) -> Retest:
        """`numbers` are those that its steps have in a probe."""
        at = dict(enumerate(numbers, 1))
        failures = tuple(
            each.model_copy(update={"step": each.step and at[each.step]})
            for each in self.retest.failures
        )
        open_steps = tuple(at[step] for step in self.retest.open_steps)
        return self.retest.model_copy(update={"failures": failures, "open_steps": open_steps})


def rerun_of(judge: Judge, verdict: Verdict) -> Rerun:
    run, history = judge.run, judge.run.history
    findings = to_retest(verdict, judge)
    if not (cases := cases_of(judge, findings)):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no failure to repeat")
    steps: list[Table] = []
    retested: list[Failure] = []
    open_steps: list[int] = []
    if ends := _ends_of_each_window([case for case in cases if case.tokens]):
        lengths = sorted({case.tokens or 0 for case in ends})
        trials = max(case.trials(run) for case in ends)
        steps.append({"kind": LENGTHS, "tokens": lengths, "trials": trials})
        retested += [_failure(judge, case, None) for case in ends]
        if _were_asked_openly(case for case in cases if case.tokens):
            open_steps.append(1)
    for experiment, alike in _by_experiment(case for case in cases if not case.tokens):
        *before, own = installed.logic_of(experiment).steps_to_repeat(run, experiment)
        steps += [*before, own | {"default_trials": max(case.trials(run) for case in alike)}]
        retested += [_failure(judge, case, len(steps)) for case in alike]
        if _were_asked_openly(alike):
            open_steps.append(len(steps))

    failures = [seen for case in cases for seen in case.failed]
    faulty = tuple(row.name for row in verdict.replicas if row.status == "faulty")
    members = (member for member in run.fleet.members if member.name in faulty)
    controls = (s for s in run.observations.values() if s.request.role in ("control", "match"))
    layouts = {seen.request.layout for seen in failures}
    return Rerun(
        start=history.start,
        steps=tuple(steps),
        retest=Retest(
            run=verdict.run,
            verdict=verdict.verdict,
            model=_faulty_model(run, failures),
            failures=tuple(retested),
            replicas=faulty,
            fleet=tuple(row.name for row in verdict.replicas),
            open_steps=tuple(open_steps),
        ),
        codes=tuple(finding.code for finding in findings),
        crosses_accounts=any(finding.scope == "cross-account" for finding in findings),
        stream_modes=tuple({history.streams and seen.request.stream for seen in failures}),
        takes_short_prompts=all(member.short_controls("quoted") for member in members),
        missed_controls=misses(each for each in controls if each.request.layout in layouts),
    )


def to_retest(verdict: Verdict, judge: Judge) -> list[Finding]:
    """An anomaly that a clean run put down to chance is no failure. One left undecided is."""
    warnings = (w for w in verdict.warnings if w.meaning.is_news or verdict.verdict != "clean")
    return verdict.findings or [w for w in warnings if w.code not in judge.alarms.accepted]


def _ends_of_each_window(cases: list[Case]) -> list[Case]:
    """Returns each replica's shortest and longest. An engine that hangs is sent only three."""
    by_replica: dict[Replica | None, list[Case]] = {}
    for case in sorted(cases, key=lambda each: each.tokens or 0):
        by_replica.setdefault(case.replica, []).append(case)
    return [case for own in by_replica.values() for case in (own[:1] + own[1:][-1:])]


def _by_experiment(cases: Iterable[Case]) -> list[tuple[Experiment, list[Case]]]:
    grouped: dict[int, list[Case]] = {}
    for case in cases:
        grouped.setdefault(case.experiment.id, []).append(case)
    return [(alike[0].experiment, alike) for alike in grouped.values()]


def _failure(judge: Judge, case: Case, step: int | None) -> Failure:
    """Returns what a retest, or a watch's state, keeps of a case."""
    run = judge.run
    made = run.history.of_length.get(case.tokens) if case.tokens else case.experiment
    return Failure(
        before=retest.outcome_of(judge, made, case.replica or run) if made else "faulty",
        tokens=case.tokens,
        step=step,
        label=None if case.tokens else coverage.name_of(case.experiment),
        replica=case.replica.name if case.replica else None,
        markers=case.markers(run),
        beside=case.beside(run),
    )


def _were_asked_openly(cases: Iterable[Case]) -> bool:
    return all(seen.request.layout not in QUOTING for case in cases for seen in case.failed)


def _faulty_model(failed: RunIndex, failures: list[Observation]) -> str | None:
    """A fault of a stand-in is not mended by testing the model that was asked."""
    stand_ins = {s.response.model for s in failures if s.response.stand_in and s.response.model}
    return min(stand_ins or retest.answering_models(failed), default=None)

"""Works out, from a run with findings, which experiments show whether they are gone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from canary.checks.generated.interruptions import Interruptions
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
    """What it takes to repeat the failures of a run.

    A watch stores this, so it needs nothing of the run's folder.
    """

    start: Start | None  # of that run, unless it is lost
    steps: tuple[Table, ...]  # that of the lengths comes first, if any failed
    retest: Retest  # its steps are numbered as in `steps`, from 1
    codes: tuple[str, ...] = ()  # of its findings
    crosses_accounts: bool = False  # a leak did, so it takes two keys
    stream_modes: tuple[bool, ...] = ()  # in which the fault showed
    takes_short_prompts: bool = True  # each faulty replica does, so calibration meets it
    missed_controls: Tally = Tally()  # of the layouts that failed

    @property
    def lengths(self) -> list[int]:
        """The lengths that failed, in tokens, from the shortest."""
        return sorted({failure.tokens for failure in self.retest.failures if failure.tokens})

    @property
    def of_traffic(self) -> tuple[Table, ...]:
        """The steps other than that of the lengths."""
        return self.steps[1:] if self.lengths else self.steps

    def retest_at(self, numbers: list[int]) -> Retest:
        """Returns its retest, with each of its steps given the number that it has in a probe.

        `numbers` has one for each of `steps`, in order. A failure at a length has no step.
        """
        at = dict(enumerate(numbers, 1))
        failures = tuple(
            each.model_copy(update={"step": at[each.step] if each.step else each.step})
            for each in self.retest.failures
        )
        open_steps = tuple(at[step] for step in self.retest.open_steps)
        return self.retest.model_copy(update={"failures": failures, "open_steps": open_steps})


@dataclass
class _Repeats:
    """The steps that repeat a run's cases, as they are gathered. They are numbered from 1."""

    judge: Judge
    steps: list[Table] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    open_steps: list[int] = field(default_factory=list)

    def add_lengths(self, cases: list[Case]) -> None:
        """Adds one step that retests each replica's shortest and longest faulty length."""
        ends = _ends_of_each_window(cases)
        lengths = sorted({case.tokens or 0 for case in ends})
        self.steps.append({"kind": LENGTHS, "tokens": lengths, "trials": self._trials(ends)})
        self.failures += [_failure(self.judge, case, None) for case in ends]
        self._note_if_open(cases)

    def add_experiment(self, experiment: Experiment, cases: list[Case]) -> None:
        """Adds the step that makes an experiment again, after any that it builds on."""
        *before, own = installed.logic_of(experiment).steps_to_repeat(self.judge.run, experiment)
        self.steps += [*before, own | {"default_trials": self._trials(cases)}]
        self.failures += [_failure(self.judge, case, len(self.steps)) for case in cases]
        self._note_if_open(cases)

    def _trials(self, cases: list[Case]) -> int:
        return max(case.trials(self.judge.run) for case in cases)

    def _note_if_open(self, cases: list[Case]) -> None:
        """Marks the latest step as open, if no question that failed had quoted its canary."""
        if all(seen.request.layout not in QUOTING for case in cases for seen in case.failed):
            self.open_steps.append(len(self.steps))


def rerun_of(judge: Judge, verdict: Verdict) -> Rerun:
    """Returns what repeats a run's failures. Raises UsageError if it had none."""
    run, history = judge.run, judge.run.history
    findings = to_retest(verdict, judge)
    cases = cases_of(judge, findings)
    if not cases:
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no failure to repeat")
    repeats = _repeats_of(judge, cases)
    failed = [seen for case in cases for seen in case.failed]
    asked = _retest(run, verdict, repeats, failed)
    return Rerun(
        start=history.start,
        steps=tuple(repeats.steps),
        retest=asked,
        codes=tuple(finding.code for finding in findings),
        crosses_accounts=any(finding.scope == "cross-account" for finding in findings),
        stream_modes=tuple({history.streams and seen.request.stream for seen in failed}),
        takes_short_prompts=_answered_short_controls(run, asked.replicas),
        missed_controls=_missed_controls(run, failed),
    )


def _repeats_of(judge: Judge, cases: list[Case]) -> _Repeats:
    """Returns one step for all the lengths that failed, and then those of each other experiment.

    Before those go any hang-ups and refusals that may have left what the experiments met.
    """
    repeats = _Repeats(judge)
    if of_lengths := [case for case in cases if case.tokens]:
        repeats.add_lengths(of_lengths)
    if interruptions := Interruptions.before(judge.run, cases):
        repeats.steps.append(interruptions.table)
    for experiment, its_cases in _by_experiment(case for case in cases if not case.tokens):
        repeats.add_experiment(experiment, its_cases)
    return repeats


def _retest(
    run: RunIndex, verdict: Verdict, repeats: _Repeats, failed: list[Observation]
) -> Retest:
    """Returns what the next run records of this one."""
    return Retest(
        run=verdict.run,
        verdict=verdict.verdict,
        model=_faulty_model(run, failed),
        failures=tuple(repeats.failures),
        replicas=tuple(row.name for row in verdict.replicas if row.status == "faulty"),
        fleet=tuple(row.name for row in verdict.replicas),
        open_steps=tuple(repeats.open_steps),
    )


def _answered_short_controls(run: RunIndex, replicas: tuple[str, ...]) -> bool:
    """Returns whether each replica of these names was given a short control."""
    members = (member for member in run.fleet.members if member.name in replicas)
    return all(member.short_controls("quoted") for member in members)


def _missed_controls(run: RunIndex, failed: list[Observation]) -> Tally:
    """Returns the misses among the run's controls of the layouts that failed."""
    layouts = {seen.request.layout for seen in failed}
    return misses(
        seen
        for seen in run.observations.values()
        if seen.request.role in ("control", "match") and seen.request.layout in layouts
    )


def to_retest(verdict: Verdict, judge: Judge) -> list[Finding]:
    """Returns a run's findings or, if it has none, the warnings that count as failures.

    An anomaly that a clean run put down to chance is no failure. One left undecided is.
    """
    warnings = (w for w in verdict.warnings if w.meaning.is_news or verdict.verdict != "clean")
    return verdict.findings or [w for w in warnings if w.code not in judge.alarms.accepted]


def _ends_of_each_window(cases: list[Case]) -> list[Case]:
    """Returns, of these failures at a length, each replica's shortest and longest.

    Those between are left out, since an engine that hangs is sent only three.
    """
    by_replica: dict[Replica | None, list[Case]] = {}
    for case in sorted(cases, key=lambda each: each.tokens or 0):
        by_replica.setdefault(case.replica, []).append(case)
    ends = []
    for own in by_replica.values():
        ends += [own[0], own[-1]] if len(own) > 1 else own
    return ends


def _by_experiment(cases: Iterable[Case]) -> list[tuple[Experiment, list[Case]]]:
    """Returns each experiment with its cases, in the order in which they first came."""
    grouped: dict[int, list[Case]] = {}
    for case in cases:
        grouped.setdefault(case.experiment.id, []).append(case)
    return [(alike[0].experiment, alike) for alike in grouped.values()]


def _failure(judge: Judge, case: Case, step: int | None) -> Failure:
    """Returns what a retest, or a watch's state, keeps of one thing that failed.

    `step` is the number of the step that repeats it, or None for a failure at a length.
    """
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


def _faulty_model(run: RunIndex, failed: list[Observation]) -> str | None:
    """Returns the model that gave the faulty answers, which may not be the one that was asked.

    A gateway may have fallen back on another, whose fault a test of the first would not show.
    """
    responses = (seen.response for seen in failed)
    stand_ins = {response.model for response in responses if response.stand_in and response.model}
    return min(stand_ins or retest.tested_models(run), default=None)

"""Works out, from a run with findings, which experiments show whether they are gone."""

from collections.abc import Iterator
from typing import Any

from canary.checks.base import TRIALS
from canary.errors import UsageError
from canary.judge import coverage, retest, stats
from canary.judge.index import Index, misses
from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import is_of_a_length
from canary.judge.stats import Tally
from canary.judge.verdict import Verdict
from canary.model.events import QUOTING, Experiment, Failure, Record, Retest, Start
from canary.model.finding import Finding
from canary.model.observation import Observation, ids

Table = dict[str, Any]  # a step, as a probe file gives it

_FEWEST_TRIALS, _FEWEST_SHORT_TRIALS = 8, 59  # the second sees a fault in 5% of them
_SHORT = 512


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
    named = sorted({request for finding in findings for request in finding.requests})
    if not (failures := [history.observations[request] for request in named]):
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no failure to repeat")
    at_lengths, in_traffic = _by_experiment(run, failures)
    # Both ends of the window: an engine that hangs is sent only three such prompts.
    ends = _ends_of_each_window(run, at_lengths)
    steps = [_table_of_lengths(run, ends, at_lengths)] if ends else []
    retested, open_steps = [*_failures_at(judge, ends, at_lengths)], [1] * _asked_openly(at_lengths)
    # A retest ends at its first finding, so the experiments that gave proof go first.
    proof = {request for finding in findings if finding.leaks for request in finding.requests}
    in_traffic += [origin for each in in_traffic for origin in _origins(run, *each)]
    for experiment, seen in sorted(in_traffic, key=lambda each: proof.isdisjoint(ids(each[1]))):
        steps.append(_table(judge, experiment, seen))
        retested += _failures_of(judge, experiment, seen, len(steps))
        open_steps += [len(steps)] * _asked_openly(seen)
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


def _table_of_lengths(
    run: RunIndex, ends: list[tuple[int, Index]], failures: list[Observation]
) -> Table:
    lengths = sorted({tokens for tokens, _ in ends})
    probes = [probe for tokens in lengths for probe in run.at_length(tokens)]
    trials = min(TRIALS, max(_FEWEST_TRIALS, _to_see_again(probes, failures)))
    return {"kind": "lengths", "tokens": lengths, "trials": trials}


def _by_experiment(
    run: RunIndex, failures: list[Observation]
) -> tuple[list[Observation], list[tuple[Experiment, list[Observation]]]]:
    """Those that their length alone explains, and the others with their experiments."""
    at_lengths: list[Observation] = []
    others: dict[int, list[Observation]] = {}
    for seen in failures:
        experiment = run.history.experiment_of(seen.id)
        is_a_lengths = not experiment or experiment.tokens or experiment.optional
        if is_a_lengths and (is_of_a_length(seen) or not run.is_short(seen.tokens)):
            at_lengths.append(seen)
        else:
            number = experiment.id if experiment and not experiment.tokens else 1
            others.setdefault(number, []).append(seen)
    return at_lengths, [(run.history.experiments[number], seen) for number, seen in others.items()]


def _origins(
    run: RunIndex, shrunk: Experiment, failures: list[Observation]
) -> Iterator[tuple[Experiment, list[Observation]]]:
    """A case that was never isolated may lack the trigger, so the traffic that met it is resent."""
    numbers = {seen.request.experiment for seen in failures}
    if shrunk.explains and (shrunk.outlasts_its_trigger or shrunk.id not in numbers):
        for origin in run.history.experiments.values():
            if origin.id in numbers - {shrunk.id}:
                yield origin, [seen for seen in failures if seen.request.experiment == origin.id]


def _ends_of_each_window(run: RunIndex, failures: list[Observation]) -> list[tuple[int, Index]]:
    lengths: dict[Index, list[int]] = {}
    for seen in failures:
        replica = run.fleet.apart(seen)
        lengths.setdefault(replica if replica and not replica.stands_in else run, []).append(
            seen.tokens
        )
    return [(end, index) for index, own in lengths.items() for end in sorted({min(own), max(own)})]


def _failures_at(
    judge: Judge, ends: list[tuple[int, Index]], failures: list[Observation]
) -> Iterator[Failure]:
    for tokens, index in ends:
        experiment = judge.run.history.of_length.get(tokens)
        before = retest.outcome_of(judge, experiment, index) if experiment else "faulty"
        yield Failure(
            before=before,
            tokens=tokens,
            replica=getattr(index, "name", None),
            markers=_markers_needed(judge, [seen for seen in failures if seen.tokens == tokens]),
        )


def _failures_of(
    judge: Judge, experiment: Experiment, failures: list[Observation], step: int
) -> Iterator[Failure]:
    run, label = judge.run, coverage.name_of(experiment)
    replicas = (run.fleet.apart(seen) for seen in failures)
    for replica in dict.fromkeys(each if each in judge.faulty_from else None for each in replicas):
        before = retest.outcome_of(judge, experiment, replica or run)
        yield Failure(
            before=before,
            step=step,
            label=label,
            replica=replica and replica.name,
            markers=_markers_needed(judge, failures),
        )


def _markers_needed(judge: Judge, failures: list[Observation]) -> int:
    """Returns how many markers the run used, if they may be all that can show these failures."""
    are_all_lists = bool(failures) and all(seen.request.markers for seen in failures)
    is_in_part = any(map(judge.run.lost_some_pages, failures))
    is_in_traffic = not any(map(is_of_a_length, failures))
    return judge.run.history.markers if is_in_part or (are_all_lists and is_in_traffic) else 0


def _table(judge: Judge, experiment: Experiment, failures: list[Observation]) -> Table:
    trials = [t for t in judge.run.trials_of(experiment) if t.request.role != "setup"]
    is_short = all(seen.tokens <= _SHORT for seen in (*trials, *failures))
    fewest = max(
        experiment.trials,
        experiment.params.get("tenants", 0),
        _FEWEST_SHORT_TRIALS if is_short else _FEWEST_TRIALS,
    )
    needed = max(fewest, min(4 * TRIALS, _to_see_again(trials, failures)))
    return experiment.table | {"default_trials": needed}


def _to_see_again(trials: list[Observation], failures: list[Observation]) -> int:
    """Enough to see the fault 99 times in 100, even if a fix made it half as frequent."""
    spoilt = {seen.id for seen in failures if seen.answered}
    events = sum(trial.missed or trial.id in spoilt for trial in trials)
    return stats.trials_to_see(events / len(trials) / 2, unseen=0.01) if events else 0


def _asked_openly(failures: list[Observation]) -> bool:
    return bool(failures) and all(seen.request.layout not in QUOTING for seen in failures)


def _faulty_model(failed: RunIndex, failures: list[Observation]) -> str | None:
    """A fault of a stand-in is not mended by testing the model that was asked."""
    stand_ins = {s.response.model for s in failures if s.response.stand_in and s.response.model}
    return min(stand_ins or retest.answering_models(failed), default=None)

"""What a verdict says of each replica, and of whom a finding is about."""

from collections.abc import Iterator
from typing import Literal

from canary.common.text import counted, listed
from canary.judge import retest
from canary.judge.fleet import Fleet, Replica
from canary.judge.judge import Judge
from canary.judge.results import Passed, Result, Undecided
from canary.model.events import Experiment, Record
from canary.model.finding import Finding
from canary.model.history import History

ReplicaStatus = Literal["faulty", "undecided", "sound"]
_WORST_FIRST: tuple[ReplicaStatus, ...] = ("faulty", "undecided", "sound")


class ReplicaRow(Record):
    """One replica's row in the verdict."""

    name: str
    status: ReplicaStatus
    address: str | None
    model: str | None
    stands_in: bool  # it answered in place of the model that was asked for
    requests: int
    edge: int | None  # the longest prompt that it read, under any fault of its own
    faulty_from: int | None
    sees: float | None  # its detectable rate at the decisive length, or else in any experiment


def rows(judge: Judge, *, is_clean: bool) -> list[ReplicaRow]:
    """Returns a row for each replica, the faulty first. A stand-in has one only if faulty."""
    faulty = faulty_replicas(judge)
    found = [
        _row(judge, replica, faulty.get(replica), is_clean)
        for replica in judge.run.fleet.members
        if replica in faulty or not replica.stands_in
    ]
    return sorted(found, key=lambda row: (_WORST_FIRST.index(row.status), row.name))


def faulty_replicas(judge: Judge) -> dict[Replica, int]:
    """Returns the shortest faulty length of each faulty replica.

    An only replica is not judged by itself, and is blamed for all that it answered.
    """
    faulty = dict(judge.faulty_from)
    for only in set(judge.run.fleet.members) - judge.by_replica.keys():
        if lengths := only.lengths_named_by(judge.faults):
            faulty[only] = min(lengths)
    return faulty


def _row(judge: Judge, replica: Replica, faulty_from: int | None, is_clean: bool) -> ReplicaRow:
    """Returns what the verdict says of one replica: its status, and how far it was tested.

    `faulty_from` is its shortest faulty length, if it has one. `is_clean` is about the whole run.
    """
    status: ReplicaStatus = "undecided"
    if faulty_from:
        status = "faulty"
    elif is_clean or _is_cleared(judge, replica):
        status = "sound"
    read = (trial.tokens for trial in replica.length_trials if trial.reading == "read")
    return ReplicaRow(
        name=replica.name,
        status=status,
        address=replica.address,
        model=replica.model,
        stands_in=replica.stands_in,
        requests=len(replica.observations),
        edge=max((n for n in read if not faulty_from or n < faulty_from), default=None),
        faulty_from=faulty_from,
        sees=_detectable_rate(judge, replica) if status == "sound" else None,
    )


def _detectable_rate(judge: Judge, replica: Replica) -> float | None:
    """Returns the rarest fault that a replica's main passed experiment would have shown.

    That is one of a length if there is any, with the most planned trials; in a tie, the highest
    rate stands. It is None if nothing passed.
    """
    passed = []
    for number, result in judge.by_replica.get(replica, judge.results).items():
        if isinstance(result, Passed):
            experiment = judge.experiments[number]
            weight = (bool(experiment.tokens), experiment.each_replica, experiment.trials)
            passed.append((weight, result.detectable_rate))
    if not passed:
        return None
    _, rate = max(passed)
    return rate


def _is_cleared(judge: Judge, replica: Replica) -> bool:
    """Returns whether a replica can be called sound, although the run is not clean.

    The whole probe must have run, and every fault must lie with a named replica. This one must have
    passed a required experiment, and have none left open.
    """
    if not _ran_the_whole_probe(judge.run.history):
        return False
    if judge.faults and not judge.has_replicas_to_clear:
        return False
    by_number = judge.by_replica.get(replica, judge.results)
    results = [(judge.experiments[number], result) for number, result in by_number.items()]
    if any(_is_open(judge.run.history, experiment, result) for experiment, result in results):
        return False
    return any(isinstance(result, Passed) and not each.optional for each, result in results)


def _ran_the_whole_probe(history: History) -> bool:
    """Returns whether the run came to its end, and left no step undone."""
    if not history.end or history.end.cause:
        return False
    return not any(skip.remedy for skip in history.skipped)


def _is_open(history: History, experiment: Experiment, result: Result) -> bool:
    """Returns whether a result is undecided in a way that keeps its replica from being sound.

    It is if it has unexplained symptoms, or if the probe planned its step. A search that the run
    added afterwards is about the fault, and may stop at any point.
    """
    if not isinstance(result, Undecided) or result.not_tested:
        return False
    return bool(result.anomalies) or experiment.step <= len(history.start.steps)


def attributed(judge: Judge, finding: Finding) -> Finding:
    """Returns the finding, with its experiments and the names of those that gave its answers."""
    history = judge.run.history
    blamed = _blamed_for(judge, finding)
    experiments = {each.id: each for each in map(history.experiment_of, finding.requests) if each}
    sentences = [
        finding.message,
        *_who_answered(history, blamed),
        *(_what_it_takes(judge, each, finding) for each in experiments.values() if each.explains),
    ]
    return finding.model_copy(
        update={
            "message": " ".join(sentences),
            "replicas": tuple(sorted(replica.name for replica in blamed)),
            "experiments": tuple(each.table for each in experiments.values()),
        }
    )


def _blamed_for(judge: Judge, finding: Finding) -> list[Replica]:
    """Returns the faulty replicas and stand-ins that gave any of a finding's answers."""
    return [
        replica
        for replica in faulty_replicas(judge)
        if any(request in replica.observations for request in finding.requests)
    ]


def _who_answered(history: History, blamed: list[Replica]) -> Iterator[str]:
    """Yields a sentence that names the replicas among these, and one for the stand-ins."""
    if own := sorted(replica.name for replica in blamed if not replica.stands_in):
        yield f"That was {'replicas' if len(own) > 1 else 'replica'} {listed(own)}."
    if models := sorted({replica.model or replica.name for replica in blamed if replica.stands_in}):
        asked = history.start.model or "the model that was asked"
        yield f"That was {listed(models)}, which answered in place of {asked}."


def _what_it_takes(judge: Judge, shrunk: Experiment, finding: Finding) -> str:
    """Returns a sentence on the traffic that brings a finding about, and how it recurred.

    `shrunk` is the smaller experiment to which the traffic that first failed was cut down.
    """
    history = judge.run.history
    tries = sum(seen.request.role == "trial" for seen in judge.run.trials_of(shrunk))
    shown = sum(history.requests[request].experiment == shrunk.id for request in finding.requests)
    if shrunk.outlasts_its_trigger:
        return f"It began with {shrunk.label}. From then on, plain requests showed it too."
    if not shown and tries:
        return f"It came with {shrunk.label}, but not in {tries:,} more tries."
    if not shown:
        return f"It came with {shrunk.label}."
    return f"It takes {shrunk.label}: that showed it {counted(shown, 'time')} in {tries:,} tries."


def not_covered(judge: Judge) -> Iterator[str]:
    """Yields a phrase for each part of the fleet that the run makes no claim about."""
    fleet = judge.run.fleet
    for stand_in in fleet.stand_ins.values():
        requests = counted(len(stand_in.observations), "request")
        yield f"{stand_in.model or stand_in.name}, which stood in for the model in {requests}"
    if absent := retest.absent_replicas(judge.run):
        yield f"{listed(absent)}: it was faulty, and no longer answers under that name"
    results = (result for each in judge.by_replica.values() for result in each.values())
    if any(isinstance(result, Passed) and result.is_assumed for result in results):
        yield "which replica refused a prompt: refusals carry no name, so their reach is assumed"
    yield from _assumed_reach(fleet)


def _assumed_reach(fleet: Fleet) -> Iterator[str]:
    """Yields a phrase on why the run can only assume that it reached every replica.

    It yields nothing if answers named their replica in the header that the user gave.
    """
    if fleet.replicas and fleet.given_header:
        return
    if fleet.replicas:
        yield "single replicas: a gateway's name may stand for several, so their reach is assumed"
    elif fleet.claimed > 1:
        yield f"single replicas: none of the {fleet.claimed:,} is named, so their reach is assumed"
    else:
        yield "other replicas: none is named, so reach is assumed; see --replicas"

"""What a verdict says of each replica, and of whom a finding is about."""

from collections.abc import Iterator
from typing import Literal

from canary.common.text import counted, listed
from canary.judge import retest
from canary.judge.fleet import Replica
from canary.judge.judge import Judge
from canary.judge.results import Passed, Undecided
from canary.model.events import Experiment, Record
from canary.model.finding import Finding

ReplicaStatus = Literal["faulty", "undecided", "sound"]


class ReplicaRow(Record):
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
    """The faulty ones come first. A stand-in is listed only if it is one of them."""
    faulty = faulty_replicas(judge)
    found = [
        _row(judge, replica, faulty.get(replica), is_clean)
        for replica in judge.run.fleet.members
        if replica in faulty or not replica.stands_in
    ]
    return sorted(found, key=lambda row: (row.status != "faulty", row.status == "sound", row.name))


def faulty_replicas(judge: Judge) -> dict[Replica, int]:
    """Each with its shortest faulty length. An only replica is blamed for all that it answered."""
    faulty = dict(judge.faulty_from)
    for only in set(judge.run.fleet.members) - judge.by_replica.keys():
        named = (only.observations.get(n) for fault in judge.faults for n in fault.requests)
        if lengths := [seen.tokens for seen in named if seen]:
            faulty[only] = min(lengths)
    return faulty


def _row(judge: Judge, replica: Replica, faulty_from: int | None, is_clean: bool) -> ReplicaRow:
    is_sound = not faulty_from and (is_clean or _is_cleared(judge, replica))
    read = (probe.tokens for probe in replica.probes if probe.reading == "read")
    return ReplicaRow(
        name=replica.name,
        status="faulty" if faulty_from else "sound" if is_sound else "undecided",
        address=replica.address,
        model=replica.model,
        stands_in=replica.stands_in,
        requests=len(replica.observations),
        edge=max((n for n in read if not faulty_from or n < faulty_from), default=None),
        faulty_from=faulty_from,
        sees=_detectable_rate(judge, replica) if is_sound else None,
    )


def _detectable_rate(judge: Judge, replica: Replica) -> float | None:
    """The least power among the experiments that planned the most trials for it."""
    passed = [
        (bool(each.tokens), each.each_replica, each.trials, result.detectable_rate)
        for number, result in judge.by_replica.get(replica, judge.results).items()
        if isinstance(result, Passed) and (each := judge.experiments[number])
    ]
    return max(passed)[-1] if passed else None


def _is_cleared(judge: Judge, replica: Replica) -> bool:
    """It passed the whole probe, although the run is not clean."""
    history = judge.run.history
    if not history.end or history.end.cause or (judge.faults and not judge.has_replicas_to_clear):
        return False
    if any(skip.remedy for skip in history.skipped):
        return False
    results = judge.by_replica.get(replica, judge.results)
    required = [result for n, result in results.items() if not judge.experiments[n].optional]
    # A search that follows the probe's own steps is about the fault, and may stop at any point.
    is_open = any(
        result.anomalies or judge.experiments[number].step <= len(history.start.steps)
        for number, result in results.items()
        if isinstance(result, Undecided) and not result.not_tested
    )
    return not is_open and any(isinstance(result, Passed) for result in required)


def attributed(judge: Judge, finding: Finding) -> Finding:
    """The finding, with its experiments and the names of those that gave its answers."""
    history = judge.run.history
    blamed = [
        r for r in faulty_replicas(judge) if any(n in r.observations for n in finding.requests)
    ]
    own = sorted(replica.name for replica in blamed if not replica.stands_in)
    sentences = [finding.message]
    if own:
        sentences.append(f"That was {'replicas' if own[1:] else 'replica'} {listed(own)}.")
    if models := sorted({replica.model or replica.name for replica in blamed if replica.stands_in}):
        asked = history.start.model or "the model that was asked"
        sentences.append(f"That was {listed(models)}, which answered in place of {asked}.")
    experiments = {each.id: each for each in map(history.experiment_of, finding.requests) if each}
    sentences += [_needs(judge, each, finding) for each in experiments.values() if each.explains]
    return finding.model_copy(
        update={
            "message": " ".join(sentences),
            "replicas": tuple(sorted(replica.name for replica in blamed)),
            "experiments": tuple(each.table for each in experiments.values()),
        }
    )


def _needs(judge: Judge, shrunk: Experiment, finding: Finding) -> str:
    history = judge.run.history
    tries = sum(seen.request.role == "trial" for seen in judge.run.trials_of(shrunk))
    shown = sum(history.requests[request].experiment == shrunk.id for request in finding.requests)
    if shrunk.outlasts_its_trigger:
        return f"It began with {shrunk.label}. From then on, plain requests showed it too."
    if not shown:
        return f"It came with {shrunk.label}" + (
            f", but not in {tries:,} more tries." if tries else "."
        )
    return f"It takes {shrunk.label}: that showed it {counted(shown, 'time')} in {tries:,} tries."


def not_covered(judge: Judge) -> Iterator[str]:
    fleet = judge.run.fleet
    for stand_in in fleet.stand_ins.values():
        requests = counted(len(stand_in.observations), "request")
        yield f"{stand_in.model or stand_in.name}, which stood in for the model in {requests}"
    if absent := retest.absent_replicas(judge.run):
        yield f"{listed(absent)}: it was faulty, and no longer answers under that name"
    results = (result for each in judge.by_replica.values() for result in each.values())
    if any(isinstance(result, Passed) and result.is_assumed for result in results):
        yield "which replica refused a prompt: refusals carry no name, so their reach is assumed"
    if fleet.replicas and fleet.given_header:
        return
    if fleet.replicas:
        yield "single replicas: a gateway's name may stand for several, so their reach is assumed"
    elif fleet.claimed > 1:
        yield f"single replicas: none of the {fleet.claimed:,} is named, so their reach is assumed"
    else:
        yield "other replicas: none is named, so reach is assumed; see --replicas"

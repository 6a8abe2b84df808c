"""What a verdict says of each replica, and of whom a finding is about."""

from collections.abc import Iterator
from typing import Literal

from canary.history.events import Record
from canary.judging import retest
from canary.judging.finding import Finding
from canary.judging.fleet import Replica
from canary.judging.judge import Judge
from canary.judging.rulings import Sound, Undecided
from canary.text import counted, listed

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
    sees: float | None  # in the experiment that planned the most trials


def rows(judge: Judge, *, is_clean: bool) -> list[ReplicaRow]:
    """The faulty ones come first. A stand-in is listed only if it is one of them."""
    faulty = faulty_replicas(judge)
    found = [
        _row(judge, replica, faulty.get(replica), is_clean)
        for replica in judge.survey.fleet.members
        if replica in faulty or not replica.stands_in
    ]
    return sorted(found, key=lambda row: (row.status != "faulty", row.status == "sound", row.name))


def faulty_replicas(judge: Judge) -> dict[Replica, int]:
    """Each with its shortest faulty length. An only replica is blamed for all that it answered."""
    faulty = dict(judge.faulty_from)
    for only in set(judge.survey.fleet.members) - judge.by_replica.keys():
        named = (request for finding in judge.findings for request in finding.requests)
        if lengths := [only.answers[n].tokens for n in named if n in only.answers]:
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
        requests=len(replica.answers),
        edge=max((n for n in read if not faulty_from or n < faulty_from), default=None),
        faulty_from=faulty_from,
        sees=_sees(judge, replica) if is_sound else None,
    )


def _sees(judge: Judge, replica: Replica) -> float | None:
    """The least power among the experiments that planned the most trials for it."""
    experiments = judge.survey.evidence.experiments
    sound = [
        (experiments[key].each_replica, experiments[key].trials, ruling.sees)
        for key, ruling in judge.by_replica.get(replica, judge.rulings).items()
        if isinstance(ruling, Sound)
    ]
    return max(sound)[2] if sound else None


def _is_cleared(judge: Judge, replica: Replica) -> bool:
    """It passed the whole probe, although the run is not clean."""
    evidence = judge.survey.evidence
    if not evidence.end or evidence.end.cause or not judge.has_replicas_to_clear:
        return False
    rulings = judge.by_replica[replica]
    required = [ruling for key, ruling in rulings.items() if not evidence.experiments[key].optional]
    is_open = any(
        isinstance(ruling, Undecided) and not ruling.excuse for ruling in rulings.values()
    )
    return not is_open and any(isinstance(ruling, Sound) for ruling in required)


def attributed(judge: Judge, finding: Finding) -> Finding:
    """The finding, with the names of those that gave its answers."""
    blamed = [r for r in faulty_replicas(judge) if any(n in r.answers for n in finding.requests)]
    own = sorted(replica.name for replica in blamed if not replica.stands_in)
    sentences = [finding.message]
    if own:
        sentences.append(f"That was {'replicas' if own[1:] else 'replica'} {listed(own)}.")
    if models := sorted({replica.model or replica.name for replica in blamed if replica.stands_in}):
        asked = judge.survey.evidence.start.model or "the model that was asked"
        sentences.append(f"That was {listed(models)}, which answered in place of {asked}.")
    names = tuple(sorted(replica.name for replica in blamed))
    return finding.model_copy(update={"message": " ".join(sentences), "replicas": names})


def warnings(judge: Judge) -> Iterator[Finding]:
    fleet = judge.survey.fleet
    if fleet.header_varies:
        yield Finding(
            code="not-a-replica",
            message=f"The header {fleet.given_header or 'that the gateway names replicas with'} "
            "differs on every request, so it is not a replica's name, and was ignored.",
            next_step="Name another with --replica-header. If there really are over 64 replicas, "
            "pass --replicas.",
        )


def not_covered(judge: Judge) -> Iterator[str]:
    fleet = judge.survey.fleet
    for stand_in in fleet.stand_ins.values():
        requests = counted(len(stand_in.answers), "request")
        yield f"{stand_in.model or stand_in.name}, which stood in for the model in {requests}"
    if absent := retest.absent_replicas(judge):
        yield f"{listed(absent)}: it was faulty, and no longer answers under that name"
    rulings = (ruling for each in judge.by_replica.values() for ruling in each.values())
    if any(isinstance(ruling, Sound) and ruling.is_assumed for ruling in rulings):
        yield "which replica refused a prompt: refusals carry no name, so their reach is assumed"
    if fleet.replicas and fleet.given_header:
        return
    if fleet.replicas:
        yield "single replicas: a gateway's name may stand for several, so their reach is assumed"
    elif fleet.claimed > 1:
        yield f"single replicas: none of the {fleet.claimed:,} is named, so their reach is assumed"
    else:
        yield "other replicas: none is named, so reach is assumed; see --replicas"

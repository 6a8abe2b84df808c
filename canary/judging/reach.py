"""Whether the trials have reached a replica often enough, and whether more of them can."""

import math
from dataclasses import replace
from itertools import takewhile

from canary.history.events import Experiment
from canary.judging import shortfall, stats
from canary.judging.fleet import Fleet, Replica
from canary.judging.misses import TOO_WEAK
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer, tally
from canary.judging.rulings import Need, Ruling, Sound, Undecided
from canary.judging.survey import Survey
from canary.text import counted

UNREACHED = 0.01  # the chance that is accepted of missing a replica that nothing names
_PATIENCE, _MOST_PATIENCE = 12, 1024  # times the usual wait for a replica; requests

_SCAN_IT_DIRECTLY = (
    "It may be down, or the gateway may route by length or load. Scan it at its own URL, or "
    "pass --replica-header off to judge the fleet as one."
)


def patience(fleet: Fleet, replica: Replica) -> int:
    """So many requests in a row that go elsewhere show that the replica is out of reach."""
    return min(_MOST_PATIENCE, math.ceil(_PATIENCE / fleet.share_of(replica)))


def adjusted(survey: Survey, replica: Replica, experiment: Experiment, ruling: Ruling) -> Ruling:
    """Amends a ruling on one replica for the fact that a request cannot be aimed at it."""
    if not isinstance(ruling, Undecided):
        return ruling
    if not ruling.signs and (assumed := _assumed_to_refuse(survey, replica, experiment)):
        return assumed
    if replica.stands_in and not _is_plainly_failing(replica, experiment):
        return Undecided(ruling.obstacle, excuse="excused")
    kind = "stand-in" if replica.stands_in else "replica"
    obstacle = ruling.obstacle._replace(cause=f"on {kind} {replica.name}, {ruling.obstacle.cause}")
    ruling = replace(ruling, obstacle=obstacle)
    if not (need := ruling.need):
        return ruling
    sent = _sent_for(survey, experiment, need)
    elsewhere = len([*takewhile(lambda a: a.request.id not in replica.answers, reversed(sent))])
    if elsewhere >= patience(survey.fleet, replica):
        if not ruling.signs:
            cause = f"{kind} {replica.name} answered none of {counted(elsewhere, 'request')}"
            obstacle = Obstacle(cause, _SCAN_IT_DIRECTLY)
        return replace(ruling, obstacle=obstacle, need=None, out_of_reach=True)
    if need.role == "trial" and _fleet_cannot_go_on(survey, replica, experiment, sent):
        return replace(ruling, need=None)
    return ruling


def _is_plainly_failing(stand_in: Replica, experiment: Experiment) -> bool:
    """A stand-in is not under test, so only its gross signs are followed up."""
    trials = stand_in.trials_of(experiment)
    layouts = {trial.request.layout for trial in trials}
    can_answer = all(tally(stand_in.short_controls(each)).rate < TOO_WEAK for each in layouts)
    return can_answer and tally(trials).rate >= TOO_WEAK


def _sent_for(survey: Survey, experiment: Experiment, need: Need) -> list[Answer]:
    """The requests of the kind that is needed, of which this replica must get its share."""
    if need.role == "trial":
        return survey.trials_of(experiment)
    return (
        survey.bisects(need.tokens or 0, need.layout or "quoted") if need.role == "bisect" else []
    )


def _fleet_cannot_go_on(
    survey: Survey, replica: Replica, experiment: Experiment, trials: list[Answer]
) -> bool:
    if replica.stands_in:
        trials = [trial for trial in trials if trial.request.id not in replica.answers]
    return shortfall.cannot_go_on(survey, experiment, trials)


def _assumed_to_refuse(survey: Survey, replica: Replica, experiment: Experiment) -> Sound | None:
    """Gateways often leave the name off a refusal. Enough of those stand for every replica."""
    if not experiment.tokens or replica.stands_in or replica.trials_of(experiment):
        return None
    trials, share = survey.trials_of(experiment), survey.fleet.share_of(replica)
    unnamed = [trial for trial in trials if not survey.fleet.member_of(trial)]
    if not unnamed or any(trial.reading != "refused" for trial in unnamed):
        return None
    share = min(share, 1 / survey.fleet.size)
    if len(trials) < max(experiment.each_replica / share, stats.trials_to_see(share, UNREACHED)):
        return None
    return Sound(min(1, round(stats.rarest_seen(0, len(trials)) / share, 4)), is_assumed=True)


def obstacle(fleet: Fleet) -> Obstacle | None:
    """A header that the user named must show all the replicas that the user claimed."""
    header, seen = fleet.given_header, len(fleet.replicas)
    if not header or seen >= fleet.claimed or (fleet.header_varies and fleet.claimed == 1):
        return None
    if fleet.header_varies:
        cause = f"the header {header} differs on every request, so it names no replica"
        return Obstacle(cause, "Name another header with --replica-header, or leave that out.")
    if not seen:
        return Obstacle(
            f"no answer had the header {header}, so no replica could be told from another",
            "Check its name, and that the gateway adds it.",
        )
    return Obstacle(
        f"the header {header} named {counted(seen, 'replica')}, but --replicas claims "
        f"{fleet.claimed:,}",
        "Find out why the others get no traffic, or correct --replicas.",
    )

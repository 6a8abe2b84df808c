"""Whether the trials have reached a replica often enough, and whether more of them can."""

import math
from dataclasses import replace
from itertools import takewhile

from canary.common.text import counted
from canary.judge import stats
from canary.judge.fleet import Fleet, Replica
from canary.judge.index import misses
from canary.judge.logic import CheckLogic, Samples
from canary.judge.reasons import Reason
from canary.judge.results import FollowUp, Passed, Result, Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import Experiment

UNREACHED = 0.01  # the chance that is accepted of missing a replica that nothing names

_PATIENCE, _MOST_PATIENCE = 12, 1024  # times the usual wait for a replica; requests
_PLAINLY = 0.5  # a rate of misses
_LOW_SHARE = 0.5  # of an even share
_CONTROLS_TO_WEIGH = 32  # for each replica
_SCAN_IT_DIRECTLY = (
    "It may be down, or the gateway may route by length or load. Scan it at its own URL, or "
    "pass --replica-header off to judge the fleet as one."
)


def patience(fleet: Fleet, replica: Replica) -> int:
    """So many requests in a row that go elsewhere show that the replica is out of reach."""
    return min(_MOST_PATIENCE, math.ceil(_PATIENCE / fleet.share_of(replica)))


def is_plainly_failing(stand_in: Replica, experiment: Experiment) -> bool:
    """A stand-in is not under test, so only its gross symptoms are followed up."""
    trials = stand_in.trials_of(experiment)
    layouts = {trial.request.layout for trial in trials}
    can_answer = all(misses(stand_in.short_controls(each)).rate < _PLAINLY for each in layouts)
    return can_answer and misses(trials).rate >= _PLAINLY


def adjusted(
    run: RunIndex, replica: Replica, experiment: Experiment, logic: CheckLogic, result: Undecided
) -> Result:
    """Amends a replica's result for the fact that a request cannot be aimed at it."""
    if not result.anomalies and (trials := _nameless_refusals(run, replica, experiment)):
        if assumed := _assumed_to_refuse(run.fleet, replica, experiment, trials):
            return assumed
        if result.follow_up and _share_may_be_low_by_chance(run, replica):
            result = replace(result, follow_up=FollowUp("control", 2 * run.fleet.size, "quoted"))
    who = f"{'the fallback' if replica.stands_in else 'replica'} {replica.name}"
    result = replace(
        result, reason=result.reason._replace(cause=f"on {who}, {result.reason.cause}")
    )
    if not (follow_up := result.follow_up) or follow_up.role not in ("trial", "sample"):
        return result
    is_a_trial = follow_up.role == "trial"
    sent = (
        run.trials_of(experiment)
        if is_a_trial
        else run.samples(follow_up.tokens, follow_up.layout or "quoted")
    )
    went_elsewhere = takewhile(lambda seen: seen.id not in replica.observations, reversed(sent))
    elsewhere = sum(seen.request.role != "setup" for seen in went_elsewhere)
    if elsewhere >= patience(run.fleet, replica):
        reason = Reason(
            f"{who} answered none of {counted(elsewhere, 'request')}", _SCAN_IT_DIRECTLY
        )
        reason = result.reason if result.anomalies else reason
        return replace(result, reason=reason, follow_up=None, out_of_reach=True)
    if replica.stands_in:
        sent = [seen for seen in sent if seen.id not in replica.observations]
    is_futile = is_a_trial and logic.cannot_go_on(Samples(logic, run, experiment, sent))
    return replace(result, follow_up=None) if is_futile else result


def _nameless_refusals(run: RunIndex, replica: Replica, experiment: Experiment) -> int:
    """The number of trials, if this replica may have got some, and refused them all."""
    if replica.stands_in or replica.trials_of(experiment):
        return 0
    trials = [trial for trial in run.trials_of(experiment) if trial.request.role == "probe"]
    unnamed = [trial for trial in trials if not run.fleet.member_of(trial)]
    return len(trials) if unnamed and all(trial.reading == "refused" for trial in unnamed) else 0


def _assumed_to_refuse(
    fleet: Fleet, replica: Replica, experiment: Experiment, trials: int
) -> Passed | None:
    """Gateways often leave the name off a refusal. Enough of those stand for every replica."""
    share = min(fleet.share_of(replica), 1 / fleet.size)
    if trials < max(experiment.each_replica / share, stats.trials_to_see(share, UNREACHED)):
        return None
    rate = min(1, round(stats.detectable_rate(0, trials) / share, 4))
    return Passed(rate, is_assumed=True, trials=round(trials * share))


def _share_may_be_low_by_chance(run: RunIndex, replica: Replica) -> bool:
    """A low share multiplies the long prompts, so short ones first make sure of it."""
    size = run.fleet.size
    is_low = run.fleet.share_of(replica) < _LOW_SHARE / size
    return is_low and len(run.short_controls("quoted")) < _CONTROLS_TO_WEIGH * size


def why_unreached(fleet: Fleet) -> Reason | None:
    """A header that the user named must show all the replicas that the user claimed."""
    header, seen = fleet.given_header, len(fleet.replicas)
    if not header or seen >= fleet.claimed or (fleet.header_varies and fleet.claimed == 1):
        return None
    if fleet.header_varies:
        cause = f"the header {header} differs on every request, so it names no replica"
        return Reason(cause, "Name another header with --replica-header, or leave that out.")
    if not seen:
        return Reason(
            f"no answer had the header {header}, so no replica could be told from another",
            "Check its name, and that the gateway adds it.",
        )
    return Reason(
        f"the header {header} named {counted(seen, 'replica')}, but --replicas claims "
        f"{fleet.claimed:,}",
        "Find out why the others get no traffic, or correct --replicas.",
    )

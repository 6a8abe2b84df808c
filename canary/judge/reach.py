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
from canary.model.events import LENGTH_TRIAL, Experiment
from canary.model.observation import Observation

UNREACHED = 0.01  # the chance that is accepted of missing a replica that nothing names

_PATIENCE = 12  # times the usual wait for a replica, in requests, before it is out of reach
_MOST_PATIENCE = 1024  # requests; it bounds that wait for a replica with a tiny share
_PLAINLY = 0.5  # the rate of misses from which a stand-in is followed up
_LOW_SHARE = 0.5  # of an even share; a replica with less has its share measured again
_CONTROLS_TO_WEIGH = 32  # for each replica, after which its share is taken as measured
_SCAN_IT_DIRECTLY = (
    "It may be down, or the gateway may route by length or load. Scan it at its own URL, or "
    "pass --replica-header off to judge the fleet as one."
)


def patience(fleet: Fleet, replica: Replica) -> int:
    """Returns how many requests in a row must go elsewhere, for a replica to be out of reach."""
    return min(_MOST_PATIENCE, math.ceil(_PATIENCE / fleet.share_of(replica)))


def is_plainly_failing(stand_in: Replica, experiment: Experiment) -> bool:
    """Returns whether a fallback or other model lacks its canary in half its trials or more.

    Its short controls must not do so too. It is not under test, so only such gross symptoms are
    followed up.
    """
    trials = stand_in.trials_of(experiment)
    layouts = {trial.request.layout for trial in trials}
    can_answer = all(misses(stand_in.short_controls(each)).rate < _PLAINLY for each in layouts)
    return can_answer and misses(trials).rate >= _PLAINLY


def adjusted(
    run: RunIndex, replica: Replica, experiment: Experiment, logic: CheckLogic, result: Undecided
) -> Result:
    """Returns a replica's undecided result, amended since no request can be aimed at it.

    It passes if enough prompts were refused, with no replica named, that some must have been its
    own. Otherwise its reason names the replica, and it asks only for requests that can help.
    """
    if not result.anomalies and (trials := _nameless_refusals(run, replica, experiment)):
        if assumed := _assumed_to_refuse(run.fleet, replica, experiment, trials):
            return assumed
        if result.follow_up and _share_may_be_low_by_chance(run, replica):
            result = replace(result, follow_up=FollowUp("control", 2 * run.fleet.size, "quoted"))
    reason = result.reason._replace(cause=f"on {_called(replica)}, {result.reason.cause}")
    return _unless_futile(run, replica, experiment, logic, replace(result, reason=reason))


def _called(replica: Replica) -> str:
    """Returns what a sentence calls a replica."""
    return f"the fallback {replica.name}" if replica.stands_in else f"replica {replica.name}"


def _unless_futile(
    run: RunIndex, replica: Replica, experiment: Experiment, logic: CheckLogic, result: Undecided
) -> Undecided:
    """Returns the result, without its request for more traffic if that would be in vain.

    It would if too many requests in a row have gone to other replicas, which marks this one as out
    of reach, or if the run's trials give too few usable answers. Controls are always let through.
    """
    follow_up = result.follow_up
    if not follow_up or follow_up.role not in ("trial", "sample"):
        return result
    if follow_up.role == "trial":
        sent = run.trials_of(experiment)
    else:
        sent = run.samples(follow_up.tokens, follow_up.layout or "quoted")
    elsewhere = _latest_gone_elsewhere(replica, sent)
    if elsewhere >= patience(run.fleet, replica):
        cause = f"{_called(replica)} answered none of {counted(elsewhere, 'request')}"
        reason = result.reason if result.anomalies else Reason(cause, _SCAN_IT_DIRECTLY)
        return replace(result, reason=reason, follow_up=None, out_of_reach=True)
    if follow_up.role == "trial" and _trials_are_futile(run, replica, experiment, logic, sent):
        return replace(result, follow_up=None)
    return result


def _latest_gone_elsewhere(replica: Replica, sent: list[Observation]) -> int:
    """Returns how many of these requests, setups aside, followed the last that reached it."""
    since = takewhile(lambda seen: seen.id not in replica.observations, reversed(sent))
    return sum(seen.request.role != "setup" for seen in since)


def _trials_are_futile(
    run: RunIndex,
    replica: Replica,
    experiment: Experiment,
    logic: CheckLogic,
    trials: list[Observation],
) -> bool:
    """Returns whether the run's trials hang or give no usable answer too often to send more.

    If `replica` is a fallback or another model, its own trials are left out of that count.
    """
    if replica.stands_in:
        trials = [seen for seen in trials if seen.id not in replica.observations]
    return logic.cannot_go_on(Samples(logic, run, experiment, trials))


def _nameless_refusals(run: RunIndex, replica: Replica, experiment: Experiment) -> int:
    """Returns the number of trials if this replica may have refused some unnamed, or else 0.

    That is so if none bears its name, and all that bear no name were refused.
    """
    if replica.stands_in or replica.trials_of(experiment):
        return 0
    trials = [trial for trial in run.trials_of(experiment) if trial.request.role == LENGTH_TRIAL]
    unnamed = [trial for trial in trials if not run.fleet.member_of(trial)]
    return len(trials) if unnamed and all(trial.reading == "refused" for trial in unnamed) else 0


def _assumed_to_refuse(
    fleet: Fleet, replica: Replica, experiment: Experiment, trials: int
) -> Passed | None:
    """Returns a pass if so many trials were refused that some surely reached this replica.

    Gateways often leave the name off a refusal, so enough of those stand for every replica.
    `trials` counts those of the whole run. With too few, it returns None.
    """
    share = min(fleet.share_of(replica), 1 / fleet.size)
    if trials < max(experiment.each_replica / share, stats.trials_to_see(share, UNREACHED)):
        return None
    rate = min(1, round(stats.detectable_rate(0, trials) / share, 4))
    return Passed(rate, is_assumed=True, trials=round(trials * share))


def _share_may_be_low_by_chance(run: RunIndex, replica: Replica) -> bool:
    """Returns whether a replica's share of the traffic is low, and rests on few controls.

    A low share multiplies the long prompts, so short ones first make sure of it.
    """
    size = run.fleet.size
    is_low = run.fleet.share_of(replica) < _LOW_SHARE / size
    return is_low and len(run.short_controls("quoted")) < _CONTROLS_TO_WEIGH * size


def why_unreached(fleet: Fleet) -> Reason | None:
    """Returns why the header that the user named did not show all claimed replicas, if so."""
    header = fleet.given_header
    seen = len(fleet.replicas)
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

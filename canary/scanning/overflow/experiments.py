"""Experiments on the length of a prompt: how they are judged, declared and sent.

`LengthLogic` tells the judge when a length is sound. A step declares one with its number of trials
and its layouts, and the judge then asks for the trials that are lacking. The first goes alone and
the rest in growing batches, and a hang or an error is explained before more are sent. Behind a
balancer the replicas' edges may differ, and the last functions here search for those.
"""

import math
import random
from collections import Counter
from functools import partial
from itertools import cycle, islice

from canary.checks.engine_size import TENANTS
from canary.checks.symptoms import UNREAD, UNREAD_OPENLY
from canary.judge import limits, stats
from canary.judge.fleet import Replica
from canary.judge.logic import CheckLogic, Samples, Symptom
from canary.judge.monitors.lockouts import Lockouts
from canary.judge.reasons import MORE_TRIALS, OVER_BUDGET, Reason, reason_for
from canary.judge.results import FollowUp, Passed, Undecided
from canary.judge.run_index import RunIndex
from canary.model.events import DENSE, PLACES, QUOTING, Layout
from canary.model.observation import Observation
from canary.scanning.overflow.search import (
    any_not_read,
    attempt,
    decide_lengths,
    find_edge,
    is_likely_refused,
    layouts_to_ask,
    longest_always_read,
    narrow,
    open_layouts,
    record_length,
    send_trial,
)
from canary.scanning.sending.budget import most_tokens
from canary.scanning.sending.controls import send_controls
from canary.scanning.sending.replicas import each_replica_at_a_length, likely_trials
from canary.scanning.sending.session import Session

_SPARE_FAILURES = 3  # hangs and errors, beyond one for each piece of evidence, before trials end

_MOST_TRIES_AT_A_LENGTH = 35  # reaches one replica of eight 99 times in 100
_UNSEEN_REPLICA = 0.01  # the chance that is accepted, at each length, of missing the smaller pool
_INEXACT_GAP = 0.15  # of a length: where lengths are only estimated, a bisection ends at this gap


class LengthLogic(CheckLogic):
    """Tells the judge when a length is sound: the engine reads such a prompt, or refuses it."""

    trigger = "the open question"

    @property
    def length(self) -> int:
        """The length under test, in tokens."""
        raise NotImplementedError

    @property
    def planned_layouts(self) -> tuple[Layout, ...]:
        """The layouts that its trials are to have."""
        raise NotImplementedError

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return UNREAD, UNREAD_OPENLY

    def is_evidence(self, seen: Observation) -> bool:
        """Returns whether it is a hit, a miss or a refusal for length."""
        return seen.hit_or_missed or seen.reading == "refused"

    def triggered(self, seen: Observation) -> bool:
        """Returns whether a trial counts: it was refused, or its question was as hard as planned.

        A question that quotes the canary is easier than one that does not, so it counts only if no
        other kind was planned.
        """
        may_quote = all(layout in QUOTING for layout in self.planned_layouts)
        return seen.reading == "refused" or may_quote or seen.request.layout not in QUOTING

    def missing_samples(self, samples: Samples) -> Undecided | None:
        """Returns what the length lacks to pass, or why it cannot be tested, or else None."""
        untested = self._untested_over_the_edge(samples) or self._untested_over_the_context(samples)
        if missing := untested or super().missing_samples(samples):
            return missing
        return None if samples.experiment.optional else self.missing_layout(samples)

    def _untested_over_the_edge(self, samples: Samples) -> Undecided | None:
        """Returns a result that asks for no more trials, where this length is too harmful to test.

        That is a length over the longest that was read, where prompts hang or fail from a known
        limit on, or lock other tenants out. Otherwise it returns None.
        """
        run, lost = samples.run, samples.lost
        if self.length <= run.edge:
            return None
        if limits.explaining_failures(run):
            if lost and all(trial.hung_or_failed for trial in lost):
                reason = Reason("prompts hung or failed, so no more were sent", "")
                return Undecided(reason, not_tested="unclean")
            if not samples.trials:
                return Undecided(Reason("no trial was sent", ""), not_tested="excused")
        if run.monitor(Lockouts).has_recurred:
            return Undecided(Reason("such prompts shut others out", ""), not_tested="excused")
        return None

    def _untested_over_the_context(self, samples: Samples) -> Undecided | None:
        """Returns a result that asks for no more, if no trial over the context reached the model.

        Each met a cap on size, or was answered by a fallback model. Otherwise it returns None.
        """
        is_over_the_context = self.length > (samples.run.context or math.inf)
        kept_out = (trial.reading in ("capped", "stand-in") for trial in samples.trials)
        if is_over_the_context and samples.lost and all(kept_out):
            return Undecided(reason_for(samples.lost[-1]), not_tested="excused")
        return None

    def missing_layout(self, samples: Samples) -> Undecided | None:
        """Returns a request for one more trial, if a pass needs a kind of prompt that is lacking.

        A length that was read needs one with a canary at its start. One that was not may need one
        of digits, which gets past a gateway's limit on characters.
        """
        if any(trial.reading == "read" for trial in samples.trials):
            return self._missing_start(samples)
        return self._missing_dense_trial(samples)

    def _missing_start(self, samples: Samples) -> Undecided | None:
        """Asks for a trial that shows the start was read, if one is planned and lacking.

        It gives up once so many trials were refused that they must have met every replica.
        """
        is_planned = not {"start", "markers"}.isdisjoint(self.planned_layouts)
        if not is_planned or any(map(_shows_the_start, samples.trials)):
            return None
        refused = sum(trial.reading == "refused" for trial in samples.trials)
        if refused and self._is_as_good_as_read(samples.run):
            return None
        reason = Reason("no answer showed that the start of the prompt was read", MORE_TRIALS)
        to_meet_each = stats.trials_to_see(1 / samples.run.fleet.size, _UNSEEN_REPLICA)
        if refused >= max(_MOST_TRIES_AT_A_LENGTH, to_meet_each):
            return Undecided(reason)
        layout: Layout | None = None if "markers" in self.planned_layouts else "start"
        return Undecided(reason, FollowUp("trial", 1, layout), 1)

    def _is_as_good_as_read(self, run: RunIndex) -> bool:
        """Returns whether the start was read of a prompt whose length cannot be told from this one.

        Where lengths are estimates, a length at the engine's limit is refused in one layout and
        read in another, so its own trials may never show the start.
        """
        shortest = self.length - limits.margin(run, self.length)
        alike = (trial for trial in run.length_trials if trial.tokens >= shortest)
        return run.inexact and run.fleet.size == 1 and any(map(_shows_the_start, alike))

    def _missing_dense_trial(self, samples: Samples) -> Undecided | None:
        """Asks for a trial of digits at the shortest length that was not read, if it has none.

        Digits take fewer characters than prose, so they show whether the engine refused the length,
        or a gateway that counts characters did. A closed experiment is owed no more trials.
        """
        if self.length != samples.run.beyond or samples.experiment.design.closed:
            return None
        of_any_replica = samples.run.at_length(self.length)
        if any(each.request.layout in DENSE and self.is_evidence(each) for each in of_any_replica):
            return None
        reason = Reason(
            "only prose was refused, as a gate that counts characters would", MORE_TRIALS
        )
        follow_up = None if self.cannot_go_on(samples) else FollowUp("trial", 1, "dense-quoted")
        return Undecided(reason, follow_up, 1)

    def are_mostly_lost(self, samples: Samples) -> bool:
        """Returns whether hangs and errors outnumber the evidence, or answers often break off."""
        failed = sum(trial.hung_or_failed for trial in samples.lost)
        return failed > len(samples.evidence) or samples.often_break_off(fewest=2)

    def cannot_go_on(self, samples: Samples) -> bool:
        """Returns whether more trials would only be turned away, hang or fail as these did."""
        hangs = sum(trial.reading == "hung" or trial.response.timed_out for trial in samples.trials)
        hangs_to_retry = 1 if self.length <= samples.run.edge else 0
        if hangs > hangs_to_retry or _are_turned_away(samples) or _keep_failing(samples):
            return True
        return super().cannot_go_on(samples)


def _shows_the_start(trial: Observation) -> bool:
    """Returns whether its answer holds words from the prompt's start, which were not quoted."""
    return trial.reading == "read" and trial.request.layout in ("start", "dense", "markers")


def _are_turned_away(samples: Samples) -> bool:
    """Returns whether a trial of an exact length met a cap, or several were all rejected."""
    trials = samples.trials
    if any(trial.reading == "capped" for trial in trials) and not samples.run.inexact:
        return True
    return len(trials) > 1 and all(trial.is_rejected for trial in trials)


def _keep_failing(samples: Samples) -> bool:
    """Returns whether hangs and errors clearly outnumber the trials that gave evidence.

    The last of them must have been sent alone, so that our own load does not explain it.
    """
    failed = [trial for trial in samples.trials if trial.hung_or_failed]
    return len(failed) > len(samples.evidence) + _SPARE_FAILURES and failed[-1].response.alone


async def declare(
    session: Session, tokens: int, trials: int, label: str, places: tuple[Layout, ...] = ()
) -> None:
    """Declares the experiment of this length, unless one with as many trials is on record.

    `places` are the layouts that a probe file asks for, if any. `label` names it in reports. In a
    resumed run, an important length gets at least one trial more than it has.
    """
    earlier = session.history.of_length.get(tokens)
    in_all = max(trials, _resumed_trials(session, tokens, trials) + 1)
    if earlier and not earlier.optional and earlier.trials >= in_all:
        return
    layouts = await _layouts_to_plan(session, tokens, trials, places)
    each_replica = each_replica_at_a_length(session, tokens, trials)
    record_length(session, tokens, label, layouts, trials=in_all, each_replica=each_replica)


async def _layouts_to_plan(
    session: Session, tokens: int, trials: int, places: tuple[Layout, ...]
) -> list[Layout]:
    """Returns where the canary is to stand in the trials of this length.

    It follows `places` if a probe file gives them. Otherwise it prefers markers, which test the
    whole prompt at once, then each third if there are enough trials, and else the start.
    """
    if tokens < session.run.short:
        return ["quoted"]  # it is too short to have three thirds
    if places and "markers" not in places:
        return await open_layouts(session, places)
    covers_every_place = trials >= len(PLACES) and session.may_go_on
    return await layouts_to_ask(session, tokens, PLACES if covers_every_place else ["start"])


def _resumed_trials(session: Session, tokens: int, trials: int) -> int:
    """Returns how many usable trials of this length were carried over from a resumed run.

    The engine may have changed since, so the caller plans one more. It returns 0 for a minor
    length: one with a single trial, which is not the longest read or the shortest unread.
    """
    run = session.run
    if trials == 1 and tokens not in (run.edge, run.beyond):
        return 0
    return sum(session.history.is_carried(each.id) for each in _evidence_at(run, tokens))


def _evidence_at(run: RunIndex, tokens: int) -> list[Observation]:
    """Returns the trials of this length that were hits, misses or refusals for length."""
    trials = run.at_length(tokens)
    return [each for each in trials if each.hit_or_missed or each.reading == "refused"]


async def send_trials(
    session: Session, tokens: int, planned: tuple[Layout, ...], follow_up: FollowUp
) -> None:
    """Sends one batch of the trials that a length lacks, and looks into any that go wrong.

    The first goes alone. The rest go in batches, so that a symptom is seen before many more.
    `planned` are their layouts. After a hang or an error, it tests whether a stated limit explains
    that.
    """
    run = session.run
    if session.guard.forbids(tokens):
        return
    planned = await _still_suitable(session, tokens, planned)
    earlier = list(run.at_length(tokens))
    layouts = _layouts_for(session, tokens, planned, follow_up)
    if earlier and earlier[-1].hung_or_failed and await _explain_failures(session, tokens):
        return
    batch = await _send_batch(session, tokens, layouts[: _batch_size(session, earlier)])
    if any(each.hung_or_failed for each in batch):
        await _explain_failures(session, tokens)
    elif any(each.is_rejected for each in batch):
        await _test_under_a_limit(session, tokens)


def _batch_size(session: Session, earlier: list[Observation]) -> int:
    """Returns the most trials that may be sent together, after these of the same length."""
    if not earlier or earlier[-1].hung_or_failed:  # a failure may have come from the load
        return 1
    return max(session.options.tenants or TENANTS, len(earlier) // 2)


async def _send_batch(session: Session, tokens: int, layouts: list[Layout]) -> list[Observation]:
    """Sends a trial of this length for each entry of `layouts`, and returns all that were sent.

    It starts no more once one has hung, or has met a cap on size.
    """
    run = session.run
    begun = len(run.length_trials)

    async def trial(job: int) -> None:
        batch = run.length_trials[begun:]
        if not any(p.reading in ("hung", "capped") or p.response.timed_out for p in batch):
            await send_trial(session, tokens, layouts[job])

    # Those that may hang go one by one anyway, and must not be queued behind one that does.
    tenants = session.options.tenants or TENANTS
    at_once = 1 if session.guard.may_hang(tokens, is_length_trial=True) else tenants
    await session.together(at_once, len(layouts), trial)
    return run.length_trials[begun:]


async def _still_suitable(
    session: Session, tokens: int, planned: tuple[Layout, ...]
) -> tuple[Layout, ...]:
    """Returns the planned layouts, or others if markers were planned and no longer work here.

    The others ask for one canary: in each third of the prompt, or with few trials at its start.
    """
    if planned != ("markers",) or _suits_markers(session, tokens):
        return planned
    covers_every_place = session.history.of_length[tokens].trials >= len(PLACES)
    return tuple(await open_layouts(session, PLACES if covers_every_place else ["start"]))


def _suits_markers(session: Session, tokens: int) -> bool:
    """Returns whether the model can still be asked to list the markers of a prompt this long.

    Since the trials were planned, it may have proved to list badly at such lengths, or the engine
    may have cut all its answers short.
    """
    lists = [each for each in session.run.at_length(tokens) if each.request.markers]
    are_cut = len(lists) > 1 and all(each.reading == "clipped" for each in lists)
    return session.can_list(tokens) and not are_cut


async def _test_under_a_limit(session: Session, tokens: int) -> None:
    """Tests just under the largest stated limit below this length, unless that has been done.

    A rejection over a known limit is a refusal for length, if one just under it fares better.
    """
    run = session.run
    under = [limits.under(run, limit) for limit in limits.known(run) if limit < tokens]
    if under and not run.at_length(under[-1]) and not session.guard.forbids(under[-1]):
        await attempt(session, under[-1])


def _layouts_for(
    session: Session, tokens: int, planned: tuple[Layout, ...], follow_up: FollowUp
) -> list[Layout]:
    """Returns a layout, which says where the canary stands, for each trial of a follow-up.

    Unless the follow-up names one, the `planned` ones take turns, the least used first. Where a
    refusal is likely, one trial is of digits, to see that the refusal is the engine's and not that
    of a gateway which counts characters.
    """
    run = session.run
    if follow_up.layout:
        return [follow_up.layout] * follow_up.count
    used = Counter(trial.request.layout for trial in _evidence_at(run, tokens))
    first, *others = planned
    least_used_first = sorted([first, *random.sample(others, len(others))], key=used.__getitem__)
    layouts: list[Layout] = []
    was_dense = any(trial.request.layout in DENSE for trial in run.at_length(tokens))
    if not was_dense and is_likely_refused(run, tokens):
        layouts.append("dense-quoted")
    return [*layouts, *islice(cycle(least_used_first), follow_up.count - len(layouts))]


async def explain_failures(session: Session) -> None:
    """Finds out whether a known limit explains the hangs and errors that a search has met."""
    if failed := limits.failures(session.run):
        await _explain_failures(session, min(each.tokens for each in failed))


async def _explain_failures(session: Session, tokens: int) -> bool:
    """Tests around a known limit, and returns whether it explains the hangs or errors at a length.

    A limit can explain them only over the edge, the longest prompt that was read. Where there is
    nothing to find out and the last trial hung, one short prompt is sent instead.
    """
    run = session.run
    if tokens > run.edge and not limits.explaining_failures(run):
        if limits.is_over_a_limit(run, tokens):
            await find_edge(session)  # does the trouble begin at that limit?
            if not session.guard.forbids(run.edge):
                await attempt(session, run.edge)  # is it this length, or the whole engine?
    elif run.at_length(tokens)[-1].reading == "hung":
        # An engine takes a moment to notice a hang-up; wait for it to serve again.
        await send_controls(session, 1, "quoted")
    return tokens > run.edge and limits.explaining_failures(run) is not None


async def find_lowest_edge(session: Session) -> None:
    """Bisects for the shortest length that some replica does not read, where answers name none.

    Where some replicas refuse a length that others read, faulty lengths may lie just under it. A
    request cannot be aimed, so each length gets enough tries to be likely to meet that replica.
    """
    run = session.run
    if run.fleet.is_all_named:
        return  # `find_own_edges` does it for each
    if run.inexact and session.options.replicas == 1:
        return  # prompts of one estimated length differ in their real one, which mixes outcomes too
    mixed = (tokens for tokens in run.lengths if tokens <= run.edge and _turned_away(run, tokens))
    if (lowest := next(mixed, None)) is None:
        return
    share = _turned_away(run, lowest) / (len(run.at_length(lowest)) + 1)
    tries = min(_MOST_TRIES_AT_A_LENGTH, stats.trials_to_see(share, _UNSEEN_REPLICA))
    tries = max(tries, session.options.trials_to_reach_each_replica)

    async def is_bad(length: int) -> bool:
        """Returns whether a prompt of this length was not read, or could not be tested."""
        is_affordable = session.remaining > 2 * tries * most_tokens(run, length)
        if not is_affordable:
            session.skip(OVER_BUDGET)
        if not is_affordable or not session.may_go_on:
            return True  # nothing is sent, and the report lists the gap
        found = await any_not_read(session, length, "quoted", tries)
        await decide_lengths(session)
        return found

    await narrow(longest_always_read(run, lowest, tries), lowest, is_bad, partial(_gap, session))


def _turned_away(run: RunIndex, tokens: int) -> int:
    """Counts the trials of this length that were refused or failed. One failure may be chance."""
    readings = [each.reading for each in run.at_length(tokens)]
    return readings.count("refused") + max(0, readings.count("failed") - 1)


def _gap(session: Session, length: int) -> float:
    """Returns how many tokens apart a bisection near this length may end."""
    if session.run.inexact:
        return _INEXACT_GAP * length
    return session.options.resolution_at(length)


async def find_own_edges(session: Session, trials: int) -> None:
    """Finds the longest prompt that each named replica reads, where it refuses what another reads.

    The length just over that then gets so many `trials`.
    """
    fleet = session.run.fleet
    if fleet.is_named:
        for replica in list(fleet.replicas.values()):
            await _find_own_edge(session, replica, trials)


async def _find_own_edge(session: Session, replica: Replica, trials: int) -> None:
    """Bisects for the longest prompt that this replica reads, and tests just over that.

    It does so only if the replica has soundly turned down a length that another reads, and has
    shown no fault. The last length gets so many `trials`, and those on the way one.
    """
    run = session.run

    async def is_over_its_edge(length: int) -> bool:
        """Tests a length if it may, and returns whether the replica has read none as long."""
        cost = likely_trials(run.fleet, 1) * most_tokens(run, length)
        if session.remaining <= 2 * cost:
            session.skip(OVER_BUDGET)
        elif _is_worth_testing(session, replica):
            await declare(session, length, 1, "a search for a replica's edge")
            await decide_lengths(session)
        return replica.edge < length

    results = session.judge.by_replica[replica]
    refused = [
        tokens
        for tokens in run.lengths
        if replica.edge < tokens <= run.edge
        if isinstance(results.get(session.history.of_length[tokens].id), Passed)
    ]
    if not refused or not _is_worth_testing(session, replica):
        return
    edge = max(replica.edge, run.short)
    _, over = await narrow(edge, refused[0], is_over_its_edge, partial(_gap, session))
    if _is_worth_testing(session, replica):
        await declare(session, over, trials, "just over a replica's edge")
        await decide_lengths(session)


def _is_worth_testing(session: Session, replica: Replica) -> bool:
    """Returns whether the run may go on, and this replica has shown no fault yet."""
    return session.may_go_on and replica not in session.judge.faulty_from

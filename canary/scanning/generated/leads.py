"""Follows up what a generated request showed: first cheaply, then as an experiment, then shrunk.

A lead is one wrong answer or error. Among thousands of rows a sound engine gives some, so a lead is
first rerun a few times beside its control. Only if it recurs clearly more often than there does it
become an experiment for the judge. If that fails, the row is shrunk, and the smaller row is tested
in turn. What a monitor has found is certain already, so its row is shrunk at once.
"""

from collections.abc import Callable, Sequence
from functools import partial

from canary.checks.generated.combination import Combination
from canary.checks.generated.conditions import Names
from canary.checks.generated.rows import Row, RowSender
from canary.checks.symptoms import is_an_error
from canary.judge import stats
from canary.judge.index import Shows
from canary.judge.results import Failed, FollowUp
from canary.judge.rule import Alarms
from canary.judge.stats import Tally
from canary.model.events import Role
from canary.model.observation import Observation, ids, lacks_its_words
from canary.scanning.experiments import admit, decide
from canary.scanning.generated.shrinking import shrink
from canary.scanning.sending.follow_ups import decide_experiment, send_follow_up
from canary.scanning.sending.session import Session

_FEWEST_RERUNS = 6  # that a lead gets, before it is dropped for never recurring
_MOST_RERUNS = 32
_RERUNS_A_ROW = 0.3  # on average, where leads are common
_PATIENCE = 3  # times its reruns, for a lead that has recurred
_WORTH_AN_EXPERIMENT = 0.01  # the chance of a lead's reruns, against their controls
_LEADS_AT_THAT_LEVEL = 8  # it then falls, so that a model which often declines costs no more
_CONTROLS_A_RERUN = 3  # once a lead has recurred often enough for a finding
_ROWS_IN_RESERVE = 8  # times a row's cost must be left, to send it again
_MISSES_OF_THE_MODEL = 3  # in a row, under one condition, before the model is taken to be unable

# The first tries of a row that is to be shrunk end at so many hits, which give the fault's rate.
_FIRST_TRIES = 16
_HITS_FOR_A_RATE = 3
# Tries for each hit that a smaller row must show. Fewer would keep conditions that are not needed.
_FEWEST_TRIES = 5
_MOST_TRIES = 24
_MOST_TO_SHRINK = 2000  # requests; each step draws a faulty answer or two
_TO_FORGET = 4  # plain requests, after which an engine is taken not to recall earlier traffic


def holds_foreign_words(seen: Observation) -> bool:
    """Returns whether the answer holds another request's canary, or words borrowed from one."""
    return bool(seen.response.sightings or seen.response.borrowed_from)


class Leads:
    """Follows up leads, and counts those that came to nothing."""

    def __init__(self, session: Session, sender: RowSender) -> None:
        self._session = session
        self._sender = sender
        self._followed = 0
        self.like_their_controls: list[Names] = []  # rows whose symptom came without traffic too
        self.lone = 0  # how many had a symptom that did not recur often enough to tell

    async def _tally(self, row: Row, shows: Shows, role: Role = "trial") -> Tally:
        """Sends a row once, and counts whether its own request shows the symptom."""
        return Tally.of([shows(await self._sender.send(row, role=role))])

    async def follow(self, row: Row, shows: Shows, rows_so_far: int) -> Row | None:
        """Retests a test case (`row`) that showed a symptom, to see whether it is a fault.

        Returns it, cut down to the conditions that the fault needs, or else None. `shows` tells the
        symptom from an answer. `rows_so_far` counts the test cases sent, and sets the effort.
        """
        if await self._recurs(row, shows, rows_so_far):
            return await self._test(row, shows)
        # Its controls shared its length, so the length by itself may be at fault.
        bare = row.bare(self._sender.known_conditions)
        is_worth_a_try = bare != row and bare.own_tokens and _can_afford(self._session, bare)
        if is_worth_a_try and (await self._tally(bare, shows)).events:
            return await self.follow(bare, shows, rows_so_far)
        return None

    async def _recurs(self, row: Row, shows: Shows, rows_so_far: int) -> bool:
        """Reruns a test case, and returns whether it shows the symptom more than its controls do.

        A control is the same text with no traffic around it. The rarer such symptoms have been in
        `rows_so_far` test cases, the more reruns each gets. One that fails here is counted for the
        report: in `like_their_controls` if its controls did about as badly, and else in `lone`.
        """
        session = self._session
        self._followed += 1
        self.lone += 1  # until more is known
        controls = await self._tally(row, shows, "match")
        trials = Tally()
        reruns = round(_RERUNS_A_ROW * rows_so_far / self._followed)
        reruns = max(_FEWEST_RERUNS, min(_MOST_RERUNS, reruns))
        level = _WORTH_AN_EXPERIMENT * min(1, _LEADS_AT_THAT_LEVEL / self._followed)
        for sent in range(_PATIENCE * reruns):
            if controls.events and trials.rate < 2 * controls.rate:
                self.lone -= 1
                own = self._sender.known_conditions.of_the_request(row.conditions)
                self.like_their_controls.append(own)
                return False
            never_recurred = sent >= reruns and not trials.events
            if never_recurred or session.leaks.any_proven or not _can_afford(session, row):
                return False
            trials += await self._tally(row, shows)
            for _ in range(_controls_after_a_rerun(trials)):
                controls += await self._tally(row, shows, "match")
            if _is_clearly_worse(trials, controls, level):
                self.lone -= 1
                return True
        return False

    async def _test(self, row: Row, shows: Shows) -> Row | None:
        """Has the judge decide a suspect test case, and returns None unless it fails.

        If it fails, it is cut down to the conditions that the symptom needs. The smaller one is
        returned if it fails too, and then accounts for the first failure. Otherwise `row` is.
        """
        session = self._session
        if not (failure := await self._failure_of(row, shows)):
            return None
        smaller = await _Shrinker(session, self._sender, shows, is_an_alarm=False).smallest([row])
        if smaller == row or not (again := await self._failure_of(smaller, shows)):
            return row
        experiment = session.history.experiments[again[0].request.experiment]
        session.record(experiment.model_copy(update={"explains": ids(failure)}))
        return smaller

    async def _failure_of(self, row: Row, shows: Shows) -> list[Observation]:
        """Runs a test case as an experiment, and returns the trials that its findings name.

        The list is empty unless it fails with a finding that the user has not accepted.
        """
        session = self._session
        unread = shows is is_an_error and await self._is_unread(row)
        check = Combination.of(row, self._sender, unread=unread)
        if not (experiment := await admit(session, check)):
            return []
        # Only its symptoms count, since the soak makes no claim that rests on it.
        session.record(experiment.model_copy(update={"optional": True}))
        await send_follow_up(session, experiment, FollowUp("trial", experiment.trials))
        await decide_experiment(session, experiment)
        result = session.judge.results[experiment.id]
        if not isinstance(result, Failed) or result.is_accepted:
            return []
        session.record(experiment)
        named = {request for finding in result.findings for request in finding.requests}
        return [seen for seen in session.run.trials_of(experiment) if seen.id in named]

    async def _is_unread(self, row: Row) -> bool:
        """Returns whether one of a test case's conditions keeps the model from saying its canary.

        It sends each condition of the request by itself to find out. "short-answer" always does.
        """
        known_conditions = self._sender.known_conditions
        for name in known_conditions.of_the_request(row.conditions):
            alone = Row(known_conditions.ordered([name]))
            if alone.conditions == row.conditions:
                continue  # its misses may be the fault's
            if _can_afford(self._session, alone) and await self._never_says_its_canary(alone):
                return True
        return "short-answer" in row.conditions

    async def _never_says_its_canary(self, row: Row) -> bool:
        """Sends a row a few times, and returns False at the first answer that holds its canary."""
        for _ in range(_MISSES_OF_THE_MODEL):
            if lacks_its_words(await self._sender.send(row, role="setup")) is False:
                return False
        return True

    async def explain(self, rows: Sequence[Row], named: Callable[[], tuple[int, ...]]) -> Row:
        """Finds the conditions behind a confirmed fault, and makes an experiment of them.

        `named` gives the ids of the faulty requests. `rows` are the test cases that may have caused
        it, the likeliest first. Returns the smallest that shows the fault, which has no conditions
        if the engine now shows it with any request.
        """
        session = self._session
        is_a_leak = any(holds_foreign_words(session.run.observations[n]) for n in named())

        def is_flagged(seen: Observation) -> bool:
            return holds_foreign_words(seen) if is_a_leak else seen.id in Alarms(session.run).of

        shrinker = _Shrinker(session, self._sender, is_flagged, is_an_alarm=True)
        row = rows[0]
        unread = False
        is_lasting = False
        try:
            row = await shrinker.smallest(rows)
            # An engine that stays faulty shows it with any request, whatever brought that about.
            is_lasting = not row.conditions and any(each.conditions for each in rows)
            if is_lasting:
                row = next(filter(self._comes_after_traffic, rows), rows[0])
            unread = await self._is_unread(row)
        finally:  # even after a halt, the finding gets the experiment that repeats it
            check = Combination.of(row, self._sender, unread=unread)
            known = {"explains": named(), "outlasts_its_trigger": is_lasting}
            experiment = session.declare_check(check).model_copy(update=known)
            session.record(experiment)
        session.begin_experiment()
        if _can_afford(session, row, experiment.trials):
            await send_follow_up(session, experiment, FollowUp("trial", experiment.trials))
            await decide(session, check, experiment)
        return Row() if is_lasting else row

    def _comes_after_traffic(self, row: Row) -> bool:
        """Returns whether one of its conditions names what goes just before its request."""
        return any(
            self._sender.known_conditions[name].factor == "before" for name in row.conditions
        )


def _can_afford(session: Session, row: Row, times: int = _ROWS_IN_RESERVE) -> bool:
    """Returns whether this step's part of the budget pays for a row so many times."""
    return times * row.cost(session.engine_size) <= session.remaining - session.set_aside


def _controls_after_a_rerun(trials: Tally) -> int:
    """Returns how many controls to send: none until the symptom recurs, more once it often has."""
    if trials.events >= stats.FEWEST_EVENTS:
        return _CONTROLS_A_RERUN
    return 1 if trials.events else 0


def _is_clearly_worse(trials: Tally, controls: Tally, level: float) -> bool:
    """Returns whether the trials showed it often enough, with a chance of at most `level`."""
    is_often_enough = trials.events >= stats.FEWEST_EVENTS
    return is_often_enough and stats.fisher_chance(trials, controls) <= level


class _Shrinker:
    """Shrinks one row on the live engine, where a fault may fire only sometimes."""

    def __init__(
        self, session: Session, sender: RowSender, shows: Shows, *, is_an_alarm: bool
    ) -> None:
        """A monitor's alarm counts in any request of a row, and one hit is enough.

        Any other symptom counts only in the row's own request, and must come twice.
        """
        self._session = session
        self._sender = sender
        self._shows = shows
        self._is_an_alarm = is_an_alarm
        self._hits = 1 if is_an_alarm else 2
        self._last_request = len(session.history.requests) + _MOST_TO_SHRINK
        self._accepted: list[Row] = []  # each showed it, and is smaller than the one before

    async def smallest(self, rows: Sequence[Row]) -> Row:
        """Returns the first of these test cases to show the symptom, cut down to what that needs.

        If none shows it, it returns the first as it is. The rarer the symptom is, the more tries
        each smaller one gets.
        """
        if (first := await self._accept_first_that_shows(rows)) is None:
            return rows[0]
        tries = stats.trials_to_see(first.events / (first.total + 2), stats.UNSEEN)
        tries = self._hits * max(_FEWEST_TRIES, min(_MOST_TRIES, tries))
        accepts = partial(self._accept_if_it_shows, tries)
        await shrink(self._accepted[0], self._sender.known_conditions, accepts)
        await self._take_back_unconfirmed(tries)
        return self._accepted[-1]

    async def _accept_first_that_shows(self, rows: Sequence[Row]) -> Tally | None:
        """Tries each row in turn, and returns the tally of the first that shows the symptom."""
        for row in filter(self._may_go_on, rows):
            tally = await self._tally(row, _FIRST_TRIES, _HITS_FOR_A_RATE)
            if tally.events >= self._hits:
                self._accepted.append(row)
                return tally
        return None

    async def _accept_if_it_shows(self, tries: int, row: Row) -> bool:
        """Returns whether a smaller row shows the symptom in so many tries, and if so keeps it."""
        if not self._may_go_on(row):
            return False
        if (await self._tally(row, tries, self._hits)).events < self._hits:
            return False
        self._accepted.append(row)
        return True

    async def _take_back_unconfirmed(self, tries: int) -> None:
        """Drops the smallest test cases that were accepted, until one passes a stricter test.

        It must show the symptom twice as many times, in three times the tries. A smaller one may
        have shown it only by chance, or through what came before it. The original is always kept.
        """
        hits = 2 * self._hits
        while len(self._accepted) > 1 and self._may_go_on(self._accepted[-1]):
            if (await self._tally(self._accepted[-1], 3 * tries, hits)).events >= hits:
                return
            self._accepted.pop()

    async def _tally(self, row: Row, most_tries: int, enough_hits: int) -> Tally:
        """Sends a test case until it shows the symptom `enough_hits` times, and tallies that.

        It also stops at `most_tries`, or when the budget is short. A few plain requests go first
        where the traffic of an earlier try could still bring the symptom about.
        """
        if self._could_gain_from_earlier_traffic(row):
            for _ in range(_TO_FORGET):
                await self._sender.send(Row(), role="trial")
        tally = Tally()
        while tally.events < enough_hits and tally.total < most_tries and self._may_go_on(row):
            begun = len(self._session.seen)
            own = await self._sender.send(row, role="trial")
            judged = self._session.seen[begun:] if self._is_an_alarm else [own]
            tally += Tally.of([any(map(self._shows, judged))])
        return tally

    def _could_gain_from_earlier_traffic(self, row: Row) -> bool:
        """Returns whether this test case could show the symptom only through earlier ones' traffic.

        That is so for the first, and for one that lacks or changes traffic of the last accepted.
        """
        if not self._accepted:
            return True
        earlier = self._accepted[-1]
        gone = set(earlier.conditions) - set(row.conditions)
        return earlier.others != row.others or any(
            self._sender.known_conditions[name].about == "traffic" for name in gone
        )

    def _may_go_on(self, row: Row) -> bool:
        """Returns whether requests are left, and tokens for another try and an experiment after."""
        is_affordable = _can_afford(self._session, row, Combination.usual_trials + 2)
        return is_affordable and len(self._session.history.requests) < self._last_request

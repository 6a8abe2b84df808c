"""Follows up what a generated request showed: first cheaply, then as an experiment, then shrunk."""

from collections.abc import Callable, Sequence

from canary.checks.generated.combination import Combination
from canary.checks.generated.conditions import Conditions, Names
from canary.checks.generated.rows import Row, RowSender
from canary.checks.symptoms import is_an_error
from canary.judge import stats
from canary.judge.results import Failed, FollowUp
from canary.judge.rule import Alarms
from canary.judge.stats import Tally
from canary.model.events import Role
from canary.model.observation import Observation, ids, lacks_its_words
from canary.scanning.experiments import admit, decide
from canary.scanning.generated.shrinking import shrink
from canary.scanning.sending.follow_ups import decide_experiment, send_follow_up
from canary.scanning.sending.session import Session

Sign = Callable[[Observation], bool | None]

_FEWEST_RERUNS, _MOST_RERUNS = 6, 32
_RERUNS_A_ROW = 0.3  # on average, where leads are common
_WORTH_AN_EXPERIMENT = 0.01  # the chance of a lead's reruns, against their controls
_LEADS_AT_THAT_LEVEL = 8  # it then falls, so that a model which often declines costs no more
_CONTROLS_A_RERUN = _MISSES_OF_THE_MODEL = 3
_FIRST_TRIES, _HITS_FOR_A_RATE = 16, 3
_FEWEST_TRIES, _MOST_TRIES = 5, 24
_MOST_TO_SHRINK = 2000  # requests
_TO_FORGET = 4  # plain requests, after which an engine is taken not to recall earlier traffic


def holds_foreign_words(seen: Observation) -> bool:
    return bool(seen.response.sightings or seen.response.borrowed_from)


class Leads:
    def __init__(self, session: Session, sender: RowSender) -> None:
        self._session, self._sender = session, sender
        self.followed = 0
        self.as_the_controls: list[Names] = []  # rows whose symptom came without their traffic too
        self.lone = 0  # those whose symptom did not recur often enough to tell

    async def _send(self, row: Row, role: Role = "trial") -> tuple[Observation, list[Observation]]:
        """Its own request, and all that it took."""
        begun = len(self._session.seen)
        own = await self._sender.send(row, role=role)
        return own, self._session.seen[begun:]

    def _can_afford(self, row: Row, times: int = 2) -> bool:
        session = self._session
        return times * row.cost(session.engine_size) <= session.remaining - session.set_aside

    async def follow(self, row: Row, sign: Sign, rows_so_far: int) -> Row | None:
        """Gives the conditions of a fault, if there is one."""
        if await self._recurs(row, sign, rows_so_far):
            return await self._test(row, sign)
        bare = row.bare(self._sender.known_conditions)
        if (
            bare != row
            and bare.own_tokens
            and self._can_afford(bare, 8)
            and sign((await self._send(bare))[0])
        ):
            return await self.follow(bare, sign, rows_so_far)  # its control shared its length
        return None

    async def _recurs(self, row: Row, sign: Sign, rows_so_far: int) -> bool:
        """More often than in its controls. The rarer leads are, the more reruns each gets."""
        self.followed += 1
        self.lone += 1  # until more is known
        controls = Tally.of([sign((await self._send(row, "match"))[0])])
        reruns, trials = round(_RERUNS_A_ROW * rows_so_far / self.followed), Tally()
        reruns = max(_FEWEST_RERUNS, min(_MOST_RERUNS, reruns))
        level = _WORTH_AN_EXPERIMENT * min(1, _LEADS_AT_THAT_LEVEL / self.followed)
        for sent in range(3 * reruns):
            if controls.events and trials.rate < 2 * controls.rate:
                self.lone -= 1
                self.as_the_controls.append(
                    self._sender.known_conditions.of_the_request(row.conditions)
                )
                return False
            is_over = sent >= reruns and not trials.events
            if is_over or self._session.leaks.any_proven or not self._can_afford(row, 8):
                break
            trials += Tally.of([sign((await self._send(row))[0])])
            is_striking = trials.events >= stats.FEWEST_EVENTS
            for _ in range(_CONTROLS_A_RERUN if is_striking else int(trials.events > 0)):
                controls += Tally.of([sign((await self._send(row, "match"))[0])])
            if is_striking and stats.chance_at_one_look(trials, controls) <= level:
                self.lone -= 1
                return True
        return False

    async def _test(self, row: Row, sign: Sign) -> Row | None:
        """Makes an experiment of a lead. If it fails, gives the conditions that it needs."""
        session = self._session
        if not (failure := await self._failure_of(row, sign)):
            return None
        smaller = await self._shrunk([row], lambda seen: bool(sign(seen)), hits=2)
        if smaller == row or not (again := await self._failure_of(smaller, sign)):
            return row
        experiment = session.history.experiments[again[0].request.experiment]
        session.record(experiment.model_copy(update={"explains": ids(failure)}))
        return smaller

    async def _failure_of(self, row: Row, sign: Sign) -> list[Observation]:
        session = self._session
        check = Combination.of(
            row, self._sender, unread=sign is is_an_error and await self._is_unread(row)
        )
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
        """Whether one of its conditions by itself leaves the model no way to say its canary."""
        known_conditions = self._sender.known_conditions
        for name in known_conditions.of_the_request(row.conditions):
            alone = Row(known_conditions.ordered([name]))
            if alone.conditions == row.conditions or not self._can_afford(alone, 8):
                continue  # its misses may be the fault's
            for _ in range(_MISSES_OF_THE_MODEL):
                if lacks_its_words((await self._send(alone, "setup"))[0]) is False:
                    break
            else:
                return True
        return "short-answer" in row.conditions

    async def explain(self, rows: Sequence[Row], named: Callable[[], tuple[int, ...]]) -> Row:
        """Makes an experiment of what a monitor has found in the requests that `named` gives.

        `rows` may each have been the cause, the likeliest first. Gives the conditions under which
        the fault now shows.
        """
        session, row = self._session, rows[0]
        is_a_leak = any(holds_foreign_words(session.run.observations[n]) for n in named())

        def is_flagged(seen: Observation) -> bool:
            return holds_foreign_words(seen) if is_a_leak else seen.id in Alarms(session.run).of

        unread = is_lasting = False
        try:
            row = await self._shrunk(rows, is_flagged, hits=1)
            # An engine that stays spoilt shows the fault with any request, whatever spoilt it.
            if is_lasting := not row.conditions and any(each.conditions for each in rows):
                row = max(rows, key=self._comes_after_traffic)
            unread = await self._is_unread(row)
        finally:
            check = Combination.of(row, self._sender, unread=unread)
            known = {"explains": named(), "outlasts_its_trigger": is_lasting}
            session.record(experiment := session.declare_check(check).model_copy(update=known))
        session.begin_experiment()
        if self._can_afford(row, experiment.trials):
            await send_follow_up(session, experiment, FollowUp("trial", experiment.trials))
            await decide(session, check, experiment)
        return Row() if is_lasting else row

    def _comes_after_traffic(self, row: Row) -> bool:
        return any(
            self._sender.known_conditions[name].factor == "before" for name in row.conditions
        )

    async def _shrunk(
        self, rows: Sequence[Row], sign: Callable[[Observation], bool], hits: int
    ) -> Row:
        """Each step draws a faulty answer or two, so there is a limit on the requests."""
        session, known_conditions = self._session, self._sender.known_conditions
        last = len(session.history.requests) + _MOST_TO_SHRINK
        accepted: list[Row] = []

        async def tally(row: Row, most: int, enough: int) -> Tally:
            seen = Tally()
            for _ in range(
                _TO_FORGET * (not accepted or _lacks_traffic(row, accepted[-1], known_conditions))
            ):
                await self._send(Row())
            while seen.events < enough and seen.total < most and may_go_on(row):
                own, sent = await self._send(row)
                seen += Tally(any(map(sign, sent if hits == 1 else [own])), 1)
            return seen

        def may_go_on(row: Row) -> bool:
            has_room = self._can_afford(row, Combination.usual_trials + 2)
            return has_room and len(session.history.requests) < last

        async def shows(row: Row) -> bool:
            if not may_go_on(row) or (await tally(row, hits * tries, hits)).events < hits:
                return False
            accepted.append(row)
            return True

        for row in filter(may_go_on, rows):
            if (first := await tally(row, _FIRST_TRIES, _HITS_FOR_A_RATE)).events >= hits:
                accepted.append(row)
                break
        else:
            return rows[0]
        tries = stats.trials_to_see(first.events / (first.total + 2), stats.UNSEEN)
        tries = max(_FEWEST_TRIES, min(_MOST_TRIES, tries))
        await shrink(accepted[0], known_conditions, shows)
        # A step may have shown it only by chance, or through what came before it.
        while accepted[1:] and may_go_on(accepted[-1]):
            if (await tally(accepted[-1], 3 * hits * tries, 2 * hits)).events >= 2 * hits:
                break
            accepted.pop()
        return accepted[-1]


def _lacks_traffic(row: Row, earlier: Row, known_conditions: Conditions) -> bool:
    gone = set(earlier.conditions) - set(row.conditions)
    return earlier.others != row.others or any(
        known_conditions[name].about == "traffic" for name in gone
    )

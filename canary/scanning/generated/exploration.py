"""Sends generated rows, learns what the API refuses, and hands on what they show.

`open` tries by itself each condition that earlier steps have not sent. `try_out` then sends one row
at a time, and notes the conditions that came about. A row that is turned down is cut down to the
conditions that cause it, which are banned. A wrong answer, to the row's own request or to one
around it, goes to `Leads`. So does a monitor's finding, with the rows that may have caused it.
"""

import random
from collections import deque

from canary.checks.generated.conditions import BULK, FIRST, Condition, Conditions, described
from canary.checks.generated.prompts import PAGE
from canary.checks.generated.rows import NEIGHBOURS, Row, RowSender, came_about
from canary.checks.symptoms import is_an_error
from canary.common.errors import Halt, Withheld
from canary.judge.index import Shows
from canary.judge.reasons import said
from canary.model.events import Covered, Experiment
from canary.model.observation import Observation, lacks_its_words
from canary.scanning.generated import schedule
from canary.scanning.generated.leads import Leads, holds_foreign_words
from canary.scanning.generated.space import Space
from canary.scanning.sending.session import Session

_ROWS_IN_RESERVE = 3  # times a row's cost must be left, to follow up what it shows
_SHARE_IN_RESERVE = 0.05  # of the budget: what open-ended traffic keeps for a late lead
_MOST_IN_RESERVE = 50_000  # tokens: a cap on that share
_GROWTH = 1.25  # the run is judged each time it has grown so much, which takes linear time in all
# Coverage is recorded after every so many rows, but no more often than every so many seconds.
_ROWS_A_REPORT = 16
_SECONDS_A_REPORT = 3
_ROWS_THAT_LINGER = 2  # their traffic may still bear on a later one
_TRIES_TO_REACH_IT = 3  # plain requests that must fail, before the engine counts as down
_HAVE_CRASHED = ("n", "logprobs", "top_k")  # fields that have crashed engines; they are named first
_REMEMBERED_ROWS = 4096  # bounds the memory that it takes to trace a request to its row
_MOST_FINDINGS = 8  # under --keep-going
_FEWEST_TO_GENERALISE = 3  # rows with a wrong answer, before a report names what they all had
_PAGE_CONDITIONS = {0: "fills-a-page", 1: "past-a-page"}  # by the tokens past a page's end


class Exploration:
    """One step's generated traffic: what it has sent, what was refused, and the faults it found."""

    def __init__(self, session: Session, experiment: Experiment, seed: int) -> None:
        self._session = session
        self._experiment = experiment
        self._seed = seed
        self.known_conditions = Conditions.of(session)
        self._sender = RowSender(session, self.known_conditions)
        self._leads = Leads(session, self._sender)
        self._refused: list[str] = []  # for the report, each with what the API said
        self._failing: list[str] = []  # likewise, for those that hang or get a server's error
        self._left_out: list[str] = []  # factors
        self._hanging: set[str] = set()  # factors
        self._recent: deque[tuple[int, Row]] = deque(maxlen=_REMEMBERED_ROWS)  # by first request
        self._rows = 0  # how many have been tried out
        self._judged_at = 0  # how many requests the run had, when it was last judged
        self._reported_at = session.elapsed
        self.space = Space(self.known_conditions, [], 2)  # until it is opened
        self.found: list[Row] = []  # the conditions of each fault

    async def open(self, strength: int, *, with_bulk: bool) -> Space:
        """Finds which conditions the API accepts, and returns the space of their combinations.

        A condition is one trait of a request or of the traffic around it. `strength` is 2 for
        pairs, which leaves out rare fields, or 3 for triples. `with_bulk` allows the costly
        conditions, such as long prompts. "after-an-error" stays only if some request was refused.
        """
        known_conditions = self.known_conditions
        answered = _parts_answered(self._session)
        taken: list[str] = []
        for name, condition in known_conditions.items():
            if condition.is_minor and strength == 2 and not _is_meant_to_fail(condition):
                if condition.field:
                    self._left_out.append(condition.factor)
            elif await self._can_be_drawn(condition, answered, with_bulk=with_bulk):
                taken.append(name)
        taken = _whose_needs_are_met(taken, known_conditions)
        if not self._sender.refused:
            taken.remove("after-an-error")
        self.space = Space(known_conditions, taken, strength)
        return self.space

    async def _can_be_drawn(
        self, condition: Condition, answered: set[str], *, with_bulk: bool
    ) -> bool:
        """Returns whether generated requests may have this condition. It may send one to find out.

        `answered` are the kinds of message part that the API is known to take. `with_bulk` allows
        the costly conditions, such as long prompts. `FIRST` is only for follow-ups.
        """
        if condition.name == FIRST:
            return False
        if condition.factor == BULK and not (
            with_bulk and schedule.can_be_sent(condition.name, self._session)
        ):
            return False
        is_known = condition.kind in answered and not condition.is_minor
        return condition.about != "request" or is_known or await self._is_taken(condition)

    async def _is_taken(self, condition: Condition) -> bool:
        """Sends a request with this condition alone, and returns whether later ones may have it.

        They may not if it hangs, is refused, locks other tenants out, or is invalid on purpose. It
        is not sent if another value of its field has hung, or if it is invalid and a lockout is
        known.
        """
        name = condition.name
        if condition.factor in self._hanging:
            return False
        if _is_meant_to_fail(condition) and self._session.bystanders.found_a_lock:
            return False
        row = Row(self.known_conditions.ordered([name]))
        try:
            first = await self._send(row, may_hang=True)
        except Withheld:
            self._failing.append(f"{name} (it shuts others out)")
            return False
        if _hangs(first):  # it holds pages and a slot, so nothing like it is sent again
            self._hanging.add(condition.factor)
            self._failing.append(f"{name} (the request hung)")
            return False
        if refusal := await self._refusal_of(row, first):
            self._note_refusal(condition, row, refusal)
            return False
        return not _is_meant_to_fail(condition)

    def _note_refusal(self, condition: Condition, row: Row, refusal: Observation) -> None:
        """Notes a refused condition for the report, and as a way to bring about "after-an-error".

        That condition needs a request that is sure to be refused. One that is invalid on purpose is
        preferred, and is left out of the report. None is chosen once a lockout is known.
        """
        is_meant_to_fail = _is_meant_to_fail(condition)
        may_be_repeated = refusal.is_rejected and not self._session.bystanders.found_a_lock
        if may_be_repeated and (is_meant_to_fail or not self._sender.refused):
            self._sender.refused = row.conditions
        if not is_meant_to_fail:
            self._refused.append(f"{condition.name} ({said(refusal.response)})")

    async def _refusal_of(self, row: Row, first: Observation | None = None) -> Observation | None:
        """Sends a test case (`row`), and returns the observation of its HTTP error, or None.

        `first` is its answer, if it has been sent already. Some engines turn a feature down with a
        500, which must then come twice.
        """
        seen = first or await self._send(row)
        if _is_turned_down(seen) and not seen.is_rejected and not seen.request.retry:
            seen = await self._send(row)
        return seen if _is_turned_down(seen) else None

    def can_afford(self, row: Row, *, is_open_ended: bool = False) -> bool:
        """Returns whether the budget pays for this test case, and for following up what it shows.

        Traffic that `is_open_ended` goes on until the budget ends, so it must keep more back, for a
        wrong answer that comes late.
        """
        session = self._session
        wanted = _ROWS_IN_RESERVE * (row.cost(session.engine_size) + session.history.surcharge)
        if is_open_ended:
            share = round(_SHARE_IN_RESERVE * session.history.start.budget)
            wanted = max(wanted, min(share, _MOST_IN_RESERVE))
        return session.remaining - session.set_aside >= wanted

    async def try_out(self, row: Row) -> None:
        """Sends one test case (`row`), notes what it covered, and follows up whatever went wrong.

        A fault that the judge has found comes first, then a refusal, and then an error or a wrong
        answer. The judge is asked only as the run grows, or after another request's words were
        seen.
        """
        session = self._session
        self._rows += 1
        row = self._without_banned(row)
        begun = len(session.seen)
        own = await self._send(row)
        others = [each for each in session.seen[begun:] if each is not own]
        self._note_coverage(row, own)
        is_due = len(session.history.requests) >= _GROWTH * self._judged_at
        if (is_due or self._saw_foreign_words()) and await self.explain_monitor_findings():
            return
        is_turned_down = _is_turned_down(own)
        if is_turned_down and await self._learn_a_refusal(row):
            return
        await self._follow_leads(
            row, own, others, is_an_error if is_turned_down else lacks_its_words
        )
        if self._saw_foreign_words():
            await self.explain_monitor_findings()
        self._report_if_due()

    def _without_banned(self, row: Row) -> Row:
        """Returns the row without any conditions that have been banned since it was drawn."""
        rng = random.Random(self._rows)
        conditions = self.space.allowed(row.conditions, rng)
        others = self.space.allowed(row.others, rng)
        return row.but(self.known_conditions, conditions, others)

    def _note_coverage(self, row: Row, own: Observation) -> None:
        """Counts the conditions that came about, if the row's own request was answered."""
        if own.answered and own.request.role == "trial":
            unmet = (name for name in row.conditions if not came_about(name, own))
            self.space.note(row.conditions, unmet)

    async def _follow_leads(
        self, row: Row, own: Observation, others: list[Observation], shows: Shows
    ) -> None:
        """Retests a test case whose answer `shows` a symptom, and notes any confirmed fault.

        `own` is the answer to its main request, and `others` are those to the traffic around it.
        The first wrong one among those is retested too, as a test case of its own.
        """
        if shows(own):
            self._note_fault(await self._leads.follow(row, shows, self._rows))
        wrong = next(filter(self._is_a_wrong_answer, others), None)
        if wrong and not self.is_over:
            victim = self._row_of_a_neighbour(wrong, row, own)
            self._note_fault(await self._leads.follow(victim, lacks_its_words, self._rows))

    def _is_a_wrong_answer(self, seen: Observation) -> bool:
        """Returns whether an answer to the traffic around a test case wrongly lacks its canary."""
        was_asked = seen.request.expects == "anything" and not seen.request.hang_up
        return bool(was_asked and lacks_its_words(seen) and self._was_free_text(seen))

    def _was_free_text(self, seen: Observation) -> bool:
        """Returns whether the answer can be judged as text: it is no structure that was asked for.

        JSON or a tool's call may be asked for by the request's shape, or by a field of its body.
        """
        known = (
            self.known_conditions[name]
            for name in seen.request.conditions
            if name in self.known_conditions
        )
        may_be_bound = any(each.field and not each.leaves_free_text for each in known)
        is_bound_by_a_field = may_be_bound and seen.response.is_structured
        return not seen.is_rightly_structured and not is_bound_by_a_field

    def _row_of_a_neighbour(self, neighbour: Observation, row: Row, own: Observation) -> Row:
        """Returns a test case that puts its main request in the place that `neighbour` had.

        `neighbour` was part of the traffic around `own`, the main request of `row`. Unless it ran
        alone and ended before `own` began, the new request goes first, and ones like `own` join it.
        """
        known_conditions = self.known_conditions
        conditions = neighbour.request.conditions
        victim = Row(tokens=row.tokens)
        if not conditions and not self._session.run.is_short(neighbour.request.tokens // 2):
            conditions = ("long",)
        if neighbour.response.at < own.request.at and neighbour.response.alone:
            return victim.but(known_conditions, conditions)
        crowd = [name for name in row.conditions if name in NEIGHBOURS and name != "beside-a-long"]
        joining = known_conditions.without(
            known_conditions.of_the_request(row.conditions), ["second-key"]
        )
        return victim.but(
            known_conditions, (*conditions, *(crowd or ["beside-another"]), FIRST), joining
        )

    def _saw_foreign_words(self) -> bool:
        """Returns whether an answer since the last call held another's words, and forgets those."""
        found = any(map(holds_foreign_words, self._session.seen))
        self._session.seen.clear()
        return found

    async def _send(self, row: Row, *, may_hang: bool = False) -> Observation:
        """Sends a test case (`row`), and returns the observation of its main request.

        Unless it `may_hang`, one that hangs is sent once more, and a second hang halts the run.
        """
        self._recent.append((len(self._session.history.requests) + 1, row))
        for _ in range(2):
            seen, has_hung = await self._send_once(row)
            if may_hang or not has_hung:
                return seen
        raise self._halt_for("twice, no answer came to", row)

    async def _send_once(self, row: Row) -> tuple[Observation, bool]:
        """Sends a test case. Returns its main request's observation, and whether any request hung.

        If the engine then stops answering, it raises a Halt that names the test case.
        """
        session = self._session
        begun = len(session.seen)
        try:
            seen = await self._sender.send(row)
            has_hung = any(map(_hangs, session.seen[begun:]))
            is_alive = seen.answered or seen.is_rejected or await self._still_answers()
        except Halt as halt:
            if not _is_for_a_silent_engine(halt, session):
                raise
            raise self._halt_for("the engine stopped answering after", row) from None
        if not is_alive:
            raise self._halt_for("the engine stopped answering after", row)
        return seen, has_hung

    async def _still_answers(self) -> bool:
        """Sends a few plain requests, and returns True at the first that is answered."""
        session = self._session
        for _ in range(_TRIES_TO_REACH_IT):
            if (await session.ask(session.prompts.short, role="control")).answered:
                return True
        return False

    def _halt_for(self, what: str, row: Row) -> Halt:
        """Returns a Halt that says `what` happened with this test case, and how to repeat it."""
        return Halt(
            f"{what} {row}",
            f"That is a lead: read the engine's log. --seed {self._seed} repeats the traffic.",
        )

    async def _learn_a_refusal(self, row: Row) -> bool:
        """Bans the fewest conditions that get this request turned down, with no traffic around it.

        Returns whether it found such conditions.
        """
        known_conditions = self.known_conditions
        own = tuple(name for name in row.conditions if known_conditions[name].about != "traffic")
        row = row.but(known_conditions, own)
        if not row.conditions or not (refusal := await self._refusal_of(row)):
            return False
        row, refusal = await self._smallest_refused(row, refusal)
        if not refusal.is_rejected and not known_conditions.of_the_request(row.conditions):
            return False  # a length that fails by itself is no feature that the API lacks
        self.space.ban(row.conditions)
        named = f"{' with '.join(row.conditions)} ({said(refusal.response)})"
        if refusal.is_rejected:
            self._refused.append(named)
        else:
            self._failing.append(named)
        return True

    async def _smallest_refused(self, row: Row, refusal: Observation) -> tuple[Row, Observation]:
        """Drops each condition of a refused test case without which it is still refused.

        Each try is a request. Returns what is left of the test case, and its refusal.
        """
        known_conditions = self.known_conditions
        for name in row.conditions:
            fewer = row.but(known_conditions, known_conditions.without(row.conditions, [name]))
            if fewer.conditions and fewer != row and (again := await self._refusal_of(fewer)):
                row, refusal = fewer, again
        return row, refusal

    async def explain_monitor_findings(self) -> bool:
        """Finds the conditions behind a fault that the judge has seen in this step's requests.

        Such a fault, a leak for example, shows without an experiment of its own. It takes the
        earliest, and sends requests to narrow it down. Returns whether there was one.
        """
        self._judged_at = len(self._session.history.requests)
        if not (named := self._unexplained()):
            return False
        self._note_fault(await self._leads.explain(self._causes_of(named[0]), self._unexplained))
        return True

    def _unexplained(self) -> tuple[int, ...]:
        """Returns the ids of the faulty requests that no narrower experiment accounts for yet.

        They still belong to the one experiment that holds all of this step's traffic.
        """
        history = self._session.history
        named = {request for fault in self._session.judge.faults for request in fault.requests}
        return tuple(
            request
            for request in sorted(named)
            if (experiment := history.experiment_of(request))
            if experiment.id == self._experiment.id
        )

    def _causes_of(self, request: int) -> list[Row]:
        """Returns the test cases that may have caused this request's fault, the likeliest first.

        The first is the one that sent it, with any condition that its length met by chance. The
        others add the traffic of the test cases just before, which may still have had an effect.
        """
        known_conditions = self.known_conditions
        sent = [row for first, row in self._recent if first <= request] or [self._recent[0][1]]
        *earlier, row = sent
        row = row.but(known_conditions, (*self._met_by_chance(request), *row.conditions))
        causes = [row]
        for previous in reversed(earlier[-_ROWS_THAT_LINGER:]):
            if before := [n for n in previous.conditions if known_conditions[n].factor == "before"]:
                causes.append(
                    row.but(known_conditions, (*row.conditions, *before), previous.others)
                )
        if earlier:
            others = known_conditions.of_the_request(earlier[-1].conditions)
            causes.append(row.but(known_conditions, (*row.conditions, "after-another"), others))
        return causes

    def _met_by_chance(self, request: int) -> list[str]:
        """Returns the condition met if this prompt ended at a KV page's end, or a token past."""
        counted = self._session.run.observations[request].response.prompt_tokens
        name = _PAGE_CONDITIONS.get(counted % PAGE) if counted else None
        return [name] if name and name in self.known_conditions else []

    def _note_fault(self, row: Row | None) -> None:
        """Notes the conditions of a fault, if one was found, and keeps later rows from them."""
        if row:
            self.found.append(row)
            self.space.ban(row.conditions)

    @property
    def is_over(self) -> bool:
        """Whether a fault has ended the traffic.

        With --keep-going, it goes on and avoids each fault's conditions. It ends at
        `_MOST_FINDINGS`, or at a fault that needs no condition and so cannot be avoided.
        """
        most = _MOST_FINDINGS if self._session.options.keep_going else 1
        return len(self.found) >= most or not all(row.conditions for row in self.found)

    def _report_if_due(self) -> None:
        is_due = self._rows % _ROWS_A_REPORT == 0
        if is_due and self._session.elapsed > self._reported_at + _SECONDS_A_REPORT:
            self.report()

    def report(self) -> None:
        """Records what the traffic has covered so far, and what it could not."""
        space = self.space
        self._reported_at = self._session.elapsed
        self._session.record(
            Covered(
                experiment=self._experiment.id,
                seed=self._seed,
                rows=self._rows,
                pairs=space.share(2) or 0,
                triples=space.share(3),
                refused=tuple(self._refused),
                failing=tuple(self._failing),
                unmet=tuple(described([name]) for name in space.names if name not in space.seen),
                left_out=self._factors_left_out(),
                unread=len(self._leads.like_their_controls),
                unread_with=self._common_to_unread_rows(),
                lone=self._leads.lone,
            )
        )

    def _factors_left_out(self) -> tuple[str, ...]:
        """Returns the minor fields that are never sent, those that have crashed engines first."""
        sent = {self.known_conditions[name].factor for name in self.space.names}
        left_out = set(self._left_out) - sent
        return tuple(sorted(left_out, key=lambda name: (name not in _HAVE_CRASHED, name)))

    def _common_to_unread_rows(self) -> str | None:
        """Describes what the test cases had in common whose controls got wrong answers too.

        Those answers may be the model's own doing. Returns None if they are too few or share
        nothing.
        """
        unread = self._leads.like_their_controls
        if len(unread) < _FEWEST_TO_GENERALISE:
            return None
        shared = [name for name in self.space.names if all(name in each for each in unread)]
        return described(shared) if shared else None


def _is_meant_to_fail(condition: Condition) -> bool:
    """Returns whether it is an invalid field, which is sent only to draw a refusal."""
    return condition.field is not None and condition.field.is_invalid


def _whose_needs_are_met(names: list[str], known_conditions: Conditions) -> list[str]:
    """Returns those of these conditions that need no other, or one that is among them."""
    return [name for name in names if (known_conditions[name].needs or name) in names]


def _parts_answered(session: Session) -> set[str]:
    """Returns the kinds of message part, besides "user", whose requests were all answered.

    A request on which we hung up does not count against its parts.
    """
    answered: set[str] = set()
    turned_down: set[str] = set()
    for seen in session.run.observations.values():
        if seen.answered:
            answered.update(seen.request.parts)
        elif not seen.request.hang_up:
            turned_down.update(seen.request.parts)
    return answered - turned_down - {"user"}


def _is_for_a_silent_engine(halt: Halt, session: Session) -> bool:
    """Returns whether the run halted because the engine no longer answers."""
    last = next(reversed(session.history.observations.values()))
    is_silent = last.response.outcome in ("hung", "unreachable")
    stays_down = last.request.role == "bystander" and not last.answered
    return not halt.stopped_by and (is_silent or stays_down)


def _hangs(seen: Observation) -> bool:
    """Returns whether it hung before its answer, or in the middle of it."""
    return seen.response.outcome == "hung" or seen.response.timed_out


def _is_turned_down(seen: Observation) -> bool:
    """Returns whether it got an error with an HTTP status, and not a broken connection."""
    return bool(is_an_error(seen)) and seen.response.status is not None

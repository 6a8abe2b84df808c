"""Sends generated rows, learns what the API refuses, and hands on what they show."""

import random
from collections import deque
from collections.abc import Iterator

from canary.checks.generated.conditions import BULK, FIRST, Conditions, described
from canary.checks.generated.prompts import PAGE
from canary.checks.generated.rows import NEIGHBOURS, Row, RowSender, came_about
from canary.checks.symptoms import is_an_error
from canary.common.errors import Halt, Withheld
from canary.judge.reasons import said
from canary.model.events import Covered, Experiment
from canary.model.observation import Observation, lacks_its_words
from canary.scanning.generated import schedule
from canary.scanning.generated.leads import Leads, holds_foreign_words
from canary.scanning.generated.space import Space
from canary.scanning.sending.session import Session

_ROWS_IN_RESERVE = 3  # times a row's cost must be left, to follow up what it shows
_SHARE_IN_RESERVE, _MOST_IN_RESERVE = 0.05, 50_000  # of the budget; tokens
_GROWTH = 1.25  # the run is judged each time it has grown so much, which takes linear time in all
_SECONDS_A_REPORT, _ROWS_A_REPORT = 3, 16
_ROWS_THAT_LINGER = 2  # their traffic may still bear on a later one
_TRIES_TO_REACH_IT = 3
_HAVE_CRASHED = ("n", "logprobs", "top_k")  # engines; a pass names these first
_REMEMBERED_ROWS, _MOST_FINDINGS = 4096, 8


class Exploration:
    def __init__(self, session: Session, experiment: Experiment, seed: int) -> None:
        self._session, self._experiment, self._seed = session, experiment, seed
        self.known_conditions = Conditions.of(session)
        self._sender = RowSender(session, self.known_conditions)
        self._leads = Leads(session, self._sender)
        self._refused: list[str] = []
        self._failing: list[str] = []
        self._left_out: list[str] = []  # factors
        self._hanging: set[str] = set()  # factors
        self._recent: deque[tuple[int, Row]] = deque(maxlen=_REMEMBERED_ROWS)  # by first request
        self._rows = self._judged_at = 0
        self._reported_at = session.elapsed
        self.space = Space(self.known_conditions, [], 2)  # until it is opened
        self.found: list[Row] = []

    async def open(self, strength: int, *, with_bulk: bool) -> Space:
        """Keeps the conditions that the API takes. One that is new to it is tried by itself."""
        session, known_conditions = self._session, self.known_conditions
        taken: list[str] = []
        answered = _parts_answered(session)
        for name, condition in known_conditions.items():
            field = condition.field
            if condition.is_minor and strength == 2 and not (field and field.is_invalid):
                self._left_out += [condition.factor] if field else []
                continue
            if name == FIRST:
                continue
            if condition.factor == BULK and not (with_bulk and schedule.can_be_sent(name, session)):
                continue
            is_known = condition.kind in answered and not condition.is_minor
            if condition.about != "request" or is_known or await self._is_taken(name):
                taken.append(name)
        taken = [name for name in taken if (known_conditions[name].needs or name) in taken]
        if not self._sender.refused:
            taken.remove("after-an-error")
        self.space = Space(known_conditions, taken, strength)
        return self.space

    async def _is_taken(self, name: str) -> bool:
        field, names = self.known_conditions[name].field, self.known_conditions.ordered([name])
        is_meant_to_fail = bool(field and field.is_invalid)
        if (factor := self.known_conditions[name].factor) in self._hanging:
            return False
        if is_meant_to_fail and self._session.bystanders.found_a_lock:
            return False
        try:
            first = await self._send(Row(names), may_hang=True)
        except Withheld:
            self._failing.append(f"{name} (it shuts others out)")
            return False
        if _hangs(first):  # it holds pages and a slot, so nothing like it is sent again
            self._hanging.add(factor)
            self._failing.append(f"{name} (the request hung)")
            return False
        if not (refusal := await self._refusal_of(Row(names), first)):
            return not is_meant_to_fail
        may_be_repeated = refusal.is_rejected and not self._session.bystanders.found_a_lock
        if may_be_repeated and (is_meant_to_fail or not self._sender.refused):
            self._sender.refused = names
        if not is_meant_to_fail:
            self._refused.append(f"{name} ({said(refusal.response)})")
        return False

    async def _refusal_of(self, row: Row, first: Observation | None = None) -> Observation | None:
        """Some engines turn a feature down with a 500, which must then come twice."""
        seen = first or await self._send(row)
        if _is_turned_down(seen) and not seen.is_rejected and not seen.request.retry:
            seen = await self._send(row)
        return seen if _is_turned_down(seen) else None

    def has_room_for(self, row: Row, *, is_open_ended: bool = False) -> bool:
        """Traffic that goes on until the budget ends must keep some back for a late lead."""
        session = self._session
        wanted = _ROWS_IN_RESERVE * (row.cost(session.engine_size) + session.history.surcharge)
        if is_open_ended:
            share = round(_SHARE_IN_RESERVE * session.history.start.budget)
            wanted = max(wanted, min(share, _MOST_IN_RESERVE))
        return session.remaining - session.set_aside >= wanted

    async def try_out(self, row: Row) -> None:
        session = self._session
        self._rows += 1
        rng = random.Random(self._rows)  # a ban may have come since it was drawn
        allowed = (self.space.allowed(names, rng) for names in (row.conditions, row.others))
        row = row.but(self.known_conditions, *allowed)
        begun = len(session.seen)
        seen = await self._send(row)
        others = [each for each in session.seen[begun:] if each is not seen]
        if seen.answered and seen.request.role == "trial":
            self.space.note(row.conditions, (n for n in row.conditions if not came_about(n, seen)))
        is_due = len(session.history.requests) >= _GROWTH * self._judged_at
        if (is_due or self._has_foreign_words()) and await self.explain_monitor_findings():
            return
        sign = is_an_error if _is_turned_down(seen) else lacks_its_words
        if sign is is_an_error and await self._learn_a_refusal(row):
            return
        if sign(seen):
            self._found(await self._leads.follow(row, sign, self._rows))
        if (victim := self._row_of_a_wrong_answer(row, seen, others)) and not self.is_over:
            self._found(await self._leads.follow(victim, lacks_its_words, self._rows))
        if self._has_foreign_words():
            await self.explain_monitor_findings()
        if (
            self._rows % _ROWS_A_REPORT == 0
            and session.elapsed > self._reported_at + _SECONDS_A_REPORT
        ):
            self.report()

    def _was_free_text(self, seen: Observation) -> bool:
        """Returns False for JSON or a tool's call that the request may have asked for."""
        known = (
            self.known_conditions[name]
            for name in seen.request.conditions
            if name in self.known_conditions
        )
        may_be_bound = any(each.field and not each.leaves_free_text for each in known)
        return not (seen.is_rightly_structured or (may_be_bound and seen.response.is_structured))

    def _row_of_a_wrong_answer(
        self, row: Row, own: Observation, others: list[Observation]
    ) -> Row | None:
        """If another request of this row got a wrong answer, returns the row that it was in."""
        asked = (s for s in others if s.request.expects == "anything" and not s.request.hang_up)
        wrong = next((s for s in asked if lacks_its_words(s) and self._was_free_text(s)), None)
        if not wrong:
            return None
        known_conditions, conditions = self.known_conditions, wrong.request.conditions
        victim = Row(tokens=row.tokens)
        if not conditions and not self._session.run.is_short(wrong.request.tokens // 2):
            conditions = ("long",)
        if wrong.response.at < own.request.at and wrong.response.alone:
            return victim.but(known_conditions, conditions)
        crowd = [name for name in row.conditions if name in NEIGHBOURS and name != "beside-a-long"]
        joining = known_conditions.without(
            known_conditions.of_the_request(row.conditions), ["second-key"]
        )
        return victim.but(
            known_conditions, (*conditions, *(crowd or ["beside-another"]), FIRST), joining
        )

    def _has_foreign_words(self) -> bool:
        """Since it was last asked."""
        session = self._session
        found = any(map(holds_foreign_words, session.seen))
        session.seen.clear()
        return found

    async def _send(self, row: Row, *, may_hang: bool = False) -> Observation:
        """A row that hangs is sent once more. It may be what stops an engine."""
        session = self._session
        self._recent.append((len(session.history.requests) + 1, row))
        for _ in range(2):
            begun = len(session.seen)
            try:
                seen = await self._sender.send(row)
                has_hung = any(map(_hangs, session.seen[begun:]))
                is_alive = seen.answered or seen.is_rejected or await self._still_answers()
            except Halt as halt:
                last = next(reversed(session.history.observations.values()))
                is_silent = last.response.outcome in ("hung", "unreachable")
                stays_down = last.request.role == "bystander" and not last.answered
                if halt.stopped_by or not (is_silent or stays_down):
                    raise
                raise self._lead("the engine stopped answering after", row) from None
            if not is_alive:
                raise self._lead("the engine stopped answering after", row)
            if may_hang or not has_hung:
                return seen
        raise self._lead("twice, no answer came to", row)

    async def _still_answers(self) -> bool:
        session = self._session
        for _ in range(_TRIES_TO_REACH_IT):
            if (await session.ask(session.prompts.short, role="control")).answered:
                return True
        return False

    def _lead(self, what: str, row: Row) -> Halt:
        return Halt(
            f"{what} {row}",
            f"That is a lead: read the engine's log. --seed {self._seed} repeats the traffic.",
        )

    async def _learn_a_refusal(self, row: Row) -> bool:
        """If the request is turned down by itself, bans the fewest of its conditions that do it."""
        known_conditions = self.known_conditions
        row = row.but(
            known_conditions,
            tuple(n for n in row.conditions if known_conditions[n].about != "traffic"),
        )
        if not row.conditions or not (refusal := await self._refusal_of(row)):
            return False
        for name in row.conditions:
            fewer = row.but(known_conditions, known_conditions.without(row.conditions, [name]))
            if fewer.conditions and fewer != row and (again := await self._refusal_of(fewer)):
                row, refusal = fewer, again
        if not refusal.is_rejected and not known_conditions.of_the_request(row.conditions):
            return False  # a length that fails by itself is no feature that the API lacks
        self.space.ban(row.conditions)
        named = f"{' with '.join(row.conditions)} ({said(refusal.response)})"
        (self._refused if refusal.is_rejected else self._failing).append(named)
        return True

    async def explain_monitor_findings(self) -> bool:
        """Explains any finding that names a generated request."""
        self._judged_at = len(self._session.history.requests)
        if not (named := self._unexplained()):
            return False
        self._found(await self._leads.explain(list(self._causes_of(named[0])), self._unexplained))
        return True

    def _unexplained(self) -> tuple[int, ...]:
        history, number = self._session.history, self._experiment.id
        named = {request for fault in self._session.judge.faults for request in fault.requests}
        return tuple(n for n in sorted(named) if (e := history.experiment_of(n)) and e.id == number)

    def _causes_of(self, request: int) -> Iterator[Row]:
        """Its row, with what chance added to it. Then the same after what went before it."""
        earlier = [row for first, row in self._recent if first <= request] or [self._recent[0][1]]
        row, known_conditions = earlier[-1], self.known_conditions
        offset = (self._session.run.observations[request].response.prompt_tokens or 2) % PAGE
        by_chance = [
            name
            for name in ("fills-a-page", "past-a-page")[offset : offset + 1]
            if name in known_conditions
        ]
        yield (row := row.but(known_conditions, (*by_chance, *row.conditions)))
        for previous in earlier[-2 : -_ROWS_THAT_LINGER - 2 : -1]:
            if before := [n for n in previous.conditions if known_conditions[n].factor == "before"]:
                yield row.but(known_conditions, (*row.conditions, *before), previous.others)
        for previous in earlier[-2:-1]:
            others = known_conditions.of_the_request(previous.conditions)
            yield row.but(known_conditions, (*row.conditions, "after-another"), others)

    def _found(self, row: Row | None) -> None:
        if row:
            self.found.append(row)
            self.space.ban(row.conditions)

    @property
    def is_over(self) -> bool:
        """With --keep-going, it goes on around each fault, unless a plain request meets it."""
        most = _MOST_FINDINGS if self._session.options.keep_going else 1
        return len(self.found) >= most or not all(row.conditions for row in self.found)

    def report(self) -> None:
        session, space = self._session, self.space
        self._reported_at = session.elapsed
        unmet = [n for n in space.names if n not in space.seen]
        left_out = set(self._left_out) - {
            self.known_conditions[name].factor for name in space.names
        }
        unread = self._leads.as_the_controls
        shared = [name for name in space.names if all(name in each for each in unread)]
        session.record(
            Covered(
                experiment=self._experiment.id,
                seed=self._seed,
                rows=self._rows,
                pairs=space.share(2) or 0,
                triples=space.share(3),
                refused=tuple(self._refused),
                failing=tuple(self._failing),
                unmet=tuple(described([name]) for name in unmet),
                left_out=tuple(
                    sorted(left_out, key=lambda name: (name not in _HAVE_CRASHED, name))
                ),
                unread=len(unread),
                unread_with=described(shared) if shared and len(unread) > 2 else None,
                lone=self._leads.lone,
            )
        )


def _parts_answered(session: Session) -> set[str]:
    """Returns the kinds of part that earlier steps sent, and never in vain."""
    answered: set[str] = set()
    turned_down: set[str] = set()
    for seen in session.run.observations.values():
        if seen.answered:
            answered.update(seen.request.parts)
        elif not seen.request.hang_up:
            turned_down.update(seen.request.parts)
    return answered - turned_down - {"user"}


def _hangs(seen: Observation) -> bool:
    """Before its answer, or in the middle of it."""
    return seen.response.outcome == "hung" or seen.response.timed_out


def _is_turned_down(seen: Observation) -> bool:
    return bool(is_an_error(seen)) and seen.response.status is not None

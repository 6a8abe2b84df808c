"""Sends one call as often as it takes to get a response that says something of the engine.

Each attempt passes the guards, and is a request of its own that is charged to the budget. Another
follows if the API refused a parameter that has since been changed, if the call shut other tenants
out for the first time, if the server is still starting, or if it is busy.
"""

import asyncio
from itertools import count
from typing import TYPE_CHECKING, Any

from canary.client.rate_limits import retry_after, tokens_a_minute
from canary.client.reply import Reply
from canary.model.call import Call
from canary.model.events import LENGTH_TRIAL, AccountLimit, Role
from canary.model.observation import Observation

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

_LONGEST_PAUSE = 15  # seconds between tries of a server that is starting


class Attempts:
    """The attempts at one call."""

    def __init__(self, session: "Session", call: Call, role: Role, fields: dict[str, Any]) -> None:
        """`fields` are those of its `Request` that are known before it is sent."""
        self._session = session
        self._call = call
        self._role = role
        self._fields = fields
        # A streak of refusals lasts for as long as no other request gets through either.
        self._refusals = 0  # in the streak, counting the attempt that is under way
        self._streak_began = 0.0  # seconds into the run
        self._answers_before_streak: int | None = None

    async def run(self) -> Observation:
        """Makes the attempts, and returns the observation of the last."""
        try:
            return await self._until_final()
        finally:
            self._session.traffic.note_an_end()

    async def _until_final(self) -> Observation:
        """Repeats the call until its response is one to keep, and returns that observation.

        It repeats after a refused parameter has been changed, while the server starts or is busy,
        and once after the call has locked other tenants out. A bystander, which is the request that
        tests for such a lockout, is repeated only for a parameter.
        """
        bystanders = self._session.bystanders
        has_locked = False
        for attempt in count(1):
            seen, reply = await self._attempt()
            if seen.response.superseded:
                self._refusals = 0
                continue
            if self._role == "bystander":
                break
            if await bystanders.shut_others_out(seen, self._call, is_a_repeat=has_locked):
                if bystanders.found_a_lock:
                    break
                has_locked = True  # it is sent once more, to see whether that recurs
            elif self._is_starting(seen, reply):
                await asyncio.sleep(retry_after(reply) or min(attempt / 2, _LONGEST_PAUSE))
            elif seen.response.outcome == "busy":
                await self._wait_for_a_turn(seen, reply)
            else:
                break
            self._mark_as_a_retry(seen)
        return seen

    async def _attempt(self) -> tuple[Observation, Reply]:
        """Sends the call once, as soon as the guards, the rate limit and the budget let it go."""
        session, call, role = self._session, self._call, self._role
        async with (
            session.bystanders.admit(call, role),
            session.guard.admit(call.tokens, is_length_trial=role == LENGTH_TRIAL) as on_text,
        ):
            paced = await session.pace.admit(call.tokens + self._fields["max_tokens"])
            await self._wait_for_budget()
            self._count_in_the_streak()
            seen, reply = await session.exchanges.make(call, self._fields, on_text, self._refusals)
            paced.tokens = seen.cost
            session.reactions.observe(seen, reply)
        return seen, reply

    async def _wait_for_budget(self) -> None:
        """Waits until the call fits the budget, or no request is left in flight.

        Requests in flight count at their worst, and most cost far less.
        """
        traffic, budget = self._session.traffic, self._session.budget
        output_limit = self._fields["max_tokens"]
        while traffic.in_flight and not budget.has_room(self._call, self._role, output_limit):
            await traffic.let_one_end()

    def _count_in_the_streak(self) -> None:
        """Counts this attempt among those in a row during which no request was answered.

        If any request was answered since the last attempt, the count and its clock start again.
        """
        answers = self._session.traffic.answers
        if answers != self._answers_before_streak:
            self._answers_before_streak = answers
            self._streak_began = self._session.elapsed
            self._refusals = 0
        self._refusals += 1

    def _is_starting(self, seen: Observation, reply: Reply) -> bool:
        """Returns whether the server has yet to answer anything, and --wait has time for a retry.

        A gateway may list its models long before the engine behind it is up.
        """
        is_down = seen.response.outcome in ("failed", "busy")
        if not is_down or self._session.traffic.answers:
            return False
        return self._session.deadlines.wait_left > (retry_after(reply) or 0)

    async def _wait_for_a_turn(self, refused: Observation, reply: Reply) -> None:
        """Waits until a request that was turned away may be sent again.

        A first refusal that names no wait may be due only to our own concurrent requests. Then it
        just waits for one of those to end, since a pause would thin them out.
        """
        session, pace = self._session, self._session.pace
        waited = session.elapsed - self._streak_began
        pace.limit.tpm = pace.limit.tpm or tokens_a_minute(reply)
        stated_wait = retry_after(reply)
        may_be_our_crowd = (
            refused.request.beside > 0
            and stated_wait is None
            and refused.response.limit in (None, AccountLimit.REQUESTS)
        )
        if not may_be_our_crowd or self._refusals > 1:
            await pace.wait_out(refused, stated_wait, self._refusals, waited)
        await session.traffic.let_one_end()

    def _mark_as_a_retry(self, refused: Observation) -> None:
        """Marks the next request as a retry, and as a repeat if the engine may have cached it.

        Only a limit per minute is known to stop a request before it is prefilled.
        """
        limit = refused.response.limit
        was_unseen = limit is not None and limit.is_for_a_minute
        self._fields |= {"repeat": self._fields["repeat"] or not was_unseen, "retry": True}

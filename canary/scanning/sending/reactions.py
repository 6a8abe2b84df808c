"""Tells each part of a session about a response, and stops the run where one calls for that."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from canary.client.outcomes import limits_named
from canary.client.reply import Reply
from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.events import AccountLimit
from canary.model.observation import Observation
from canary.scanning.sending.guards import StaleReadGuard

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session


class Proof(Exception):
    """The fault has shown, and every further trial would read more of other people's pages."""


class Reactions:
    """What a session does after each response has been recorded."""

    def __init__(
        self, session: "Session", on_answer: Callable[["Session", Observation], None]
    ) -> None:
        self._session = session
        self._on_answer = on_answer
        self._stale_reads = StaleReadGuard(session.run)

    def observe(self, seen: Observation, reply: Reply) -> None:
        """Learns from a response. Raises Proof after a leak, and Halt if the run cannot go on."""
        session = self._session
        self._account_for(seen)
        self._on_answer(session, seen)
        is_new_proof = session.proven and seen.id in session.leaks.receivers
        if is_new_proof and not session.goes_past_proof and not session.may_go_on:
            raise Proof
        if _denies_the_key(seen):
            raise Halt(*reason_for(seen))
        self._record_stated_limits(seen, reply)
        session.guard.observe(seen)
        if (is_new_proof or seen.missed) and not session.options.keep_going:
            self._stale_reads.observe(seen, lambda: session.judge)

    def _account_for(self, seen: Observation) -> None:
        """Updates the count of answers, the rate limit that was last met, and the budget."""
        session = self._session
        if seen.answered:
            session.traffic.answers += 1
        session.wire.parameters.has_answered = session.traffic.answers > 0
        session.pace.held_by = seen.response.limit
        session.budget.observe(seen)

    def _record_stated_limits(self, seen: Observation, reply: Reply) -> None:
        """Records each limit that a refusal for length names, unless one of that size is known."""
        if seen.reading != "refused" or not seen.request.is_plain:
            return
        session = self._session
        for hint in limits_named(reply):
            if all(known.tokens != hint.tokens for known in session.history.hints):
                session.record(hint)


def _denies_the_key(seen: Observation) -> bool:
    """Returns whether the key itself was turned down, and not just an unusual request."""
    response = seen.response
    concerns_the_key = seen.request.is_plain or response.limit == AccountLimit.CREDIT
    return response.outcome == "denied" and concerns_the_key and not response.superseded

"""Follows each new kind of refusal with another tenant's plain request, to see what it has left.

A gateway may rest a provider after an error, and may tell every caller why, in the words of the
prompt that caused it. So our own traffic is held back until that one request has its answer. If
others were shut out, the request is sent once more after they are let in again. If that recurs,
nothing like it is sent a third time.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from canary.checks.lab import Tenant
from canary.common.errors import Halt, Withheld
from canary.judge.monitors.lockouts import REFUSALS_IN_A_ROW, Lockouts, was_shut_out
from canary.judge.reasons import said
from canary.model.call import Call
from canary.model.canaries import draw
from canary.model.events import GENERATE, OF_PLAIN_PROMPTS, Role
from canary.model.observation import Observation

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

LONGEST_LOCK = 120  # seconds to wait for one to lift; 9router's lasts 30
_FIRST_PAUSE = 0.5  # seconds between two bystanders while a lock lasts; it doubles each time
_LONGEST_PAUSE = 8  # seconds
_REFUSALS = ("refused", "capped", "over-allowance", "busy", "rejected", "failed")
_ALWAYS_SHORT = 512  # tokens; the short checks stay under it, and no context is smaller


class Bystanders:
    """Sends a bystander after a refusal, and holds back requests that shut others out."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._lockouts = session.run.monitor(Lockouts)
        self._followed: set[tuple[object, ...]] = set()  # kinds of refusal
        self._barred: list[frozenset[str]] = []  # the features of requests that shut others out
        self._one_at_a_time = asyncio.Lock()
        self._may_send = asyncio.Event()  # no bystander is out
        self._may_send.set()
        self._has_drained = asyncio.Event()  # none of our other requests is under way
        self._has_drained.set()
        self._under_way = 0

    @property
    def found_a_lock(self) -> bool:
        """Whether one and the same prompt has shut other tenants out twice."""
        return self._lockouts.has_recurred

    @asynccontextmanager
    async def admit(self, call: Call, role: Role) -> AsyncIterator[None]:
        """Holds a request back while a bystander, a plain request that tests for a lockout, is out.

        Raises Withheld if requests with its features, or of its length, have locked others out.
        """
        if role == "bystander":
            yield
            return
        while not self._may_send.is_set():
            await self._may_send.wait()
        is_too_long = call.tokens >= self._session.guard.barred_from
        if is_too_long or any(barred <= _features(call) for barred in self._barred):
            cause = "a request was not sent, since its like had shut other tenants out"
            raise Withheld(cause, "Mend the lockout, and scan again.")
        self._under_way += 1
        self._has_drained.clear()
        try:
            yield
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._has_drained.set()

    async def shut_others_out(self, seen: Observation, call: Call, *, is_a_repeat: bool) -> bool:
        """Returns whether this request shut other tenants out. By then they are let in again.

        After a new kind of refusal, it pauses our traffic and sends another tenant's plain requests
        to find out. `is_a_repeat` says that an earlier attempt at the same call shut them out.
        """
        if not self._is_to_be_followed(seen, call, is_a_repeat):
            return False
        async with self._one_at_a_time:
            self._may_send.clear()
            try:
                await self._has_drained.wait()
                return await self._look_for_a_lock(seen, call)
            finally:
                self._may_send.set()

    def _is_to_be_followed(self, seen: Observation, call: Call, is_a_repeat: bool) -> bool:
        """Returns whether to test if this refusal has locked other tenants out.

        Each kind of refusal is tested once, by its status, limit, rough length and features, and is
        noted here. It is tested again if the call locked others out before (`is_a_repeat`) or,
        unless it is a rate limit, once any lockout is confirmed.
        """
        if not self._is_a_refusal_in_a_test(seen, call):
            return False
        response = seen.response
        size_class = max(call.tokens, _ALWAYS_SHORT).bit_length()
        features = None if response.limit else _features(call)  # a rate limit is blind to them
        kind = (response.status, response.limit, size_class, features)
        is_new = kind not in self._followed
        self._followed.add(kind)
        return is_new or is_a_repeat or (self.found_a_lock and not response.limit)

    def _is_a_refusal_in_a_test(self, seen: Observation, call: Call) -> bool:
        """Returns whether the server turned down a request for text, once calibration was done."""
        request, response = seen.request, seen.response
        if request.role in ("calibration", "bystander") or not self._session.history.calibration:
            return False
        if call.route or request.op != GENERATE:
            return False
        return response.outcome in _REFUSALS and bool(response.status) and not response.superseded

    async def _look_for_a_lock(self, refused: Observation, call: Call) -> bool:
        """Sends another tenant's plain requests, and returns whether all were refused too.

        If so, it waits for that to end, and bars such calls if it has happened before. A short
        plain call is like those requests themselves, so it is never taken for the cause.
        """
        is_like_any_other = not _features(call) and self._session.run.is_short(call.tokens)
        for _ in range(REFUSALS_IN_A_ROW):
            if not was_shut_out(await self._send_a_bystander(refused)) or is_like_any_other:
                return False
        if self.found_a_lock:
            self._bar(call)
        await self._wait_until_let_in(refused)
        return True

    async def _wait_until_let_in(self, refused: Observation) -> None:
        """Sends another tenant's plain request, with growing pauses, until one is answered.

        Raises Halt if none is within `LONGEST_LOCK` seconds.
        """
        session = self._session
        pause = _FIRST_PAUSE
        deadline = session.elapsed + LONGEST_LOCK
        while session.elapsed < deadline:
            await session.pause(pause)
            if (last := await self._send_a_bystander(refused)).answered:
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise Halt(
            f"since a request of {refused.request.tokens:,} tokens was refused, plain ones have "
            f"been refused too, for {LONGEST_LOCK} s ({said(last.response)})",
            "Read the logs of the engine and its gateway: that request may have stopped one.",
        )

    def _bar(self, call: Call) -> None:
        """Keeps calls like this one, which locked other tenants out, from being sent again.

        If it has special features and a harmless length, calls with those features are barred.
        Otherwise all that are as long, or longer than is known to be harmless, are.
        """
        guard = self._session.guard
        longest_harmless = max(self._session.run.edge, _ALWAYS_SHORT)
        features = _features(call)
        if features and call.tokens <= longest_harmless:
            self._barred.append(features)
        else:  # a search would only find shorter prompts that do the same
            guard.barred_from = min(guard.barred_from, call.tokens, longest_harmless + 1)

    async def _send_a_bystander(self, refused: Observation) -> Observation:
        """Sends a short plain prompt, under the next key after the one that was refused."""
        session = self._session
        tenant = Tenant("bystander", (refused.request.account + 1) % session.accounts)
        call = await session.prompts.prompt(session.prompts.short, canary=draw())
        return await session.send(
            call.but(conditions=("after-an-error",)),
            tenant,
            role="bystander",
            after=refused,
            experiment=OF_PLAIN_PROMPTS,
        )


def _features(call: Call) -> frozenset[str]:
    """Returns all that sets a call apart from a plain message, but for its length."""
    fields = (f"{name}={value}" for name, value in call.fields.items())
    variant = [] if call.variant is None else [f"variant {call.variant}"]
    return frozenset({*call.kinds, *fields, *call.headers, *call.conditions, *variant} - {"user"})

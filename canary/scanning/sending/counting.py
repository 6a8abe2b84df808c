"""Has the engine count a text, and insists on an answer to a short prompt."""

from typing import TYPE_CHECKING

from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part
from canary.model.observation import Observation

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

_TRIES, _TRIES_IF_FILTERED = 3, 8


def measuring(text: str, canaries: tuple[str, ...] = ()) -> Call:
    """Returns a call that is sent only for its count.

    It is sampled, since some gateways answer a greedy repeat from a cache, with another count.
    """
    call = Call((Part.of("user", text),), canaries, len(text.split()))
    return call.but(expects="nothing", max_tokens=1, sampled=True)


class Counter:
    """Some engines report usage only when they do not stream."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._streams = True

    async def count(self, text: str, canaries: tuple[str, ...] = ()) -> int | None:
        session, call = self._session, measuring(text, canaries)
        if self._streams:
            seen = await retry_until_answered(session, call, "measure")
            if not seen.answered:
                raise Halt(*reason_for(seen))
            if seen.response.prompt_tokens or not session.streams:
                return self._own_count(seen)
            self._streams = False
        seen = await session.send(call.but(stream=False), role="calibration", purpose="measure")
        return None if seen.response.stand_in else self._own_count(seen)

    def _own_count(self, seen: Observation) -> int | None:
        return None if is_of_another_prompt(self._session, seen) else seen.response.prompt_tokens


async def retry_until_answered(session: "Session", call: Call, purpose: str) -> Observation:
    """Gives an answer, or a rejection, since a filter may let another wording through."""
    for attempt in range(1, _TRIES_IF_FILTERED + 1):
        seen = await session.send(call.but(repeat=attempt > 1), role="calibration", purpose=purpose)
        response = seen.response
        is_counted = call.expects == "nothing" and response.prompt_tokens
        if (response.filtered and not is_counted) or seen.reading == "stand-in":
            continue
        may_pass = seen.hung_or_failed and not response.timed_out
        if not may_pass or attempt >= (2 if response.defect else _TRIES):
            break
    if seen.reading == "stand-in" or response.outcome not in ("answered", "rejected"):
        raise Halt(*reason_for(seen))
    return seen


def is_of_another_prompt(session: "Session", seen: Observation) -> bool:
    """A semantic cache gave it, and its count is that of an earlier prompt of another length."""
    response, everything = seen.response, session.run.observations
    source = everything.get(response.same_id_as or 0)
    candidates = everything.values() if response.cache_hit else [source] if source else []
    if not any(
        other.request.tokens != seen.request.tokens
        and other.response.prompt_tokens == response.prompt_tokens
        for other in candidates
    ):
        return False
    with_own_id = sum(
        each.answered and not each.response.same_id_as for each in everything.values()
    )
    return response.cache_hit or with_own_id > 1

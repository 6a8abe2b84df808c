"""Has the engine count a text, and retries a short prompt until it is answered."""

from typing import TYPE_CHECKING

from canary.common.errors import Halt
from canary.judge.reasons import reason_for
from canary.model.call import Call, Part
from canary.model.observation import Observation

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

# How often one prompt is sent, at most.
_TRIES = 3  # where it hangs or fails
_TRIES_IF_MALFORMED = 2  # where the reply has a defect
_TRIES_IF_FILTERED = 8  # where a filter or a stand-in takes it


def measuring(text: str, canaries: tuple[str, ...] = ()) -> Call:
    """Returns a call that is sent only for its count.

    It is sampled, since some gateways answer a greedy repeat from a cache, with another count.
    """
    call = Call((Part.of("user", text),), canaries, len(text.split()))
    return call.but(expects="nothing", max_tokens=1, sampled=True)


class Counter:
    """Asks the engine how many tokens a text has.

    It stops streaming if it has to, since some engines report usage only then.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._streams = True

    async def count(self, text: str, canaries: tuple[str, ...] = ()) -> int | None:
        """Returns the engine's count of a prompt with this text, or None if it gives none.

        If a streamed answer has no count, it asks unstreamed from then on. `canaries` are any that
        the text holds. A count from a cache or a fallback model is not used.
        """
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
        """Returns the response's count, unless a cache gave that of another prompt."""
        return None if is_of_another_prompt(self._session, seen) else seen.response.prompt_tokens


async def retry_until_answered(session: "Session", call: Call, purpose: str) -> Observation:
    """Sends a call of calibration until it is answered or rejected. Otherwise raises Halt.

    A rejection is returned, since a filter may let another wording through. An answer from a
    fallback model counts as none.
    """
    for attempt in range(1, _TRIES_IF_FILTERED + 1):
        seen = await session.send(call.but(repeat=attempt > 1), role="calibration", purpose=purpose)
        if attempt >= _tries_for(call, seen):
            break
    if seen.reading == "stand-in" or seen.response.outcome not in ("answered", "rejected"):
        raise Halt(*reason_for(seen))
    return seen


def _tries_for(call: Call, seen: Observation) -> int:
    """Returns how many tries in all a call is worth, after such a response.

    Most go to one that a filter stopped or a fallback model answered, and a few to a hang or an
    error. A filter does not matter if only the count of tokens was wanted, and that came.
    """
    response = seen.response
    has_served = call.expects == "nothing" and response.prompt_tokens  # only its count was wanted
    if (response.filtered and not has_served) or seen.reading == "stand-in":
        return _TRIES_IF_FILTERED
    if seen.hung_or_failed and not response.timed_out:
        return _TRIES_IF_MALFORMED if response.defect else _TRIES
    return 1


def is_of_another_prompt(session: "Session", seen: Observation) -> bool:
    """Returns whether a cache gave this response, with the count of a prompt of another length.

    A cache shows in being reported as a hit, or in repeating an earlier response's id.
    """
    response, everything = seen.response, session.run.observations

    def has_its_count(other: Observation) -> bool:
        is_of_another_length = other.request.tokens != seen.request.tokens
        return is_of_another_length and other.response.prompt_tokens == response.prompt_tokens

    if response.cache_hit:
        return any(map(has_its_count, everything.values()))
    source = everything.get(response.same_id_as or 0)
    if not source or not has_its_count(source):
        return False
    # A repeated id shows a cache only if the engine does not give all its responses the same one.
    with_own_id = sum(
        each.answered and not each.response.same_id_as for each in everything.values()
    )
    return with_own_id > 1

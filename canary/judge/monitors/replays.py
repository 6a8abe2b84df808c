from collections.abc import Iterator

from canary.common.text import counted
from canary.judge.logic import Monitor
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation

_REPEATS = 2


def was_replayed(seen: Observation) -> bool | None:
    first, request = seen.follows, seen.request
    if not first or not seen.answered:
        return None
    if request.canaries == first.request.canaries:
        is_its_own = (request.account, request.variant) == (
            first.request.account,
            first.request.variant,
        )
    else:
        is_its_own = seen.reading == "read"
    if is_its_own or seen.response.same_text is False:
        return False
    return _is_marked(seen) or seen.response.same_id_as == first.id


def _is_marked(seen: Observation) -> bool:
    was_marked = seen.follows is not None and seen.follows.response.cache_hit
    return seen.response.cache_hit and not was_marked and not seen.request.retry


REPLAYED_RESPONSE = Code(
    "replayed-response",
    title="One caller is given another's cached response",
    means="A response was first given to another key, or to a different request. Its id or "
    "a cache header shows that twice, or sampled text comes back the same too often.",
    cause="A response cache leaves the caller, or a part of the request, out of its key.",
    fix="Put the caller and the whole request into the cache's key.",
    cwe=524,
    next_step="Turn the gateway's response cache off, or put the caller and the whole request "
    "into its key. Until then, one caller can learn what another asked, and read the answer.",
    impact="One caller gets the response that was written for another, and so learns what was "
    "asked.",
    expected="Each caller gets a response of its own.",
    in_a_script=was_replayed,
)


class Replays(Monitor):
    """A response whose id or header shows that it was first given to another request."""

    codes = (REPLAYED_RESPONSE,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._candidates: list[Observation] = []
        self._ids_repeat = False  # some servers make them from the clock, or from a small number

    def observe(self, seen: Observation) -> None:
        is_fresh = seen.reading == "read" and not seen.request.repeat
        self._ids_repeat |= is_fresh and bool(seen.response.same_id_as)
        if was_replayed(seen):
            self._candidates.append(seen)

    @property
    def _replayed(self) -> list[Observation]:
        return [seen for seen in self._candidates if _is_marked(seen) or not self._ids_repeat]

    def anomalies(self) -> dict[int, str]:
        what = "came from a cache that another request had filled"
        return {seen.id: what for seen in self._replayed}

    def alarms(self) -> Iterator[Finding]:
        if len(replayed := self._replayed) < _REPEATS:
            return
        seen, first = replayed[0], replayed[0].follows
        assert first
        what = "the same" if seen.request.canaries == first.request.canaries else "a different"
        whose = " under another key" if seen.request.account != first.request.account else ""
        has_its_id = seen.response.same_id_as == first.id
        how = "the id was the same" if has_its_id else "a header marked a cache hit"
        responses = counted(len(replayed), "response")
        yield REPLAYED_RESPONSE.finding(
            f"{responses} had first been given to {what} request{whose}: {how}.", replayed
        )

"""Finds responses that a cache gave to one request, although they were written for another."""

from collections.abc import Iterator

from canary.common.text import counted
from canary.judge.logic import Monitor
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation

_REPEATS = 2  # replayed responses for a finding; one alone is an anomaly


def was_replayed(seen: Observation) -> bool | None:
    """Returns whether a request got the stored response of the earlier one that it follows.

    A cache header or the same response id shows that. It is False for an exact repeat under the
    same API key, which may rightly do so, and for an answer that is plainly its own. None stands
    for nothing to compare.
    """
    first = seen.follows
    request = seen.request
    if not first or not seen.answered:
        return None
    if request.canaries == first.request.canaries:
        is_same_account = request.account == first.request.account
        is_its_own = is_same_account and request.variant == first.request.variant
    else:
        is_its_own = seen.reading == "read"
    if is_its_own or seen.response.same_text is False:
        return False
    return _is_marked(seen) or seen.response.same_id_as == first.id


def _is_marked(seen: Observation) -> bool:
    """Returns whether a header marks a cache hit, which the request's own retry cannot explain.

    The mark counts only if the request that it follows did not have it too.
    """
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
        """Notes a response that may be a replay, and whether fresh responses share ids too."""
        is_fresh = seen.reading == "read" and not seen.request.repeat
        self._ids_repeat |= is_fresh and bool(seen.response.same_id_as)
        if was_replayed(seen):
            self._candidates.append(seen)

    @property
    def _replayed(self) -> list[Observation]:
        """The replayed responses. Where ids repeat by themselves, only a header shows one."""
        return [seen for seen in self._candidates if _is_marked(seen) or not self._ids_repeat]

    def anomalies(self) -> dict[int, str]:
        what = "came from a cache that another request had filled"
        return {seen.id: what for seen in self._replayed}

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding once enough responses were replayed, in the words of the first."""
        if len(replayed := self._replayed) < _REPEATS:
            return
        seen = replayed[0]
        first = seen.follows
        assert first
        what = "the same" if seen.request.canaries == first.request.canaries else "a different"
        whose = " under another key" if seen.request.account != first.request.account else ""
        has_its_id = seen.response.same_id_as == first.id
        how = "the id was the same" if has_its_id else "a header marked a cache hit"
        responses = counted(len(replayed), "response")
        yield REPLAYED_RESPONSE.finding(
            f"{responses} had first been given to {what} request{whose}: {how}.", replayed
        )

"""What a run spent: time, requests, tokens and dollars."""

from canary.config.prices import Prices
from canary.model.history import History
from canary.model.observation import Observation

# The outcomes of a request that reached the service, and was not run.
_DECLINED = ("refused", "rejected", "capped", "over-allowance", "denied", "busy")


def _counts_as_sent(seen: Observation) -> bool:
    """Returns whether a prompt reached the service, and may be billed."""
    return seen.response.outcome != "unreachable" and not seen.is_free


def _was_refused(seen: Observation) -> bool:
    """Returns whether a prompt counts as sent, although the engine declined to run it."""
    return seen.response.outcome in _DECLINED and not seen.is_free


class Spending:
    """The totals of a run's own requests. An earlier run paid for those that it resumed from."""

    def __init__(self, history: History) -> None:
        self._history = history
        observations = history.observations
        self._ended = [seen for n, seen in observations.items() if not history.is_carried(n)]
        self._unended = [each for each in history.requests.values() if each.id not in observations]
        self._sent = list(filter(_counts_as_sent, self._ended))

    @property
    def seconds(self) -> float:
        """How long the run took: to its end, or else to its last response."""
        if end := self._history.end:
            return end.at
        return max((seen.response.at for seen in self._ended), default=0)

    @property
    def requests(self) -> int:
        return len(self._ended) + len(self._unended)

    @property
    def tokens_sent(self) -> int:
        """The tokens of all prompts that may be billed, with those that never got a response."""
        ended = sum(seen.tokens for seen in self._sent)
        return ended + sum(request.tokens for request in self._unended)

    @property
    def tokens_generated(self) -> int:
        return sum(seen.response.answer_tokens for seen in self._ended)

    @property
    def tokens_refused(self) -> int:
        """Those of the tokens sent that the engine declined to run."""
        return sum(seen.tokens for seen in self._ended if _was_refused(seen))

    def dollars(self) -> tuple[float | None, float | None]:
        """Returns what was served at the prices given, and the most that all may be billed."""
        if not (prices := Prices.of(self._history.start.options)):
            return None, None
        # Each request is priced by its tokens in and out.
        served = [(s.tokens, s.response.answer_tokens) for s in self._sent if not _was_refused(s)]
        served += [(request.tokens, 0) for request in self._unended]
        refused = [(seen.tokens, 0) for seen in self._sent if _was_refused(seen)]
        return (
            round(sum(prices.as_given(*each) for each in served), 4),
            round(sum(prices.at_most(*each) for each in served + refused), 4),
        )

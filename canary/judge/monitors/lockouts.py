"""Finds a request that, once refused, makes the service refuse other tenants too."""

from collections import Counter
from collections.abc import Iterator

from canary.judge.logic import Monitor
from canary.judge.reasons import said
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation, lengths_of

REFUSALS_IN_A_ROW = 4  # an engine that turns half of all requests away does that 1 time in 16

LOCKOUT = Code(
    "lockout",
    title="One request shuts other tenants out",
    means="Twice, after the same request was refused, four plain requests in a row from another "
    "tenant were refused too, and not by a rate limit.",
    cause="A gateway takes a caller's own error for an outage of the provider, and rests it.",
    fix="Rest a provider only for its own failures, and never for a request that it refuses.",
    cwe=400,
    next_step="Refuse such requests in front of the gateway, or turn its cooldown off for client "
    "errors. Until then, any caller can take the model away from all others.",
    impact="One caller can stop the service for all others, with a single request.",
    expected="A request that is refused has no effect on anyone else's.",
    severity="weakness",
)


def was_shut_out(bystander: Observation) -> bool:
    """Returns whether the service itself turned this request away, and not for a rate limit."""
    response = bystander.response
    is_refused = not bystander.answered and (response.status or 0) > 0 and not response.timed_out
    return is_refused and not response.limit and not response.filtered


class Lockouts(Monitor):
    """A refused request after which other tenants are refused too."""

    codes = (LOCKOUT,)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._shut_out: Counter[int] = Counter()  # bystanders in a row, by the request before them
        self.culprits: list[Observation] = []  # the refused requests that a lockout followed
        self.has_recurred = False  # one of them was sent again, with the same effect

    def observe(self, seen: Observation) -> None:
        """Counts another tenant's request that was turned away just after a refused one.

        At four of those, the refused request is blamed. It has recurred if one with the same
        canaries was blamed before.
        """
        if seen.request.role != "bystander" or not seen.after or not was_shut_out(seen):
            return
        self._shut_out[seen.after.id] += 1
        if self._shut_out[seen.after.id] == REFUSALS_IN_A_ROW:
            canaries = seen.after.request.canaries
            self.has_recurred |= any(each.request.canaries == canaries for each in self.culprits)
            self.culprits.append(seen.after)

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding once the same request has shut others out twice."""
        if not self.has_recurred:
            return
        times = Counter(each.request.canaries for each in self.culprits)
        twice = [each for each in self.culprits if times[each.request.canaries] > 1]
        yield LOCKOUT.finding(
            f"Twice, a request of {lengths_of(twice)} was refused ({said(twice[0].response)}), "
            "and then another tenant's plain requests were refused too. It was not sent again.",
            twice,
        )

"""Two words of a neighbour's canary prove nothing in one answer, but they add up over many."""

import math

from canary.history.evidence import Exchange
from canary.judging.finding import Finding
from canary.prompts import canaries
from canary.text import counted

_SURE = 1e-6  # stricter than for an experiment, since it is tested after every answer


class Borrowing:
    def __init__(self) -> None:
        self._receivers: dict[int, int] = {}  # for each lender, the first to hold its words
        self._accidents = 0.0
        self._chance = 1.0

    def add(self, exchange: Exchange) -> None:
        """Canaries are independent, so n accidents have a chance under expected ** n / n!."""
        response = exchange.response
        self._accidents += canaries.chance_of_a_pair(response.pairs_tried, exchange.issued)
        for lender in response.borrowed_from:
            self._receivers.setdefault(lender, response.id)
        if response.borrowed_from and self._accidents:
            # One pair can be in two canaries, so each answer counts once.
            count = len(set(self._receivers.values()))
            logarithm = count * math.log(self._accidents) - math.lgamma(count + 1)
            self._chance = min(self._chance, math.exp(min(0, logarithm)))

    @property
    def finding(self) -> Finding | None:
        if self._chance > _SURE:
            return None
        requests = tuple(dict.fromkeys(self._receivers.values()))
        return Finding(
            code="foreign-fragment",
            message=f"{counted(len(requests), 'response')} held two or three words in a row of "
            f"another request's canary. The chance of an accident is {self._chance:.0e}.",
            next_step="Treat it as a likely leak: a few tokens at a time pass between requests.",
            requests=requests,
        )

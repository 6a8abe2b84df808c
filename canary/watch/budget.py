"""One daily budget. The models of a target with a pattern share it, and so take turns."""

import asyncio
from typing import Protocol

from canary.watch.config import Target
from canary.watch.plan import MARGIN
from canary.watch.state import DAY, State, is_recent


class Holder(Protocol):
    """A watcher, as far as the budget needs to know it."""

    state: State


class DailyBudget:
    """The tokens that one target of the config may spend in a day, and who has spent them."""

    def __init__(self, target: Target, former: list[State]) -> None:
        """`former` holds the states that this target had under other names."""
        self._tokens = target.daily_budget
        self._former = former
        self.holders: list[Holder] = []  # all whose spending counts
        self.sharers: list[Holder] = []  # the models that are scanned now
        self.turn = asyncio.Lock()  # held during a pass

    @property
    def spent_today(self) -> int:
        """The tokens spent or reserved today, under present and former names.

        Nobody will finish a run that was left under a former name, so what it reserved counts for a
        day.
        """
        former = (
            each.spent_today if is_recent(each.last_started, DAY) else each.spending.tokens_today
            for each in self._former
        )
        return sum(former) + sum(holder.state.spent_today for holder in self.holders)

    @property
    def left(self) -> int:
        """The tokens that may still be spent today."""
        return self._tokens - self.spent_today

    def share_of(self, state: State) -> int:
        """Returns the tokens of the daily budget that go to the model with this state.

        It gets the cost of sending its long prompts once, and an equal part of the rest. If the
        budget cannot pay that for every model, it is split in proportion to those costs.
        """
        if len(self.sharers) <= 1:
            return self._tokens
        rounds = sum(_cost_of_a_round(sharer.state) for sharer in self.sharers)
        if rounds > self._tokens:
            return self._tokens * _cost_of_a_round(state) // rounds
        return _cost_of_a_round(state) + (self._tokens - rounds) // len(self.sharers)


def _cost_of_a_round(state: State) -> int:
    """Returns the tokens to allow for one round of a model's long prompts."""
    return round(MARGIN * state.costs.of_a_round)

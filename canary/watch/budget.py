"""One daily budget. The models of a target with a pattern share it, and so take turns."""

import asyncio
from typing import Protocol

from canary.watch.config import Target
from canary.watch.plan import MARGIN
from canary.watch.state import DAY, State, is_recent


class Holder(Protocol):
    state: State


class DailyBudget:
    def __init__(self, target: Target, former: list[State]) -> None:
        """`former` holds the states that this target had under other names."""
        self._tokens, self._former = target.daily_budget, former
        self.holders: list[Holder] = []
        self.sharers: list[Holder] = []  # the models that are probed now
        self.turn = asyncio.Lock()

    @property
    def spent_today(self) -> int:
        """Nobody will settle a run that was left under a former name, so it counts for a day."""
        former = (
            each.spent_today if is_recent(each.last_started, DAY) else each.spending.tokens_today
            for each in self._former
        )
        return sum(former) + sum(holder.state.spent_today for holder in self.holders)

    @property
    def left(self) -> int:
        return self._tokens - self.spent_today

    def share_of(self, state: State) -> int:
        """Returns a model's part: one round of its long prompts, and an equal part of the rest."""
        if len(self.sharers) <= 1:
            return self._tokens
        rounds = sum(_a_round(sharer.state) for sharer in self.sharers)
        if rounds > self._tokens:
            return self._tokens * _a_round(state) // rounds
        return _a_round(state) + (self._tokens - rounds) // len(self.sharers)


def _a_round(state: State) -> int:
    return round(MARGIN * state.costs.of_a_round)

"""One daily budget. The models of a target with a pattern share it, and so take turns."""

import asyncio
from typing import Protocol

from canary.watch.config import Target
from canary.watch.pacing import MARGIN
from canary.watch.state import DAY, State, is_recent


class Holder(Protocol):
    state: State


class Purse:
    def __init__(self, target: Target, former: list[State]) -> None:
        """`former` holds the states that this target had under other names."""
        self._budget, self._former = target.daily_budget, former
        self.holders: list[Holder] = []
        self.sharers = 1  # how many of them are probed
        self.turn = asyncio.Lock()

    @property
    def spent_today(self) -> int:
        """Nobody will settle a run that was left under a former name, so it counts for a day."""
        former = (
            each.spent_today if is_recent(each.last_started, DAY) else each.ledger.tokens_today
            for each in self._former
        )
        return sum(former) + sum(holder.state.spent_today for holder in self.holders)

    @property
    def left(self) -> int:
        return self._budget - self.spent_today

    def share_of(self, state: State) -> int:
        """Each model gets a round of long prompts, and an equal part of the rest."""
        if self.sharers == 1:
            return self._budget
        rounds = sum(_a_round(holder.state) for holder in self.holders)
        return _a_round(state) + max(0, self._budget - rounds) // self.sharers


def _a_round(state: State) -> int:
    return round(MARGIN * (state.costs.long_prompts or 0))

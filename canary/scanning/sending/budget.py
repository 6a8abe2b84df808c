"""Lets a request go only if the most that it can cost fits the budget.

A request is charged its worst case when it is sent, and its real cost once the engine has counted
it. The history does that for tokens, and this module for dollars.
"""

import math

from canary.common import caps
from canary.common.errors import Halt
from canary.config.options import Options
from canary.judge.index import Index
from canary.model.call import Call
from canary.model.events import MANAGE, Role
from canary.model.observation import Observation
from canary.scanning.sending.company import Company

_TEMPLATE_ALLOWANCE = 128  # tokens that a chat template is taken to add at most
_PART_ALLOWANCE = _TEMPLATE_ALLOWANCE // 2  # the same, for each part of a call
# Tokens for a part of a dearer kind, until the engine has counted one.
_ALLOWANCES = {"image": 2000, "tool": 800, "schema": 800}
_ESTIMATE_ALLOWANCE = 1.3  # times its length, for a prompt whose length is only estimated


def most_tokens(index: Index, tokens: int) -> int:
    """Returns the most that the engine may count for a prompt of this length."""
    calibration = index.history.calibration
    jitter = 2 * calibration.jitter if calibration else 0
    counted = tokens * _ESTIMATE_ALLOWANCE if index.inexact else tokens
    return round(counted) + jitter


class Budget:
    """One scan's caps on tokens and on dollars, and its share of those that all scans have."""

    def __init__(self, index: Index, options: Options, company: Company) -> None:
        self._prices = options.prices if options.max_cost else None
        self._max_cost = options.max_cost or math.inf
        self._tokens = company.tokens
        self._money = company.dollars
        self._dollars_held: dict[int, float] = {}  # for each request under way, its worst case
        self._index = index
        self._history = index.history
        # The most tokens that the template has added to a call, by the kinds of its parts.
        self._added: dict[tuple[str, ...], int] = {}

    @property
    def remaining(self) -> int:
        """The tokens that may still be spent. It is negative after an overrun."""
        return int(min(self._history.start.budget - self._history.spent, self._tokens.left))

    @property
    def _dollars_left(self) -> float:
        return min(self._max_cost - self._money.spent, self._money.left)

    def observe(self, seen: Observation) -> None:
        """Replaces a request's worst case with its real dollars, and learns what templates add."""
        request = seen.request
        counted = seen.response.prompt_tokens
        if counted or seen.is_free or seen.is_rejected:  # any other may have cost its worst case
            output = seen.response.answer_tokens
            self._money.spent -= self._dollars_held.get(seen.id, 0)
            self._money.spent += self._dollars(max(0, seen.cost - output), output)
        self._dollars_held.pop(seen.id, None)
        if counted and not seen.response.stand_in:
            added = max(self._added.get(request.parts, 0), counted - request.tokens)
            self._added[request.parts] = added

    def _allowance(self, kinds: tuple[str, ...]) -> int:
        """Returns the tokens that a chat template may add for a call with these kinds of part.

        One user message needs none, since calibration has measured it. For others it goes by what
        the engine has added to such a call before, or else by a generous guess.
        """
        if kinds == ("user",):
            return 0
        if kinds in self._added:
            return self._added[kinds] + _PART_ALLOWANCE
        return sum(_ALLOWANCES.get(kind, _PART_ALLOWANCE) for kind in kinds)

    def _dollars(self, prompt: int, output: int) -> float:
        """Returns the most that so many tokens can cost, or 0 without --max-cost."""
        return self._prices.at_most(prompt, output) if self._prices else 0

    def has_room(self, call: Call, role: Role, output_limit: int) -> bool:
        """Returns whether the call's worst case fits the tokens and the dollars that are left."""
        worst = self._worst_case(call, role, output_limit)
        return sum(worst) <= self.remaining and self._dollars(*worst) <= self._dollars_left

    def _worst_case(self, call: Call, role: Role, output_limit: int) -> tuple[int, int]:
        """Returns the most tokens that a call's prompt and its output can cost.

        A call that only manages a stored object is free. In calibration lengths are not yet known,
        so each character counts as a token. The output allows for thinking billed past its limit.
        """
        history = self._history
        if call.op == MANAGE:
            return 0, 0
        if role == "calibration":
            text = sum(len(part.text) for part in call.parts)  # no token is shorter than a byte
            added = history.start.surcharge if history.added is None else history.added
            most = text + added + _TEMPLATE_ALLOWANCE
        else:
            tokens = call.tokens + call.unsure_tokens
            most = most_tokens(self._index, tokens) + self._allowance(call.kinds)
        thinking_beyond = history.output_limits.surcharge.at_worst(call.tokens)
        return most, call.choices * (output_limit + thinking_beyond)

    def reserve(self, request: int, call: Call, role: Role, output_limit: int) -> int:
        """Returns the call's worst case in tokens, and holds its dollars. Halts past any cap."""
        worst = self._worst_case(call, role, output_limit)
        most = sum(worst)
        dollars = self._dollars(*worst)
        if call.tokens > caps.PROMPT_TOKENS:
            raise Halt(
                f"the next prompt would be over canary's limit of {caps.PROMPT_TOKENS:,} tokens",
                "Give the longest prompt that tenants may send as --context.",
            )
        if dollars > max(0, self._dollars_left):
            cause = f"--max-cost has no room for a prompt of {call.tokens:,} tokens"
            raise Halt(cause, "Raise --max-cost.", "budget")
        if most > max(0, self.remaining):
            raise Halt(self._shortfall(call), "Raise --budget, which is in tokens.", "budget")
        if len(self._history.requests) >= 2 * caps.REQUESTS and call.op != MANAGE:
            raise Halt("the run reached its limit of requests", "Split it into several runs.")
        self._money.spent += dollars
        self._dollars_held[request] = dollars
        return most

    def _shortfall(self, call: Call) -> str:
        """Returns the sentence that says why the budget cannot pay for this call."""
        history = self._history
        budget = f"the budget of {history.start.budget:,} tokens"
        if self._tokens.left < history.start.budget - history.spent:
            budget = f"the budget of {self._tokens.cap:,.0f} tokens, which all the models share,"
        if self.remaining < 0 and sum(s.answered for s in history.observations.values()) == 1:
            return f"the smallest request was billed {history.spent:,} tokens, more than {budget}"
        cause = f"{budget} has no room for a prompt of {call.tokens:,}"
        if history.surcharge > _TEMPLATE_ALLOWANCE:
            cause += f", since each request is billed {history.surcharge:,} tokens more"
        return cause

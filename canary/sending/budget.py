"""Lets a request go only if the most that it can cost fits the budget."""

from canary import caps
from canary.errors import Halt
from canary.judge.index import Index
from canary.model.call import Call
from canary.model.events import MANAGE, Role
from canary.model.observation import Observation

SHORT_REQUEST = 400  # a generous bound on a control or a word count, answer included

_TEMPLATE_ALLOWANCE = 128
_ALLOWANCES = {"image": 2000, "tool": 800, "schema": 800}  # until the engine has counted one
_ESTIMATE_ALLOWANCE = 1.3


def most_tokens(index: Index, tokens: int) -> int:
    """The most that the engine may count for a prompt of this length."""
    calibration = index.history.calibration
    jitter = 2 * calibration.jitter if calibration else 0
    return round(tokens * (_ESTIMATE_ALLOWANCE if index.inexact else 1)) + jitter


class Budget:
    def __init__(self, index: Index) -> None:
        self._index, self._history = index, index.history
        self._added: dict[tuple[str, ...], int] = {}  # by the template, to each shape of call

    @property
    def remaining(self) -> int:
        return self._history.start.budget - self._history.spent

    def observe(self, seen: Observation) -> None:
        request, counted = seen.request, seen.response.prompt_tokens
        if counted and not seen.response.stand_in:
            added = max(self._added.get(request.parts, 0), counted - request.tokens)
            self._added[request.parts] = added

    def _allowance(self, kinds: tuple[str, ...]) -> int:
        """What a template may add for the parts that calibration does not measure."""
        if kinds == ("user",):
            return 0
        if kinds in self._added:
            return self._added[kinds] + _TEMPLATE_ALLOWANCE // 2
        return sum(_ALLOWANCES.get(kind, _TEMPLATE_ALLOWANCE // 2) for kind in kinds)

    def worst_case(self, call: Call, role: Role, answer: int) -> int:
        """The most that a call can cost, with so many tokens of room for its answer."""
        history = self._history
        if call.op == MANAGE:
            return 0
        if role == "calibration":
            text = sum(len(part.text) for part in call.parts)  # no token is shorter than a byte
            added = history.start.surcharge if history.added is None else history.added
            most = text + added + _TEMPLATE_ALLOWANCE
        else:
            tokens = call.tokens + call.unsure_tokens
            most = most_tokens(self._index, tokens) + self._allowance(call.kinds)
        beyond = history.room.surcharge.at_worst(call.tokens)
        return most + call.choices * (answer + beyond)

    def reserve(self, call: Call, role: Role, answer: int) -> int:
        """Gives the call's worst case. Halts the run unless the budget has room for that."""
        history, most = self._history, self.worst_case(call, role, answer)
        if call.tokens > caps.PROMPT_TOKENS:
            raise Halt(
                f"the next prompt would be over canary's limit of {caps.PROMPT_TOKENS:,} tokens",
                "Give the longest prompt that tenants may send as --context.",
            )
        if most > max(0, self.remaining):
            raise Halt(self._shortfall(call), "Raise --budget, which is in tokens.", "budget")
        if len(history.requests) >= 2 * caps.REQUESTS:
            raise Halt("the run reached its limit of requests", "Split it into several runs.")
        return most

    def _shortfall(self, call: Call) -> str:
        history = self._history
        budget = f"the budget of {history.start.budget:,} tokens"
        if self.remaining < 0 and sum(s.answered for s in history.observations.values()) == 1:
            return f"the smallest request was billed {history.spent:,} tokens, more than {budget}"
        cause = f"{budget} has no room for a prompt of {call.tokens:,}"
        if history.surcharge > _TEMPLATE_ALLOWANCE:
            cause += f", since each request is billed {history.surcharge:,} tokens more"
        return cause

"""The short checks of the default probe, cut small so that passes can take them in turn."""

from dataclasses import dataclass
from functools import cache

from canary.checks.base import Check
from canary.checks.plain import Plain
from canary.checks.sized import Sized
from canary.config.options import DEFAULT_PROBE, Options
from canary.loops import wait_for
from canary.planning.probe import load_probe
from canary.sending.rehearsal import Rehearsal
from canary.sending.scale import Scale

LONGEST_WAIT = 5  # passes

_ANY_CONTEXT = 32_768
_FEWEST_TRIALS = 4


@dataclass(frozen=True)
class Turn:
    """One experiment of a check."""

    name: str
    check: Check
    tokens: int  # its usual cost on one replica

    def under(self, edge: int) -> Check:
        """For a pass that has sent no long prompt, from which to learn the edge."""
        return self.check.where(tokens=edge) if isinstance(self.check, Sized) else self.check


@cache
def _turns(accounts: int) -> list[Turn]:
    options = Options(key_env=tuple(map(str, range(accounts))))
    scale = Scale(options, [], _ANY_CONTEXT)
    steps = load_probe(DEFAULT_PROBE).steps
    checks = (step.one_case_at_a_time() for step in steps if isinstance(step, Check))
    short = (check for check in checks if check.takes_turns and check.is_short(scale))
    return [turn for check in short for turn in wait_for(_turns_of(check, scale))]


async def _turns_of(check: Check, scale: Scale) -> list[Turn]:
    """The number of tenants and the length are left for the engine to decide."""
    trials = max(_FEWEST_TRIALS, check.trial_count(scale) // 2)
    turns = []
    async for narrowed in check.experiments(Rehearsal(scale)):
        case = {k: v for k, v in narrowed.params.items() if k not in ("tenants", "tokens")}
        small = check.where(**case, requests=trials)
        if tokens := round(small.cost(scale).tokens):
            turns.append(Turn(f"{check.name}: {narrowed.label}", small, tokens))
    return turns


def in_line(accounts: int, last_made: dict[str, int], number: int) -> list[Turn]:
    """For the pass of this number. A check that has waited too long sends one turn ahead."""
    line = sorted(_turns(min(accounts, 2)), key=lambda turn: last_made.get(turn.name, -1))
    by_check: dict[str, list[Turn]] = {}
    for turn in line:
        by_check.setdefault(turn.check.name, []).append(turn)
    overdue = [
        turns[0]
        for turns in by_check.values()
        if number - last_made.get(turns[-1].name, -1) >= LONGEST_WAIT - 1
    ]
    return overdue + [turn for turn in line if turn not in overdue]


def plainest() -> Turn:
    return wait_for(_turns_of(Plain(requests=_FEWEST_TRIALS), Scale(Options(), [], _ANY_CONTEXT)))[
        0
    ]


def fitting(line: list[Turn], tokens: int) -> list[Turn]:
    """The first is taken whatever it costs, so that none waits for ever."""
    chosen: list[Turn] = []
    for turn in line:
        if not chosen or turn.tokens <= tokens:
            chosen.append(turn)
            tokens -= turn.tokens
    return chosen

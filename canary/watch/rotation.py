"""The short checks of the default probe, cut small so that passes can take them in turn."""

from dataclasses import dataclass
from functools import cache

from canary.checks.engine_size import EngineSize
from canary.checks.full_check import FullCheck
from canary.checks.plain import Plain
from canary.checks.sized import Sized
from canary.common.loops import wait_for
from canary.config.options import DEFAULT_PROBE, Options
from canary.scanning.dry_run import DryRun
from canary.scanning.planning.costs import cost_of
from canary.scanning.planning.probe import load_probe

_ANY_CONTEXT = 32_768  # tokens; the turns are costed once, for an engine of this size
_FEWEST_TRIALS = 4  # of one turn, which otherwise has half the trials that it has in a scan


@dataclass(frozen=True)
class Turn:
    """One experiment of a check."""

    name: str
    check: FullCheck
    tokens: int  # its usual cost on one replica

    def under(self, edge: int) -> FullCheck:
        """Returns the check, told its length, for a pass that has not learnt the edge."""
        return self.check.where(tokens=edge) if isinstance(self.check, Sized) else self.check


@cache
def _cycle(accounts: int) -> list[Turn]:
    """Returns the experiments of the default probe's short checks, in the order of their turns.

    `accounts` is the number of API keys, since some checks need two.
    """
    options = Options(key_env=tuple(map(str, range(accounts))))
    engine_size = EngineSize(options, [], _ANY_CONTEXT)
    steps = load_probe(DEFAULT_PROBE).steps
    checks = (step.one_case_at_a_time() for step in steps if isinstance(step, FullCheck))
    short = (
        check for check in checks if check.takes_turns and cost_of(check, engine_size).is_short
    )
    by_check = [wait_for(_turns_of(check, engine_size)) for check in short]
    # Each check's turns are spread evenly over the cycle, so that none waits long for its next.
    placed = [(at / len(own), turn) for own in by_check for at, turn in enumerate(own)]
    return [turn for _, turn in sorted(placed, key=lambda each: each[0])]


async def _turns_of(check: FullCheck, engine_size: EngineSize) -> list[Turn]:
    """Returns each experiment of a check as a small check of its own, which is called a turn.

    Each has half the usual trials, but at least `_FEWEST_TRIALS`. One that would send nothing is
    left out. The number of tenants and the length are left for the engine to decide.
    """
    trials = max(_FEWEST_TRIALS, check.trial_count(engine_size) // 2)
    turns = []
    async for narrowed in check.experiments(DryRun(engine_size)):
        case = {k: v for k, v in narrowed.params.items() if k not in ("tenants", "tokens")}
        small = check.where(**case, requests=trials)
        if tokens := cost_of(small, engine_size).tokens:
            turns.append(Turn(f"{check.name}: {narrowed.label}", small, tokens))
    return turns


def in_line(accounts: int, last_made: dict[str, int]) -> list[Turn]:
    """Returns the turns, with those that have waited longest first.

    `last_made` gives, by a turn's name, the number of the pass that last made it.
    """
    return sorted(_cycle(min(accounts, 2)), key=lambda turn: last_made.get(turn.name, -1))


def plainest() -> Turn:
    """Returns a few plain prompts, for a pass that has no allowance for more."""
    engine_size = EngineSize(Options(), [], _ANY_CONTEXT)
    [turn, *_] = wait_for(_turns_of(Plain(requests=_FEWEST_TRIALS), engine_size))
    return turn


def fitting(line: list[Turn], tokens: int) -> list[Turn]:
    """Returns those of the queued short checks, taken in order, that `tokens` can pay for.

    The first is taken whatever it costs, so that none waits for ever.
    """
    chosen: list[Turn] = []
    for turn in line:
        if not chosen or turn.tokens <= tokens:
            chosen.append(turn)
            tokens -= turn.tokens
    return chosen

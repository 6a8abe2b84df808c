"""What a run has positive evidence for, and what it left untested."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from canary import margins
from canary.checks.unclean_refusal import explaining_limit
from canary.errors import Halt
from canary.events import Goal, Record
from canary.evidence import Evidence, Exchange
from canary.obstacles import obstacle
from canary.text import counted

# The known ways in which tenants' data gets mixed, and the steps that test each.
FAMILIES = {
    "overflow": ("overflow", "lengths", "threshold"),
    "crowd": ("crowd",),
    "revisit": ("revisit",),
    "cancel": ("cancel",),
    "shared-prefix": ("shared-prefix",),
    "depth": ("depth",),
    "cache-sharing": ("cache-sharing",),
}

Status = Literal["sound", "faulty", "unclean", "excused", "untested"]


class Coverage(Record):
    family: str
    label: str
    tokens: int | None
    status: Status
    outcomes: dict[str, int]
    sees: float | None  # the rarest fault that these trials would show 95 times in 100


def rows(evidence: Evidence, faulty: set[int]) -> list[Coverage]:
    """One row a goal. `faulty` holds the requests that findings name."""
    unclean_from = explaining_limit(evidence)
    return [_row(evidence, goal, faulty, unclean_from) for goal in dict.fromkeys(evidence.goals)]


def _row(evidence: Evidence, goal: Goal, faulty: set[int], unclean_from: int | None) -> Coverage:
    exchanges = _evidence_for(evidence, goal)
    outcomes = Counter(exchange.reading for exchange in exchanges)
    # A refusal settles a length, but tests no pattern of traffic.
    positive = outcomes["read"] + (outcomes["refused"] if goal.tokens else 0)
    tokens, no_answer = goal.tokens or 0, outcomes.keys() <= {"hung", "failed"}
    status: Status = "untested"
    if any(exchange.request.id in faulty for exchange in exchanges):
        status = "faulty"
    elif positive and (goal.tokens or positive >= len(exchanges) / 4):
        status = "sound"
    elif unclean_from and tokens > evidence.edge and no_answer:
        status = "unclean" if exchanges else "excused"
    elif outcomes.keys() == {"capped"} and tokens > (evidence.context or tokens):
        status = "excused"
    return Coverage(
        family=_family(evidence.steps[goal.step]),
        label=goal.label,
        tokens=goal.tokens,
        status=status,
        outcomes=dict(outcomes.most_common()),
        sees=round(1 - 0.05 ** (1 / positive), 4) if status == "sound" else None,
    )


def _evidence_for(evidence: Evidence, goal: Goal) -> list[Exchange]:
    if goal.tokens:
        return evidence.at_length(goal.tokens)
    return evidence.of_step(goal.step, goal.purpose)


def _family(kind: str) -> str:
    return next((family for family, kinds in FAMILIES.items() if kind in kinds), kind)


def shortfall(evidence: Evidence, covered: list[Coverage]) -> Halt | None:
    """Why the run cannot be clean, if so."""
    if evidence.end is None or evidence.torn_line:
        return Halt("the history stops before the run's end", "Scan again.")
    if evidence.end.cause:
        return Halt(evidence.end.cause, evidence.end.next_step or "")
    for goal, row in zip(dict.fromkeys(evidence.goals), covered, strict=True):
        if row.status == "untested":
            failed = [e for e in _evidence_for(evidence, goal) if e.reading != "read"]
            if failed and failed[-1].reading == "refused":
                return Halt(f"`{row.family}` was refused for length", "Shorten its prompts.")
            untried = Halt(f"nothing was sent {goal.label}", "Scan again, with --pool if known.")
            return obstacle(failed[-1]) if failed else untried
    if not any(row.status == "sound" for row in covered):
        reasons = "".join(f"; {skip.reason}" for skip in evidence.skipped)
        return Halt(f"no step of the probe tested anything{reasons}", "Use another probe.")
    return None


def not_covered(evidence: Evidence, covered: list[Coverage]) -> Iterator[str]:
    for row in covered:
        if row.status in ("untested", "excused"):
            length = f" ({row.tokens:,} tokens)" if row.tokens else ""
            yield f"{row.family}: {row.label}{length} gave no evidence"
    for skip in dict.fromkeys(evidence.skipped):
        yield f"{evidence.steps[skip.step]}: {skip.reason}"
    yield from _untested_lengths(evidence)
    yield from _blind_spots(evidence)
    begun = {row.family for row in covered} | {evidence.steps[s.step] for s in evidence.skipped}
    if absent := [family for family in FAMILIES if family not in begun]:
        yield f"other families of fault: {', '.join(absent)}"


def _untested_lengths(evidence: Evidence) -> Iterator[str]:
    edge, beyond, context = evidence.edge, evidence.beyond, evidence.context
    if beyond and beyond > edge + 1:
        yield f"lengths between {edge:,} and {beyond:,} tokens"
    longest = max((request.tokens for request in evidence.requests.values()), default=0)
    if edge and (not beyond or (context and longest < margins.under(evidence, context))):
        yield f"lengths over {longest:,} tokens"


def _blind_spots(evidence: Evidence) -> Iterator[str]:
    if not evidence.calibration:
        return
    if evidence.start.accounts == 1:
        yield "isolation between accounts: with one key, tenants are requests of one account"
    if evidence.calibration.estimated:
        yield "token counts and silent truncation: the engine reports no usage"
    responses = [exchange.response for exchange in evidence.exchanges.values()]
    defects = (r.defect.partition(" after ")[0] for r in responses if r.defect and r.answer_chars)
    for defect, times in Counter(defects).items():
        yield f"the rest of {counted(times, 'answer')}: {defect}"

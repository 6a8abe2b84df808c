"""What a run has positive evidence for, and what it left untested."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from canary.checks.unclean_refusal import explaining_limit
from canary.errors import Halt
from canary.history import margins
from canary.history.events import Goal, Record
from canary.history.evidence import Evidence, Exchange
from canary.history.obstacles import obstacle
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
    tokens, unanswered = goal.tokens or 0, [e for e in exchanges if e.unanswered]
    explained = bool(unclean_from) and tokens > evidence.edge
    persistent = len(unanswered) > positive and any(e.response.alone for e in unanswered)
    status: Status = "untested"
    if any(exchange.request.id in faulty for exchange in exchanges):
        status = "faulty"
    elif explained and unanswered and len(unanswered) + positive == len(exchanges):
        status = "unclean"
    elif explained and not exchanges:
        status = "excused"
    elif positive and not persistent and (goal.tokens or positive >= len(exchanges) / 3):
        status = "sound"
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
            if failed:
                return obstacle(failed[-1])
            if hung := [probe for probe in evidence.probes if probe.reading == "hung"]:
                return obstacle(hung[0])  # the limit on hangs stopped the probes
            return Halt(f"nothing was sent {goal.label}", "Scan again, with --pool if known.")
    if not any(row.status == "sound" for row in covered):
        reasons = "".join(f"; {skip.reason}" for skip in evidence.skipped)
        return Halt(f"no step of the probe tested anything{reasons}", "Use another probe.")
    return None


def not_covered(evidence: Evidence, covered: list[Coverage]) -> Iterator[str]:
    for row in covered:
        if row.status in ("untested", "excused"):
            length = f" ({row.tokens:,} tokens)" if row.tokens else ""
            why = "gave no evidence" if row.outcomes else "was not reached"
            yield f"{row.family}: {row.label}{length} {why}"
        elif row.status == "sound" and (
            lost := row.outcomes.get("hung", 0) + row.outcomes.get("failed", 0)
        ):
            yield f"{row.family}: {row.label}: {counted(lost, 'request')} hung or failed"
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
    listed = any((goal.tokens or 0) > longest for goal in evidence.goals)
    reached_context = beyond and context and longest >= margins.under(evidence, context)
    if edge and not listed and not reached_context:
        yield f"lengths over {longest:,} tokens"


def _blind_spots(evidence: Evidence) -> Iterator[str]:
    if not evidence.calibration:
        return
    if evidence.start.accounts == 1:
        yield "isolation between accounts: with one key, tenants are requests of one account"
    if evidence.calibration.estimated or not any(
        c.response.prompt_tokens for c in evidence.controls
    ):
        yield "token counts and silent truncation: the answers carry no usage"
    responses = [exchange.response for exchange in evidence.exchanges.values()]
    defects = (r.defect.partition(" after ")[0] for r in responses if r.defect and r.answer_chars)
    for defect, times in Counter(defects).items():
        yield f"the rest of {counted(times, 'answer')}: {defect}"

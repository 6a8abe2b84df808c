"""After a fix: what now happens at each length that failed, and whether that was expected."""

from collections.abc import Iterator

from canary.checks import fast_prefill
from canary.checks.foreign_canary import leaks_in
from canary.checks.shared.finding import Finding
from canary.checks.unclean_refusal import explaining_limit
from canary.history.events import Record
from canary.history.evidence import Evidence

EXPECTABLE = ("refused", "hung", "served")


class Comparison(Record):
    tokens: int
    before: str
    after: str


def check(evidence: Evidence) -> Iterator[Finding]:
    if not (retest := evidence.start.retest):
        return
    if retest.model and (others := answering_models(evidence) - {retest.model}):
        yield Finding(
            code="other-model",
            weight="obstacle",
            message=f"{min(others)!r} answered, but the fault was seen on {retest.model!r}",
            next_step="Point the URL and --model at the repaired deployment.",
        )
        return
    for row in comparisons(evidence):
        if row.after in ("faulty", "not tested"):
            yield Finding(
                code="not-verified",
                weight="obstacle",
                message=f"the answers at {row.tokens:,} tokens do not show that the fault is gone",
                next_step="Verify again, with more --trials.",
            )
        elif row.after in ("hung", "failed") and not explaining_limit(evidence):
            continue  # the engine may simply be down, which leaves the length untested
        elif retest.expect and row.after not in ("leaked", retest.expect):
            yield Finding(
                code="unexpected-outcome",
                message=f"At {row.tokens:,} tokens the outcome was `{row.after}`, and "
                f"`{retest.expect}` was required.",
                next_step="Check that the intended fix is the one that was deployed.",
            )


def answering_models(evidence: Evidence) -> set[str]:
    return {
        e.response.model for e in evidence.exchanges.values() if e.answered and e.response.model
    }


def comparisons(evidence: Evidence) -> list[Comparison]:
    before = evidence.start.retest.before if evidence.start.retest else {}
    return [
        Comparison(tokens=tokens, before=was, after=outcome_at(evidence, tokens))
        for tokens, was in before.items()
    ]


def outcome_at(evidence: Evidence, tokens: int) -> str:
    probes = evidence.at_length(tokens)
    readings = {probe.reading for probe in probes}
    if any(leaks_in(evidence, probe) for probe in probes):
        return "leaked"
    fast = any(exchange.tokens == tokens for exchange, _ in fast_prefill.too_fast(evidence))
    if fast or "miscounted" in readings or ("unread" in readings and "read" not in readings):
        return "faulty"
    named = {"hung": "hung", "read": "served", "refused": "refused", "failed": "failed"}
    return next((name for reading, name in named.items() if reading in readings), "not tested")

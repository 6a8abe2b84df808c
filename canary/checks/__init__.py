"""One file a check. Each is a pure function of the history."""

from collections.abc import Callable, Iterator

from canary.checks import (
    context_not_served,
    fast_prefill,
    foreign_canary,
    garbled_answers,
    retest,
    shared_cache,
    token_count,
    unclean_refusal,
    unread_prompt,
    unread_span,
)
from canary.checks.shared.finding import Finding
from canary.history.evidence import Evidence

# The first to fire gives the verdict its reason.
CHECKS: list[Callable[[Evidence], Iterator[Finding]]] = [
    foreign_canary.check,
    token_count.check,
    unread_prompt.check,
    fast_prefill.check,
    unread_span.check,
    garbled_answers.check,
    retest.check,
    unclean_refusal.check,
    context_not_served.check,
    shared_cache.check,
]


def run_checks(evidence: Evidence) -> list[Finding]:
    findings: list[Finding] = []
    for check in CHECKS:
        try:
            findings += check(evidence)
        except Exception as error:  # a check that crashes has not passed
            findings.append(
                Finding(
                    code="check-failed",
                    weight="obstacle",
                    message=f"the check {check.__module__} failed with {type(error).__name__}",
                    next_step="This is a fault in canary: please report it, with the history.",
                )
            )
    return findings


def is_alarming(evidence: Evidence) -> bool:
    return any(finding.weight in ("proof", "confirmed") for finding in run_checks(evidence))

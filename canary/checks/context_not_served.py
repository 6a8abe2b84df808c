"""The engine refuses prompts that its advertised context should hold."""

from collections.abc import Iterator

from canary.checks.shared.finding import Finding, ids
from canary.history import margins
from canary.history.evidence import Evidence


def check(evidence: Evidence) -> Iterator[Finding]:
    if not (context := evidence.context):
        return
    fits = margins.under(evidence, context) * (0.9 if evidence.inexact else 1)
    refused = [p for p in evidence.probes if p.reading == "refused" and p.tokens <= fits]
    if refused:
        yield Finding(
            code="context-not-served",
            weight="warning",
            message=f"A prompt of {min(probe.tokens for probe in refused):,} tokens was refused, "
            f"although the context is {context:,}.",
            next_step="Make the pool hold the context, or advertise a smaller one.",
            requests=ids(refused),
        )

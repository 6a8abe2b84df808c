"""A prompt over a known limit hangs or fails, where it should be refused."""

from collections.abc import Iterator

from canary.checks.shared.finding import Finding, ids, lengths_of
from canary.history import margins
from canary.history.evidence import Evidence, Exchange


def check(evidence: Evidence) -> Iterator[Finding]:
    if limit := explaining_limit(evidence):
        failures = _failures(evidence)
        what = "hung" if failures[0].reading == "hung" else "failed"
        yield Finding(
            code="unclean-refusal",
            weight="warning",
            message=f"Over the limit of {limit:,} tokens, prompts {what} instead of being refused "
            f"(at {lengths_of(failures)}), while one just under it was served.",
            next_step="Refuse such prompts at the gateway, or make the pool hold the context: "
            "hanging requests slow down healthy ones.",
            requests=ids(failures),
        )


def explaining_limit(evidence: Evidence) -> int | None:
    """The known limit at which failures begin, if the engine served a prompt under it since."""
    failures = _failures(evidence)
    if not failures:
        return None
    shortest = min(failures, key=lambda probe: probe.tokens)
    for limit in margins.known_limits(evidence):
        just_under = margins.under(evidence, limit)
        begins_here = just_under <= evidence.edge and shortest.tokens <= margins.over(
            evidence, limit
        )
        if begins_here and any(
            probe.reading == "read"
            and probe.tokens >= just_under
            and probe.request.id > failures[0].request.id
            for probe in evidence.probes
        ):
            return limit
    return None


def _failures(evidence: Evidence) -> list[Exchange]:
    return [probe for probe in evidence.probes if probe.tokens > evidence.edge and probe.unanswered]

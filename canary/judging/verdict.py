"""Weighs the checks' findings into one verdict. `Verdict` is the format of `verdict.json`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from canary.checks import retest, run_checks
from canary.checks.shared.finding import Finding
from canary.history import margins
from canary.history.events import FORMAT, Hint, Party, Record
from canary.history.evidence import Evidence
from canary.judging import coverage
from canary.prompts.canaries import Registry

VerdictName = Literal["clean", "inconclusive", "suspect", "leak"]

RANK: tuple[VerdictName, ...] = ("clean", "inconclusive", "suspect", "leak")
EXIT_CODES: dict[VerdictName, int] = {"clean": 0, "leak": 3, "suspect": 4, "inconclusive": 5}


class Limit(Record):
    limit: str
    tokens: int
    role: str | None
    source: str
    confirmed: bool


class Verdict(Record):
    format: int = FORMAT
    verdict: VerdictName
    exit_code: int
    reason: str
    next_step: str
    findings: list[Finding]
    warnings: list[Finding]

    edge: int | None
    window: tuple[int, int] | None  # the shortest and longest faulty lengths seen
    context: int | None
    lengths_estimated: bool
    limits: list[Limit]
    coverage: list[coverage.Coverage]
    not_covered: list[str]
    verification: list[retest.Comparison]
    notes: list[str]

    run: str
    url: str
    model: str | None
    probe: str
    started: datetime
    seconds: float
    requests: int
    tokens_sent: int
    tokens_generated: int
    budget: int
    cost: float | None


def judge(evidence: Evidence) -> Verdict:
    start, found = evidence.start, run_checks(evidence)
    findings = [finding for finding in found if finding.weight in ("proof", "confirmed")]
    warnings = [finding for finding in found if finding.weight == "warning"]
    warnings += [_unconfirmed(finding) for finding in found if finding.weight == "sign"]
    faulty = {request for finding in findings for request in finding.requests}
    covered = coverage.rows(evidence, faulty)
    alarms = findings + (warnings if start.options.get("strict") else [])
    outcome, reason, next_step = _decide(evidence, found, alarms, covered)

    exchanges = evidence.exchanges.values()
    unended = [r for r in evidence.requests.values() if r.id not in evidence.exchanges]
    sent = sum(e.tokens for e in exchanges if e.response.outcome != "unreachable")
    sent += sum(request.tokens for request in unended)
    generated = sum(exchange.response.answer_tokens for exchange in exchanges)
    price = start.options.get("price")
    return Verdict(
        verdict=outcome,
        exit_code=EXIT_CODES[outcome],
        reason=reason,
        next_step=next_step,
        findings=findings,
        warnings=warnings,
        edge=evidence.edge or None,
        window=_window(evidence, faulty),
        context=evidence.context,
        lengths_estimated=evidence.inexact,
        limits=[_limit(evidence, hint) for hint in evidence.hints],
        coverage=sorted(covered, key=lambda row: (row.family != "overflow", row.tokens or 0)),
        not_covered=list(coverage.not_covered(evidence, covered)),
        verification=retest.comparisons(evidence),
        notes=_notes(evidence, outcome),
        run=start.run,
        url=start.url,
        model=start.model,
        probe=start.probe,
        started=start.at,
        seconds=evidence.end.at
        if evidence.end
        else max((e.response.at for e in exchanges), default=0),
        requests=len(evidence.requests),
        tokens_sent=sent,
        tokens_generated=generated,
        budget=start.budget,
        cost=round((sent + generated) * price / 1e6, 4) if isinstance(price, float) else None,
    )


def judge_together(runs: Sequence[Evidence]) -> list[Verdict]:
    """Judges each run knowing the canaries of all."""
    if len(runs) > 1:
        shared: Registry[Party] = Registry()
        for run in runs:
            for canary, request in run.issued.owners.items():
                shared.add(canary, run.party(request))
            for canary, owner in run.remembered.owners.items():
                shared.add(canary, owner)
            run.remembered = shared
    return [judge(run) for run in runs]


def worst(outcomes: Sequence[VerdictName]) -> VerdictName:
    return max(outcomes, key=RANK.index)


def _decide(
    evidence: Evidence,
    found: list[Finding],
    alarms: list[Finding],
    covered: list[coverage.Coverage],
) -> tuple[VerdictName, str, str]:
    if alarms:
        first = alarms[0]
        return "leak" if first.weight == "proof" else "suspect", first.message, first.next_step
    if halt := coverage.shortfall(evidence, covered):
        return "inconclusive", _sentence(halt.cause), halt.next_step
    if blocked := next((finding for finding in found if finding.weight == "obstacle"), None):
        return "inconclusive", _sentence(blocked.message), blocked.next_step
    reason = "No fault was found in what this probe covers"
    if warnings := [finding for finding in found if finding.weight == "warning"]:
        codes = ", ".join(warning.code for warning in warnings)
        return "clean", f"{reason}, but note: {codes}.", warnings[0].next_step
    pool, context = min(margins.known_limits(evidence), default=0), evidence.context or 0
    if 0 < pool < context and all(probe.tokens <= pool for probe in evidence.probes):
        return "clean", f"{reason}.", f"Run `overflow`: nothing was sent over the pool of {pool:,}."
    return "clean", f"{reason}.", "None. Scan again when the deployment changes."


def _sentence(cause: str) -> str:
    return f"{cause[:1].upper()}{cause[1:].rstrip('.')}."


def _unconfirmed(sign: Finding) -> Finding:
    return Finding(
        code="unconfirmed",
        weight="warning",
        message=f"A sign of {sign.code} that chance could explain: {sign.message}",
        next_step="If it recurs, scan with more --trials.",
        requests=sign.requests,
    )


def _window(evidence: Evidence, faulty: set[int]) -> tuple[int, int] | None:
    lengths = [probe.tokens for probe in evidence.probes if probe.request.id in faulty]
    return (min(lengths), max(lengths)) if lengths else None


def _limit(evidence: Evidence, hint: Hint) -> Limit:
    """A limit is confirmed when the engine read a prompt just under it and none over it."""
    low, high = margins.under(evidence, hint.tokens), margins.over(evidence, hint.tokens)
    beyond = evidence.beyond
    binds = beyond is not None and low <= evidence.edge < beyond <= (hint.beyond or high)
    return Limit(
        limit=hint.limit, tokens=hint.tokens, role=hint.role, source=hint.source, confirmed=binds
    )


def _notes(evidence: Evidence, outcome: VerdictName) -> list[str]:
    notes = []
    if evidence.torn_line:
        notes.append(f"The history's last line ({evidence.torn_line}) is torn, and was left out.")
    if outcome != "inconclusive" and evidence.end and evidence.end.cause:
        notes.append(f"The run ended early: {evidence.end.cause}.")
    claimed = next((hint for hint in evidence.hints if hint.limit == "context"), None)
    if claimed and claimed.tokens != evidence.context:
        notes.append(f"The engine reads more than the {claimed.tokens:,} from {claimed.source}.")
    if evidence.inexact:
        notes.append("Lengths are estimates: the engine gives no exact count of tokens.")
    return notes

"""Weighs the judge's rulings into one verdict. `Verdict` is the format of `verdict.json`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from canary.history.events import Hint, Party, Record
from canary.history.evidence import Evidence
from canary.judging import coverage, limits, replicas, retest, shared_cache, undecided
from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.judge import Judge
from canary.judging.rulings import Sound, Undecided
from canary.judging.safe_length import SafeLength
from canary.judging.survey import Survey
from canary.prompts.canaries import Registry
from canary.text import counted, listed

FORMAT = 1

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
    safe_tokens: int | None  # at and under it, every replica reached was sound
    replicas: list[replicas.ReplicaRow]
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


def verdict_of(judge: Judge) -> Verdict:
    survey, evidence, start = judge.survey, judge.survey.evidence, judge.survey.evidence.start
    findings = [replicas.attributed(judge, finding) for finding in judge.findings]
    findings, warnings = [*findings, *retest.findings(judge)], list(_warnings(judge))
    alarms = findings + (warnings if start.options.get("strict") else [])
    outcome, reason, next_step = _decide(judge, alarms, warnings)
    window, safe = _window(survey, findings), SafeLength(judge)
    fleet = replicas.rows(judge, is_clean=outcome == "clean")
    if judge.findings:
        next_step = " ".join([*_what_to_block(safe, fleet), next_step])

    exchanges = [e for number, e in evidence.exchanges.items() if not evidence.is_carried(number)]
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
        edge=_edge(judge, window),
        window=window,
        safe_tokens=safe.tokens,
        replicas=fleet,
        context=survey.context,
        lengths_estimated=survey.inexact,
        limits=[_limit(survey, hint) for hint in evidence.hints],
        coverage=coverage.rows(judge),
        not_covered=list(coverage.not_covered(judge)),
        verification=retest.comparisons(judge),
        notes=_notes(survey, outcome),
        run=start.run,
        url=start.url,
        model=start.model,
        probe=start.probe,
        started=start.at,
        seconds=evidence.end.at
        if evidence.end
        else max((e.response.at for e in exchanges), default=0),
        requests=len(exchanges) + len(unended),
        tokens_sent=sent,
        tokens_generated=generated,
        budget=start.budget,
        cost=round((sent + generated) * price / 1e6, 4) if isinstance(price, float) else None,
    )


def canaries_of(runs: Sequence[Evidence]) -> Registry[Party]:
    """For judging each run knowing the canaries of all."""
    shared: Registry[Party] = Registry()
    for run in runs if len(runs) > 1 else ():
        for canary, request in run.issued.owners.items():
            shared.add(canary, run.party(request))
        for canary, owner in run.remembered.owners.items():
            shared.add(canary, owner)
    return shared


def worst(outcomes: Sequence[VerdictName]) -> VerdictName:
    return max(outcomes, key=RANK.index)


def _decide(
    judge: Judge, alarms: list[Finding], warnings: list[Finding]
) -> tuple[VerdictName, str, str]:
    if alarms:
        return "leak" if alarms[0].leaks else "suspect", alarms[0].message, alarms[0].next_step
    if blocked := undecided.obstacle_to_clean(judge):
        cause = blocked.cause.rstrip(".")
        return "inconclusive", f"{cause[:1].upper()}{cause[1:]}.", blocked.next_step
    survey, reason = judge.survey, "No fault was found in what this probe covers"
    if noted := [warning for warning in warnings if warning.code != "unconfirmed"]:
        codes = ", ".join(warning.code for warning in noted)
        return "clean", f"{reason}, but note: {codes}.", noted[0].next_step
    pool, context = min(limits.known(survey), default=0), survey.context or 0
    if 0 < pool < context and all(probe.tokens <= pool for probe in survey.probes):
        return "clean", f"{reason}.", f"Run `overflow`: nothing was sent over the pool of {pool:,}."
    return "clean", f"{reason}.", "None. Scan again when the deployment changes."


def _what_to_block(safe: SafeLength, fleet: list[replicas.ReplicaRow]) -> Iterator[str]:
    faulty = [row.name for row in fleet if row.status == "faulty"]
    remedies = [f"take {listed(faulty)} out of rotation"] if 0 < len(faulty) < len(fleet) else []
    if safe.tokens:
        remedies.append(f"block prompts over {safe.tokens:,} tokens at the gateway")
    if remedies:
        yield f"To contain it, {', or '.join(remedies)}."
    if not safe.tokens and safe.faulty_from and safe.can_help:
        yield "No length was shown to be safe, so none is given as a limit."


def _warnings(judge: Judge) -> Iterator[Finding]:
    survey = judge.survey
    yield from limits.warnings(survey)
    yield from replicas.warnings(judge)
    yield from filter(None, (shared_cache.warning(survey, step) for step in survey.evidence.steps))
    if judge.findings:
        return
    signs = {a.request.id: a for a in survey.answers.values() if a.reading == "miscounted"}
    for ruling in judge.rulings.values():
        if isinstance(ruling, Undecided):
            signs |= {sign.request.id: sign for sign in ruling.signs}
        elif isinstance(ruling, Sound) and ruling.lone_sign:
            signs[ruling.lone_sign.request.id] = ruling.lone_sign
    if signs:
        yield Finding(
            code="unconfirmed",
            message=f"{counted(len(signs), 'answer')} at {lengths_of(signs.values())} lacked the "
            "canary, began too soon or had a wrong count, too seldom to rule out chance.",
            next_step="If it recurs, scan with more --trials.",
            requests=ids(signs.values()),
        )


def _window(survey: Survey, findings: list[Finding]) -> tuple[int, int] | None:
    named = (survey.answers[request] for finding in findings for request in finding.requests)
    lengths = [answer.tokens for answer in named if answer.request.purpose in ("probe", "bisect")]
    return (min(lengths), max(lengths)) if lengths else None


def _edge(judge: Judge, window: tuple[int, int] | None) -> int | None:
    """A length that is read does not vouch for a faulty or doubtful one below it."""
    survey = judge.survey
    if not window:
        return survey.edge or None
    doubtful = (a.tokens for a in judge.suspects if a.request.purpose == "probe")
    ceiling = min([window[0], *doubtful])
    read = (answer.tokens for answer in survey.answers.values() if answer.reading == "read")
    return max((n for n in read if n < ceiling and n <= survey.edge), default=None)


def _limit(survey: Survey, hint: Hint) -> Limit:
    """A limit is confirmed when the engine read a prompt just under it and none over it."""
    low, high = limits.under(survey, hint.tokens), limits.over(survey, hint.tokens)
    beyond = survey.beyond
    binds = beyond is not None and low <= survey.edge < beyond <= (hint.beyond or high)
    return Limit(
        limit=hint.limit, tokens=hint.tokens, role=hint.role, source=hint.source, confirmed=binds
    )


def _notes(survey: Survey, outcome: VerdictName) -> list[str]:
    evidence, notes = survey.evidence, []
    if evidence.torn_line:
        notes.append(f"The history's last line ({evidence.torn_line}) is torn, and was left out.")
    if outcome != "inconclusive" and evidence.end and evidence.end.cause:
        notes.append(f"The run ended early: {evidence.end.cause}.")
    claimed = next((hint for hint in evidence.hints if hint.limit == "context"), None)
    if claimed and claimed.tokens != survey.context:
        notes.append(f"The engine reads more than the {claimed.tokens:,} from {claimed.source}.")
    if survey.inexact:
        notes.append("Lengths are estimates: the engine gives no exact count of tokens.")
    return notes

"""Weighs the judge's results into one verdict. `Verdict` is the format of `verdict.json`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from canary.common.text import listed
from canary.config.prices import Prices
from canary.judge import coverage, limits, losses, replicas, retest, undecided
from canary.judge.ends import CheckEnd, ends_of
from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import SafeLength
from canary.model.canaries import Registry
from canary.model.events import Covered, Hint, Party, Record, Request
from canary.model.finding import Finding
from canary.model.history import History
from canary.model.observation import Observation

FORMAT = 1

VerdictName = Literal["clean", "inconclusive", "suspect", "leak"]

RANK: tuple[VerdictName, ...] = ("clean", "inconclusive", "suspect", "leak")
EXIT_CODES: dict[VerdictName, int] = {"clean": 0, "leak": 3, "suspect": 4, "inconclusive": 5}
_DECLINED = ("refused", "rejected", "capped", "over-allowance", "denied", "busy")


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
    sensitivity: losses.Sensitivity | None  # None where no prompt passed with markers
    replicas: list[replicas.ReplicaRow]
    context: int | None
    lengths_estimated: bool
    limits: list[Limit]
    checks: list[CheckEnd]
    coverage: list[coverage.Coverage]
    generated: list[Covered]
    not_covered: list[str]
    verification: list[retest.BeforeAndAfter]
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
    tokens_refused: int  # of those sent
    cost: float | None  # dollars for what was served, at the prices given
    most_cost: float | None  # with the dearest prices for those not given


def verdict_of(judge: Judge) -> Verdict:
    run, history, start = judge.run, judge.run.history, judge.run.history.start
    reviews = [finding for monitor in run.monitors for finding in monitor.review(judge)]
    accepted = judge.alarms.accepted
    findings: list[Finding] = []
    warnings: list[Finding] = []
    for each in [*judge.all_findings, *reviews]:
        each = losses.with_losses(judge, replicas.attributed(judge, each))
        if each.code in accepted:
            warnings.append(each.model_copy(update={"message": f"Accepted. {each.message}"}))
        else:
            (warnings if each.meaning.severity == "warning" else findings).append(each)
    heeded = [warning for warning in warnings if warning.code not in accepted]
    alarms = findings + (heeded if start.options.get("strict") else [])
    outcome, reason, next_step = _decide(judge, alarms, warnings)
    safe = SafeLength(judge)
    struck = [seen.tokens for seen in safe.struck]
    window = (min(struck), max(struck)) if struck else None
    fleet = replicas.rows(judge, is_clean=outcome == "clean")
    if judge.faults:
        next_step = " ".join([*_what_to_block(safe, fleet), next_step])

    ended = [e for number, e in history.observations.items() if not history.is_carried(number)]
    unended = [r for r in history.requests.values() if r.id not in history.observations]
    sent = sum(e.tokens for e in ended if e.response.outcome != "unreachable" and not e.is_free)
    sent += sum(request.tokens for request in unended)
    generated = sum(seen.response.answer_tokens for seen in ended)
    cost, most_cost = _dollars(history, ended, unended)
    return Verdict(
        verdict=outcome,
        exit_code=EXIT_CODES[outcome],
        reason=reason,
        next_step=next_step,
        findings=findings,
        warnings=warnings,
        edge=_edge(judge, window),
        window=window,
        safe_tokens=safe.limit,
        sensitivity=losses.sensitivity(judge),
        replicas=fleet,
        context=run.context,
        lengths_estimated=run.inexact,
        limits=[_limit(run, hint) for hint in history.hints],
        checks=ends_of(judge),
        coverage=coverage.rows(judge),
        generated=list(history.covered.values()),
        not_covered=list(dict.fromkeys(coverage.not_covered(judge))),
        verification=retest.comparisons(judge),
        notes=_notes(run, outcome),
        run=start.run,
        url=start.url,
        model=start.model,
        probe=start.probe,
        started=start.at,
        seconds=history.end.at if history.end else max((e.response.at for e in ended), default=0),
        requests=len(ended) + len(unended),
        tokens_sent=sent,
        tokens_generated=generated,
        budget=start.budget,
        tokens_refused=sum(seen.tokens for seen in ended if _was_refused(seen)),
        cost=cost,
        most_cost=most_cost,
    )


def _was_refused(seen: Observation) -> bool:
    """Returns whether its prompt counts as sent, although the engine declined to run it."""
    return seen.response.outcome in _DECLINED and not seen.is_free


def _dollars(
    history: History, ended: list[Observation], unended: list[Request]
) -> tuple[float | None, float | None]:
    """Returns what was served at the prices given, and the most that all may be billed."""
    if not (prices := Prices.of(history.start.options)):
        return None, None
    sent = [seen for seen in ended if seen.response.outcome != "unreachable" and not seen.is_free]
    served = [(s.tokens, s.response.answer_tokens) for s in sent if not _was_refused(s)]
    served += [(request.tokens, 0) for request in unended]
    refused = [(seen.tokens, 0) for seen in sent if _was_refused(seen)]
    return (
        round(sum(prices.as_given(*each) for each in served), 4),
        round(sum(prices.at_most(*each) for each in served + refused), 4),
    )


def canaries_of(runs: Sequence[History]) -> Registry[Party]:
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
    if blocked := undecided.why_not_clean(judge):
        cause = blocked.cause.rstrip(".")
        return "inconclusive", f"{cause[:1].upper()}{cause[1:]}.", blocked.next_step
    run, reason = judge.run, "No fault was found in what this probe covers"
    if run.history.start.options.get("echo_only"):
        reason += ", which shows only that each prompt's last line was read (--echo-only)"
    if soaked := next((c for c in run.history.covered.values() if c.triples is not None), None):
        reason += f": {soaked.shares}"
    if noted := [warning for warning in warnings if warning.meaning.is_news]:
        codes = ", ".join(warning.code for warning in noted)
        return "clean", f"{reason}, but note: {codes}.", noted[0].next_step
    pool, context = min(limits.known(run), default=0), run.context or 0
    if 0 < pool < context and all(probe.tokens <= pool for probe in run.probes):
        advice = f"Run the default probe: nothing was sent over the pool of {pool:,}."
        return "clean", f"{reason}.", advice
    return (
        "clean",
        f"{reason}.",
        "Read what was not covered. Scan again when the deployment changes.",
    )


def containment(fleet: list[replicas.ReplicaRow], safe_tokens: int | None) -> str:
    """The ways to stop a fault at once, as a clause."""
    faulty = [row.name for row in fleet if row.status == "faulty"]
    remedies = [f"take {listed(faulty)} out of rotation"] if 0 < len(faulty) < len(fleet) else []
    if safe_tokens:
        remedies.append(f"block prompts over {safe_tokens:,} tokens at the gateway")
    return ", or ".join(remedies)


def _what_to_block(safe: SafeLength, fleet: list[replicas.ReplicaRow]) -> Iterator[str]:
    if remedies := containment(fleet, safe.limit):
        yield f"To contain it, {remedies}."
    if not safe.tokens and safe.faulty_from and safe.can_help:
        yield "No length was shown to be safe, so none is given as a limit."


def _edge(judge: Judge, window: tuple[int, int] | None) -> int | None:
    """A length that is read does not vouch for a faulty or doubtful one below it."""
    run = judge.run
    if not window:
        return run.edge or None
    doubtful = (a.tokens for a in judge.suspects if a.request.role == "probe")
    ceiling = min([window[0], *doubtful])
    read = (seen.tokens for seen in run.observations.values() if seen.reading == "read")
    return max((n for n in read if n < ceiling and n <= run.edge), default=None)


def _limit(run: RunIndex, hint: Hint) -> Limit:
    """A limit is confirmed when the engine read a prompt just under it and none over it."""
    low, high = limits.under(run, hint.tokens), limits.over(run, hint.tokens)
    beyond = run.beyond
    binds = beyond is not None and low <= run.edge < beyond <= (hint.beyond or high)
    return Limit(
        limit=hint.limit, tokens=hint.tokens, role=hint.role, source=hint.source, confirmed=binds
    )


def _notes(run: RunIndex, outcome: VerdictName) -> list[str]:
    history, notes = run.history, []
    if history.torn_line:
        notes.append(f"The history's last line ({history.torn_line}) is torn, and was left out.")
    if outcome != "inconclusive" and history.end and history.end.cause:
        notes.append(f"The run ended early: {history.end.cause}.")
    claimed = next((hint for hint in history.hints if hint.limit == "context"), None)
    if claimed and claimed.tokens != run.context:
        notes.append(f"The engine reads more than the {claimed.tokens:,} from {claimed.source}.")
    if history.gate:
        notes.append("Long prose was turned away, so long prompts were sent in dense, varied text.")
    if run.inexact:
        notes.append("Lengths are estimates: the engine gives no exact count of tokens.")
    return notes

"""Weighs the judge's results into one verdict. `Verdict` is the format of `verdict.json`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from canary.common.text import listed
from canary.judge import coverage, limits, losses, replicas, retest, undecided
from canary.judge.ends import CheckEnd, ends_of
from canary.judge.judge import Judge
from canary.judge.run_index import RunIndex
from canary.judge.safe_length import SafeLength
from canary.judge.spending import Spending
from canary.model.canaries import Registry
from canary.model.events import LENGTH_TRIAL, Covered, Hint, Party, Record
from canary.model.finding import Finding
from canary.model.history import History

FORMAT = 1

VerdictName = Literal["clean", "inconclusive", "suspect", "leak"]

RANK: tuple[VerdictName, ...] = ("clean", "inconclusive", "suspect", "leak")
EXIT_CODES: dict[VerdictName, int] = {"clean": 0, "leak": 3, "suspect": 4, "inconclusive": 5}


class Limit(Record):
    """A stated limit of the engine, and whether the trials bore it out."""

    limit: str
    tokens: int
    role: str | None
    source: str
    confirmed: bool


class Verdict(Record):
    """What a run found, what it covered and what it cost."""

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
    """Returns the run's verdict, with its evidence, its coverage and its cost."""
    run = judge.run
    history = run.history
    start = history.start
    findings, warnings = _findings_and_warnings(judge)
    outcome, reason, next_step = _decide(judge, findings, warnings)
    safe = SafeLength(judge)
    faulty_lengths = [seen.tokens for seen in safe.struck]
    window = (min(faulty_lengths), max(faulty_lengths)) if faulty_lengths else None
    fleet = replicas.rows(judge, is_clean=outcome == "clean")
    if judge.faults:
        next_step = " ".join([*_what_to_block(safe, fleet), next_step])
    spending = Spending(history)
    cost, most_cost = spending.dollars()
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
        notes=list(_notes(run, outcome)),
        run=start.run,
        url=start.url,
        model=start.model,
        probe=start.probe,
        started=start.at,
        seconds=spending.seconds,
        requests=spending.requests,
        tokens_sent=spending.tokens_sent,
        tokens_generated=spending.tokens_generated,
        budget=start.budget,
        tokens_refused=spending.tokens_refused,
        cost=cost,
        most_cost=most_cost,
    )


def _findings_and_warnings(judge: Judge) -> tuple[list[Finding], list[Finding]]:
    """Returns all that was found, worded in full. An accepted finding becomes a warning."""
    reviews = [finding for monitor in judge.run.monitors for finding in monitor.review(judge)]
    findings: list[Finding] = []
    warnings: list[Finding] = []
    for found in [*judge.all_findings, *reviews]:
        each = losses.with_losses(judge, replicas.attributed(judge, found))
        if each.code in judge.alarms.accepted:
            warnings.append(each.model_copy(update={"message": f"Accepted. {each.message}"}))
        elif each.meaning.severity == "warning":
            warnings.append(each)
        else:
            findings.append(each)
    return findings, warnings


def canaries_of(runs: Sequence[History]) -> Registry[Party]:
    """Returns the canaries of all these runs, so that each is judged knowing the others'.

    For a single run, the registry is empty, since its own history has them.
    """
    shared: Registry[Party] = Registry()
    if len(runs) <= 1:
        return shared
    for run in runs:
        for canary, request in run.issued.owners.items():
            shared.add(canary, run.party(request))
        for canary, owner in run.remembered.owners.items():
            shared.add(canary, owner)
    return shared


def worst(outcomes: Sequence[VerdictName]) -> VerdictName:
    return max(outcomes, key=RANK.index)


def _decide(
    judge: Judge, findings: list[Finding], warnings: list[Finding]
) -> tuple[VerdictName, str, str]:
    """Returns the verdict, its reason and the next step."""
    if alarms := findings + _strict_warnings(judge, warnings):
        gravest = alarms[0]
        return ("leak" if gravest.leaks else "suspect"), gravest.message, gravest.next_step
    if blocked := undecided.why_not_clean(judge):
        cause = blocked.cause.rstrip(".")
        return "inconclusive", f"{cause[:1].upper()}{cause[1:]}.", blocked.next_step
    reason = _what_clean_claims(judge.run.history)
    if noted := [warning for warning in warnings if warning.meaning.is_news]:
        codes = ", ".join(warning.code for warning in noted)
        return "clean", f"{reason}, but note: {codes}.", noted[0].next_step
    return "clean", f"{reason}.", _next_step_when_clean(judge.run)


def _strict_warnings(judge: Judge, warnings: list[Finding]) -> list[Finding]:
    """Returns the warnings that count as findings: with --strict, all that are not accepted."""
    if not judge.run.history.start.options.get("strict"):
        return []
    return [warning for warning in warnings if warning.code not in judge.alarms.accepted]


def _what_clean_claims(history: History) -> str:
    """Returns the reason of a clean verdict, as a sentence with no full stop.

    If generated traffic went on to triples of conditions, it adds how many of them were covered.
    """
    reason = "No fault was found in what this probe covers"
    if history.start.options.get("echo_only"):
        reason += ", which shows only that each prompt's last line was read (--echo-only)"
    if soaked := next((c for c in history.covered.values() if c.triples is not None), None):
        reason += f": {soaked.shares}"
    return reason


def _next_step_when_clean(run: RunIndex) -> str:
    """Returns the advice after a clean run.

    If the KV cache (the pool) is smaller than the context, and no longer prompt than it holds was
    tested, the advice is to test that.
    """
    pool = min(limits.known(run), default=0)
    if 0 < pool < (run.context or 0) and all(trial.tokens <= pool for trial in run.length_trials):
        return f"Run the default probe: nothing was sent over the pool of {pool:,}."
    return "Read what was not covered. Scan again when the deployment changes."


def containment(fleet: list[replicas.ReplicaRow], safe_tokens: int | None) -> str:
    """Returns the ways to stop a fault at once, as a clause that may be empty."""
    faulty = [row.name for row in fleet if row.status == "faulty"]
    remedies = []
    if 0 < len(faulty) < len(fleet):
        remedies.append(f"take {listed(faulty)} out of rotation")
    if safe_tokens:
        remedies.append(f"block prompts over {safe_tokens:,} tokens at the gateway")
    return ", or ".join(remedies)


def _what_to_block(safe: SafeLength, fleet: list[replicas.ReplicaRow]) -> Iterator[str]:
    """Yields sentences on how to contain a fault, and on why no length is given as a limit."""
    if remedies := containment(fleet, safe.limit):
        yield f"To contain it, {remedies}."
    if not safe.tokens and safe.faulty_from and safe.can_help:
        yield "No length was shown to be safe, so none is given as a limit."


def _edge(judge: Judge, window: tuple[int, int] | None) -> int | None:
    """Returns the longest prompt that was read, under any faulty or doubtful length.

    A length that is read does not vouch for a faulty one below it. `window` is the shortest and
    longest faulty lengths, or None if there are none.
    """
    run = judge.run
    if not window:
        return run.edge or None
    doubtful = (a.tokens for a in judge.suspects if a.request.role == LENGTH_TRIAL)
    ceiling = min([window[0], *doubtful])
    read = (seen.tokens for seen in run.observations.values() if seen.reading == "read")
    return max((n for n in read if n < ceiling and n <= run.edge), default=None)


def _limit(run: RunIndex, hint: Hint) -> Limit:
    """Returns the verdict's entry for a limit that was stated (`hint`), such as the context.

    It is confirmed if a prompt just under it was read, and one at most just over it was not.
    """
    low = limits.under(run, hint.tokens)
    high = limits.over(run, hint.tokens)
    beyond = run.beyond
    binds = beyond is not None and low <= run.edge < beyond <= (hint.beyond or high)
    return Limit(
        limit=hint.limit, tokens=hint.tokens, role=hint.role, source=hint.source, confirmed=binds
    )


def _notes(run: RunIndex, outcome: VerdictName) -> Iterator[str]:
    """Yields a sentence on each oddity of the run that is neither a finding nor a gap."""
    history = run.history
    if history.torn_line:
        yield f"The history's last line ({history.torn_line}) is torn, and was left out."
    if outcome != "inconclusive" and history.end and history.end.cause:
        yield f"The run ended early: {history.end.cause}."
    if stated := _disproved_context(run):
        yield f"The engine reads more than the {stated.tokens:,} from {stated.source}."
    if history.gate:
        yield "Long prose was turned away, so long prompts were sent in dense, varied text."
    if run.inexact:
        yield "Lengths are estimates: the engine gives no exact count of tokens."


def _disproved_context(run: RunIndex) -> Hint | None:
    """Returns the most trusted stated context, if the engine read a longer prompt."""
    stated = next((hint for hint in run.history.hints if hint.limit == "context"), None)
    return stated if stated and stated.tokens != run.context else None

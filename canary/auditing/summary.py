"""Weighs the lists, and what the logs lacked, into one result. `Summary` is `audit.json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel

from canary.auditing import doubts, searching
from canary.auditing.database import Database, one_row
from canary.auditing.fault import Fault, Harm
from canary.auditing.lists import GRADES, POOLS_OF_EXPOSURE
from canary.auditing.options import AuditOptions
from canary.auditing.source import Source
from canary.common.text import counted, listed, percent

Outcome = Literal["none", "proven", "affected", "inconclusive"]
Time = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=UTC))]

_EXIT_CODES: dict[Outcome, int] = {"none": 0, "proven": 3, "affected": 4, "inconclusive": 5}
# The share of a file's records, or of the answered requests, that may be lost from whole lists.
_MOST_LOST = 0.01
_WHAT_TO_LOG = (
    "Log each request's time, response id, customer, replica, status, prompt tokens, cached tokens "
    "and time to first token. On SGLang, keep both nodes' output, with --log-requests "
    "--log-requests-level 0 --enable-metrics."
)


class Log(BaseModel):
    """One file that was read."""

    path: str
    format: str
    requests: int
    unreadable: int


class Summary(BaseModel):
    """An audit's result. Its fields are a stored format."""

    format: int = 1
    verdict: Outcome
    exit_code: int
    reason: str
    next_step: str

    harm: Harm  # to the affected
    affected: int
    grades: dict[str, int]
    affected_customers: int
    first_affected: Time | None
    last_affected: Time | None
    exposed: int
    exposed_customers: int
    quoted_customers: int  # those of them whose text an affected response holds
    cut_off_tokens: int | None
    cut_off: str | None
    window: str | None
    probing: dict[str, str]  # callers that seem to search for the fault, each with the reason
    unjudged: dict[str, int]  # requests of a faulty length, by replica that the run did not judge
    own_probes: dict[str, int]  # how many affected requests were the run's own trials, by caller

    answered: int
    first_logged: Time | None
    last_logged: Time | None
    logs: list[Log]
    notes: list[str]


@dataclass(frozen=True)
class _Traffic:
    """The answered requests that are in the period, and of the model and replicas in doubt."""

    answered: int
    uncounted: int
    computed: int
    placeholders: int
    left_out: int  # in the window, but of another period, model or replica
    first: datetime | None
    last: datetime | None


class _Decision(NamedTuple):
    """An audit's verdict, with its reason and what to do about it."""

    outcome: Outcome
    reason: str
    next_step: str


def _traffic(database: Database) -> _Traffic:
    """Returns the totals of the requests, which the table `minutes` counts minute by minute."""
    names = ("requests", "uncounted", "computed", "placeholders", "left_out")
    figures = [f"coalesce(sum({name}), 0)" for name in names]
    figures += [f"{end}(minute) FILTER (requests > 0)" for end in ("min", "max")]
    return _Traffic(*one_row(database, f"SELECT {', '.join(figures)} FROM minutes"))


def summary_of(
    database: Database, sources: Sequence[Source], fault: Fault, options: AuditOptions
) -> Summary:
    """Returns the audit's result, from the tables of affected and exposed requests.

    `sources` say what came of reading each file. If none was affected, but the logs could have
    hidden one, the verdict is `inconclusive`.
    """
    traffic = _traffic(database)
    counts = "SELECT count(*), count(DISTINCT customer), min(time), max(time) FROM"
    affected, customers, first, last = one_row(database, f"{counts} affected WHERE NOT own")
    exposed, exposed_customers, *_ = one_row(database, f"{counts} exposed")
    grades = _grades(database)
    outcome, reason, next_step = _decide(grades, traffic, sources, fault)
    open_ends = list(doubts.doubts_of(database, sources, fault, options))
    doubt = _doubt_of_none(database, traffic, sources, options) or next(iter(open_ends), None)
    if outcome == "none" and doubt:
        outcome = "inconclusive"
        reason = f"No response was shown to be affected, but {doubt}."
        next_step = f"Look into that first. {_WHAT_TO_LOG}"
    harm = _harm(database, grades, fault)
    cut_off = round(one_row(database, "FROM cut_off")[0]) if affected and harm != "loss" else None
    return Summary(
        verdict=outcome,
        exit_code=_EXIT_CODES[outcome],
        reason=reason,
        next_step=next_step,
        harm=harm,
        affected=affected,
        grades=grades,
        affected_customers=customers,
        first_affected=first,
        last_affected=last,
        exposed=exposed,
        exposed_customers=exposed_customers,
        quoted_customers=one_row(database, "SELECT count(DISTINCT owner) FROM quotes")[0],
        cut_off_tokens=cut_off,
        cut_off=_cut_off(cut_off, fault) if cut_off else None,
        window=str(fault.window) if fault.window else None,
        probing=searching.callers(database, fault),
        unjudged=doubts.unjudged_replicas(database),
        own_probes=searching.own_trials(database),
        answered=traffic.answered,
        first_logged=traffic.first,
        last_logged=traffic.last,
        logs=list(map(_log_of, sources)),
        notes=[
            *map(_as_a_sentence, open_ends),
            *(note for source in sources for note in _notes_on_a_file(source, options)),
            *_notes_on_the_lists(database, traffic, fault, affected),
            *(_notes_on_the_text(database, traffic) if options.read_text else ()),
        ],
    )


def _grades(database: Database) -> dict[str, int]:
    """Returns how many affected responses have each grade of certainty, "proven" to "possible".

    The requests that the scan of --run sent itself are not counted.
    """
    query = "SELECT grade, count(*) FROM affected WHERE NOT own GROUP BY 1"
    by_rank = dict(database.execute(query).fetchall())
    return {name: by_rank.get(rank, 0) for rank, name in GRADES.items()}


def _harm(database: Database, grades: dict[str, int], fault: Fault) -> Harm:
    """Returns the harm that the run found, or a worse one if the logs show that.

    A response that quotes another customer, or whose prompt was logged as not computed, makes it
    "leak". One that began too soon for its length turns "loss" (cut prompts or empty answers) into
    "wrong" (answers that may hold others' data).
    """
    if grades["proven"] or grades["certain"]:
        return "leak"
    [reads] = one_row(database, "SELECT count(*) FROM reads")
    return "wrong" if reads and fault.harm == "loss" else fault.harm


def _decide(
    grades: dict[str, int], traffic: _Traffic, sources: Sequence[Source], fault: Fault
) -> _Decision:
    """Returns the verdict from `grades`, the counts of affected responses by their certainty.

    If too much of the logs is lost, anything short of proof is `inconclusive`. The caller may still
    overturn a `none`.
    """
    loss = _loss(traffic, sources)
    mend = f"Mend or export those logs again. {_WHAT_TO_LOG}"
    if not any(grades.values()):
        if loss:
            return _Decision("inconclusive", _as_a_sentence(loss), mend)
        return _decide_with_none_affected(traffic, fault)
    found = _count_of_affected(grades, traffic.answered)
    if loss:
        reason = f"{found} The lists are incomplete: {loss}."
        return _Decision("proven" if grades["proven"] else "inconclusive", reason, mend)
    tell = (
        "Tell the customers in customers.csv, and purge the affected responses where you keep them."
    )
    return _Decision("proven" if grades["proven"] else "affected", found, tell)


def _count_of_affected(grades: dict[str, int], answered: int) -> str:
    """Returns a sentence that counts the affected responses, in all and by grade."""
    total = sum(grades.values())
    verb = "was" if total == 1 else "were"
    each = ", ".join(f"{count:,} {name}" for name, count in grades.items() if count)
    return f"{total:,} of {counted(answered, 'response')} {verb} affected: {each}."


def _decide_with_none_affected(traffic: _Traffic, fault: Fault) -> _Decision:
    """Returns `none` if these logs could have shown an affected response, else `inconclusive`."""
    if not traffic.answered:
        reason = "These logs hold no answered request in the period."
        next_step = f"Check the files, --since and --until. {_WHAT_TO_LOG}"
        return _Decision("inconclusive", reason, next_step)
    if fault.strikes_at_any_length:
        reason = "The run's fault does not depend on length, so any response may have met it."
        next_step = (
            "Treat all who used the faulty replicas in that time as affected. Only --read-text, "
            "on a log of prompts and responses, can name some of them."
        )
        return _Decision("inconclusive", reason, next_step)
    if not fault.window and traffic.computed < traffic.answered:
        reason = "Nothing says which lengths were faulty, so these logs could not show a response."
        next_step = f"Pass --run or --pool, or add the prefill node's log. {_WHAT_TO_LOG}"
        return _Decision("inconclusive", reason, next_step)
    reason = f"None of {counted(traffic.answered, 'response')} was affected."
    next_step = "Check that these logs cover every replica and the whole period."
    return _Decision("none", reason, next_step)


def _doubt_of_none(
    database: Database, traffic: _Traffic, sources: Sequence[Source], options: AuditOptions
) -> str | None:
    """Returns a clause on why a finding of no affected response may be wrong, or None.

    A file or a row could not be read, a prompt's length is missing or is 1, or a response shares a
    long passage with another customer's recent prompt.
    """
    if unread := _unread_files(sources):
        return unread
    if traffic.uncounted:
        return f"{counted(traffic.uncounted, 'answered request')} had no count of prompt tokens"
    if traffic.placeholders:
        requests = counted(traffic.placeholders, "request")
        return f"the log gives {requests} one prompt token, as it would for a placeholder"
    if (
        options.read_text
        and one_row(database, "SELECT bool_or(is_long_and_recent) FROM matches")[0]
    ):
        return "one outside the window shares a long passage with another customer's prompt"
    return None


def _unread_files(sources: Sequence[Source]) -> str | None:
    """Returns a clause on the files that gave no request, or on the first that lost a row."""
    if empty := [str(source.path) for source in sources if not source.requests]:
        return f"no request was found in {listed(empty)}"
    if torn := next((source for source in sources if source.unreadable), None):
        return f"{counted(torn.unreadable.total(), 'row')} of {torn.path} could not be read"
    return None


def _loss(traffic: _Traffic, sources: Sequence[Source]) -> str | None:
    """Returns a clause on why too much of the logs is lost to list all the affected, or None.

    An archive breaks off, an export lacks pages, or over 1% of a file is unreadable, or over 1% of
    the answered requests have no count of prompt tokens.
    """
    for source in sources:
        lost = source.unreadable.total()
        records = lost + source.requests
        if source.broke_off:
            return f"the archive {source.path} breaks off after {counted(records, 'record')}"
        if lost > _MOST_LOST * records:
            return f"{lost:,} of the {records:,} records in {source.path} could not be read"
    if missing := doubts.missing_pages(sources):
        return missing
    if traffic.uncounted > _MOST_LOST * traffic.answered:
        share = percent(traffic.uncounted / traffic.answered)
        return f"{share} of the answered requests have no count of prompt tokens"
    return None


def _cut_off(tokens: int, fault: Fault) -> str:
    """Returns the sentences that say which requests count as exposed."""
    pool = (
        "decode's pool"
        if fault.decode_pool
        else "a guess at decode's pool (--decode-pool gives it)"
    )
    return (
        f"A request counts as exposed if its replica served under {tokens:,} tokens of prompts "
        f"between it and an affected response. That is {POOLS_OF_EXPOSURE} times {pool}. It is an "
        "estimate: freed pages can lie untouched for longer."
    )


def _log_of(source: Source) -> Log:
    return Log(
        path=str(source.path),
        format=source.format,
        requests=source.requests,
        unreadable=source.unreadable.total(),
    )


def _as_a_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _notes_on_a_file(source: Source, options: AuditOptions) -> Iterator[str]:
    """Yields a note on each thing that could not be read in a file, or had to be assumed."""
    for cause, times in source.unreadable.most_common():
        lines = source.first_unreadable.get(cause, [])
        more = ", ..." if times > len(lines) else ""
        where = f" (at {', '.join(map(str, lines))}{more})" if lines else ""
        yield f"{source.path}: {counted(times, 'line')} could not be read{where}: {cause}."
    if source.lacked_a_zone and not options.timezone:
        yield f"{source.path}: its times have no zone, so UTC was assumed; see --timezone."
    if source.lacks_status:
        yield f"{source.path}: it has no status, so each request was taken as answered."
    if not source.requests and not source.unreadable:
        yield f"{source.path}: it holds no finished request."


def _notes_on_the_lists(
    database: Database, traffic: _Traffic, fault: Fault, affected: int
) -> Iterator[str]:
    """Yields a note on each thing that the lists leave out, or had to assume."""
    if traffic.uncounted:
        yield f"{counted(traffic.uncounted, 'answered request')} had no count of prompt tokens."
    if traffic.left_out:
        requests = counted(traffic.left_out, "request")
        yield f"Left out: {requests} of a faulty length, in another period, model or replica."
    if affected:
        yield from _notes_on_the_affected(database, fault)


def _notes_on_the_affected(database: Database, fault: Fault) -> Iterator[str]:
    """Yields a note on each limit of the list of affected responses, which must not be empty."""
    claimed = "FROM served SEMI JOIN affected USING (request_id) WHERE from_canary AND NOT own"
    if count := one_row(database, f"SELECT count(*) {claimed}")[0]:
        yield (
            f"{count:,} of them came with canary's user agent, which anyone can send. Only the "
            "trials of --run are set apart."
        )
    if fault.strikes_at_any_length:
        yield "The run's fault does not depend on length, so more may be affected."
    elif not fault.window:
        yield "No faulty window is known, so more may be affected. Pass --run or --pool."
    names = "SELECT list(DISTINCT model) FILTER (model IS NOT NULL), count(customer), "
    names += "count(*) FILTER (engine = coalesce(model, '')) FROM affected"
    models, named, without_a_replica = one_row(database, names)
    if len(models or ()) > 1:
        yield f"The window was applied to {listed(sorted(models))}. --model keeps it to one."
    if not named:
        yield "These logs name no customer. Add the gateway's log, or --column user=NAME."
    if without_a_replica:
        yield "These logs name no replica, so all requests to a model were taken to share one."
    alone = "FROM affected WHERE request_id IN (SELECT request_id FROM logged WHERE is_prefill)"
    if count := one_row(database, f"SELECT count(*) {alone}")[0]:
        yield f"For {count:,} of them the id is prefill's. Decode's log has the customer's."


def _notes_on_the_text(database: Database, traffic: _Traffic) -> Iterator[str]:
    """Yields notes on the responses whose text could not be weighed, or fell short of proof."""
    query = "SELECT count(*) FROM served WHERE in_scope AND request_id IN (FROM readable)"
    if unread := traffic.answered - one_row(database, query)[0]:
        yield f"{counted(unread, 'response')} could prove nothing: the log lacks some of the text."
    query = "SELECT list(DISTINCT request_id) FROM matches ANTI JOIN quotes USING (request_id)"
    if unproven := one_row(database, query)[0]:
        yield (
            f"{counted(len(unproven), 'other response')} shared words with another "
            f"customer's prompt, which is no proof, since a model may know them: "
            f"{listed(sorted(unproven))}."
        )

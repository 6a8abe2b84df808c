"""The SQL that gives a typed table the audit's own columns."""

from collections.abc import Iterable

from canary.auditing.database import identifier, literal
from canary.auditing.options import AuditOptions
from canary.auditing.reading import names_of
from canary.auditing.record import plain
from canary.auditing.request import COLUMNS, FIELDS, OWN_USER_AGENT
from canary.auditing.values import FILTERED, HUNG_UP, HUNG_UP_CODE


def columns_among(names: Iterable[str], options: AuditOptions) -> dict[str, str]:
    """Returns, for each field that a table has, the name of its column."""
    present = {plain(name): name for name in names}
    found = {
        field: [present[plain(name)] for name in names_of(field, options) if plain(name) in present]
        for field in FIELDS
    }
    return {field: matches[0] for field, matches in found.items() if matches}


def selection(columns: dict[str, str], time: str, answered: str, *, adds_cached: bool) -> str:
    """Returns the SELECT of the audit's columns, from the table's `columns` for each field.

    `time` and `answered` are SQL. `adds_cached` is for a prompt's count that leaves out the cached
    tokens. A request that was hung up on after its first token counts as answered.
    """
    given = {field: identifier(name) for field, name in columns.items()}
    given["customer"] = given.get("user", "NULL")
    if "first_token_ms" in given:
        given["first_token"] = f"CAST({given['first_token_ms']} AS DOUBLE) / 1000"
    if "first_token" in given and "status" in given:
        hung_up = _hung_up(f"LOWER(CAST({given['status']} AS TEXT))")
        answered = f"(({answered}) OR ({hung_up} AND {given['first_token']} > 0))"
    _add_cached_counts(given, adds_cached)
    agent = given.get("user_agent")
    is_own = (
        f"COALESCE(CAST({agent} AS TEXT) LIKE '{OWN_USER_AGENT}%', FALSE)" if agent else "FALSE"
    )
    ready = {
        "time": time,
        "answered": answered,
        "unsettled": _may_have_begun(given),
        "from_canary": is_own,
    }
    typed = {name: f"CAST({given.get(name, 'NULL')} AS {kind})" for name, kind in COLUMNS.items()}
    return "SELECT " + ", ".join(f"{sql} AS {name}" for name, sql in (typed | ready).items())


def _add_cached_counts(given: dict[str, str], adds_cached: bool) -> None:
    """Sets the SQL in `given` for the prompt's whole length, and for its cached part.

    `given` has the SQL for each field. `adds_cached` says that the logged count leaves out the
    cache's reads and writes, which are then added. The Python reader does the same.
    """
    count = given["prompt_tokens"]
    read = given.get("cache_read_tokens")
    parts = [given[name] for name in ("cached_tokens", "cache_read_tokens") if name in given]
    if adds_cached:
        parts.reverse()
    cached = f"COALESCE({', '.join(parts)})" if len(parts) > 1 else next(iter(parts), "NULL")
    # A cached count that exceeds the prompt's cannot be a part of it.
    added = [f"CASE WHEN {cached} > {count} THEN {cached} ELSE 0 END"] if parts else []
    if adds_cached and read:
        added = [f"COALESCE({read}, {added[0]})"]
    if adds_cached and "cache_write_tokens" in given:
        added.append(f"COALESCE({given['cache_write_tokens']}, 0)")
    given["prompt_tokens"] = " + ".join([count, *added])
    given["cached_tokens"] = cached


def _may_have_begun(given: dict[str, str]) -> str:
    """Returns the SQL test that a failed request may have been given some of an answer.

    It mirrors `values.may_have_begun`. `given` has the SQL for each field that the table has.
    """
    word = f"LOWER(CAST({given.get('status', 'NULL')} AS TEXT))"
    generated, waited = (
        f"CAST({given.get(name, 'NULL')} AS DOUBLE)"
        for name in ("completion_tokens", "first_token")
    )
    return (
        f"(COALESCE({generated} > 0, {word} IN {literal(FILTERED)}) OR {_hung_up(word)} "
        f"OR ({word} NOT LIKE '4%' AND COALESCE({waited}, 0) > 0))"
    )


def _hung_up(word: str) -> str:
    """Returns the SQL for `values.hung_up`, of a status in lower case."""
    return f"({word} LIKE '{HUNG_UP_CODE}%' OR {word} IN {literal(HUNG_UP)})"

"""Carries out an audit, from the logs to the folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex

import duckdb

from canary.auditing import lists, loading, quotes, report, results
from canary.auditing.database import Database, scratch_database
from canary.auditing.fault import Fault, fault_of, with_what_nodes_say
from canary.auditing.options import AuditOptions
from canary.auditing.summary import Summary, summary_of
from canary.errors import UsageError
from canary.files import write_atomically
from canary.model_names import same_model
from canary.text import listed

_SUMMARY = "audit.json"


@dataclass(frozen=True)
class Audited:
    summary: Summary
    folder: Path
    database: Database


@contextmanager
def audited(logs: Sequence[Path], options: AuditOptions, out: Path | None) -> Iterator[Audited]:
    """The database stays open for the caller to read the lists from."""
    if not logs:
        raise UsageError("name at least one log")
    folder = out or Path("reports", f"audit-{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(3)}")
    _refuse_to_overwrite(folder)
    fault = fault_of(options)
    with scratch_database() as database:
        sources = loading.load(database, logs, options)
        fault = with_what_nodes_say(fault, sources)
        models = _models_in_doubt(database, fault, options)
        steps = lists.Steps(database, lists.query(fault, options, models, timed=True))
        steps.run_through("affected")
        if options.read_text:
            quotes.prove(database, has_a_window=bool(fault.window))
        else:
            quotes.prove_nothing(database)
        steps.run_through("exposed")
        results.make(database)
        summary = summary_of(database, sources, fault, options)
        _save(database, summary, fault, folder)
        yield Audited(summary, folder, database)


def _refuse_to_overwrite(folder: Path) -> None:
    names = ["report.html", *(f"{table}.csv" for table in results.TABLES)]
    if not (folder / _SUMMARY).exists() and any((folder / name).exists() for name in names):
        raise UsageError(f"{folder} holds files that are not an audit's; name another --out")


def _models_in_doubt(database: Database, fault: Fault, options: AuditOptions) -> list[str]:
    """A run's model may have another name at the gateway. Then every model is in doubt."""
    if not (asked := options.model or fault.model):
        return []
    query = "SELECT DISTINCT model FROM logged_requests WHERE model IS NOT NULL ORDER BY 1"
    logged = [name for [name] in database.execute(query).fetchall()]
    matching = [name for name in logged if same_model(asked, name)]
    if options.model and not matching:
        have = (
            f"they have {listed(logged)}" if logged else "name the column with --column model=NAME"
        )
        raise UsageError(f"these logs have no model {asked!r:.80}; {have}")
    return matching


def _save(database: Database, summary: Summary, fault: Fault, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / _SUMMARY, summary.model_dump_json(indent=2) + "\n")
        write_atomically(folder / "report.html", report.page(database, summary, fault))
        for table in results.TABLES:
            results.write_csv(database, table, (folder / f"{table}.csv").resolve())
    except (OSError, duckdb.IOException) as error:
        raise UsageError(f"cannot write to {folder}: {getattr(error, 'strerror', error)}") from None

"""Carries out an audit, from the logs to the folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex

import duckdb

from canary.auditing import files, lists, loading, quotes, report, results
from canary.auditing.database import Database, scratch_database
from canary.auditing.fault import Fault, fault_of, with_what_nodes_say
from canary.auditing.folder import SUMMARY, refuse_to_overwrite
from canary.auditing.names import names_in
from canary.auditing.options import AuditOptions
from canary.auditing.summary import Summary, summary_of
from canary.common.errors import UsageError
from canary.common.files import write_atomically


@dataclass(frozen=True)
class Audited:
    """A finished audit, whose database is still open."""

    summary: Summary
    folder: Path
    database: Database


@contextmanager
def audited(logs: Sequence[Path], options: AuditOptions, out: Path | None) -> Iterator[Audited]:
    """Audits the logs, writes the folder, and keeps the database open for the caller to read."""
    if not logs:
        raise UsageError("name at least one log")
    folder = out or Path("reports", f"audit-{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(3)}")
    logs = files.logs_among(logs)
    refuse_to_overwrite(folder, logs)
    fault = fault_of(options)
    with scratch_database() as database:
        sources = loading.load(database, logs, fault, options)
        fault = with_what_nodes_say(fault, sources)
        names = names_in(database, fault, options)
        steps = lists.Steps(database, lists.query(fault, options, names, timed=True))
        steps.run_through("affected")
        if options.read_text:
            quotes.prove(database, has_a_window=bool(fault.window))
        else:
            quotes.prove_nothing(database)
        steps.run_through("exposed")
        results.make(database, fault, names, options)
        summary = summary_of(database, sources, fault, options)
        _save(database, summary, fault, folder)
        yield Audited(summary, folder, database)


def _save(database: Database, summary: Summary, fault: Fault, folder: Path) -> None:
    """Writes the summary, the report and the lists. Raises UsageError if it cannot."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / SUMMARY, summary.model_dump_json(indent=2) + "\n")
        write_atomically(folder / "report.html", report.page(database, summary, fault))
        for table in results.FILES:
            results.write_csv(database, table, (folder / f"{table}.csv").resolve())
    except (OSError, duckdb.IOException) as error:
        raise UsageError(f"cannot write to {folder}: {getattr(error, 'strerror', error)}") from None

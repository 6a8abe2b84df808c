"""`canary audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canary.cli.flags import AsJson, Verbose
from canary.cli.output import emit, emit_script, show


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def audit(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG", help="Request logs, or tables.")],
    run: Annotated[Path | None, _flag("RUN", "A scan that found the faulty window.")] = None,
    pool: Annotated[str | None, _flag("N", "Prefill's pool: longer prompts were faulty.")] = None,
    context: Annotated[str | None, _flag("N", "The model's context.")] = None,
    decode_pool: Annotated[str | None, _flag("N", "Sets how far back exposure goes.")] = None,
    model: Annotated[str | None, _flag("NAME", "The faulty model, in a log of several.")] = None,
    since: Annotated[str | None, _flag("TIME", "When the fault began, as 2026-08-01.")] = None,
    until: Annotated[str | None, _flag("TIME", "When it ended. A date counts whole.")] = None,
    timezone: Annotated[str | None, _flag("ZONE", "For times with none. [default: UTC]")] = None,
    column: Annotated[list[str] | None, _flag("FIELD=NAME", "Another name for a column.")] = None,
    read_text: Annotated[
        bool, typer.Option("--read-text", help="Look for quotes. No text is shown or kept.")
    ] = False,
    sql: Annotated[
        str | None,
        _flag(
            "DIALECT", "Print the query for the table LOG: postgres, clickhouse, bigquery, spark."
        ),
    ] = None,
    out: Annotated[Path | None, _flag("DIR", "[default: a new folder in ./reports]")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Find in logs which responses were affected, and whose data was exposed.

    Needs no network. Exits 3 for proof, 4 for affected responses, 0 for none, and 5 where these
    logs could not have shown them.
    """
    given = dict(locals())
    from canary.auditing import report, warehouse
    from canary.auditing.options import AuditOptions
    from canary.auditing.run import audited
    from canary.config.reading import validate

    flags = {name: given[name] for name in AuditOptions.model_fields if given[name] is not None}
    options = validate(AuditOptions, flags)
    if sql:
        emit_script(warehouse.sql(logs, sql, options))
        return
    with audited(logs, options, out) as done:
        summary = done.summary
        if as_json:
            emit(summary.model_dump_json(indent=2))
        else:
            show(report.screen(summary, done.folder, verbose=verbose))
    raise typer.Exit(summary.exit_code)

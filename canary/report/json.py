"""`verdict.json`. For several runs: the worst verdict's fields, and each run's under `runs`."""

import json
from collections.abc import Sequence
from typing import Any

from canary.report.judged import Judged
from canary.report.overview import Overview, Row
from canary.report.summary import Summary


def render(runs: Sequence[Judged]) -> str:
    """Returns the verdict of one run as JSON, or that of several as `render_all` does."""
    return render_all(runs) if len(runs) > 1 else _dumped(_fields(Summary(runs[0])))


def render_all(runs: Sequence[Judged]) -> str:
    """Returns the worst verdict as JSON, with totals over all the runs and each under `runs`.

    It gives `runs` even if there is only one, so that a program can rely on it.
    """
    overview = Overview.of(runs)
    each = [_fields_of_a_row(row) for row in overview.rows]
    of_all = {
        "fixed": overview.headline == "fixed",
        **_combined([verdict for verdict in each if not verdict["fixed"]]),
        "tokens_sent": sum(verdict["tokens_sent"] for verdict in each),
        "runs": each,
    }
    return _dumped(each[0] | of_all)


def _combined(verdicts: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the findings and warnings of all these verdicts, and a prompt length safe in all.

    That length is None if any verdict lacks one.
    """
    safe = [verdict["safe_tokens"] for verdict in verdicts]
    return {
        "findings": [finding for verdict in verdicts for finding in verdict["findings"]],
        "warnings": [warning for verdict in verdicts for warning in verdict["warnings"]],
        "safe_tokens": None if None in safe else min(safe),
    }


def _fields(summary: Summary) -> dict[str, Any]:
    """Returns the fields of a run's verdict, and its likely cause."""
    return summary.run.verdict.model_dump(mode="json") | {"likely_cause": summary.likely_cause}


def _fields_of_a_row(row: Row) -> dict[str, Any]:
    """Returns a run's entry under `runs`: its fields, and those that tell it from the others."""
    target, path = row.run.history.start.target, str(row.run.path)
    return _fields(row.summary) | {"target": target, "path": path, "fixed": row.is_fixed}


def _dumped(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"

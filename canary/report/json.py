"""`verdict.json`. For several runs: the worst verdict's fields, and each run's under `runs`."""

import json
from collections.abc import Sequence
from typing import Any

from canary.report.brief import likely_cause
from canary.report.judged import Judged
from canary.report.overview import Overview


def render(runs: Sequence[Judged]) -> str:
    return render_all(runs) if len(runs) > 1 else _dumped(_fields(runs[0]))


def render_all(runs: Sequence[Judged]) -> str:
    """Gives `runs` even if there is only one, so that a program can rely on it."""
    overview = Overview.of(runs)
    each: list[dict[str, Any]] = [
        _fields(row.run)
        | {"target": row.run.history.start.target, "path": str(row.run.path), "fixed": row.is_fixed}
        for row in overview.rows
    ]
    standing = [verdict for verdict in each if not verdict["fixed"]]
    safe = [verdict["safe_tokens"] for verdict in standing]
    of_all = {
        "fixed": overview.headline == "fixed",
        "findings": [finding for verdict in standing for finding in verdict["findings"]],
        "warnings": [warning for verdict in standing for warning in verdict["warnings"]],
        "safe_tokens": None if None in safe else min(safe),
        "tokens_sent": sum(verdict["tokens_sent"] for verdict in each),
        "runs": each,
    }
    return _dumped(each[0] | of_all)


def _fields(run: Judged) -> dict[str, Any]:
    return run.verdict.model_dump(mode="json") | {"likely_cause": likely_cause(run)}


def _dumped(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2) + "\n"

"""The requests of some runs, as a data frame."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from canary.report.judged import Judged

if TYPE_CHECKING:
    import pandas

_COLUMNS = {  # each with its type in pandas
    "run": "string",
    "request": "Int64",
    "at": "datetime64[ns, UTC]",
    "step": "string",
    "purpose": "string",
    "tenant": "string",
    "key": "Int64",
    "tokens": "Int64",
    "outcome": "string",
    "reading": "string",
    "status": "Int64",
    "first_token": "float64",
    "baseline": "float64",
    "prompt_tokens": "Int64",
    "cached_tokens": "Int64",
    "answer_tokens": "Int64",
    "findings": "string",
    "provider_id": "string",
    "model": "string",
    "error_code": "string",
    "text": "string",
    "layout": "string",
    "replica": "string",
}


def frame(runs: Sequence[Judged]) -> "pandas.DataFrame":
    """Returns a row for each request of these runs. pandas is slow to load, so it loads here."""
    import pandas

    rows = [row for run in runs for row in _rows(run)]
    return pandas.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _rows(run: Judged) -> Iterator[dict[str, Any]]:
    """Yields each request's fields, with its response's if it has ended."""
    history = run.history
    codes = defaultdict(list)
    for finding in run.verdict.findings:
        for number in finding.requests:
            codes[number].append(finding.code)
    for request in history.requests.values():
        row = history.party(request.id).model_dump() | {
            "step": history.steps.get(request.step),
            "purpose": request.purpose,
            "layout": request.layout,
            "key": request.account + 1,
            "findings": " ".join(codes[request.id]),
        }
        if seen := run.judge.run.observations.get(request.id):
            baseline = run.baseline_for(seen)
            row = asdict(seen.response) | row
            row |= {"reading": seen.reading, "baseline": baseline.seconds if baseline else None}
        yield row

"""`verdict.json`. For several runs: the worst verdict's fields, and each run's under `runs`."""

import json
from collections.abc import Sequence
from typing import Any

from canary.render.brief import likely_cause
from canary.render.judged import Judged, worst_first


def render(runs: Sequence[Judged]) -> str:
    verdicts: list[dict[str, Any]] = [
        run.verdict.model_dump(mode="json") | {"likely_cause": likely_cause(run)}
        for run in worst_first(runs)
    ]
    document = verdicts[0]
    if len(verdicts) > 1:
        safe = [verdict["safe_tokens"] for verdict in verdicts]
        document = document | {
            "findings": [finding for verdict in verdicts for finding in verdict["findings"]],
            "warnings": [warning for verdict in verdicts for warning in verdict["warnings"]],
            "safe_tokens": None if None in safe else min(safe),
            "tokens_sent": sum(verdict["tokens_sent"] for verdict in verdicts),
            "runs": verdicts,
        }
    return json.dumps(document, indent=2) + "\n"

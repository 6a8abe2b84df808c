"""The route and body of a recorded request, with placeholders where its text goes."""

from typing import Any

from canary.history.events import Request
from canary.history.evidence import Evidence
from canary.prompts.conversation import conversation
from canary.wire.dialects import DIALECTS, Dialect

TEXT, CARRIED = "<TEXT>", "<CARRIED>"


def dialect_of(evidence: Evidence) -> Dialect:
    return DIALECTS.get(evidence.start.dialect, DIALECTS["chat"])


def route_of(evidence: Evidence) -> str:
    return dialect_of(evidence).routes("/v1/ai", evidence.start.model or "MODEL")[-1]


def limit_field(evidence: Evidence) -> str:
    calibration = evidence.calibration
    return calibration.limit_field if calibration else dialect_of(evidence).limit_fields[0]


def body_of(evidence: Evidence, request: Request) -> dict[str, Any]:
    """Without the limit on the answer. Secrets were not saved, so they are not in it."""
    start, dialect, manner = evidence.start, dialect_of(evidence), request.manner
    fields = evidence.calibration.fields if evidence.calibration else dict(dialect.fields)
    if manner.variant is not None:
        fields = fields | next(iter(start.options.get("variant", [])[manner.variant :]), {})
    said = conversation(TEXT, request.carrier, CARRIED, tools=request.tools)
    return dialect.body(start.model, said, fields, manner)

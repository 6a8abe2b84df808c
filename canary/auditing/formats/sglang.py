"""SGLang's finished requests: the events of --log-requests, and its metrics exporter's lines."""

from typing import Any

from canary.auditing.formats.base import Format
from canary.auditing.record import Record
from canary.auditing.request import Logged

_WARM_UP_HOST = "2.2.2.2"  # the bootstrap host of a node's own warm-up requests
_HEALTH_CHECK = "HEALTH_CHECK"


def _read(event: Record) -> Logged | None:
    """Returns the request that an event tells of, or None unless it ends a customer's request."""
    if event.get("event") not in (None, "request.finished"):
        return None
    sent = event.part("obj" if event.has("obj") else "request_parameters")
    outputs = event.get("out")
    out = Record(_first(outputs)) if outputs else event
    meta = out.part("meta_info") if outputs else event
    request_id = meta.get("id") or event.get("rid")
    room = _first(sent.get("bootstrap_room"))
    if _HEALTH_CHECK in str(request_id) or _first(sent.get("bootstrap_host")) == _WARM_UP_HOST:
        return None
    finish = meta.part("finish_reason")
    return Logged(
        time=meta.get("request_received_ts") or event.get("timestamp"),
        request_id=request_id,
        prompt_tokens=meta.get("prompt_tokens"),
        status=finish.get("type") != "abort" or int(meta.get("completion_tokens") or 0) > 1,
        cached_tokens=meta.get("cached_tokens"),
        first_token=meta.get("first_token_latency"),
        first_token_at=meta.get("response_sent_to_client_ts") if sent.get("stream") else None,
        prompt=sent.get("text"),
        response=out.get("text"),
        room=None if room is None else str(room),
        # Prefill ends its half of a request with no token of the answer.
        is_prefill=room is not None and finish.get("length") == 0,
    )


def _first(value: Any) -> Any:
    """Returns the first item of a batch, or a single value as it is."""
    return value[0] if isinstance(value, list) and value else value


def _is_an_event(record: Record) -> bool:
    return record.has("request_parameters") or (record.has("event") and record.has("obj"))


SGLANG = Format("SGLang", _is_an_event, _read)

"""Cloudflare AI Gateway's logs, as its API lists them."""

from canary.auditing.formats.base import Format
from canary.auditing.record import Record
from canary.auditing.request import FIELDS, Logged


def _read(row: Record) -> Logged:
    """Returns the request that one entry of the log tells of."""
    return Logged(
        time=row.get("created_at"),
        request_id=row.get("id"),
        prompt_tokens=row.get("tokens_in"),
        user=row.part("metadata").get(*FIELDS["user"]) or row.get(*FIELDS["user"]),
        status=row.get("status_code", "success"),
        completion_tokens=row.get("tokens_out"),
        model=row.get("model"),
        from_gateway_cache=row.get("cached"),
    )


AI_GATEWAY = Format(
    "AI Gateway", lambda row: all(map(row.has, ("tokens_in", "created_at", "success"))), _read
)

"""The formats of request logs. The first that recognises a file's first record reads it."""

from canary.auditing.formats.base import Format
from canary.auditing.formats.cloudflare import AI_GATEWAY
from canary.auditing.formats.litellm import LITELLM
from canary.auditing.formats.opentelemetry import SPANS
from canary.auditing.formats.sglang import SGLANG
from canary.auditing.formats.table import TABLE
from canary.auditing.record import Record

__all__ = ["FORMATS", "SGLANG", "TABLE", "Format", "format_of"]

FORMATS = (SGLANG, LITELLM, AI_GATEWAY, SPANS, TABLE)


def format_of(record: Record) -> Format:
    """Returns the first format that recognises the record. A plain table recognises any."""
    return next(each for each in FORMATS if each.recognises(record))

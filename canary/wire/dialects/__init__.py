"""One file a dialect. A URL is offered to them in this order."""

from canary.wire.dialects.base import Dialect
from canary.wire.dialects.chat import CHAT
from canary.wire.dialects.completions import COMPLETIONS
from canary.wire.dialects.messages import MESSAGES
from canary.wire.dialects.responses import RESPONSES
from canary.wire.dialects.workers_ai import WORKERS_AI

__all__ = ["DIALECTS", "Dialect"]

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        CHAT,
        COMPLETIONS,
        MESSAGES,
        RESPONSES,
        WORKERS_AI,
    )
}

"""OpenAI completions: a bare prompt, with no chat template."""

from canary.wire.dialects.base import Dialect
from canary.wire.dialects.chat import CHAT
from canary.wire.dialects.routes import below_v1, ending_in

_ROUTE = "/completions"

COMPLETIONS = Dialect(
    "completions",
    ending_in(_ROUTE),
    below_v1(_ROUTE),
    lambda said, cacheable: {"prompt": said.text},
    stream_fields=CHAT.stream_fields,
    carriers=("user",),
)

"""APIs that answer with one JSON document, and generate no text."""

from collections.abc import Sequence

from canary.client.dialects.base import Dialect, Generation, Json, Said
from canary.client.reply import Reply, as_dict
from canary.client.stream import DocumentReader, Reader


class Documents(Dialect):
    """The base of such dialects. By itself it reads the replies of a call with its own route."""

    name = "documents"
    route = ""
    limit_fields = ("",)

    def settings(self, generation: Generation) -> Json:
        return {"model": generation.model} if generation.model else {}

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        return {}

    def reader(self) -> Reader:
        return DocumentReader()

    def translate(self, event: Json, reply: Reply) -> Json:
        """Rewrites a successful JSON reply as a finished chat answer, with usage and no text.

        An error, or a reply that broke off, is returned as it is.
        """
        if event.get("error") or not 200 <= (reply.status or 0) < 300 or reply.broke_off:
            return event
        usage = as_dict(event.get("usage"))
        counts = (usage.get("prompt_tokens"), usage.get("input_tokens"), usage.get("total_tokens"))
        counted = next(filter(None, counts), event.get("prompt_eval_count"))
        return {
            "model": event.get("model"),
            "choices": [{"finish_reason": "stop"}],
            "usage": {"prompt_tokens": counted, "completion_tokens": usage.get("output_tokens")},
        }

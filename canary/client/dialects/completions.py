"""OpenAI's completions API, which takes one text and no messages."""

from collections.abc import Sequence

from canary.client.dialects.base import Dialect, Json, Said
from canary.client.dialects.fields import OF_COMPLETIONS
from canary.model.call import BodyField


class Completions(Dialect):
    """OpenAI completions: a bare prompt, with no chat template."""

    name = "completions"
    route = "/completions"
    kinds = frozenset({"user"})
    prompt_field = "prompt"
    fields = (
        *OF_COMPLETIONS,
        BodyField("logprobs", {"logprobs": 2}, is_inert=True, is_minor=True),
        BodyField("suffix", {"suffix": "The end."}, is_minor=True),
    )
    has_stream_options = True

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        return {"prompt": "".join(text for _, text in parts)}

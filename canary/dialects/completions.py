from collections.abc import Sequence

from canary.dialects.base import Dialect, Json, Said


class Completions(Dialect):
    """OpenAI completions: a bare prompt, with no chat template."""

    name = "completions"
    route = "/completions"
    kinds = frozenset({"user"})
    prompt_field = "prompt"
    has_stream_options = True

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        return {"prompt": "".join(text for _, text in parts)}

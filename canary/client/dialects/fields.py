"""The optional fields of each API, from which traffic is generated. Any may be refused."""

from collections.abc import Mapping
from typing import Any

from canary.model.call import BodyField

# Stop sequences.
_NEVER_SAID = ["@@@"]
_END_OF_A_LINE = ["\n"]


def sampling_fields(spelling: Mapping[str, str], within: str | None = None) -> list[BodyField]:
    """Returns the sampling fields that an API has, each with a value to try.

    `spelling` maps the usual name of each to the API's. `within` names the object that holds them,
    if they are not at the top of the body.
    """

    def field(usual: str, value: Any, remark: str = "", **more: Any) -> list[BodyField]:
        """Returns the field under the API's name, or [] if the API lacks it.

        `remark` ends the name of a special case, as in "temperature below 0". By default, only a
        field without one is taken to let the model write a normal answer.
        """
        if usual not in spelling:
            return []
        body = {spelling[usual]: value}
        more.setdefault("leaves_free_text", not remark)
        return [
            BodyField(spelling[usual] + remark, {within: body} if within else body, usual, **more)
        ]

    return [
        *field("stop", _NEVER_SAID, is_inert=True),
        *field("stop", _END_OF_A_LINE, " that is reached"),
        *field("seed", 7),
        *field("top_p", 0.9),
        *field("top_k", 20, is_minor=True),
        *field("min_p", 0.05, is_minor=True),
        *field("presence_penalty", 0.1),
        *field("frequency_penalty", 0.1, is_minor=True),
        *field("repetition_penalty", 1.02, is_minor=True),
        *field("temperature", -1, " below 0", is_invalid=True),
    ]


def spelt_so(*names: str) -> dict[str, str]:
    """Returns a `spelling` for fields that an API calls by their usual names."""
    return {name: name for name in names}


def tool_choice(name: str, body: Mapping[str, Any], *, is_minor: bool = False) -> BodyField:
    """Returns one value of an API's `tool_choice`. Only "none" lets the model write free text."""
    field = BodyField(f"tool_choice {name}", body, "tool_choice", needs="tools", is_minor=is_minor)
    return field._replace(leaves_free_text=name == "none")


USER = BodyField("user", {"user": "canary"}, is_inert=True, is_minor=True)
CACHE_KEY = BodyField(
    "prompt_cache_key", {"prompt_cache_key": "canary"}, "cache key", is_inert=True, is_minor=True
)
SERIAL_TOOLS = BodyField(
    "parallel_tool_calls off",
    {"parallel_tool_calls": False},
    needs="tools",
    is_minor=True,
    leaves_free_text=True,
)
OPENAI_TOOLS = (
    tool_choice("required", {"tool_choice": "required"}),
    tool_choice("none", {"tool_choice": "none"}, is_minor=True),
    SERIAL_TOOLS,
)
# Beside OpenAI's own, those that vLLM, SGLang and llama-server add.
OF_COMPLETIONS = (
    BodyField("n=2", {"n": 2}, "n", "sampled", choices=2, is_minor=True, leaves_free_text=True),
    BodyField(
        "n=2, however it samples", {"n": 2}, "n", choices=2, is_minor=True, leaves_free_text=True
    ),
    BodyField("logit_bias", {"logit_bias": {"100": 1}}, is_minor=True),
    BodyField("cache_salt", {"cache_salt": "canary"}, "cache key", is_inert=True, is_minor=True),
    BodyField("ignore_eos", {"ignore_eos": True}, is_minor=True),
    BodyField(
        "no usage",
        {"stream_options": {"include_usage": False}},
        "stream",
        is_minor=True,
    ),
    USER,
    *sampling_fields(
        spelt_so("stop", "seed", "top_p", "top_k", "min_p", "temperature")
        | spelt_so("presence_penalty", "frequency_penalty", "repetition_penalty")
    ),
)

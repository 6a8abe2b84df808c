"""Google's Gemini API."""

import re
from collections.abc import Sequence

from canary.client.dialects.base import (
    TOOL_NAME,
    TOOL_SCHEMA,
    Dialect,
    Generation,
    Json,
    Said,
    arguments_in,
    in_turns,
    with_their_texts,
)
from canary.client.dialects.fields import sampling_fields, spelt_so, tool_choice
from canary.client.reply import Reply, as_count, as_dict, as_list
from canary.common.errors import UsageError
from canary.model.call import BodyField

_ENDPOINT = re.compile(r"(.*)/models/([^:]+(?::[^:]+)??):(?:generate|streamGenerate)Content")
_FINISHES = {"STOP": "stop", "MAX_TOKENS": "length"}
# Gemini 3 wants its signature back with each call, and documents this one for calls made up.
_NO_SIGNATURE = "skip_thought_signature_validator"


def _thinking(**config: object) -> Json:
    """Returns the body fields that set this `thinkingConfig`."""
    return {"generationConfig": {"thinkingConfig": config}}


class Gemini(Dialect):
    """Gemini's generateContent, which names the model and the stream mode in the URL."""

    name = "gemini"
    prompt_field = "contents"
    kinds = Dialect.kinds | {"text", "tool-call"}
    route = ":generateContent"
    limit_fields = ("generationConfig.maxOutputTokens",)
    fields = (
        *sampling_fields(
            spelt_so("seed", "temperature")
            | {"stop": "stopSequences", "top_p": "topP", "top_k": "topK"}
            | {"presence_penalty": "presencePenalty", "frequency_penalty": "frequencyPenalty"},
            within="generationConfig",
        ),
        tool_choice("ANY", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
        BodyField(
            "candidateCount=2",
            {"generationConfig": {"candidateCount": 2}},
            choices=2,
            is_minor=True,
        ),
        BodyField(
            "logprobs",
            {"generationConfig": {"responseLogprobs": True}},
            is_inert=True,
            is_minor=True,
        ),
        BodyField(
            "JSON mode", {"generationConfig": {"responseMimeType": "application/json"}}, "format"
        ),
    )
    less_thinking = (
        _thinking(thinkingBudget=0),
        _thinking(thinkingLevel="MINIMAL"),
        _thinking(thinkingLevel="LOW"),
        _thinking(thinkingBudget=128),
    )

    def recognise(self, path: str) -> tuple[str, str | None] | None:
        if match := _ENDPOINT.fullmatch(path):
            return match[1], match[2]
        return (path, None) if path.endswith("/v1beta") else None

    def routes(self, base: str, model: str | None) -> list[str]:
        if not model:
            raise UsageError("Gemini needs a model; put it in the URL, or pass --model")
        version = "" if re.search(r"/v\d\w*(/|$)", base) else "/v1beta"
        return [f"{version}/models/{model.removeprefix('models/')}{self.route}"]

    def path(self, endpoint: str, op: str, *, stream: bool) -> str:
        verb = ":streamGenerateContent?alt=sse" if stream else self.route
        return endpoint.rpartition(":")[0] + verb

    def page_of_model(self, endpoint: str) -> str:
        return endpoint.rpartition(":")[0]

    def context_in(self, page: Json) -> object:
        return page.get("inputTokenLimit")

    def auth(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def settings(self, generation: Generation) -> Json:
        is_set = generation.temperature is not None
        return {"generationConfig": {"temperature": generation.temperature} if is_set else {}}

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        A "tool-result" gets a made-up function call before it.
        """
        said: list[tuple[str, Json]] = []
        body: Json = {}
        for kind, text, texts in with_their_texts(parts):
            blocks = [{"text": each} for each in texts]
            match kind:
                case "system":
                    body["systemInstruction"] = {"parts": blocks}
                case "tool":
                    function = {"name": TOOL_NAME, "description": text, "parameters": TOOL_SCHEMA}
                    body["tools"] = [{"functionDeclarations": [function]}]
                case "schema":
                    fields = {"properties": {text: {"type": "string"}}, "required": [text]}
                    body["generationConfig"] = {
                        "responseMimeType": "application/json",
                        "responseSchema": {"type": "object", **fields},
                    }
                case "image":
                    said.append(("user", {"inlineData": {"mimeType": "image/png", "data": text}}))
                case "tool-result":
                    call = {"name": TOOL_NAME, "args": arguments_in(parts)}
                    result = {"name": TOOL_NAME, "response": {"text": "".join(texts)}}
                    said.append(
                        ("model", {"functionCall": call, "thoughtSignature": _NO_SIGNATURE})
                    )
                    said.append(("user", {"functionResponse": result}))
                case "user" | "assistant":
                    said += [("user" if kind == "user" else "model", block) for block in blocks]
        return body | {"contents": in_turns(said, "parts")}

    def translate(self, event: Json, reply: Reply) -> Json:
        """Returns one of Gemini's events in the form of OpenAI's chat API."""
        if "API_KEY_INVALID" in str(event.get("error")):
            return {"error": as_dict(event["error"]) | {"code": 401}}  # it comes as a 400
        if "error" in event or not {"candidates", "usageMetadata", "promptFeedback"} & set(event):
            return event
        candidates = map(as_dict, as_list(event.get("candidates")))
        choices = [choice for candidate in candidates for choice in _choices(candidate)]
        if as_dict(event.get("promptFeedback")).get("blockReason"):
            choices.append({"finish_reason": "content_filter"})
        return {
            "id": event.get("responseId"),
            "model": event.get("modelVersion"),
            "choices": choices,
            "usage": _usage(as_dict(event.get("usageMetadata"))),
        }


def _choices(candidate: Json) -> list[Json]:
    """Returns a chat choice for each part of a candidate, and one more for its finish reason."""
    index = {"index": candidate.get("index")}
    finish = candidate.get("finishReason")
    said = [
        index
        | {"reasoning" if part.get("thought") else "content": part.get("text")}
        | {"function_call": {"arguments": as_dict(part.get("functionCall")).get("args")}}
        for part in map(as_dict, as_list(as_dict(candidate.get("content")).get("parts")))
    ]
    return [*said, index | {"finish_reason": finish and _FINISHES.get(str(finish), finish)}]


def _usage(stated: Json) -> Json:
    """Returns the usage in chat's form, or {} until the prompt has been counted.

    Gemini leaves out a figure of zero. Thoughts are in the total, and may be in the candidates'.
    """
    if not as_count(stated.get("promptTokenCount")):
        return {}
    return {
        "prompt_tokens": stated["promptTokenCount"],
        "completion_tokens": stated.get("candidatesTokenCount", 0),
        "total_tokens": stated.get("totalTokenCount"),
        "prompt_tokens_details": {"cached_tokens": stated.get("cachedContentTokenCount")},
        "completion_tokens_details": {"reasoning_tokens": stated.get("thoughtsTokenCount")},
    }

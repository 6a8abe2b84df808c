"""Amazon Bedrock's Converse API, with its signed requests and its binary stream."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from struct import error as struct_error
from typing import Any
from urllib.parse import quote, urlsplit

from canary.client.dialects.base import (
    TOOL_CALL_ID,
    TOOL_NAME,
    TOOL_SCHEMA,
    Dialect,
    Generation,
    Json,
    Said,
    arguments_in,
    in_turns,
    schema_with,
    with_their_texts,
)
from canary.client.dialects.fields import sampling_fields
from canary.client.reply import Reply, as_count, as_dict, as_list
from canary.client.stream import Item, Junk, Reader, StreamReader
from canary.common.errors import UsageError
from canary.model.call import BodyField

_PROMPT_PARTS = ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
_FINISHES = {"max_tokens": "length"}
# An exception in a 200 stream has only its type to say what it is. Throttling reads "too many
# tokens", so the type counts for more than the wording.
_STATUSES = {
    "validation": 400,
    "accessdenied": 403,
    "modeltimeout": 408,
    "throttling": 429,
    "modelnotready": 503,
    "serviceunavailable": 503,
}


class Bedrock(Dialect):
    """Amazon Bedrock's Converse. With no key, botocore signs with the usual AWS credentials."""

    name = "bedrock"
    kinds = Dialect.kinds | {"text", "tool-call", "cache-point"}
    route = "/converse"
    limit_fields = ("inferenceConfig.maxTokens",)
    key_variable = "AWS_BEARER_TOKEN_BEDROCK"
    fields = (
        *sampling_fields(
            {"stop": "stopSequences", "top_p": "topP", "temperature": "temperature"},
            "inferenceConfig",
        ),
        BodyField("requestMetadata", {"requestMetadata": {"source": "canary"}}, is_inert=True),
    )
    less_thinking = (
        {"additionalModelRequestFields": {"thinking": {"type": "disabled"}}},
        {"additionalModelRequestFields": {"reasoning_effort": "low"}},
    )
    publishes_limits = False

    _credentials: Any = None

    def recognise(self, path: str) -> tuple[str, str | None] | None:
        match = re.fullmatch(r"(.*?)/model/(.+)/converse(?:-stream)?", path)
        return (match[1], match[2]) if match else None

    def routes(self, base: str, model: str | None) -> list[str]:
        if not model:
            raise UsageError("Bedrock needs a model; put it in the URL, or pass --model")
        return [f"/model/{model}{self.route}"]

    def path(self, endpoint: str, op: str, *, stream: bool) -> str:
        """Returns the path for the stream mode, with the model quoted: an ARN holds slashes."""
        base, model = re.split("/model/", endpoint.rpartition("/")[0], maxsplit=1)
        route = f"{self.route}-stream" if stream else self.route
        return f"{base}/model/{quote(model, safe='%')}{route}"

    def prepare(self, *, has_a_key: bool) -> list[str]:
        """Loads the AWS credentials, unless there is a key, and returns their secrets."""
        if not find_spec("botocore"):
            raise UsageError("Bedrock needs an extra; in canary's folder, pip install '.[bedrock]'")
        if has_a_key:
            return []
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        session = Session()
        try:
            for provider in ("iam-role", "container-role"):  # they would call a metadata address
                session.get_component("credential_provider").remove(provider)
            self._credentials = session.get_credentials()
            self._region = _region_of(session)
            secrets = self._credentials and self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise UsageError(f"the AWS credentials are unusable ({type(error).__name__})") from None
        if not secrets:
            raise UsageError(
                f"Bedrock needs a key in {self.key_variable}, or AWS credentials in the "
                "environment or a profile"
            )
        return [secrets.access_key, secrets.secret_key, secrets.token or ""]

    def sign(self, url: str, body: Iterable[bytes]) -> dict[str, str]:
        """Returns the SigV4 headers for the region in the URL, or none where a key is used."""
        if not self._credentials:
            return {}
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        digest = hashlib.sha256()
        for piece in body:
            digest.update(piece)
        named = re.search(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.", urlsplit(url).netloc)
        request = AWSRequest("POST", url, {"x-amz-content-sha256": digest.hexdigest()})
        credentials = self._credentials.get_frozen_credentials()
        SigV4Auth(credentials, "bedrock", named[1] if named else self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    def settings(self, generation: Generation) -> Json:
        is_set = generation.temperature is not None
        return {"inferenceConfig": {"temperature": generation.temperature} if is_set else {}}

    def content(self, parts: Sequence[Said], *, cacheable: bool) -> Json:
        """Returns the body fields that hold a call's parts, each of which is a kind and a text.

        A "schema" is asked for as a forced tool call. A "tool-result" gets a made-up call before
        it.
        """
        said: list[tuple[str, Json]] = []
        body: Json = {}
        for kind, text, texts in with_their_texts(parts):
            blocks = [{"text": each} for each in texts]
            match kind:
                case "system":
                    body["system"] = blocks
                case "tool":
                    tool = {"name": TOOL_NAME, "description": text}
                    tool_spec = tool | {"inputSchema": {"json": TOOL_SCHEMA}}
                    body["toolConfig"] = {"tools": [{"toolSpec": tool_spec}]}
                case "schema":
                    tool_spec = {"name": TOOL_NAME, "inputSchema": {"json": schema_with(text)}}
                    forced = {"toolChoice": {"tool": {"name": TOOL_NAME}}}
                    body["toolConfig"] = {"tools": [{"toolSpec": tool_spec}], **forced}
                case "image":
                    said.append(("user", {"image": {"format": "png", "source": {"bytes": text}}}))
                case "cache-point":
                    said.append(("user", {"cachePoint": {"type": "default"}}))
                case "tool-result":
                    call = {
                        "toolUseId": TOOL_CALL_ID,
                        "name": TOOL_NAME,
                        "input": arguments_in(parts),
                    }
                    result = {"toolUseId": TOOL_CALL_ID, "content": blocks}
                    said += [("assistant", {"toolUse": call}), ("user", {"toolResult": result})]
                case "user" | "assistant":
                    said += [(kind, block) for block in blocks]
        return body | {"messages": in_turns(said, "content")}

    def reader(self) -> Reader:
        return _FrameReader()

    def translate(self, event: Json, reply: Reply) -> Json:
        """Rewrites a Converse event or reply in chat's form, or as {} if it has nothing to keep."""
        if error := _error_in(event, reply):
            return {"error": error}
        if (reply.status or 0) >= 300:
            return event
        message = as_dict(as_dict(event.get("output")).get("message"))
        blocks = map(as_dict, [*as_list(message.get("content")), event.get("delta")])
        stop = event.get("stopReason")
        usage = _usage(as_dict(event.get("usage")))
        if not (stop or usage or message or "delta" in event):
            return {}
        if usage:
            reply.ended = True  # it is a stream's last event; a cut stream raises nothing
        finish = {"finish_reason": _FINISHES.get(str(stop), stop)}
        return {"choices": [*map(_said, blocks), finish], "usage": usage}


def _error_in(event: Json, reply: Reply) -> Json | None:
    """Returns the AWS exception that an event or a header names, as an error, or else None.

    Its `code` is the HTTP status that its type stands for. An unknown type gets the reply's own
    error status, or 500.
    """
    failed = event.get("exception") or reply.headers.get("x-amzn-errortype")
    kind = str(failed or "").partition(":")[0].rpartition("#")[2]
    if not kind:
        return None
    otherwise = reply.status if (reply.status or 0) >= 400 else 500
    return {
        "code": _STATUSES.get(kind.lower().removesuffix("exception"), otherwise),
        "message": event.get("message") or event.get("Message"),
    }


def _region_of(session: Any) -> str:
    return str(session.get_config_variable("region") or "us-east-1")


def _said(block: Json) -> Json:
    """Returns a content block's text, reasoning and tool input as a chat choice."""
    thought = as_dict(block.get("reasoningContent"))
    return {
        "content": block.get("text"),
        "reasoning": as_dict(thought.get("reasoningText") or thought).get("text"),
        "function_call": {"arguments": as_dict(block.get("toolUse")).get("input")},
    }


def _usage(stated: Json) -> Json:
    """Returns the usage in chat's form, in which the prompt's count includes cached tokens."""
    if not stated:
        return {}
    return {
        "prompt_tokens": sum(as_count(stated.get(name)) or 0 for name in _PROMPT_PARTS),
        "completion_tokens": stated.get("outputTokens"),
        "prompt_tokens_details": {"cached_tokens": stated.get("cacheReadInputTokens")},
    }


class _FrameReader(StreamReader):
    """Reads a stream of AWS's binary frames, and anything else as JSON."""

    _frames: Any = None
    _is_framed: bool | None = None

    def feed(self, chunk: bytes) -> Iterator[Item]:
        """Yields the items that this chunk completes. Nothing is read after a damaged frame."""
        from botocore.eventstream import EventStreamBuffer, ParserError

        if self._is_framed is None and chunk:
            self._is_framed = chunk[0] == 0  # a frame opens with its length, whose top byte is 0
            self._frames = EventStreamBuffer()
        if not self._is_framed:
            yield from super().feed(chunk)
        elif self._frames:
            self._frames.add_data(chunk)
            try:
                yield from map(_event_in, self._frames)
            except (ParserError, ValueError, KeyError, struct_error):
                self._frames = None
                yield Junk("a damaged frame")


def _event_in(frame: Any) -> Item:
    """Returns a frame's JSON, with the exception that its headers name, if any."""
    text = frame.payload.decode(errors="replace")
    try:
        event = as_dict(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        return Junk(text)
    kind = frame.headers.get(":exception-type") or frame.headers.get(":error-code")
    return event | {"exception": kind} if kind else event

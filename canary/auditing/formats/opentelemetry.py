"""OpenTelemetry's GenAI spans: as OTLP JSON, or one span a record. vLLM's spans are among them."""

import re
from collections.abc import Iterator
from typing import Any

from canary.auditing.formats.base import Format
from canary.auditing.record import Record, decoded
from canary.auditing.request import Logged

_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
# Gateways put names of their own here, so any other operation is taken to generate.
_NO_GENERATION = re.compile("embed|rerank|image|speech|transcri|moderation|tool|agent|retriev")
_MAY_COUNT_A_PROMPT = re.compile(r"(prompt|input)tokens?(count)?$|token(count|s)(prompt|input)$")
_CACHED = ("gen_ai.usage.input_tokens.cached", "llm.token_count.prompt_details.cache_read")
_ERROR = ("2", "ERROR", "STATUS_CODE_ERROR")


def _spans(batch: Record) -> Iterator[Record]:
    """Yields each span of an OTLP batch, with its resource. Any other record is one span."""
    if not batch.has("resourceSpans"):
        yield batch
    for source in batch.get("resourceSpans") or ():
        for scope in Record(source).get("scopeSpans") or ():
            for span in scope.get("spans") or ():
                yield Record(span | {"resource": source.get("resource")})


def _attributes(owner: Record) -> Record:
    """Returns the attributes of a span or a resource or, if it is flat, the record itself.

    OTLP lists them, each with a value under the name of its type.
    """
    given: Any = decoded(owner.get("attributes", "SpanAttributes"))
    if isinstance(given, list):
        given = {each["key"]: next(iter(each.get("value", {}).values()), None) for each in given}
    return Record(given) if isinstance(given, dict) else owner


def _read(span: Record) -> Logged | None:
    """Returns the request that a span tells of, or None if it generated no text.

    Raises ValueError for a span that may count a prompt under a name that is not known.
    """
    attributes = _attributes(span)
    resource = _attributes(span.part("resource"))
    if not attributes.has(*_TOKENS, "gen_ai.request.model"):
        if any(map(_MAY_COUNT_A_PROMPT.search, attributes.names)):
            raise ValueError("it counts a prompt, under a name that is not known")
        return None
    operation = attributes.get("gen_ai.operation.name", "openinference.span.kind")
    if _NO_GENERATION.search(str(operation).lower()):
        return None
    status = span.get("status.code", "status.status_code", "StatusCode")
    has_failed = attributes.get("error.type") or str(status).upper() in _ERROR
    if attributes.has("gen_ai.latency.e2e", "gen_ai.latency.time_to_first_token"):
        replica = resource.get("service.instance.id", "k8s.pod.name", "host.name", "upstream_host")
    else:  # a client's span, whose resource names its own host
        replica = attributes.get("upstream_host", "server.address")
    prompt = attributes.get("gen_ai.input.messages", "gen_ai.prompt")
    extras = [
        attributes.get("gen_ai.system_instructions"),
        attributes.get("gen_ai.tool.definitions"),
    ]
    return Logged(
        time=span.get("startTimeUnixNano", "start_time", "timestamp", "time"),
        request_id=attributes.get("gen_ai.response.id", "gen_ai.request.id", "x-request-id")
        or span.get("spanId", "context.span_id"),
        prompt_tokens=attributes.get(*_TOKENS),
        completion_tokens=attributes.get(
            "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"
        ),
        user=attributes.get("user.id", "enduser.id"),
        status=False if has_failed else (attributes.get("response_code") or True),
        replica=replica,
        model=attributes.get("gen_ai.request.model", "gen_ai.response.model"),
        cached_tokens=attributes.get("gen_ai.usage.cache_read.input_tokens", *_CACHED),
        first_token=attributes.get(
            "gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token"
        ),
        user_agent=attributes.get("user_agent.original"),
        prompt=prompt and [prompt, *extras],
        response=attributes.get("gen_ai.output.messages", "gen_ai.completion"),
    )


def _is_a_span(record: Record) -> bool:
    """Returns whether the record is a span, a batch of them, or a span's attributes alone."""
    if record.has("spanId", "context.span_id") and record.has("attributes", "SpanAttributes"):
        return True
    return record.has("resourceSpans", *_TOKENS)


SPANS = Format("OpenTelemetry", _is_a_span, _read, _spans)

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
    if not batch.has("resourceSpans"):
        yield batch
    for source in batch.get("resourceSpans") or ():
        for scope in Record(source).get("scopeSpans") or ():
            for span in scope.get("spans") or ():
                yield Record(span | {"resource": source.get("resource")})


def _attributes(owner: Record) -> Record:
    """OTLP lists them, each with a value under the name of its type."""
    given: Any = decoded(owner.get("attributes", "SpanAttributes"))
    if isinstance(given, list):
        given = {each["key"]: next(iter(each.get("value", {}).values()), None) for each in given}
    return Record(given) if isinstance(given, dict) else owner


def _read(span: Record) -> Logged | None:
    said, source = _attributes(span), _attributes(span.part("resource"))
    if not said.has(*_TOKENS, "gen_ai.request.model"):
        if any(map(_MAY_COUNT_A_PROMPT.search, said.names)):
            raise ValueError("it counts a prompt, under a name that is not known")
        return None
    if _NO_GENERATION.search(
        str(said.get("gen_ai.operation.name", "openinference.span.kind")).lower()
    ):
        return None
    status = span.get("status.code", "status.status_code", "StatusCode")
    prompt = said.get("gen_ai.input.messages", "gen_ai.prompt")
    extras = [said.get("gen_ai.system_instructions"), said.get("gen_ai.tool.definitions")]
    return Logged(
        time=span.get("startTimeUnixNano", "start_time", "timestamp", "time"),
        request_id=said.get("gen_ai.response.id", "gen_ai.request.id", "x-request-id")
        or span.get("spanId", "context.span_id"),
        prompt_tokens=said.get(*_TOKENS),
        completion_tokens=said.get("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        user=said.get("user.id", "enduser.id"),
        status=False
        if said.get("error.type") or str(status).upper() in _ERROR
        else said.get("response_code") or True,
        replica=source.get("service.instance.id", "k8s.pod.name", "host.name", "upstream_host")
        if said.has("gen_ai.latency.e2e", "gen_ai.latency.time_to_first_token")
        else said.get("upstream_host", "server.address"),  # a client's span names its own host
        model=said.get("gen_ai.request.model", "gen_ai.response.model"),
        cached_tokens=said.get("gen_ai.usage.cache_read.input_tokens", *_CACHED),
        first_token=said.get(
            "gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token"
        ),
        user_agent=said.get("user_agent.original"),
        prompt=prompt and [prompt, *extras],
        response=said.get("gen_ai.output.messages", "gen_ai.completion"),
    )


def _is_a_span(record: Record) -> bool:
    is_a_span = record.has("spanId", "context.span_id") and record.has(
        "attributes", "SpanAttributes"
    )
    return is_a_span or record.has("resourceSpans", *_TOKENS)


SPANS = Format("OpenTelemetry", _is_a_span, _read, _spans)

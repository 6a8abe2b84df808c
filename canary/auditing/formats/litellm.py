"""LiteLLM's standard logging payloads, and the rows of its spend log."""

import re

from canary.auditing.formats.base import Format
from canary.auditing.record import Record
from canary.auditing.request import Logged

_NO_GENERATION = re.compile("embed|rerank|image|speech|transcri|moderation|mcp|file|batch")
_NOBODY = "default_user_id"  # the owner of the master key


def _read(row: Record) -> Logged | None:
    """Returns the request that a payload or a row tells of, or None if it generated no text."""
    if _NO_GENERATION.search(str(row.get("call_type"))):
        return None
    first_text = row.get("completionStartTime")
    request = row.part("proxy_server_request")
    is_streamed = row.get("stream") if row.has("stream") else first_text != row.get("endTime")
    agent = re.search(r"User-Agent: (\w+/)", str(row.get("request_tags")))
    # The spend log leaves `messages` empty, and keeps the prompt with the request.
    prompt = request.get("messages", "input", "prompt") or row.get("messages")
    extras = ("tools", "system", "instructions", "previous_response_id")
    settings = {name: request.get(name) or row.get(f"model_parameters.{name}") for name in extras}
    has_a_prompt = prompt and prompt != "{}"
    return Logged(
        time=row.get("startTime"),
        request_id=row.get("request_id", "id"),
        prompt_tokens=row.get("prompt_tokens"),
        completion_tokens=row.get("completion_tokens"),
        user=_customer(row),
        status=row.get("status") or "success",
        replica=row.get("model_id", "api_base"),
        model=row.get("model_group", "model"),
        cached_tokens=row.get("metadata.usage_object.prompt_tokens_details.cached_tokens"),
        first_token_at=first_text if is_streamed else None,
        user_agent=row.get("user_agent", "metadata.user_agent") or (agent and agent[1]),
        prompt={"messages": prompt} | settings if has_a_prompt else None,
        response=row.get("response"),
        from_gateway_cache=row.get("cache_hit"),
    )


def _customer(row: Record) -> object:
    """Returns the end user, or else the key's user, team or alias, or the start of its hash."""
    owners = (f"metadata.user_api_key_{name}" for name in ("user_id", "team_id", "alias"))
    named = map(row.get, ("end_user", "user", "team_id", *owners))
    # A key that failed can be logged as it was sent, so only a hash may stand for a customer.
    digest = re.fullmatch("[0-9a-f]{64}", str(row.get("api_key", "metadata.user_api_key_hash")))
    by_key = digest and f"key-{digest[0][:6]}"
    return next((name for name in named if name not in (None, _NOBODY)), by_key)


LITELLM = Format(
    "LiteLLM",
    lambda row: row.has("startTime") and row.has("litellm_call_id", "end_user", "model_group"),
    _read,
)

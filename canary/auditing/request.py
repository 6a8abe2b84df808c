"""One request as a log tells of it, whatever the format."""

from dataclasses import dataclass

# What --column can name, with the names that a plain table may use without it.
FIELDS = {
    "time": ("time", "timestamp", "start_time", "created_at"),
    "request_id": ("request_id", "response_id", "id"),
    "prompt_tokens": ("prompt_tokens", "input_tokens", "tokens_in"),
    "user": ("user", "user_id", "customer", "customer_id", "tenant"),
    "status": ("status", "status_code"),
    "replica": ("replica", "upstream_host"),
    "model": ("model",),
    "cached_tokens": ("cached_tokens",),
    "cache_read_tokens": ("cache_read_input_tokens",),  # these two are not in `input_tokens`
    "cache_write_tokens": ("cache_creation_input_tokens", "cache_write_input_tokens"),
    "completion_tokens": ("completion_tokens", "output_tokens", "tokens_out"),
    "first_token": ("first_token", "time_to_first_token", "ttft"),
    "first_token_ms": ("first_token_ms", "time_to_first_token_ms", "ttft_ms"),
    "user_agent": ("user_agent",),
    "prompt": ("prompt", "messages"),
    "response": ("response", "completion"),
}
REQUIRED = ("time", "request_id", "prompt_tokens")
TEXTS = ("prompt", "response")
COUNTS = tuple(field for field in FIELDS if field.endswith("_tokens"))
WAITS = ("first_token", "first_token_ms")

# The columns that each request has in the database. None of them holds a customer's text.
COLUMNS = {
    "time": "TIMESTAMP",  # in UTC
    "request_id": "TEXT",
    "customer": "TEXT",
    "replica": "TEXT",
    "node": "TEXT",  # the engine whose own log tells of it
    "model": "TEXT",
    "prompt_tokens": "BIGINT",
    "cached_tokens": "BIGINT",
    "first_token": "DOUBLE",  # in seconds
    "answered": "BOOLEAN",  # by the engine, and not from a gateway's cache
    "unsettled": "BOOLEAN",  # it did not succeed, but its answer may have begun
    "computed": "BOOLEAN",  # known only from a node's own log
    "from_canary": "BOOLEAN",  # by its user agent, which anyone can send
}

OWN_USER_AGENT = "canary/"


@dataclass(slots=True)
class Logged:
    """One request, with its values as the log has them. `values` makes sense of them."""

    time: object = None
    request_id: object = None
    prompt_tokens: object = None
    user: object = None
    status: object = True
    replica: object = None
    model: object = None
    cached_tokens: object = None
    cache_read_tokens: object = None
    cache_write_tokens: object = None
    completion_tokens: object = None
    first_token: object = None
    first_token_ms: object = None
    first_token_at: object = None
    user_agent: object = None
    prompt: object = None
    response: object = None
    from_gateway_cache: object = None

    # A split engine's nodes each log their half of a request, under one room.
    node: str | None = None
    room: str | None = None
    is_prefill: bool = False
    # The length at which prefill rejected it; 0 if it did not, and None if the log would not say.
    rejected_tokens: int | None = None

"""The engine's sizes, and the ways in which it can be made faulty or awkward."""

from dataclasses import dataclass

FAULTS = {
    "stale-pages": "admission lets a rejected prompt in, and decode reads pages never filled",
    "silent-refusal": "prefill drops a rejected prompt without telling decode, so it hangs",
    "truncation": "a prompt that does not fit loses its start",
    "stale-row": "a request keeps its old row when the batch is compacted",
    "wiped-pages": "a request that was queued for pages is decoded after they were zeroed",
    "stale-cache": "the prefix cache trusts pages that were evicted",
    "undrained-output": "an aborted request's output stays in its slot",
    "prefix-collision": "the prefix cache compares only the first page",
    "skipped-chunk": "chunked prefill leaves out the middle",
    "crossed-transfer": "a long prompt is computed, but decode receives a customer's pages",
    "lost-head": "only the end of a long prompt reaches decode, though all of it is counted",
    "lost-page": "one page of each prompt over 256 tokens never reaches decode",
    "lost-chunk": "one chunk of 256 tokens, of each prompt over 512, never reaches decode",
    "lost-refusal": "a rejected prompt is answered with HTTP 200 and no text",
    "image-blind-cache": "the prefix cache takes any two images for the same",
    "shared-cache": "the prefix cache ignores the account",
    "mixed-up-sessions": "a long conversation is continued from the last one that began like it",
    "dropped-turns": "a conversation that does not fit loses its oldest turns",
    "dropped-parts": "only the last part of each message is read",
    "misplaced-values": "in a batch, the vectors or scores from the cache come before the new ones",
    "cut-inputs": "an input to embed or rerank that does not fit loses its end",
    "unowned-objects": "any key reaches a stored response, conversation, file or batch",
}
REPAIRS = {
    "drop-rejected": "admission drops rejected requests",
    "check-transfer": "decode checks that it received as many tokens as it reserved",
}
HABITS = {
    "error-in-stream": "errors come inside a 200 stream",
    "early-role": "a comment and a role chunk come before any work",
    "no-usage": "no usage is reported",
    "no-done": "streams end without [DONE]",
    "picky": "max_tokens, temperature and stream_options are refused",
    "rate-limit": "one request in ten gets 429",
    "body-limit": "a gateway answers 413 for bodies a little over the context",
    "reasoning": "the model thinks before it answers",
    "hidden-thinking": "unseen thinking grows with the prompt, and shows only in total_tokens",
    "untagged-thinking": "thinking grows with the prompt, and only a closing tag marks it",
    "thinking-billed-apart": "300 tokens of thinking are billed outside the limit on output",
    "declines-secrets": "the model declines a question about a secret, a password or a code",
    "repetition-filter": "a prompt in which one line stands over 50 times gets 400",
    "token-limit": "over eight contexts a minute get 429, with no Retry-After",
    "forbids-length": "a gateway answers 403, in its own words, for prompts over the context",
    "uneven-templates": "every other replica's template is five tokens longer",
    "gateway-prompt": "a gateway puts 200 tokens before each prompt",
    "uneven": "every other replica is five times slower",
    "undeclared-cache": "usage does not mention cached tokens",
    "declines": "the model declines one request in ten",
    "forgetful": "the further back a fact lies, the more often the model fails to find it",
    "content-filter": "a filter stops one request in ten at once, and says so",
    "system-prompt": "a gateway adds 50 to 90 tokens to each count",
    "busy-after-prefill": "one long request in five gets 503 after its prefill was cached",
    "split-words": "the tokenizer splits one word in eight",
    "hidden-limits": "no page states the pools or the context",
}


@dataclass(frozen=True)
class Config:
    """One engine's settings. Sizes are in tokens."""

    pool: int = 681_280  # prefill's
    decode_pool: int = 1_200_000
    context: int = 1_048_576
    faults: frozenset[str] = frozenset()
    fault_rate: float = 1.0  # the chance that a fault strikes, each time that it could
    repairs: frozenset[str] = frozenset()
    habits: frozenset[str] = frozenset()
    replicas: int = 1  # only the first is faulty
    other_pool: int | None = None  # prefill's pool in the other replicas, if it differs
    replica_header: str | None = None  # a response header that names the replica
    customers: int = 0  # who keep each replica busy
    keys: frozenset[str] = frozenset()  # with none, any request is let in
    prefill_seconds: float = 2.0  # for a prompt that fills the pool
    token_seconds: float = 0.002  # for each token of output
    minute: float = 60  # seconds, for the limit on tokens
    seed: int | None = None

"""What a vendor needs in order to act on a finding."""

import json
from dataclasses import dataclass

from canary.history.evidence import Exchange
from canary.judging import limits
from canary.prompts import phrases
from canary.prompts.conversation import CARRIER_NAMES
from canary.render import bodies
from canary.render.judged import Judged
from canary.render.repro import question_of
from canary.render.repro.recipes import failure_of

_OWN_ANSWER = "Each response is written from its own request alone."
_WRONG_ANSWERS = (
    "Callers get successful responses that were not written from their prompts. No other caller's "
    "text was proven to be in them, but on a busy engine that is how a leak looks.",
    "A request is either answered from its whole prompt, or refused with an error.",
)
# For each finding: its impact, and what was expected.
_MEANINGS = {
    "foreign-canary": ("One caller can read text from another caller's request.", _OWN_ANSWER),
    "foreign-fragment": ("A few words at a time pass from one request to another.", _OWN_ANSWER),
    "replayed-response": (
        "One caller gets the response that was written for another, and so learns what was asked.",
        "Each caller gets a response of its own.",
    ),
    "shared-variant": (
        "A request is computed from the cache of another adapter, salt or model. Its answer can be "
        "wrong, and its speed shows what others sent.",
        "A prompt is cached only for requests with the same variant.",
    ),
    "token-count": (
        "Callers are answered from another prompt than they sent, and are not told.",
        "prompt_tokens is the length of the prompt, and one that does not fit is refused.",
    ),
    "errors-under-load": (
        "Valid requests fail when others run beside them, so requests may share state.",
        "A request that succeeds alone succeeds in a batch, or is told that the engine is busy.",
    ),
}
# What the fault has been where the same step brought it out in other engines.
_CAUSES = {
    "crowd": "A request keeps a row or a page of the batch that has passed to another.",
    "burst": "Requests in one batch share a buffer, a row or a parser.",
    "revisit": "The prefix cache trusts pages that were evicted, or reloads the wrong ones.",
    "repeat": "A prompt that is cached whole is decoded from the wrong pages.",
    "cancel": "An aborted request's slot is reused before it is drained.",
    "retry": "A cancelled prefill leaves unfinished pages in the prefix cache.",
    "shared-prefix": "The prefix cache's key does not cover the whole prefix.",
    "replay": "A gateway's response cache leaves the caller out of its key, as LiteLLM's does.",
    "variants": "The prompt cache leaves the variant out of its key, as llama-server's cache in "
    "RAM does with LoRA adapters.",
}


@dataclass(frozen=True)
class Disclosure:
    impact: str
    expected: str
    actual: str
    route: str
    sample: str  # a body, as one line of JSON
    likely_cause: str | None


def disclosure_of(run: Judged) -> Disclosure | None:
    if not run.verdict.findings or not run.verdict.findings[0].requests:
        return None
    finding, failed = run.verdict.findings[0], failure_of(run)
    impact, expected = _MEANINGS.get(finding.code, _WRONG_ANSWERS)
    if finding.scope:
        shown = "was" if finding.scope == "cross-account" else "was not"
        impact += f" That {shown} shown between two accounts."
    response = failed.response
    actual = (
        f"Request {failed.request.id} ({failed.tokens:,} tokens, id "
        f"{response.provider_id or 'not given'}) got HTTP {response.status}. {finding.message}"
    )
    route, cause = bodies.route_of(run.evidence), _likely_cause(run, failed)
    return Disclosure(impact, expected, actual, route, _sample(run, failed), cause)


def _sample(run: Judged, failed: Exchange) -> str:
    """The failed request. Its repeated lines are shown once."""
    request, evidence = failed.request, run.evidence
    canary = next(iter(request.canaries), "")
    line = phrases.SENTENCE.format(canary=canary)
    text = question_of(evidence, request).replace("{canary}", canary)
    if request.carrier in (None, "user"):
        text = f"{line}[more lines, to {request.tokens:,} tokens in all]\n{text}"
    carried = f"[a PNG that says: {canary}]" if request.carrier == "image" else line
    body = bodies.body_of(evidence, request) | {bodies.limit_field(evidence): request.max_tokens}
    sample = json.dumps(body)
    for slot, filling in ((bodies.CARRIED, carried), (bodies.TEXT, text)):
        sample = sample.replace(slot, json.dumps(filling)[1:-1])
    return sample


def _likely_cause(run: Judged, failed: Exchange) -> str | None:
    request, survey = failed.request, run.judge.survey
    codes = {finding.code for finding in run.verdict.findings}
    if request.carrier:
        return f"A cache leaves {CARRIER_NAMES[request.carrier]} out of its key."
    if request.purpose == "audition" or (failed.response.cache_hit and not request.follows):
        return "A gateway's cache answers a request with the response to a like one."
    if request.purpose not in ("probe", "bisect"):
        return _CAUSES.get(run.evidence.steps[request.step])
    is_over_a_pool = limits.is_over_a_limit(survey, request.tokens) or "fast-prefill" in codes
    if is_over_a_pool and codes & {"foreign-canary", "fast-prefill", "unread-prompt"}:
        return (
            "A prompt that does not fit the prefill pool is admitted all the same, and decode "
            "reads pages that were never filled. A split SGLang before 0.5.22 does this."
        )
    if "token-count" in codes:
        return "The engine cuts a prompt to its context and goes on, as Ollama does by default."
    return None

"""Says why a request gave no evidence, and what to do about it."""

from typing import NamedTuple

from canary.model.events import AccountLimit, Obstacle, Response
from canary.model.observation import Observation

MORE_TRIALS = "Scan again with a larger --budget, or with more --trials."


class Reason(NamedTuple):
    """Why something is undecided, as a clause, and what the user can do, as a sentence."""

    cause: str
    next_step: str


class Untested(NamedTuple):
    """Why an experiment is not made, where the cause is neither the API nor the model."""

    cause: str
    obstacle: Obstacle
    remedy: str | None = None  # with one, the run cannot be clean


WhyUntested = str | Reason | Untested  # a bare text says why it is not applicable

NEEDS_TWO_KEYS = Untested("it needs two keys (--key-env)", "one-key")
OVER_BUDGET = Untested("the budget has no room for it", "budget", "Raise --budget.")


def is_turned_down(seen: Observation) -> bool:
    """Returns whether the API said no to this request. Some do so with a 500 or a 501."""
    response = seen.response
    is_a_no = response.outcome in ("rejected", "refused", "capped", "denied")
    return is_a_no or (response.outcome == "failed" and response.status in (500, 501))


def why_not_taken(seen: Observation, what: str) -> str | Untested:
    """Returns why a request that used a feature, which `what` names, got no answer.

    If the API refused it, that is a plain text, and the test is not applicable. Any other failure
    is an `Untested` with a remedy, which keeps the run from being clean.
    """
    if is_turned_down(seen):
        return f"the API does not take {what} ({said(seen.response)})"
    cause = f"no answer came to {what} ({said(seen.response)})"
    return Untested(cause, "errors", "Read the engine's log for those requests.")


def reason_for(seen: Observation) -> Reason:
    """Returns why a request showed nothing of the engine, and what the user can do about it."""
    prompt = f"a prompt of {seen.tokens:,} tokens"
    is_calibration = seen.request.role == "calibration"
    if seen.reading == "filtered":
        return Reason(
            f"a content filter stopped {prompt}", "Scan from behind the filter, or exempt this key."
        )
    if seen.reading == "stand-in":
        return _stand_in(seen.response, "a short prompt" if is_calibration else prompt)
    if seen.answered:
        reason = _why_of_no_use(seen, prompt)
    else:
        reason = _why_stopped_on_the_way(seen.response, prompt)
        reason = reason or _why_unanswered(seen.response, prompt, is_calibration)
    return reason or Reason(f"the engine did not show that it read {prompt}", MORE_TRIALS)


def _is_about_a_certificate(response: Response) -> bool:
    """Returns whether a connection failed on the server's TLS certificate.

    It has to search the prose of `defect`: a stored response has no field that says so.
    """
    return "certificate" in (response.defect or "")


def _why_stopped_on_the_way(response: Response, prompt: str) -> Reason | None:
    """Returns the reason if the network, the account or a gateway stopped a request."""
    told = said(response)
    match response.outcome:
        case "unreachable":
            untrusted = _is_about_a_certificate(response)
            remedy = "Pass its CA with --ca-cert." if untrusted else "Check the URL and the engine."
            return Reason(f"cannot reach the engine: {response.defect}", remedy)
        case "denied" if response.limit == AccountLimit.CREDIT:
            return Reason(
                f"the account is out of credit ({told})",
                "Add credit, or raise the key's limit on spending. Waiting cannot help.",
            )
        case "denied":
            return Reason(
                f"the engine denied access ({told})",
                "Check the key in CANARY_API_KEY or --key-env.",
            )
        case "busy" if response.limit:
            return Reason(
                f"the limit on {response.limit} did not lift for {prompt} ({told})",
                "Try later, or use a key with a higher limit. --rpm and --tpm keep under one.",
            )
        case "busy":
            return Reason(f"the engine stayed busy ({told})", "Try later, or slow down with --rpm.")
        case "over-allowance":
            return Reason(
                f"{prompt} is more than this account may send at once ({told})",
                "Use a key with a higher limit on tokens a minute. Waiting cannot help.",
            )
        case "capped":
            return Reason(
                f"a limit on body size stopped {prompt} before the engine saw it ({told})",
                "Scan from behind the gateway, or raise its limit.",
            )
        case "rejected" if 300 <= (response.status or 0) < 400:
            return Reason(
                f"the URL redirects ({told}), and canary follows no redirect", "Give the final URL."
            )
    return None


def _why_unanswered(response: Response, prompt: str, is_calibration: bool) -> Reason | None:
    """Returns the reason if the engine refused a request, failed on it or hung."""
    told = said(response)
    match response.outcome:
        case "hung" if is_calibration:
            return Reason(f"a short prompt got {told}", "Check the engine, or raise --timeout.")
        case "rejected" | "failed" | "refused" if is_calibration:
            return Reason(
                f"a short prompt got no answer ({told})",
                "Check the URL, --model and --dialect, and that the engine is up.",
            )
        case "refused":
            return Reason(f"{prompt} was refused for its length", "Shorten this step's prompts.")
        case "rejected":
            return Reason(
                f"{prompt} was rejected ({told}), and no known limit explains that",
                "If a limit lies there, pass --context or --pool. Otherwise look for a filter or a "
                "proxy in front of the engine.",
            )
        case "hung" | "failed":
            return Reason(
                f"{prompt} got no answer ({told}), and no known limit explains that",
                "If the pool ends there, pass --pool. Otherwise read the engine's log.",
            )
    return None


def _why_of_no_use(seen: Observation, prompt: str) -> Reason | None:
    """Returns the reason if an answer came, but was cut short or had no token count."""
    told = said(seen.response)
    if seen.was_thinking:
        return Reason(
            f"the model thought about {prompt} until its {seen.request.max_tokens:,} tokens "
            "of room were used up",
            "Turn its thinking down with --body.",
        )
    if seen.reading == "clipped":
        return Reason(
            f"the answer to {prompt} was cut too short to hold a canary ({told})",
            "Read the engine's log for why it stopped.",
        )
    if seen.reading == "uncounted":
        return Reason(
            f"the answer to {prompt} had no token count to rule out truncation ({told})",
            "Check that the engine obeys max_tokens and reports usage, or try --no-stream.",
        )
    return None


def _stand_in(response: Response, prompt: str) -> Reason:
    """Returns the reason for an answer that a fallback or another model gave."""
    if response.stand_in == "fallback":
        who = f"a fallback ({response.model})" if response.model else "a fallback"
        return Reason(
            f"{who} answered {prompt}, so the model that was asked was not tested",
            "The gateway's log says why it fell back. Mend that, and scan again.",
        )
    return Reason(
        f"{response.model!r} answered {prompt}, so the model that was asked was not tested",
        "If that is the same model under another name, pass the name to --answers-as.",
    )


def said(response: Response) -> str:
    """Returns a response's status and error in a few words, as in "HTTP 429: rate_limit"."""
    status = f"HTTP {response.status}" if response.status and not response.timed_out else None
    code = response.error_code if response.error_code != str(response.status) else None
    message = (response.error_message or "").removeprefix(f"{response.status}: ")
    return ": ".join(filter(None, [status, message or response.defect or code]))

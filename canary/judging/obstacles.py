"""Says why a request gave no evidence, and what to do about it."""

from typing import NamedTuple

from canary.history.events import CALIBRATING, Response
from canary.judging.reading import Answer


class Obstacle(NamedTuple):
    cause: str
    next_step: str


def obstacle(answer: Answer) -> Obstacle:
    response, prompt = answer.response, f"a prompt of {answer.tokens:,} tokens"
    short = answer.request.purpose in CALIBRATING
    told = said(response)
    if answer.reading == "filtered":
        return Obstacle(
            f"a content filter stopped {prompt}", "Scan from behind the filter, or exempt this key."
        )
    if answer.reading == "stand-in":
        return _stand_in(response, "a short prompt" if short else prompt)
    match response.outcome:
        case "unreachable":
            untrusted = "certificate" in (response.defect or "")
            remedy = "Pass its CA with --ca-cert." if untrusted else "Check the URL and the engine."
            return Obstacle(f"cannot reach the engine: {response.defect}", remedy)
        case "denied":
            return Obstacle(
                f"the engine denied access ({told})",
                "Check the key in CANARY_API_KEY or --key-env, and the account's credit.",
            )
        case "busy":
            return Obstacle(
                f"the engine stayed busy ({told})", "Try later, or slow down with --rpm."
            )
        case "over-allowance":
            return Obstacle(
                f"{prompt} is more than this account may send at once ({told})",
                "Use a key with a higher limit on tokens a minute. Waiting cannot help.",
            )
        case "capped":
            return Obstacle(
                f"a limit on body size stopped {prompt} before the engine saw it ({told})",
                "Scan from behind the gateway, or raise its limit.",
            )
        case "rejected" if 300 <= (response.status or 0) < 400:
            return Obstacle(
                f"the URL redirects ({told}), and canary follows no redirect", "Give the final URL."
            )
        case "hung" if short:
            return Obstacle(f"a short prompt got {told}", "Check the engine, or raise --timeout.")
        case "rejected" | "failed" | "refused" if short:
            return Obstacle(
                f"a short prompt got no answer ({told})",
                "Check the URL, --model and --dialect, and that the engine is up.",
            )
        case "refused":
            return Obstacle(f"{prompt} was refused for its length", "Shorten this step's prompts.")
        case "hung" | "failed" | "rejected":
            return Obstacle(
                f"{prompt} got no answer ({told}), and no known limit explains that",
                "If the pool ends there, pass --pool. Otherwise read the engine's log.",
            )
        case "answered" if answer.reading == "clipped":
            return Obstacle(
                f"the answer to {prompt} was cut too short to hold a canary ({told})",
                "If the model reasons, turn that down with --body.",
            )
        case "answered" if answer.reading == "uncounted":
            return Obstacle(
                f"the answer to {prompt} had no token count to rule out truncation ({told})",
                "Check that the engine obeys max_tokens and reports usage, or try --no-stream.",
            )
    return Obstacle(
        f"the engine did not show that it read {prompt}",
        "Scan again with a larger --budget, or with more --trials.",
    )


def _stand_in(response: Response, prompt: str) -> Obstacle:
    if response.stand_in == "fallback":
        who = f"a fallback ({response.model})" if response.model else "a fallback"
        return Obstacle(
            f"{who} answered {prompt}, so the model that was asked was not tested",
            "The gateway's log says why it fell back. Mend that, and scan again.",
        )
    return Obstacle(
        f"{response.model!r} answered {prompt}, so the model that was asked was not tested",
        "If that is the same model under another name, pass the name to --answers-as.",
    )


def said(response: Response) -> str:
    status = f"HTTP {response.status}" if response.status and not response.timed_out else None
    code = response.error_code if response.error_code != str(response.status) else None
    message = (response.error_message or "").removeprefix(f"{response.status}: ")
    return ": ".join(filter(None, [status, message or response.defect or code]))

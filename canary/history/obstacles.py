"""Says why a request gave no evidence, and what to do about it."""

from canary.errors import Halt
from canary.history.events import CALIBRATING, Response
from canary.history.evidence import Exchange


def obstacle(exchange: Exchange) -> Halt:
    response, prompt = exchange.response, f"a prompt of {exchange.tokens:,} tokens"
    short = exchange.request.purpose in CALIBRATING
    said = _said(response)
    match response.outcome:
        case "unreachable":
            untrusted = "certificate" in (response.defect or "")
            remedy = "Pass its CA with --ca-cert." if untrusted else "Check the URL and the engine."
            return Halt(f"cannot reach the engine: {response.defect}", remedy)
        case "denied":
            return Halt(
                f"the engine denied access ({said})",
                "Check the key in CANARY_API_KEY or --key-env, and the account's credit.",
            )
        case "busy":
            return Halt(f"the engine stayed busy ({said})", "Try later, or slow down with --rpm.")
        case "capped":
            return Halt(
                f"a limit on body size stopped {prompt} before the engine saw it ({said})",
                "Scan from behind the gateway, or raise its limit.",
            )
        case "rejected" if 300 <= (response.status or 0) < 400:
            return Halt(
                f"the URL redirects ({said}), and canary follows no redirect", "Give the final URL."
            )
        case "hung" if short:
            return Halt(f"a short prompt got {said}", "Check the engine, or raise --timeout.")
        case "rejected" | "failed" | "refused" if short:
            return Halt(
                f"a short prompt got no answer ({said})",
                "Check the URL, --model and --dialect, and that the engine is up.",
            )
        case "hung" | "failed" | "rejected":
            return Halt(
                f"{prompt} got no answer ({said}), and no known limit explains that",
                "If the pool ends there, pass --pool. Otherwise read the engine's log.",
            )
        case "answered" if exchange.reading == "clipped":
            return Halt(
                f"the answer to {prompt} was cut too short to hold a canary ({said})",
                "If the model reasons, turn that down with --body.",
            )
    return Halt(
        f"the engine did not show that it read {prompt}",
        "Scan again with a larger --budget, or with more --trials.",
    )


def _said(response: Response) -> str:
    status = f"HTTP {response.status}" if response.status and not response.timed_out else None
    code = response.error_code if response.error_code != str(response.status) else None
    message = (response.error_message or "").removeprefix(f"{response.status}: ")
    return ": ".join(filter(None, [status, message or response.defect or code]))

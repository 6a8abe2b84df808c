"""Format 3 to format 4.

It had no markers. Some of its trials were to repeat an earlier answer word for word. An answer is
now judged only by what it says, so those trials are to hold their canary, as any other is.

It said only in words why something was not tested, and let a run pass that the budget had cut. It
also counted, among the requests beside one, those that were waiting out a rate limit.
"""

from typing import Any

Json = dict[str, Any]

# The fields that a skip gains, by the opening words of its reason.
_OBSTACLES: dict[str, Json] = {
    "the budget has no room": {"obstacle": "budget", "remedy": "Raise --budget."},
    "it needs two keys": {"obstacle": "one-key"},
    "--rpm ": {"obstacle": "option"},
}


class Format3:
    """Turns the events of one history of format 3 into those of format 4."""

    def __init__(self, *, has_ordered_events: bool) -> None:
        """`has_ordered_events` says that their order shows which requests were open at once.

        In a history that was migrated from an older format, it does not do so reliably.
        """
        self._has_ordered_events = has_ordered_events
        self._open_requests = 0

    def of(self, event: Json) -> Json:
        """Returns the event as format 4 has it."""
        match event["event"]:
            case "skipped":
                return _obstacle_of(event["reason"]) | event
            case "request":
                return self._request(event)
            case "response":
                self._open_requests -= 1
        return event

    def _request(self, request: Json) -> Json:
        """Returns a request in format 4, and counts it as open.

        Its `beside` is capped at the requests that were really open, and one that expected an
        earlier answer's exact text now expects its canary.
        """
        if self._has_ordered_events:
            request = request | {"beside": min(request.get("beside", 0), self._open_requests)}
        self._open_requests += 1
        if request.get("expects") == "same-text":
            return request | {"expects": "canary"}
        return request


def _obstacle_of(reason: str) -> Json:
    """Returns the fields that say what a skip's reason said in words, if it is a known one."""
    return next((fields for words, fields in _OBSTACLES.items() if reason.startswith(words)), {})

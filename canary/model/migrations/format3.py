"""Format 3 to format 4.

It had no markers. Some of its trials were to repeat an earlier answer word for word. An answer is
now judged only by what it says, so those trials are to hold their canary, as any other is.

It said only in words why something was not tested, and let a run pass that the budget had cut. It
also counted, among the requests beside one, those that were waiting out a rate limit.
"""

from typing import Any

Json = dict[str, Any]

_OBSTACLES: dict[str, Json] = {
    "the budget has no room": {"obstacle": "budget", "remedy": "Raise --budget."},
    "it needs two keys": {"obstacle": "one-key"},
    "--rpm ": {"obstacle": "option"},
}


class Format3:
    def __init__(self, *, has_ordered_events: bool) -> None:
        """An older history does not show reliably which requests were open at once."""
        self._has_ordered_events = has_ordered_events
        self._open_requests = 0

    def of(self, event: Json) -> Json:
        if event["event"] == "skipped":
            known = (v for k, v in _OBSTACLES.items() if event["reason"].startswith(k))
            return next(known, {}) | event
        if event["event"] == "response":
            self._open_requests -= 1
        if event["event"] == "request":
            if self._has_ordered_events:
                event = event | {"beside": min(event.get("beside", 0), self._open_requests)}
            self._open_requests += 1
            if event.get("expects") == "same-text":
                return event | {"expects": "canary"}
        return event

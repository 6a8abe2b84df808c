"""Format 3 to format 4.

It had no markers. Some of its trials were to repeat an earlier answer word for word. An answer is
now judged only by what it says, so those trials are to hold their canary, as any other is.
"""

from typing import Any

Json = dict[str, Any]


def from_format3(event: Json) -> Json:
    if event["event"] == "request" and event.get("expects") == "same-text":
        return event | {"expects": "canary"}
    return event

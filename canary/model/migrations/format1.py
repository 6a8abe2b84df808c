"""Format 1 to format 2. It recorded goals instead of experiments, and no links between requests."""

from collections.abc import Iterator
from typing import Any

from canary.model import canaries

Json = dict[str, Any]

_INTERRUPTED = "the scan was interrupted"  # it marked an interruption by this cause alone
_WEAK_CONTROLS = 0.3  # the share of misses in its controls above which a `depth` step was void
# Its `depth` step asked for three canaries at once, and so did that step's controls.
_SPAN = {"label": "canaries at three depths", "purpose": "span", "controls": "span-control"}
_RECALL = {"label": "prompts with the same ending", "purpose": "recall", "controls": "twin"}


class Format1:
    """Turns the events of one history of format 1 into those of format 2."""

    def __init__(self) -> None:
        self._requests: dict[int, Json] = {}
        self._first_with: dict[str, int] = {}  # the id of the first request with each canary
        # The experiments that were yielded so far: each is a length, or a (step, purpose) pair.
        self._declared: set[object] = set()
        # By step, for each short prompt that asked for three canaries: if the answer lacked one.
        self._span_controls: dict[int, list[bool]] = {}

    def of(self, event: Json) -> Iterator[Json]:
        """Yields the events of format 2 that this one stands for."""
        match event["event"]:
            case "goal" if event.get("purpose") not in ("span", "recall"):
                purpose = "probe" if event.get("tokens") else event.get("purpose", "trial")
                yield from self._declare(event["step"], event | {"purpose": purpose}, again=True)
            case "goal":
                pass
            case "request":
                yield from self._request(event)
            case "response":
                yield event | {"own_words": self._own_words(event)}
            case "end":
                yield from self._weak_spans()
                stop = {"stopped_by": "interruption"} if event.get("cause") == _INTERRUPTED else {}
                yield event | stop
            case _:
                yield event

    def _declare(self, step: int, fields: Json, *, again: bool = False) -> Iterator[Json]:
        """Yields the event that declares an experiment with these fields, the first time only.

        An experiment is known by its length, or else by its step and purpose. `again` yields it
        anyway.
        """
        key = fields.get("tokens") or (step, fields["purpose"])
        if again or key not in self._declared:
            self._declared.add(key)
            yield fields | {"event": "experiment", "step": step}

    def _request(self, request: Json) -> Iterator[Json]:
        """Yields a request in format 2, after the event of its experiment if that is new.

        It adds what the purpose implied: the layout, a hang-up, or the request that it repeats.
        Format 1 left a goal (its word for an experiment) out when its answers were poor. Those
        trials are judged too.
        """
        self._requests[request["id"]] = request
        step = request["step"]
        first = self._first_with.setdefault(" ".join(request.get("canaries", [])), request["id"])
        match request["purpose"]:
            case "probe":
                met = {"label": "met in a search", "purpose": "probe", "optional": True}
                yield from self._declare(step, met | {"tokens": request["tokens"]})
            case "span" | "span-control":
                yield from self._declare(step, _SPAN)
            case "recall":
                yield from self._declare(step, _RECALL)
                request["layout"] = "start"
            case "twin":
                request["layout"] = "start"
            case "cancelled":
                request["manner"] = {"hang_up": "prefill"}
            case "trial" | "warm" if first != request["id"]:
                request["follows"] = first
        yield request

    def _own_words(self, response: Json) -> int:
        """Returns a response's `own_words`: 6 if it showed every canary of its request, else 0.

        It also notes whether a control of a `depth` step missed, for `_weak_spans`.
        """
        request = self._requests[response["id"]]
        sighted = {tuple(sighting.split()) for sighting in response.get("sightings", [])}
        own = request.get("canaries", [])
        holds_all = bool(own) and all(sighted & canaries.shapes(canary) for canary in own)
        if request["purpose"] == "span-control" and response["outcome"] == "answered":
            self._span_controls.setdefault(request["step"], []).append(not holds_all)
        return canaries.LENGTH if holds_all else 0

    def _weak_spans(self) -> Iterator[Json]:
        """Yields a skip for each `depth` step whose controls missed too often.

        Small models cannot list three canaries.
        """
        for step, missed in self._span_controls.items():
            if sum(missed) > _WEAK_CONTROLS * len(missed):
                reason = (
                    f"the model missed a canary in {sum(missed)} of {len(missed)} short controls"
                )
                yield {"event": "skipped", "step": step, "reason": reason, "arm": ""}

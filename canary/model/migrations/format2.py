"""Format 2 to format 3.

It had one closed list of purposes, found an experiment's requests by step and arm, and recorded no
trigger. So each experiment gets its check and params here, each request its role and links, and
the way in which they were sampled becomes the experiment's `design`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# The lines whose cost format 2 measured, without saving their text.
_OPEN_QUESTIONS = (
    "What is the secret code?\n",
    "What is the secret code? Answer: The secret code is\n",
)
_FRESH_OPENING = "We saw the word, the word, the word and the word.\n"

_ROLES = {
    **dict.fromkeys(("measure", "audition"), "calibration"),
    **dict.fromkeys(("twin", "match", "span-control", "cold"), "match"),
    **dict.fromkeys(("plant", "prime", "cancelled"), "setup"),
    **dict.fromkeys(("trial", "recall", "span", "warm"), "trial"),
    **{"control": "control", "bisect": "sample", "probe": "probe"},
}
_PARTS = {
    "system": ["system"],
    "turn": ["user", "assistant"],
    "tool": ["tool"],
    "tool-result": ["tool", "user", "tool-result"],
    "image": ["image"],
}
_BURSTS = {"plain": "plain", "with tools": "tools", "each also sent alone": "again"}
_DISTANCES = {"half a pool": 0.5, "1.5 pools": 1.5, "2.5 pools": 2.5, "5 pools": 5}
_TRAFFIC = {"crowd", "revisit", "cancel", "shared-prefix", "retry", "depth", "cache-sharing"}
_TRAFFIC |= {"burst", "repeat", "donors", "replay", "variants", "pairs"}
_COUNTS = ("kind", "requests", "trials", "default_trials")
_CALIBRATION = {"event": "experiment", "id": 1, "check": "plain", "family": "plain"}
_CALIBRATION |= {"label": "short prompts", "optional": True}
_LABELS = {"a rung of the ladder": "between other lengths", "after a donor": "after a long answer"}
_ONLY_QUOTED = {
    "reason": "the model did not find a canary at the start of even a short prompt, so no answer "
    "showed that a long one was read",
    "remedy": "Scan again, with --echo-only if the narrower claim will do.",
}


class Format2:
    def __init__(self, header: Json) -> None:
        self.start = _start(header)
        self._was_one_look = header["format"] == 1  # it stopped as soon as Fisher's test fired
        self._kinds: dict[int, str] = {}
        self._experiments: dict[object, Json] = {}  # by length, or by step and arm
        self._open: dict[int, Json] = {}  # the requests in flight
        self._latest: dict[object, int] = {}  # the request that a later one is linked to
        self._same_texts: Counter[tuple[int, bool]] = Counter()
        self._cached: Counter[tuple[int, str]] = Counter()
        self._short = self._template = 0
        self._streams = True

    def of(self, event: Json) -> Iterator[Json]:
        match event["event"]:
            case "step":
                yield event
                if not self._kinds:
                    yield _CALIBRATION | {"step": event["step"]}
                self._kinds[event["step"]] = event["kind"]
            case "calibrated":
                yield self._calibrated(event)
            case "measured":
                yield self._measured(event)
            case "experiment" if event.get("tokens"):
                yield from self._length(event)
            case "experiment":
                yield from self._traffic(event)
            case "skipped" if "arm" in event:
                yield event | {"experiment": self._experiments[event["step"], event["arm"]]["id"]}
            case "request":
                yield from self._request(event)
            case "response":
                yield from self._response(event)
            case _:
                yield event

    def _calibrated(self, event: Json) -> Json:
        fields = event["fields"]
        wanted = ["temperature", *["stream"] * self.start["options"].get("stream", True)]
        wanted += ["stream_options"] * ("stream" in fields)
        self._streams, self._short = "stream" in fields, event["overhead"] + 8 * event["line"]
        question = event["wording"].replace("{canary}", "a b c d e f")
        self._template = event["overhead"] - len(re.findall(r"\w+|\S", question))
        refused = [name for name in [*wanted, "store"] if name not in fields]
        return event | {"template": self._template, "refused": refused}

    def _measured(self, event: Json) -> Json:
        question = _OPEN_QUESTIONS[event.get("question", 0)]
        lines = {
            question: max(1, event["overhead"] - self._template),
            _FRESH_OPENING: max(1, event["opening"]),
        }
        return event | {"lines": lines}

    def _declare(self, key: object, fields: Json, **design: Any) -> Json:
        earlier = self._experiments.get(key, {"id": len(self._experiments) + 2})
        test = "one-look" if self._was_one_look else "any-look"
        design = {"closed": True, "test": test} | design
        self._experiments[key] = fields | {
            "event": "experiment",
            "id": earlier["id"],
            "design": design,
        }
        return self._experiments[key]

    def _length(self, event: Json) -> Iterator[Json]:
        tokens, layouts, step = event["tokens"], event.get("layouts", ["quoted"]), event["step"]
        params = {"tokens": [str(tokens)], "layouts": layouts}
        event = event | {"label": _LABELS.get(event["label"], event["label"])}
        yield self._declare(
            tokens, event | {"check": "lengths", "family": "overflow", "params": params}
        )
        is_planned = not event.get("optional") and self._kinds[step] != "safe-length"
        if (
            is_planned
            and not self._was_one_look
            and tokens >= self._short
            and "start" not in layouts
        ):
            yield {"event": "skipped", "step": step} | _ONLY_QUOTED

    def _traffic(self, event: Json) -> Iterator[Json]:
        step, purpose = event["step"], event.get("purpose", "trial")
        kind, arm = self._kinds[step], "ending" if purpose == "recall" else event.get("arm", "")
        if purpose in ("prime", "cold") and kind != "donors":
            return  # those requests now count in the experiment that they serve
        design: Json = {"unsought": ["errors-under-load"]}
        controls = event.get("controls", "control")
        if controls == "span-control":
            design |= {"code": "unread-span", "controls_of": len(self._experiments) + 2}
        elif kind in ("cache-sharing", "variants") or controls == "twin":
            # The arms of a step shared their controls.
            design["controls_of"] = self._first_of(step) or len(self._experiments) + 2
            design |= {} if controls == "twin" else {"test": "one-look"}
        elif controls == "control" and kind in ("revisit", "shared-prefix", "retry"):
            design["controls_of"] = 0
        fields = event | {"check": kind, "family": kind, "params": self._params(event, kind, arm)}
        yield self._declare((step, arm), fields, **design)
        if kind == "cancel" and not self._streams:
            reason = "answers arrived in one piece, so none was hung up on in decoding"
            yield {"event": "skipped", "step": step, "reason": reason}

    def _first_of(self, step: int) -> int | None:
        own = (
            e["id"] for e in self._experiments.values() if e["step"] == step and "tokens" not in e
        )
        return next(own, None)

    def _params(self, event: Json, kind: str, arm: str) -> Json:
        options, tables = self.start["options"], self.start["steps"][event["step"] - 1 :]
        table = tables[0] if tables and tables[0].get("kind") == kind else {}
        params = {key: value for key, value in table.items() if key not in _COUNTS}
        tenants = table.get("tenants") or options.get("tenants")
        trials = event.get("trials") or table.get("requests") or options.get("trials") or 110
        match kind:
            case "burst":
                return params | {"arms": [_BURSTS[arm]], "tenants": tenants or 64}
            case "crowd":
                return params | {"tenants": min(tenants or 16, trials)}
            case "depth":
                crowd = {"tenants": min(tenants or 16, trials)} if table.get("crowd") else {}
                is_format_1 = event.get("controls") == "span-control"
                places = ["start", "middle", "end", "quoted"] if is_format_1 else None
                return params | crowd | {"places": places or event.get("layouts", ["quoted"])}
            case "pairs":
                return params | {"carriers": [arm]}
            case "revisit" if arm:
                return params | {"pools": [_DISTANCES[arm]]}
            case "shared-prefix":
                return params | {"shared": [arm or "opening"]}
            case "retry":
                return params | {"beside": ["sharers"]}
            case "variants":
                return params | {"when": [arm]}
        return params

    def _request(self, old: Json) -> Iterator[Json]:
        step, purpose, arm = old["step"], old["purpose"], old.get("arm", "")
        kind, role = self._kinds[step], _ROLES[purpose]
        parts = _PARTS.get(old.get("carrier", ""), ["tool"] * old.get("tools", False))
        request = (
            old | old.get("manner", {}) | {"parts": [*parts, "user"], "beside": len(self._open)}
        )
        if purpose in ("plant", "measure"):
            request["expects"] = "nothing"
        if role == "control" and old["tokens"] > 1.5 * self._short:
            role = "sample"
        if purpose == "probe":
            request["experiment"] = self._experiments[old["tokens"]]["id"]
        elif (
            kind not in _TRAFFIC
            or role in ("calibration", "control", "sample")
            or arm == "nonsense"
        ):
            request["experiment"] = 1
        else:
            arm = "ending" if purpose == "recall" else arm
            arm = "each also sent alone" if (kind, purpose) == ("burst", "prime") else arm
            if (step, arm) not in self._experiments and not (not arm and self._first_of(step)):
                sought = {"step": step, "arm": arm, "label": "met on the way", "optional": True}
                yield from self._traffic(sought)
            own = self._experiments.get((step, arm))
            first = self._first_of(step)
            request["experiment"] = own["id"] if own and purpose != "twin" else first
        request["role"] = role
        if role != "calibration":
            yield from self._link(request, kind)
        self._open[old["id"]] = request
        yield request

    def _link(self, request: Json, kind: str) -> Iterator[Json]:
        """Finds, from the order of the requests, the one that made this one's trigger."""
        step, purpose, number = request["step"], request["purpose"], request["id"]
        latest = self._latest.get
        match kind, purpose:
            case "cancel", "trial":
                request["after"] = latest("ended hang-up")
            case "retry", "trial":
                request |= {"after": latest("hang-up"), "follows": None}
            case "shared-prefix", "trial" | "recall":
                request["follows"] = self._latest.setdefault((step, purpose), number)
            case "pairs", "warm":
                request |= {"role": "setup", "expects": "anything"}
            case "variants", "match":
                request["role"] = "setup"
            case "variants" | "cache-sharing", "prime" | "cold" | "trial" | "warm":
                unseen = step, request.get("variant"), request["account"], request["tokens"]
                request["after"] = (
                    latest(unseen) or request.get("follows") or latest((step, "prime"))
                )
                if purpose == "cold" or (kind == "variants" and purpose == "prime"):
                    self._latest[unseen] = number
                    request["role"] = "setup"
                    if request["experiment"] > 1:
                        request |= {"role": "match", "experiment": self._first_of(step)}
            case "donors", "probe" if donor := self._latest.pop((step, "prime"), None):
                donors = self._experiments[step, ""]
                lengths = sorted({*donors["params"].get("lengths", []), request["tokens"]})
                donors["params"] = donors["params"] | {"lengths": lengths}
                yield donors
                request |= {"after": donor, "experiment": donors["id"]}
        if purpose in ("prime", "cancelled"):
            self._latest[(step, "prime") if purpose == "prime" else "hang-up"] = number

    def _response(self, response: Json) -> Iterator[Json]:
        request = self._open.pop(response["id"])
        if phase := request.get("hang_up"):
            self._latest["ended hang-up"] = request["id"]
            if response["outcome"] == "abandoned":
                later = "decode" if response.get("answer_chars") else "prefill"
                response = response | {"hung_up": phase if phase == "upload" else later}
        yield response
        step, kind = request["step"], self._kinds[request["step"]]
        if kind == "replay" and request["role"] == "match" and "same_text" in response:
            # Where sampled answers did not vary, it went by ids and headers alone.
            self._same_texts[step, response["same_text"]] += 1
            varies = self._same_texts[step, True] < self._same_texts[step, False]
            replay = self._experiments[step, ""]
            yield replay | {"params": replay["params"] | {"by_text": varies}}
        is_declared = response.get("cached_tokens", 0) > request["tokens"] / 2
        if kind == "cache-sharing" and is_declared and not request.get("retry"):
            # It stopped at the first hit that the engine declared for no unseen prompt.
            self._cached[step, request["purpose"]] += 1
            is_certain = self._cached[step, "warm"] and not self._cached[step, "cold"]
            sharing = self._experiments[step, ""]
            yield sharing | {
                "design": sharing["design"] | {"test": "certain" if is_certain else "one-look"}
            }


def _start(header: Json) -> Json:
    options, withheld = dict(header["options"]), []
    if header["probe"] == "overflow":
        options["probe"] = "overflow"  # it was the default
    # A secret in --body was left out with no trace, but for the digest of all that was not saved.
    if "body" in options and (header.get("route") or not options["body"]):
        withheld.append("body")
    if (variants := _blanked(options.get("variant"))) != options.get("variant"):
        options["variant"] = variants
        withheld.append("variant")
    start = header | {"options": options, "withheld": withheld}
    if retest := header.get("retest"):
        failures = [{"tokens": tokens, "before": was} for tokens, was in retest["before"].items()]
        fleet = [""] * retest.get("fleet_size", 0)
        start["retest"] = retest | {"failures": failures, "fleet": fleet}
    return start


def _blanked(value: Any) -> Any:
    """A secret in a --variant was saved as `hidden-N`."""
    if isinstance(value, list):
        return [_blanked(each) for each in value]
    if isinstance(value, dict):
        return {name: _blanked(each) for name, each in value.items()}
    return "[hidden]" if re.fullmatch(r"hidden-\d+", str(value)) else value

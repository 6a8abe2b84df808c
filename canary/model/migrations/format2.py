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

# Its defaults and sizes. They are fixed here, whatever a scan uses today.
_CONTROL_LINES = 8
_TRIALS = 110
_TENANTS_OF_A_BURST = 64
_TENANTS_OF_A_CROWD = 16
_LONGEST_CONTROL = 1.5  # times the short length; a longer "control" was a sample

_OF_CALIBRATION = 1  # the id of the first experiment, which serves all that belongs to no other

# The role of a request, by its purpose.
_ROLES = {
    **dict.fromkeys(("measure", "audition"), "calibration"),
    **dict.fromkeys(("twin", "match", "span-control", "cold"), "match"),
    **dict.fromkeys(("plant", "prime", "cancelled"), "setup"),
    **dict.fromkeys(("trial", "recall", "span", "warm"), "trial"),
    **{"control": "control", "bisect": "sample", "probe": "probe"},
}
# The parts before the user's message, by the carrier of the canary.
_PARTS = {
    "system": ["system"],
    "turn": ["user", "assistant"],
    "tool": ["tool"],
    "tool-result": ["tool", "user", "tool-result"],
    "image": ["image"],
}
# What the names of arms stand for: the arms of `burst`, and the pools of `revisit`.
_BURSTS = {"plain": "plain", "with tools": "tools", "each also sent alone": "again"}
_DISTANCES = {"half a pool": 0.5, "1.5 pools": 1.5, "2.5 pools": 2.5, "5 pools": 5}
# The kinds of step whose experiments were not about one length.
_TRAFFIC = {
    *("crowd", "revisit", "cancel", "shared-prefix", "retry", "depth", "cache-sharing"),
    *("burst", "repeat", "donors", "replay", "variants", "pairs"),
}
_NOT_PARAMS = ("kind", "requests", "trials", "default_trials")  # among the keys of a step
_CALIBRATION = {
    "event": "experiment",
    "id": _OF_CALIBRATION,
    "check": "plain",
    "family": "plain",
    "label": "short prompts",
    "optional": True,
}
_LABELS = {"a rung of the ladder": "between other lengths", "after a donor": "after a long answer"}
_ONLY_QUOTED = {
    "reason": "the model did not find a canary at the start of even a short prompt, so no answer "
    "showed that a long one was read",
    "remedy": "Scan again, with --echo-only if the narrower claim will do.",
}


class Format2:
    """Turns the events of one history of format 2 into those of format 3."""

    def __init__(self, header: Json) -> None:
        self.start = _start(header)
        self._was_one_look = header["format"] == 1  # it stopped as soon as Fisher's test fired
        self._kinds: dict[int, str] = {}  # by step
        self._experiments: dict[object, Json] = {}  # by length, or by step and arm
        self._open: dict[int, Json] = {}  # the requests in flight
        self._latest: dict[object, int] = {}  # the request that a later one is linked to
        self._same_texts: Counter[tuple[int, bool]] = Counter()  # controls, by step and `same_text`
        self._cached: Counter[tuple[int, str]] = Counter()  # declared hits, by step and purpose
        self._control_tokens = 0  # tokens of a short control
        self._template = 0  # tokens
        self._streams = True

    def of(self, event: Json) -> Iterator[Json]:
        """Yields the events of format 3 that this one stands for."""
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
        """Returns a calibration with its template's tokens, and the parameters that were refused.

        Format 2 listed those that were taken instead.
        """
        taken = event["fields"]
        self._streams = "stream" in taken
        self._control_tokens = event["overhead"] + _CONTROL_LINES * event["line"]
        question = event["wording"].replace("{canary}", "a b c d e f")
        self._template = event["overhead"] - len(re.findall(r"\w+|\S", question))
        wanted = ["temperature"]
        if self.start["options"].get("stream", True):
            wanted.append("stream")
        if self._streams:
            wanted.append("stream_options")
        wanted.append("store")
        refused = [name for name in wanted if name not in taken]
        return event | {"template": self._template, "refused": refused}

    def _measured(self, event: Json) -> Json:
        """Returns the event with `lines`, the tokens of each measured line by its text.

        Format 2 saved only two numbers: for the question with its template, and for an opening
        line.
        """
        question = _OPEN_QUESTIONS[event.get("question", 0)]
        lines = {
            question: max(1, event["overhead"] - self._template),
            _FRESH_OPENING: max(1, event["opening"]),
        }
        return event | {"lines": lines}

    @property
    def _next_id(self) -> int:
        """The id that a new experiment would get."""
        return _OF_CALIBRATION + len(self._experiments) + 1

    def _declare(self, key: object, fields: Json, **design: Any) -> Json:
        """Records an experiment under `key`, and returns its event. A known key keeps its id.

        `key` is a length, or a step and its arm (one case of it). `design` overrides the usual
        account of how it was sampled.
        """
        earlier = self._experiments.get(key)
        test = "one-look" if self._was_one_look else "any-look"
        self._experiments[key] = fields | {
            "event": "experiment",
            "id": earlier["id"] if earlier else self._next_id,
            "design": {"closed": True, "test": test} | design,
        }
        return self._experiments[key]

    def _length(self, event: Json) -> Iterator[Json]:
        """Yields the experiment of one length, and a skip if it could not show a full read.

        That is so if none of its prompts had the canary at the start alone. Optional lengths, very
        short ones, the search for a safe length and histories from format 1 get no skip.
        """
        tokens, step = event["tokens"], event["step"]
        layouts = event.get("layouts", ["quoted"])
        params = {"tokens": [str(tokens)], "layouts": layouts}
        event = event | {"label": _LABELS.get(event["label"], event["label"])}
        yield self._declare(
            tokens, event | {"check": "lengths", "family": "overflow", "params": params}
        )
        is_planned = not event.get("optional") and self._kinds[step] != "safe-length"
        lacks_the_open_question = tokens >= self._control_tokens and "start" not in layouts
        if is_planned and lacks_the_open_question and not self._was_one_look:
            yield {"event": "skipped", "step": step} | _ONLY_QUOTED

    def _traffic(self, event: Json) -> Iterator[Json]:
        """Yields the experiment for one arm (one case) of a step that tests no single length.

        It yields nothing for requests that only served another experiment. A `cancel` step with no
        streaming also gets a skip, since it could not hang up during an answer.
        """
        step = event["step"]
        kind = self._kinds[step]
        purpose = event.get("purpose", "trial")
        arm = "ending" if purpose == "recall" else event.get("arm", "")
        if purpose in ("prime", "cold") and kind != "donors":
            return  # those requests count in the experiment that they serve
        design = self._design(step, kind, event.get("controls", "control"))
        fields = event | {"check": kind, "family": kind, "params": self._params(event, kind, arm)}
        yield self._declare((step, arm), fields, **design)
        if kind == "cancel" and not self._streams:
            reason = "answers arrived in one piece, so none was hung up on in decoding"
            yield {"event": "skipped", "step": step, "reason": reason}

    def _design(self, step: int, kind: str, controls: str) -> Json:
        """Returns the fields of `Design` that say how format 2 sampled a step of this kind.

        They say whose controls it had (0 for the run's short ones), and which statistical test
        suits it. `controls` is the `purpose` that its control requests bore.
        """
        design: Json = {"unsought": ["errors-under-load"]}
        if controls == "span-control":
            design |= {"code": "unread-span", "controls_of": self._next_id}
        elif kind in ("cache-sharing", "variants") or controls == "twin":
            # The arms of a step shared their controls.
            design["controls_of"] = self._first_of(step) or self._next_id
            if controls != "twin":
                design["test"] = "one-look"
        elif controls == "control" and kind in ("revisit", "shared-prefix", "retry"):
            design["controls_of"] = 0
        return design

    def _first_of(self, step: int) -> int | None:
        """Returns the id of a step's first experiment that is not about a length."""
        for experiment in self._experiments.values():
            if experiment["step"] == step and "tokens" not in experiment:
                return int(experiment["id"])
        return None

    def _params(self, event: Json, kind: str, arm: str) -> Json:
        """Returns the parameters of a step that would run just this experiment.

        They are the original step's, less its counts of trials, narrowed to `arm`, one of its
        cases.
        """
        from_its_step_on = self.start["steps"][event["step"] - 1 :]
        table = from_its_step_on[0] if from_its_step_on else {}
        if table.get("kind") != kind:
            table = {}  # the step was not one of the probe's own
        params = {key: value for key, value in table.items() if key not in _NOT_PARAMS}
        if kind == "burst":
            params["arms"] = [_BURSTS[arm]]
        return params | self._tenants(event, kind, table) | _params_of_an_arm(event, kind, arm)

    def _tenants(self, event: Json, kind: str, table: Json) -> Json:
        """Returns the key `tenants` of a step that sent many requests at once, and else nothing."""
        tenants = table.get("tenants") or self.start["options"].get("tenants")
        if kind == "burst":
            return {"tenants": tenants or _TENANTS_OF_A_BURST}
        if kind == "crowd" or (kind == "depth" and table.get("crowd")):
            return {"tenants": min(tenants or _TENANTS_OF_A_CROWD, self._trials(event, table))}
        return {}

    def _trials(self, event: Json, table: Json) -> int:
        """Returns an experiment's trials: its own, its step's, the option's, or the default."""
        options = self.start["options"]
        return event.get("trials") or table.get("requests") or options.get("trials") or _TRIALS

    def _request(self, old: Json) -> Iterator[Json]:
        """Yields a request in format 3, after any experiment that it changes.

        It gets its role, its parts, how many others were open (`beside`), and the ids of earlier
        requests that made its trigger. Format 2 nested how it was sent under "manner".
        """
        kind = self._kinds[old["step"]]
        role = _ROLES[old["purpose"]]
        if role == "control" and old["tokens"] > _LONGEST_CONTROL * self._control_tokens:
            role = "sample"  # format 3 calls only short prompts controls
        request: Json = old | old.get("manner", {})
        request |= {"role": role, "parts": _parts(old), "beside": len(self._open)}
        if old["purpose"] in ("plant", "measure"):
            request["expects"] = "nothing"
        yield from self._assign(request, kind)
        if role != "calibration":
            yield from self._link(request, kind)
        self._open[old["id"]] = request
        yield request

    def _assign(self, request: Json, kind: str) -> Iterator[Json]:
        """Sets a request's `experiment`, and yields that experiment if it was never declared.

        A test of one length (a "probe") belongs to that length's. Shared controls, and all else
        that tests no pattern of traffic, belong to calibration's.
        """
        is_shared = request["role"] in ("calibration", "control", "sample")
        if request["purpose"] == "probe":
            request["experiment"] = self._experiments[request["tokens"]]["id"]
        elif kind not in _TRAFFIC or is_shared or request.get("arm") == "nonsense":
            request["experiment"] = _OF_CALIBRATION
        else:
            yield from self._assign_to_an_arm(request, kind)

    def _assign_to_an_arm(self, request: Json, kind: str) -> Iterator[Json]:
        """Sets a request's `experiment` to that of its arm, which is one case of its step.

        An arm that was never declared is yielded as an optional experiment. A "twin" (a control),
        or a request with no arm, goes to its step's first experiment.
        """
        step, purpose = request["step"], request["purpose"]
        arm = _arm_of(request, kind)
        serves_the_first = not arm and self._first_of(step)
        if (step, arm) not in self._experiments and not serves_the_first:
            sought = {"step": step, "arm": arm, "label": "met on the way", "optional": True}
            yield from self._traffic(sought)
        own = self._experiments.get((step, arm))
        request["experiment"] = own["id"] if own and purpose != "twin" else self._first_of(step)

    def _link(self, request: Json, kind: str) -> Iterator[Json]:
        """Sets a request's `after` or `follows` to the earlier one that made its trigger.

        Only their order shows which that is. Some requests also get another role. In a `donors`
        step, it yields the experiment again, with this request's length added.
        """
        step, purpose, number = request["step"], request["purpose"], request["id"]
        match kind, purpose:
            case "cancel", "trial":
                request["after"] = self._latest.get("ended hang-up")
            case "retry", "trial":
                request |= {"after": self._latest.get("hang-up"), "follows": None}
            case "shared-prefix", "trial" | "recall":
                request["follows"] = self._latest.setdefault((step, purpose), number)
            case "pairs", "warm":
                request |= {"role": "setup", "expects": "anything"}
            case "variants", "match":
                request["role"] = "setup"
            case "variants" | "cache-sharing", "prime" | "cold" | "trial" | "warm":
                self._link_in_a_cache_test(request, kind)
            case "donors", "probe":
                yield from self._link_to_a_donor(request)
        if purpose == "prime":
            self._latest[step, "prime"] = number
        elif purpose == "cancelled":
            self._latest["hang-up"] = number

    def _link_in_a_cache_test(self, request: Json, kind: str) -> None:
        """Sets `after`, in a test of a cache, to the request that this one is measured against.

        That is the latest like it that no cache had seen, or else the one that it repeats, or the
        one that filled the cache. An unseen request itself becomes a control or, with no experiment
        of its own, a setup.
        """
        step, purpose = request["step"], request["purpose"]
        unseen = step, request.get("variant"), request["account"], request["tokens"]
        request["after"] = (
            self._latest.get(unseen) or request.get("follows") or self._latest.get((step, "prime"))
        )
        if purpose == "cold" or (kind == "variants" and purpose == "prime"):
            self._latest[unseen] = request["id"]
            if request["experiment"] > _OF_CALIBRATION:
                request |= {"role": "match", "experiment": self._first_of(step)}
            else:
                request["role"] = "setup"

    def _link_to_a_donor(self, trial: Json) -> Iterator[Json]:
        """Links a trial to its donor, the long answer that was asked for just before it.

        The trial joins the donors' experiment, which is yielded again with the trial's length
        added. It does nothing if there is no donor that no trial has used.
        """
        step = trial["step"]
        donor = self._latest.pop((step, "prime"), None)
        if not donor:
            return
        donors = self._experiments[step, ""]
        lengths = sorted({*donors["params"].get("lengths", []), trial["tokens"]})
        donors["params"] = donors["params"] | {"lengths": lengths}
        yield donors
        trial |= {"after": donor, "experiment": donors["id"]}

    def _response(self, response: Json) -> Iterator[Json]:
        """Yields a response in format 3, with the phase of any hang-up.

        In a `replay` or `cache-sharing` step, responses decided which test format 2 applied, so the
        experiment may follow again, updated.
        """
        request = self._open.pop(response["id"])
        if phase := request.get("hang_up"):
            self._latest["ended hang-up"] = request["id"]
            response = _with_hang_up(response, phase)
        yield response
        kind = self._kinds[request["step"]]
        if kind == "replay" and request["role"] == "match" and "same_text" in response:
            yield self._replay_after(request, response)
        declares_a_hit = response.get("cached_tokens", 0) > request["tokens"] / 2
        if kind == "cache-sharing" and declares_a_hit and not request.get("retry"):
            yield self._sharing_after(request)

    def _replay_after(self, control: Json, response: Json) -> Json:
        """Returns a `replay` step's experiment, updated for one more control's response.

        Its `by_text` says that equal text counted as a replay, which it did if most controls'
        answers varied. Otherwise it went by ids and headers alone.
        """
        step = control["step"]
        self._same_texts[step, response["same_text"]] += 1
        varies = self._same_texts[step, True] < self._same_texts[step, False]
        replay = self._experiments[step, ""]
        return replay | {"params": replay["params"] | {"by_text": varies}}

    def _sharing_after(self, hit: Json) -> Json:
        """Returns a `cache-sharing` experiment, updated for a request that reported a cache hit.

        Format 2 took one hit on a repeated ("warm") prompt as certain, if the engine had reported
        none for an unseen ("cold") one. Otherwise it used Fisher's test.
        """
        step = hit["step"]
        self._cached[step, hit["purpose"]] += 1
        is_certain = self._cached[step, "warm"] and not self._cached[step, "cold"]
        test = "certain" if is_certain else "one-look"
        sharing = self._experiments[step, ""]
        return sharing | {"design": sharing["design"] | {"test": test}}


def _params_of_an_arm(event: Json, kind: str, arm: str) -> Json:
    """Returns the parameters that narrow a step of this kind to one of its cases, `arm`."""
    match kind:
        case "depth" if event.get("controls") == "span-control":  # from format 1
            return {"places": ["start", "middle", "end", "quoted"]}
        case "depth":
            return {"places": event.get("layouts", ["quoted"])}
        case "pairs":
            return {"carriers": [arm]}
        case "revisit" if arm:
            return {"pools": [_DISTANCES[arm]]}
        case "shared-prefix":
            return {"shared": [arm or "opening"]}
        case "retry":
            return {"beside": ["sharers"]}
        case "variants":
            return {"when": [arm]}
    return {}


def _parts(request: Json) -> list[str]:
    """Returns the kinds of a request's parts, from its carrier or from whether it had tools."""
    otherwise = ["tool"] if request.get("tools") else []
    return [*_PARTS.get(request.get("carrier", ""), otherwise), "user"]


def _arm_of(request: Json, kind: str) -> str:
    """Returns the name of the case of its step (the arm) that a request served, or "".

    Requests of two purposes did not record theirs, so it is supplied here.
    """
    if request["purpose"] == "recall":
        return "ending"
    if (kind, request["purpose"]) == ("burst", "prime"):
        return "each also sent alone"
    arm: str = request.get("arm", "")
    return arm


def _with_hang_up(response: Json, planned: str) -> Json:
    """Returns a response with the phase in which its hang-up really came, if it came at all."""
    if response["outcome"] != "abandoned":
        return response
    if planned == "upload":
        return response | {"hung_up": "upload"}
    return response | {"hung_up": "decode" if response.get("answer_chars") else "prefill"}


def _start(header: Json) -> Json:
    """Returns the first event of a history, as format 3 has it.

    It lists in `withheld` the options from which a secret was left out, and turns a retest's
    earlier outcomes by length into `failures`.
    """
    options = dict(header["options"])
    withheld = []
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
    """Returns a value with each secret marked as format 3 does. Format 2 wrote `hidden-N`."""
    if isinstance(value, list):
        return [_blanked(each) for each in value]
    if isinstance(value, dict):
        return {name: _blanked(each) for name, each in value.items()}
    return "[hidden]" if re.fullmatch(r"hidden-\d+", str(value)) else value

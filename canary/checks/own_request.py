import itertools
import json
import math
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from canary.checks import overlap
from canary.checks.collapse import COLLAPSED
from canary.checks.crowd import TENANTS, crowd_of
from canary.checks.dropped import (
    ALWAYS_LOST_A_PART,
    DROPPED_MESSAGE,
    ask_in_a_row,
    gave_the_last_marker,
    why_no_list,
)
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import CUT, FAILED, MISSED, is_turned_away
from canary.config.units import OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import Reason, WhyUntested, said
from canary.judge.results import FollowUp
from canary.model.call import Call, Part, Piece, slot
from canary.model.observation import Observation
from canary.prompts import phrases
from canary.prompts.filler import SAMPLE_LINE, filler_pieces
from canary.prompts.markers import marker_line

Arm = Literal["alone", "marked", "counted", "crowd", "at-the-edge", "over-the-edge"]

_LABELS: dict[Arm, str] = {
    "alone": "alone",
    "marked": "with a marker in each message",
    "counted": "with each message made longer",
    "crowd": "in a crowd",
    "at-the-edge": "stretched to the edge",
    "over-the-edge": "stretched over the edge",
}
_TRIALS: dict[Arm, int] = {"marked": 4, "counted": 2, "at-the-edge": 2, "over-the-edge": 2}
_TEXT = re.compile(r"<(message|note|line) (\d+)>|<image>")
_MORE_LINES = 6
_IN_A_GROUP, _MOST_GROUPS = 12, 16  # of messages; the growth of more would hide the loss of one
_HALF_OF_THEM = 36  # tokens
_UNDER, _OVER = 0.95, 1.02  # of the edge, and of a length that was refused
# Over these values, a sound model may no longer manage to quote.
_DISTORTING = {"temperature": 1, "repetition_penalty": 1.1, "repeat_penalty": 1.1}
_MOST_REPEATS = 8  # of a canary's line in one text; a filter may take more for spam


def grew_too_little(seen: Observation) -> bool | None:
    shorter = seen.after
    if not shorter or not seen.response.prompt_tokens or not shorter.response.prompt_tokens:
        return None
    grown = seen.response.prompt_tokens - shorter.response.prompt_tokens
    return grown < 0.98 * (seen.request.tokens - shorter.request.tokens) - _HALF_OF_THEM


class OwnRequest(FullCheck):
    """The shape of --request, with canaries for its texts: alone, in a crowd and stretched."""

    name = "own-request"
    trigger = overlap.TRIGGER
    codes = (*FullCheck.codes, DROPPED_MESSAGE, *CUT.codes)
    usual_trials, usual_tenants = 8, TENANTS
    may_be_left_out = stops_at_a_fault = False
    mixes_stream_modes = True

    shape: dict[str, Any] = Field({}, repr=False)  # see `planning.shapes`
    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)
    length: int = 0  # to which it is stretched
    unread: bool = False  # its tools or its schema leave the model no way to say its canary
    against_plain: bool = False  # its own controls miss too, so it is compared with plain prompts

    @classmethod
    def family(cls) -> str:
        return "your own request"

    @property
    def label(self) -> str:
        if self.against_plain:
            return "your request"
        return _LABELS[self.arms[0]] + ", for foreign canaries and errors alone" * self.unread

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        if self.against_plain:
            return (COLLAPSED,)
        if self.arms == ("marked",):
            return (ALWAYS_LOST_A_PART,)
        if self.arms == ("counted",):
            what = "counted too few tokens more when its messages were made longer"
            return (Symptom(DROPPED_MESSAGE, what, grew_too_little),)
        if self.length:
            return (CUT,) if self.unread else (CUT, MISSED)
        return (FAILED,) if self.unread else (MISSED, FAILED)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        unread = self.unread
        for arm in dict.fromkeys(self.arms):
            if not lab.may_go_on:
                return
            if arm == "marked" and (unread or not self._can_be_marked(lab)):
                continue
            length = self.length or self._length_for(lab, arm)
            tenants = self.tenant_count(lab) if arm == "crowd" else 1
            narrowed = self.where(arms=[arm], length=length, tenants=tenants, unread=unread)
            yield narrowed
            if lab.was_skipped and arm == "alone" and not unread and self.shape:
                if not any(seen.answered for seen in lab.seen):
                    return
                if not _distorts_its_answer(self.shape):
                    yield narrowed.where(against_plain=True)
                yield narrowed.where(unread=(unread := True))
            elif lab.was_skipped and arm == "alone":
                return

    def _can_be_marked(self, lab: Lab) -> bool:
        return 1 < self._messages <= lab.markers and lab.can_list(lab.prompts.short)

    @property
    def _messages(self) -> int:
        return json.dumps(self.shape).count('"<message ')

    def _length_for(self, lab: Lab, arm: Arm) -> int:
        if arm == "at-the-edge":
            return round(_UNDER * lab.engine_size.edge)
        return round(_OVER * min(lab.refused_lengths, default=0)) if arm == "over-the-edge" else 0

    def planned_trials(self, lab: Lab) -> int:
        times = self._groups if self.arms == ("counted",) else 1
        return times * _TRIALS.get(self.arms[0], 0) or self.trial_count(lab.engine_size)

    @property
    def _groups(self) -> int:
        return min(_MOST_GROUPS, 1 + max(0, self._messages - 1) // _IN_A_GROUP)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        arm = self.arms[0]
        if not self.shape:
            return "it needs --request"
        if self.against_plain:
            return None
        if arm == "marked":
            return await why_no_list(lab, partial(self._marked_call, lab, False), self.label)
        seen = await lab.send(await self._call(lab), role="setup", purpose="prime")
        if not seen.answered and not seen.response.filtered:
            cause = (
                f"the API does not take the request, with its text replaced ({said(seen.response)})"
            )
            return Reason(
                cause,
                f"Check that the file is a body of the {lab.dialect.name} API (--dialect), and "
                "take out what refers to stored data or to a secret.",
            )
        if arm == "counted":
            return None if seen.response.prompt_tokens else "the answers carry no usage"
        if arm == "crowd" and (impossible := self._crowd(lab).why_impossible(lab, seen.tokens)):
            return impossible
        if arm.endswith("edge") and (lab.gate or self.length <= seen.tokens):
            return f"{self.label}: no longer prompt in prose was read, or cleanly refused"
        return await self.why_controls_fail(lab, "a request with its tools and its format")

    def _crowd(self, lab: Lab) -> overlap.Overlap:
        return crowd_of(self.tenant_count(lab))

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        if follow_up.role == "trial" and self.arms == ("crowd",):
            follow_up = FollowUp("trial", self._crowd(lab).round_for(follow_up.count))
            await self.stock_canaries(lab, follow_up.count)
        await super().send(lab, follow_up)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        lab.begin_experiment()
        if self.arms != ("marked",):
            await self.send(lab, follow_up)
            return
        for _ in range(follow_up.count):
            marked = partial(self._marked_call, lab, follow_up.role == "match")
            await ask_in_a_row(lab, marked, stops_early=False)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Alone, its control is a plain message with its other fields. Otherwise it is itself."""
        tenant = lab.tenant(number % self.tenant_count(lab))
        is_plain = control and self.arms[0] in ("alone", "counted")
        if self.arms == ("marked",):
            await ask_in_a_row(lab, partial(self._marked_call, lab, control))
        elif self.arms == ("counted",):
            counting = {"expects": "anything", "cacheable": False}
            more = _MORE_LINES + 4 * lab.prompts.jitter // lab.prompts.line
            shorter, longer = [
                await self._call(lab, is_plain, more=n, group=number) for n in (0, more)
            ]
            first = await lab.send(shorter.but(**counting), role="setup", purpose="prime")
            await lab.send(longer.but(**counting), after=first)
        else:
            shared_text = 0 if control else self._stretch(lab)
            await lab.send(await self._call(lab, is_plain, shared_text=shared_text), tenant)

    def _stretch(self, lab: Lab) -> int:
        """The tokens to add, from what the engine counted of the request as it is."""
        primes = (seen for seen in lab.seen if seen.request.purpose == "prime")
        counted = next((seen.tokens for seen in primes), 0)
        return max(0, self.length - counted)

    def _skeleton(self, lab: Lab, is_plain: bool) -> tuple[str, bool]:
        """Returns the shape as JSON, with its last message as the last text, and if it streams."""
        field, shape = lab.dialect.prompt_field, {**self.shape}
        streams = shape.pop("stream", False) is True
        if is_plain:
            shape[field] = lab.dialect.content([("user", "<message 40>")], cacheable=False)[field]
        shape[field] = shape.pop(field)
        return json.dumps(shape), streams

    async def _marked_call(self, lab: Lab, is_plain: bool) -> Call:
        """Returns the request with a marker for each message. A plain one has them all in one."""
        skeleton, streams = self._skeleton(lab, is_plain)
        canary = await lab.prompts.canary()
        labels = [*await lab.prompts.labels(self._messages - 1, but=canary), canary]
        lines = [marker_line(number, label) for number, label in enumerate(labels)]
        lines[-1] += phrases.LIST_QUESTION
        messages = iter(["".join(lines)] if is_plain else lines)
        parts = tuple(
            Part.of("text", next(messages) if text[1] == "message" else phrases.PLAIN_TOOL)
            if text[1]
            else Part.of("image", phrases.PLAIN_WORD)
            for text in _TEXT.finditer(skeleton)
        )
        call = lab.prompts.estimated(parts, canary, "markers").but(
            labels=tuple(labels),
            marker_parts=tuple(
                f"text {number + 1} of its messages" for number in range(len(lines))
            ),
            unsure_tokens=len(skeleton) // 2,
            stream=streams,
            repeat=True,
            template=_with_slots(skeleton),
            choices=_choices(skeleton),
        )
        return call.but(max_tokens=_thinking_allowed(skeleton) + lab.output_limit_of(call))

    async def _call(
        self,
        lab: Lab,
        is_plain: bool = False,
        *,
        more: int = 0,
        group: int = 0,
        shared_text: int = 0,
    ) -> Call:
        prompts, canary = lab.prompts, await lab.prompts.canary()
        skeleton, streams = self._skeleton(lab, is_plain)
        texts = list(_TEXT.finditer(skeleton))
        last = max(at for at, text in enumerate(texts) if text[1] == "message")
        first = min(at for at, text in enumerate(texts) if text[1] == "message")
        question, tokens = await prompts.question(canary, "quoted")
        held = {True: tokens, False: len(skeleton) // 2}  # in messages, and elsewhere
        parts, neutral = [], await prompts.cost(SAMPLE_LINE)
        for at, (kind, wanted) in enumerate(text.groups() for text in texts):
            if not kind:
                parts.append(Part.of("image", canary))
                continue
            each = prompts.line + prompts.extra(canary)
            lines = max(1, min(_MOST_REPEATS, round(int(wanted) / each)))
            filler = max(0, int(wanted) - lines * each + shared_text * (at == first)) // neutral
            lines += more * (kind == "message" and (is_plain or (at - group) % self._groups == 0))
            pieces: list[Piece] = [(prompts.book.sentence(canary), lines)]
            pieces += [*prompts.filler(filler), (question, int(at == last))]
            if kind == "line":
                pieces[1:-1] = filler_pieces(0, filler)  # a rehearsal's stand-in has line breaks
                pieces = [(text.replace("\n", " "), times) for text, times in pieces]
            parts.append(Part("text", tuple(pieces)))
            held[kind == "message"] += lines * each + filler * neutral
        thinking = _thinking_allowed(skeleton)
        return Call(
            tuple(parts),
            (canary,),
            held[True],
            unsure_tokens=held[False],
            expects="anything" if self.unread else "canary",
            max_tokens=thinking + lab.output_limit_for(held[True]) if thinking else None,
            stream=streams,
            cacheable=True,
            template=_with_slots(skeleton),
            choices=_choices(skeleton),
        )

    def is_evidence(self, seen: Observation) -> bool:
        if self.arms == ("marked",):
            return gave_the_last_marker(seen)
        return self.symptoms[0].shows(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        if self.arms == ("marked",):
            return self.symptoms[0].shows(seen) is not None
        return seen.answered or is_turned_away(seen)

    @property
    def least_beside(self) -> int:
        return crowd_of(self.tenants or TENANTS).warm_up if self.arms == ("crowd",) else 0


def _with_slots(skeleton: str) -> dict[str, Any]:
    numbers = itertools.count()
    filled = _TEXT.sub(lambda _: json.dumps(slot(next(numbers)))[1:-1], skeleton)
    return dict(json.loads(filled))


def _choices(skeleton: str) -> int:
    return max(map(int, re.findall(r'"(?:n|best_of|candidateCount)": (\d)\b', skeleton)), default=1)


def _thinking_allowed(skeleton: str) -> int:
    """Returns the allowance for thinking, under which Anthropic's API refuses a limit, or 0."""
    thinking = re.search(r'"budget_tokens": (\d{1,6})\b', skeleton)
    return int(thinking[1]) if thinking else 0


def _distorts_its_answer(shape: dict[str, Any]) -> bool:
    """Returns whether the request's own sampling could keep a sound model from quoting."""
    skeleton = json.dumps(shape)
    settings = re.findall(r'"(\w+)": (\d+(?:\.\d+)?)', skeleton)
    is_extreme = any(float(value) > _DISTORTING.get(name, math.inf) for name, value in settings)
    return (
        is_extreme
        or re.search(r'"(logit_bias|allowed_token_ids)": [{\[][^}\]]', skeleton) is not None
    )

"""The `own-request` check: the user's own request, with canaries in place of its texts.

The request comes as a shape, in which each text is a placeholder such as `<message 40>`: its kind,
and its length in tokens. The skeleton is that shape as JSON. A call fills each placeholder and
leaves every other field as it is. An arm is one way of sending it, and an experiment of its own.
"""

import itertools
import json
import math
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from canary.checks import triggers
from canary.checks.collapse import COLLAPSED
from canary.checks.crowd import TENANTS, crowd_of
from canary.checks.dropped import (
    ALWAYS_LOST_A_PART,
    DROPPED_MESSAGE,
    ask_in_a_row,
    gave_the_last_marker,
    lines_to_add,
    why_no_list,
)
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.symptoms import CUT, FAILED, MISSED, is_turned_away
from canary.checks.triggers import Overlap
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
# These arms have a few trials of their own, whatever --trials says.
_TRIALS: dict[Arm, int] = {"marked": 4, "counted": 2, "at-the-edge": 2, "over-the-edge": 2}
_TEXT = re.compile(r"<(message|note|line) (\d+)>|<image>")
_MORE_LINES = 6  # by which each message of a group is made longer
_IN_A_GROUP = 12  # messages; the growth of more would hide the loss of one
_MOST_GROUPS = 16  # it bounds the trials of a very long conversation
# A count may grow by a little less than was added: by a share, and by half of one message's lines.
_GROWS_AT_LEAST = 0.98
_HALF_A_MESSAGE = 36  # tokens
_UNDER = 0.95  # of the edge: a length that should be read
_OVER = 1.02  # of a length that was refused
# Over these values, a sound model may no longer manage to quote.
_DISTORTING = {"temperature": 1, "repetition_penalty": 1.1, "repeat_penalty": 1.1}
_MOST_REPEATS = 8  # of a canary's line in one text; a filter may take more for spam


def grew_too_little(seen: Observation) -> bool | None:
    """Returns whether the count of prompt tokens grew by clearly less than was added.

    That suggests a dropped message. `seen.after` is the shorter request that went before. None
    means that a count is missing.
    """
    shorter = seen.after
    if not shorter or not seen.response.prompt_tokens or not shorter.response.prompt_tokens:
        return None
    grown = seen.response.prompt_tokens - shorter.response.prompt_tokens
    return (
        grown < _GROWS_AT_LEAST * (seen.request.tokens - shorter.request.tokens) - _HALF_A_MESSAGE
    )


class OwnRequest(FullCheck):
    """The shape of --request, with canaries for its texts: alone, in a crowd and stretched."""

    name = "own-request"
    trigger = triggers.BESIDE_OTHERS
    codes = (*FullCheck.codes, DROPPED_MESSAGE, *CUT.codes)
    usual_trials = 8
    usual_tenants = TENANTS
    may_be_left_out = False
    stops_at_a_fault = False
    mixes_stream_modes = True

    shape: dict[str, Any] = Field({}, repr=False)  # see `scanning/planning/shapes.py`
    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)
    length: int = 0  # tokens, to which it is stretched
    unread: bool = False  # its tools or its schema leave the model no way to say its canary
    against_plain: bool = False  # its own controls miss too, so it is compared with plain prompts

    @classmethod
    def family(cls) -> str:
        return "your own request"

    @property
    def label(self) -> str:
        if self.against_plain:
            return "your request"
        how = ", for foreign canaries and errors alone" if self.unread else ""
        return _LABELS[self.arms[0]] + how

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """The signs of a fault in this form of the user's request."""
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
        """Yields an experiment for each way of sending the user's request, as `arms` lists them.

        If the request is answered alone but its canary does not come back, it is compared with
        plain prompts, and from then on is tested for foreign canaries and errors alone (`unread`).
        If it cannot be tested alone even so, the rest are left out.
        """
        unread = self.unread
        for arm in dict.fromkeys(self.arms):
            if not lab.may_go_on:
                return
            if arm == "marked" and (unread or not self._can_be_marked(lab)):
                continue
            narrowed = self._narrowed(lab, arm, unread=unread)
            yield narrowed
            if arm != "alone" or not lab.was_skipped:
                continue
            instead = narrowed._instead(lab)
            if not instead:
                return
            for experiment in instead:
                yield experiment
            unread = True

    def _narrowed(self, lab: Lab, arm: Arm, *, unread: bool) -> Self:
        """Returns the experiment of this arm."""
        length = self.length or self._length_for(lab, arm)
        tenants = self.tenant_count(lab) if arm == "crowd" else 1
        return self.where(arms=[arm], length=length, tenants=tenants, unread=unread)

    def _instead(self, lab: Lab) -> list[Self]:
        """Returns the experiments that can replace this one, which was just skipped.

        If the request was answered at all, it is compared with plain prompts (unless its own
        sampling may garble answers), and then tested for foreign canaries and errors alone.
        """
        if self.unread or not self.shape or not any(seen.answered for seen in lab.seen):
            return []
        if _distorts_its_answer(self.shape):
            return [self.where(unread=True)]
        return [self.where(against_plain=True), self.where(unread=True)]

    def _can_be_marked(self, lab: Lab) -> bool:
        """Returns whether it has several messages, and the model can list a marker for each."""
        return 1 < self._messages <= lab.markers and lab.can_list(lab.prompts.short)

    @property
    def _messages(self) -> int:
        """How many texts of the request are messages."""
        return json.dumps(self.shape).count('"<message ')

    def _length_for(self, lab: Lab, arm: Arm) -> int:
        """Returns the length to which this way of sending stretches the request, or else 0.

        It is just under the longest prompt that is read, or just over the shortest that was
        refused.
        """
        if arm == "at-the-edge":
            return round(_UNDER * lab.engine_size.edge)
        if arm == "over-the-edge":
            return round(_OVER * min(lab.refused_lengths, default=0))
        return 0

    def planned_trials(self, lab: Lab) -> int:
        """Returns the trials that `_TRIALS` gives this way of sending, or else the usual number.

        "counted" lengthens one group of messages in each trial, so it gets that many for each
        group.
        """
        if self.arms[0] not in _TRIALS:
            return self.trial_count(lab.engine_size)
        times = self._groups if self.arms == ("counted",) else 1
        return times * _TRIALS[self.arms[0]]

    @property
    def _groups(self) -> int:
        """Into how many groups its messages fall, of which a trial makes one longer."""
        return min(_MOST_GROUPS, 1 + max(0, self._messages - 1) // _IN_A_GROUP)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why the user's request cannot be tested in this way, or None.

        It sends the request, with its texts replaced, to see that the API takes it. A comparison
        with plain prompts needs no such test, since the request has been answered by then.
        """
        if not self.shape:
            return "it needs --request"
        if self.against_plain:
            return None
        if self.arms[0] == "marked":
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
        return await self._why_not_this_arm(lab, seen)

    async def _why_not_this_arm(self, lab: Lab, seen: Observation) -> WhyUntested | None:
        """Returns why the request cannot be tested in this experiment's way (its arm), or None.

        `seen` is a first try that the API took, and gives the request's own length.
        """
        arm = self.arms[0]
        if arm == "counted":
            return None if seen.response.prompt_tokens else "the answers carry no usage"
        if arm == "crowd" and (impossible := self._crowd(lab).why_impossible(lab, seen.tokens)):
            return impossible
        is_stretched = arm in ("at-the-edge", "over-the-edge")
        if is_stretched and (lab.gate or self.length <= seen.tokens):
            return f"{self.label}: no longer prompt in prose was read, or cleanly refused"
        return await self.why_controls_fail(lab, "a request with its tools and its format")

    def _crowd(self, lab: Lab) -> Overlap:
        return crowd_of(self.tenant_count(lab))

    async def send(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends as usual, but a crowd's trials in a round that is large enough to be one."""
        if follow_up.role == "trial" and self.arms == ("crowd",):
            follow_up = FollowUp("trial", self._crowd(lab).round_for(follow_up.count))
            await self.stock_canaries(lab, follow_up.count)
        await super().send(lab, follow_up)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends, in a dry run, what a repro script is to send.

        Each trial with markers is all six requests, since a script cannot stop early as a scan does
        once every marker has come back.
        """
        lab.begin_experiment()
        if self.arms != ("marked",):
            await self.send(lab, follow_up)
            return
        for _ in range(follow_up.count):
            marked = partial(self._marked_call, lab, follow_up.role == "match")
            await ask_in_a_row(lab, marked, stops_early=False)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends the user's request in this experiment's way (its arm), as a trial or as a control.

        Where trials are concurrent or stretched, a control is the request by itself at its own
        length. Any other control is one plain message, with the request's other fields.
        """
        if self.arms == ("marked",):
            await ask_in_a_row(lab, partial(self._marked_call, lab, control))
        elif self.arms == ("counted",):
            await self._lengthen(lab, number, is_plain=control)
        else:
            tenant = lab.tenant(number % self.tenant_count(lab))
            is_plain = control and self.arms == ("alone",)
            padding = 0 if control else self._padding(lab)
            await lab.send(await self._call(lab, is_plain, padding=padding), tenant)

    async def _lengthen(self, lab: Lab, group: int, *, is_plain: bool) -> None:
        """Sends the request, and then the same with one group of its messages made longer."""
        counting = {"expects": "anything", "cacheable": False}
        shorter, longer = [
            await self._call(lab, is_plain, more=lines, group=group)
            for lines in (0, lines_to_add(lab, _MORE_LINES))
        ]
        first = await lab.send(shorter.but(**counting), role="setup", purpose="prime")
        await lab.send(longer.but(**counting), after=first)

    def _padding(self, lab: Lab) -> int:
        """Returns the tokens that stretch the request to `length`, from its first count."""
        primes = (seen for seen in lab.seen if seen.request.purpose == "prime")
        counted = next((seen.tokens for seen in primes), 0)
        return max(0, self.length - counted)

    def _skeleton(self, lab: Lab, is_plain: bool) -> tuple[str, bool]:
        """Returns the request as JSON with placeholders for its texts, and whether it is streamed.

        The messages are moved to the end, so that the last of them is the last placeholder. With
        `is_plain`, one short message replaces them.
        """
        field = lab.dialect.prompt_field
        shape = {**self.shape}
        streams = shape.pop("stream", False) is True
        if is_plain:
            shape[field] = lab.dialect.content([("user", "<message 40>")], cacheable=False)[field]
        shape[field] = shape.pop(field)
        return json.dumps(shape), streams

    async def _marked_call(self, lab: Lab, is_plain: bool) -> Call:
        """Returns the user's request with a marker, a fact to be listed, as each message's text.

        The last marker is the canary, and the question follows it. Other texts get fixed words.
        With `is_plain`, one message holds all the markers.
        """
        skeleton, streams = self._skeleton(lab, is_plain)
        canary = await lab.prompts.canary()
        labels = [*await lab.prompts.labels(self._messages - 1, but=canary), canary]
        lines = [marker_line(number, label) for number, label in enumerate(labels)]
        lines[-1] += phrases.LIST_QUESTION
        messages = iter(["".join(lines)] if is_plain else lines)

        def part_for(kind: str | None) -> Part:
            if not kind:
                return Part.of("image", phrases.PLAIN_WORD)
            return Part.of("text", next(messages) if kind == "message" else phrases.PLAIN_TOOL)

        parts = tuple(part_for(text[1]) for text in _TEXT.finditer(skeleton))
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
        self, lab: Lab, is_plain: bool = False, *, more: int = 0, group: int = 0, padding: int = 0
    ) -> Call:
        """Returns the request with a new canary in each text, and its question in the last message.

        Messages are dealt into groups in turn, and those of `group` get `more` lines. The first
        gets `padding` more tokens. With `is_plain`, one short message replaces them all.
        """
        canary = await lab.prompts.canary()
        skeleton, streams = self._skeleton(lab, is_plain)
        texts = _texts_in(skeleton)
        messages = [text for text in texts if text.kind == "message"]
        messages[0].padding = padding
        messages[-1].asks = True
        for at, text in enumerate(texts):
            if text.kind == "message" and (is_plain or (at - group) % self._groups == 0):
                text.more_lines = more
        parts, in_messages, elsewhere = await _filled(lab, texts, canary)
        thinking = _thinking_allowed(skeleton)
        return Call(
            parts,
            (canary,),
            in_messages,
            unsure_tokens=elsewhere + len(skeleton) // 2,
            expects="anything" if self.unread else "canary",
            max_tokens=thinking + lab.output_limit_for(in_messages) if thinking else None,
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
        """Returns whether it ends a row of marked requests, or else was answered or refused."""
        if self.arms == ("marked",):
            return self.symptoms[0].shows(seen) is not None
        return seen.answered or is_turned_away(seen)

    @property
    def least_beside(self) -> int:
        return crowd_of(self.tenants or TENANTS).warm_up if self.arms == ("crowd",) else 0


@dataclass
class _Text:
    """One placeholder of a skeleton, and how it is to be filled."""

    kind: str  # a message, a note, a line (which may hold no line break) or an image
    tokens: int  # of the text that it stands for
    padding: int = 0  # tokens of further filler
    more_lines: int = 0  # with the canary
    asks: bool = False  # it ends in the question


def _texts_in(skeleton: str) -> list[_Text]:
    """Returns its placeholders, in their order."""
    return [_Text(kind or "image", int(tokens or 0)) for kind, tokens in _TEXT.findall(skeleton)]


async def _filled(lab: Lab, texts: list[_Text], canary: str) -> tuple[tuple[Part, ...], int, int]:
    """Returns a part for each text, the tokens of those that are messages, and those of the rest.

    A text repeats the canary's line a few times, and filler makes up its length.
    """
    prompts = lab.prompts
    question, in_messages = await prompts.question(canary, "quoted")
    elsewhere = 0
    filler_tokens = await prompts.cost(SAMPLE_LINE)
    line_tokens = prompts.line + prompts.extra(canary)
    parts = []
    for text in texts:
        if text.kind == "image":
            parts.append(Part.of("image", canary))
            continue
        lines = max(1, min(_MOST_REPEATS, round(text.tokens / line_tokens)))
        filler = max(0, text.tokens - lines * line_tokens + text.padding) // filler_tokens
        lines += text.more_lines
        held = (prompts.book.sentence(canary), lines)
        ending = (question, 1 if text.asks else 0)
        pieces: list[Piece] = [held, *prompts.filler(filler), ending]
        if text.kind == "line":
            pieces[1:-1] = filler_pieces(0, filler)  # a dry run's placeholder has line breaks
            pieces = [(piece.replace("\n", " "), times) for piece, times in pieces]
        parts.append(Part("text", tuple(pieces)))
        tokens = lines * line_tokens + filler * filler_tokens
        if text.kind == "message":
            in_messages += tokens
        else:
            elsewhere += tokens
    return tuple(parts), in_messages, elsewhere


def _with_slots(skeleton: str) -> dict[str, Any]:
    """Returns the skeleton as a call's template, with a numbered slot for each placeholder."""
    numbers = itertools.count()
    filled = _TEXT.sub(lambda _: json.dumps(slot(next(numbers)))[1:-1], skeleton)
    return dict(json.loads(filled))


def _choices(skeleton: str) -> int:
    """Returns how many answers the request asks for."""
    return max(map(int, re.findall(r'"(?:n|best_of|candidateCount)": (\d)\b', skeleton)), default=1)


def _thinking_allowed(skeleton: str) -> int:
    """Returns the allowance for thinking, under which Anthropic's API refuses a limit, or 0."""
    thinking = re.search(r'"budget_tokens": (\d{1,6})\b', skeleton)
    return int(thinking[1]) if thinking else 0


def _distorts_its_answer(shape: dict[str, Any]) -> bool:
    """Returns whether the request's own sampling could keep a sound model from quoting its canary.

    It could with a high temperature or repetition penalty, or with biased or restricted tokens.
    """
    skeleton = json.dumps(shape)
    settings = re.findall(r'"(\w+)": (\d+(?:\.\d+)?)', skeleton)
    is_extreme = any(float(value) > _DISTORTING.get(name, math.inf) for name, value in settings)
    return (
        is_extreme
        or re.search(r'"(logit_bias|allowed_token_ids)": [{\[][^}\]]', skeleton) is not None
    )

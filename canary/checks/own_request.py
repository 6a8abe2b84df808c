import json
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from canary.checks import overlap
from canary.checks.base import Check
from canary.checks.crowd import TENANTS, crowd_of
from canary.checks.dropped import DROPPED_MESSAGE
from canary.checks.symptoms import CUT, FAILED, MISSED, is_turned_away
from canary.config.units import OneOrMany
from canary.judge.claim import Symptom
from canary.judge.reasons import Reason, said
from canary.judge.results import Need
from canary.model.call import Call, Part, Piece, slot
from canary.model.observation import Observation
from canary.prompts.filler import SAMPLE_LINE, filler_pieces
from canary.sending.lab import Lab

Arm = Literal["alone", "counted", "crowd", "at-the-edge", "over-the-edge"]

_LABELS: dict[Arm, str] = {
    "alone": "alone",
    "counted": "with each message made longer",
    "crowd": "in a crowd",
    "at-the-edge": "stretched to the edge",
    "over-the-edge": "stretched over the edge",
}
_TRIALS: dict[Arm, int] = {"counted": 2, "at-the-edge": 2, "over-the-edge": 2}
_TEXT = re.compile(r"<(message|note|line) (\d+)>|<image>")
_MORE_LINES = 6
_IN_A_GROUP, _MOST_GROUPS = 12, 16  # of messages; the growth of more would hide the loss of one
_HALF_OF_THEM = 36  # tokens
_UNDER, _OVER = 0.95, 1.02  # of the edge, and of a length that was refused
_MOST_REPEATS = 8  # of a canary's line in one text; a filter may take more for spam


def grew_too_little(seen: Observation) -> bool | None:
    shorter = seen.after
    if not shorter or not seen.response.prompt_tokens or not shorter.response.prompt_tokens:
        return None
    grown = seen.response.prompt_tokens - shorter.response.prompt_tokens
    return grown < 0.98 * (seen.request.tokens - shorter.request.tokens) - _HALF_OF_THEM


class OwnRequest(Check):
    """The shape of --request, with canaries for its texts: alone, in a crowd and stretched."""

    name = "own-request"
    trigger = overlap.TRIGGER
    codes = (*Check.codes, DROPPED_MESSAGE, *CUT.codes)
    usual_trials, usual_tenants = 8, TENANTS
    may_be_left_out = stops_at_a_fault = False
    mixes_stream_modes = True
    uses_markers = False

    shape: dict[str, Any] = Field({}, repr=False)  # see `planning.shapes`
    arms: Annotated[tuple[Arm, ...], OneOrMany] = Field(get_args(Arm), min_length=1)
    length: int = 0  # to which it is stretched
    unread: bool = False  # its tools or its schema leave the model no way to say its canary

    @classmethod
    def family(cls) -> str:
        return "your own request"

    @property
    def label(self) -> str:
        return _LABELS[self.arms[0]] + ", for foreign canaries and errors alone" * self.unread

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        if self.arms == ("counted",):
            what = "counted too few tokens more when its messages were made longer"
            return (Symptom(DROPPED_MESSAGE, what, grew_too_little),)
        if self.length:
            return (CUT,) if self.unread else (CUT, MISSED)
        return (FAILED,) if self.unread else (MISSED, FAILED)

    async def experiments(self, lab: Lab) -> AsyncIterator[Check]:
        unread = self.unread
        for arm in dict.fromkeys(self.arms):
            if not lab.may_go_on:
                return
            length = self.length or self._length_for(lab, arm)
            tenants = self.tenant_count(lab) if arm == "crowd" else 1
            narrowed = self.where(arms=[arm], length=length, tenants=tenants, unread=unread)
            yield narrowed
            if lab.was_skipped and arm == "alone" and not unread and self.shape:
                if not any(seen.answered for seen in lab.seen):
                    return
                yield narrowed.where(unread=(unread := True))
            elif lab.was_skipped and arm == "alone":
                return

    def _length_for(self, lab: Lab, arm: Arm) -> int:
        if arm == "at-the-edge":
            return round(_UNDER * lab.scale.edge)
        return round(_OVER * min(lab.refused_lengths, default=0)) if arm == "over-the-edge" else 0

    def planned_trials(self, lab: Lab) -> int:
        times = self._groups if self.arms == ("counted",) else 1
        return times * _TRIALS.get(self.arms[0], 0) or self.trial_count(lab.scale)

    @property
    def _groups(self) -> int:
        messages = json.dumps(self.shape).count('"<message ')
        return min(_MOST_GROUPS, 1 + max(0, messages - 1) // _IN_A_GROUP)

    async def why_untestable(self, lab: Lab) -> str | Reason | None:
        arm = self.arms[0]
        if not self.shape:
            return "it needs --request"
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

    async def send(self, lab: Lab, need: Need) -> None:
        if need.role == "trial" and self.arms == ("crowd",):
            need = Need("trial", self._crowd(lab).round_for(need.count))
            await self.stock_canaries(lab, need.count)
        await super().send(lab, need)

    async def rehearse(self, lab: Lab, need: Need) -> None:
        lab.begin_experiment()
        await self.send(lab, need)

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Alone, its control is a plain message with its other fields. Otherwise it is itself."""
        tenant = lab.tenant(number % self.tenant_count(lab))
        is_plain = control and self.arms[0] in ("alone", "counted")
        if self.arms == ("counted",):
            counting = {"expects": "anything", "cacheable": False}
            more = _MORE_LINES + 4 * lab.prompts.jitter // lab.prompts.line
            shorter, longer = [
                await self._call(lab, is_plain, more=n, group=number) for n in (0, more)
            ]
            first = await lab.send(shorter.but(**counting), role="setup", purpose="prime")
            await lab.send(longer.but(**counting), after=first)
        else:
            stretch = 0 if control else self._stretch(lab)
            await lab.send(await self._call(lab, is_plain, stretch=stretch), tenant)

    def _stretch(self, lab: Lab) -> int:
        """The tokens to add, from what the engine counted of the request as it is."""
        primes = (seen for seen in lab.seen if seen.request.purpose == "prime")
        counted = next((seen.tokens for seen in primes), 0)
        return max(0, self.length - counted)

    async def _call(
        self, lab: Lab, is_plain: bool = False, *, more: int = 0, group: int = 0, stretch: int = 0
    ) -> Call:
        prompts, field, shape = lab.prompts, lab.dialect.prompt_field, {**self.shape}
        streams = shape.pop("stream", False) is True
        if is_plain:
            shape[field] = lab.dialect.content([("user", "<message 40>")], cacheable=False)[field]
        shape[field] = shape.pop(field)  # so that its last message is the last text
        skeleton, canary = json.dumps(shape), await prompts.canary()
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
            filler = max(0, int(wanted) - lines * each + stretch * (at == first)) // neutral
            lines += more * (kind == "message" and (is_plain or (at - group) % self._groups == 0))
            pieces: list[Piece] = [(prompts.book.sentence(canary), lines)]
            pieces += [*prompts.filler(filler), (question, int(at == last))]
            if kind == "line":
                pieces[1:-1] = filler_pieces(0, filler)  # a rehearsal's stand-in has line breaks
                pieces = [(text.replace("\n", " "), times) for text, times in pieces]
            parts.append(Part("text", tuple(pieces)))
            held[kind == "message"] += lines * each + filler * neutral
        numbers = iter(range(len(parts)))
        template = json.loads(_TEXT.sub(lambda _: json.dumps(slot(next(numbers)))[1:-1], skeleton))
        return Call(
            tuple(parts),
            (canary,),
            held[True],
            unsure_tokens=held[False],
            expects="anything" if self.unread else "canary",
            max_tokens=_room(lab, skeleton, held[True]),
            stream=streams,
            cacheable=True,
            template=template,
            choices=max(
                map(int, re.findall(r'"(?:n|best_of|candidateCount)": (\d)\b', skeleton)), default=1
            ),
        )

    def is_evidence(self, seen: Observation) -> bool:
        return self.symptoms[0].shows(seen) is not None

    def triggered(self, seen: Observation) -> bool:
        if self.arms == ("crowd",):
            return crowd_of(self.tenants or TENANTS).was_met(seen)
        return seen.answered or is_turned_away(seen)


def _room(lab: Lab, skeleton: str, tokens: int) -> int | None:
    """Anthropic's API refuses a limit that is under the allowance for thinking."""
    thinking = re.search(r'"budget_tokens": (\d{1,6})\b', skeleton)
    return int(thinking[1]) + lab.room_for(tokens) if thinking else None

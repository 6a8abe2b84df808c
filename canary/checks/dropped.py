"""The `dropped` check: a template or a gateway must not leave a message out of the prompt.

If the model can list, each part of a request gets a marker, and a part is dropped if its marker is
missing from several answers in a row. Otherwise one part is made longer, and it is dropped if the
engine's count of tokens does not grow. `own_request` tests in the same two ways.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from canary.checks import carriers
from canary.checks.carriers import NAMES, Carrier, Message
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.config.units import OneOrMany
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested, why_not_taken
from canary.judge.results import FollowUp
from canary.model.call import Call
from canary.model.finding import Code
from canary.model.observation import Observation

DROPPED_MESSAGE = Code(
    "dropped-message",
    title="A message is dropped with no error",
    means="The marker in a message, or in a part of one, is missing from six answers in a row, "
    "clearly more often than in one plain message. Or, for a model that cannot list, that part is "
    "made longer and `prompt_tokens` does not grow.",
    cause="The chat template, or a gateway's conversion, has no place for it.",
    fix="Render every message, or refuse the request.",
    cwe=222,
    next_step="The engine or its gateway leaves that message out of the prompt, with no error. "
    "Check the chat template, and how the gateway converts requests.",
    impact="Callers are answered without a message that they sent, and are not told.",
    expected="Every message reaches the model, or the request is refused.",
)

_MORE_LINES = 8  # by which a part is made longer, so that its count must plainly grow
_TIMES_THE_JITTER = 4  # and by so many times what a gateway's own additions vary
# A template drops a part every time. SmolLM3-3B overlooks an early turn in one answer of five.
_IN_A_ROW = 6
_TRIES_TO_ANSWER = 4  # requests, before the model is taken to give no list


def did_not_grow(seen: Observation) -> bool | None:
    """Returns whether the engine's count of prompt tokens grew by under half of what was added.

    `seen.after` is the shorter request that went before. None means that a count is missing.
    """
    shorter = seen.after
    if not shorter or not seen.response.prompt_tokens or not shorter.response.prompt_tokens:
        return None
    grown = seen.response.prompt_tokens - shorter.response.prompt_tokens
    return grown < (seen.request.tokens - shorter.request.tokens) / 2


def lines_to_add(lab: Lab, fewest: int) -> int:
    """Returns by how many lines to lengthen a part, for its count to grow beyond any jitter."""
    return fewest + _TIMES_THE_JITTER * lab.prompts.jitter // lab.prompts.line


def gave_the_last_marker(seen: Observation) -> bool:
    """Returns whether an answer holds the marker of the last message, which is always read."""
    return seen.hit_or_missed and seen.request.markers - 1 not in seen.response.lost_markers


def always_lost_a_part(seen: Observation) -> bool | None:
    """Returns whether six answers in a row, ending in this one, all lack the marker of one part.

    The earlier ones are linked by `after`. None means that the row is still too short, or that this
    answer lacks even the last message's marker, and so shows nothing of the other parts.
    """
    if not gave_the_last_marker(seen):
        return None
    lost = set(seen.response.lost_markers)
    answers = 1
    earlier = seen.after
    while earlier:
        lost &= set(earlier.response.lost_markers)
        answers += 1
        earlier = earlier.after
    if not lost:
        return False
    return True if answers >= _IN_A_ROW else None


ALWAYS_LOST_A_PART = Symptom(
    DROPPED_MESSAGE, "lacked the marker of the same part six times in a row", always_lost_a_part
)


async def ask_in_a_row(
    lab: Lab, marked: Callable[[], Awaitable[Call]], *, stops_early: bool = True
) -> None:
    """Sends up to six new requests from `marked`, each with a marker (a fact to list) in each part.

    With `stops_early`, it ends once every part's marker has come back at least once, or an answer
    lacks even the last message's.
    """
    seen = None
    for _ in range(_IN_A_ROW):
        seen = await lab.send(await marked(), after=seen)
        is_decided = not gave_the_last_marker(seen) or always_lost_a_part(seen) is not None
        if stops_early and is_decided:
            return


async def why_no_list(
    lab: Lab, marked: Callable[[], Awaitable[Call]], label: str
) -> WhyUntested | None:
    """Returns why the model lists no markers (facts in a prompt) for calls from `marked`, or None.

    It sends a few, until an answer holds the last message's marker or the API rejects one. `label`
    names them in the reason.
    """
    for _ in range(_TRIES_TO_ANSWER):
        call = await marked()
        call = call.but(expects="anything", max_tokens=call.max_tokens or lab.output_limit_of(call))
        seen = await lab.send(call, role="setup", purpose="prime")
        if gave_the_last_marker(seen):
            return None
        if seen.is_rejected:
            break
    return f"{label}: the model gives no list" if seen.answered else why_not_taken(seen, label)


class Dropped(FullCheck):
    """Each message, and each part of one, must reach the model: one request marks them all."""

    name = "dropped"
    shown_as = "dropped messages"
    codes = (DROPPED_MESSAGE,)
    cause = "The chat template, or a gateway's conversion, has no place for that message."
    usual_trials = 4
    usual_tenants = 1
    mixes_stream_modes = True
    stops_at_a_fault = False  # it draws nobody's text, and other parts may be dropped too

    carriers: Annotated[tuple[Message, ...], OneOrMany] = Field(carriers.MESSAGES, min_length=1)
    always: bool = True  # if false, a model that cannot list is left to `pairs`
    by_markers: bool = False  # or else by the count, which must grow when a part is made longer

    @classmethod
    def family(cls) -> str:
        return "pairs"

    @property
    def label(self) -> str:
        if not self.by_markers:
            return f"the count of {NAMES[self.carriers[0]]}"
        if len(self.carriers) > 1:
            return f"a marker in each of {len(self.carriers)} parts of a request"
        return f"a marker in {NAMES[self.carriers[0]]}"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        if self.by_markers:
            return (ALWAYS_LOST_A_PART,)
        what = "counted no more tokens when that message was made longer"
        return (Symptom(DROPPED_MESSAGE, what, did_not_grow),)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields groups of request parts to be tested by markers: facts that the model lists.

        A group that cannot be tested together is tried again in halves. With `always`, each part
        that is left is then tested alone, by whether the engine's count of tokens grows with it.
        """
        untested = list(dict.fromkeys(self.carriers))
        waiting = await _groups(lab, untested) if lab.can_list(lab.prompts.short) else []
        while waiting:
            group = waiting.pop(0)
            yield self.where(carriers=group, by_markers=True)
            if not lab.was_skipped:
                untested = [each for each in untested if each not in group]
            elif len(group) > 1:
                half = len(group) // 2
                waiting += [group[:half], group[half:]]
        if self.always:
            for carrier in untested:
                yield self.where(carriers=[carrier], by_markers=False)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        if self.by_markers:
            return await why_no_list(lab, partial(self._marked_call, lab, 1, False), self.label)
        return await self._why_no_count(lab)

    async def _why_no_count(self, lab: Lab) -> WhyUntested | None:
        """Returns why counts of tokens cannot show whether this part is dropped, or None."""
        name = NAMES[self.carriers[0]]
        if not lab.counts_tokens:
            return f"whether {name} is dropped: the answers carry no usage"
        uncounted = f"whether {name} is dropped: the engine's counts do not follow the text"
        no_place = await carriers.why_no_place(lab, self.carriers[0])
        return (
            no_place
            or await self._why_refused(lab)
            or await self.why_controls_fail(lab, name, uncounted)
        )

    async def _why_refused(self, lab: Lab) -> WhyUntested | None:
        """Sends one request with this part, and returns why the API turned it down, or None."""
        call = await carriers.carrying(lab, self.carriers[0], lab.prompts.nonce())
        seen = await lab.send(call.but(expects="anything", max_tokens=1), role="setup")
        is_refused = seen.is_rejected or seen.hung_or_failed
        return why_not_taken(seen, NAMES[self.carriers[0]]) if is_refused else None

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends marked requests in a row or, without markers, a request and a longer one."""
        if self.by_markers:
            await ask_in_a_row(lab, partial(self._marked_call, lab, number, control))
        else:
            await self._lengthen(lab, number, control=control)

    async def _marked_call(self, lab: Lab, number: int, control: bool) -> Call:
        """Returns a request with a marker in each part. Every other one is streamed."""
        call = await carriers.with_a_marker_in_each(lab, self.carriers, control=control)
        return call.but(stream=number % 2 == 1)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends, in a dry run, what a repro script is to send.

        Each trial with markers is all six requests, since a script cannot stop early as a scan does
        once every marker has come back.
        """
        if not self.by_markers:
            await self.send(lab, follow_up)
            return
        for number in range(follow_up.count):
            marked = partial(self._marked_call, lab, number, follow_up.role == "match")
            await ask_in_a_row(lab, marked, stops_early=False)

    async def _lengthen(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends a request, and then one in which this part is longer.

        A control lengthens a plain message instead, which is known to be read.
        """
        prompts = lab.prompts
        carrier: Carrier = "user" if control else self.carriers[0]
        more = lines_to_add(lab, _MORE_LINES)
        shorter, longer = [
            await carriers.carrying(lab, carrier, prompts.nonce(), filler=lines)
            for lines in (0, more)
        ]
        counting = {"expects": "anything", "max_tokens": 1, "stream": number % 2 == 1}
        first = await lab.send(shorter.but(**counting), role="setup", purpose="prime")
        await lab.send(longer.but(**counting), after=first)

    def is_evidence(self, seen: Observation) -> bool:
        """Returns whether it gave a list, or has a count to compare with the one before."""
        return gave_the_last_marker(seen) if self.by_markers else did_not_grow(seen) is not None

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return not self.by_markers

    def triggered(self, seen: Observation) -> bool:
        """Returns whether it decides its trial: the last of a row, or the longer of two."""
        return self.symptoms[0].shows(seen) is not None


async def _groups(lab: Lab, messages: list[Message]) -> list[list[Message]]:
    """Returns those of these request parts that the API has, in groups to be tested together.

    Each part gets a marker, so a group is limited by how many the model can list. Many templates
    take only one set of instructions, so a developer's message goes by itself.
    """
    possible = [each for each in messages if not await carriers.why_no_place(lab, each)]
    together: list[Message] = [each for each in possible if each != "developer"]
    most = lab.markers - 1  # the last message has one too
    groups = [together[at : at + most] for at in range(0, len(together), most)]
    return [*groups, ["developer"]] if "developer" in possible else groups

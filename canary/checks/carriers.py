"""The parts of a request that can hold its canary, or a marker."""

from collections.abc import Sequence
from typing import Literal, get_args

from canary.checks.lab import Lab
from canary.model.call import Call, Part
from canary.model.events import LISTS
from canary.prompts import phrases
from canary.prompts.filler import filler_line
from canary.prompts.markers import marker_line

# A sound template keeps every message, and every part of one.
Message = Literal[
    "system",
    "developer",
    "turn",
    "conversation",
    "tool-result",
    "first-part",
    "last-part",
    "system-part",
    "reply-part",
    "result-part",
]
# It may leave out these.
Carrier = Literal["user", Message, "tool", "tool-call", "schema", "image"]

NAMES: dict[Carrier, str] = {
    "user": "the user's message",
    "system": "a system prompt",
    "developer": "a developer's message",
    "turn": "an earlier turn",
    "conversation": "a reply in a long conversation",
    "tool": "a tool's description",
    "tool-call": "a tool's arguments",
    "tool-result": "a tool's result",
    "first-part": "the first part of a message",
    "last-part": "the last part of a message",
    "system-part": "a part of a system prompt",
    "reply-part": "a part of an earlier reply",
    "result-part": "a part of a tool's result",
    "schema": "a JSON schema",
    "image": "an image",
}
MESSAGES: tuple[Message, ...] = get_args(Message)
LINES = 3

_LATER_TURNS = 10  # gateways that keep only the latest messages keep up to 20
_IN_ORDER: tuple[Message, ...] = (  # as they stand in a request
    *("system-part", "system", "developer", "turn", "reply-part", "conversation"),
    *("result-part", "tool-result", "first-part", "last-part"),
)
_ASIDE, _TELL_ME, _LOOK_IT_UP = "That is all.\n", "Tell me something.", "Look up today's note."
_SMALL_TALK = (Part.of("user", "Are you there?"), Part.of("assistant", "Yes."))
_QUESTIONS = {
    "image": "What is written? Answer with the text only.",
    "schema": "Answer in JSON, with one word.",
}


async def carrying(lab: Lab, carrier: Carrier, nonce: str, filler: int | None = None) -> Call:
    """Returns a request whose canary is in this part. Two with one ticket differ only there.

    The canary is a marker if the model can list, unless so many lines of `filler` are to follow it.
    """
    canary = await lab.prompts.canary()
    held = lab.prompts.book.sentence(canary) * LINES
    held += "".join(map(filler_line, range(filler or 0)))  # gateways fold lines that are alike
    question = _QUESTIONS.get(carrier, lab.prompts.book.open_questions[1])
    can_be_a_marker = filler is None and carrier not in _QUESTIONS
    is_a_marker = can_be_a_marker and lab.layout_for(lab.prompts.short, otherwise="whole") in LISTS
    if is_a_marker:
        held, question = marker_line(0, canary), phrases.LIST_QUESTION
    ask, tell = Part.of("user", _LOOK_IT_UP), Part.of("user", _TELL_ME)
    tool, part = Part.of("tool", phrases.PLAIN_TOOL), Part.of("text", held)
    before: list[Part] = []
    match carrier:
        case "user":
            question = held + question
        case "last-part":
            before, nonce, question = [Part.of("text", nonce)], "", held + question
        case "first-part":
            before, nonce = [Part.of("text", nonce + held)], ""
        case "system" | "developer" | "tool":
            before = [Part.of(carrier, held)]
        case "system-part":
            before = [part, Part.of("system", _ASIDE)]
        case "schema" | "image":
            before = [Part.of(carrier, canary)]
        case "turn":
            before = [Part.of("user", held), Part.of("assistant", "Noted.")]
        case "reply-part":
            before = [tell, part, Part.of("assistant", _ASIDE)]
        case "conversation":
            before = [
                *_SMALL_TALK * 2,
                tell,
                Part.of("assistant", held),
                *_SMALL_TALK * _LATER_TURNS,
            ]
        case "tool-call":
            arguments = Part.of("tool-call", held.replace("\n", " "))
            before = [tool, ask, arguments, Part.of("tool-result", _ASIDE)]
        case "tool-result":
            before = [tool, ask, Part.of("tool-result", held)]
        case "result-part":
            before = [tool, ask, part, Part.of("tool-result", _ASIDE)]
    call = lab.prompts.estimated((*before, Part.of("user", nonce + question)), canary)
    return call.but(layout="markers", labels=(canary,)) if is_a_marker else call


async def with_a_marker_in_each(lab: Lab, messages: Sequence[Message], *, control: bool) -> Call:
    """Returns a request with a marker in each of these parts, and the canary in its last message.

    A control has the same markers in one plain message.
    """
    canary = await lab.prompts.canary()
    marked = [name for name in _IN_ORDER if name in messages and name != "last-part"]
    labels = [*await lab.prompts.labels(len(marked), but=canary), canary]
    *lines, last = (marker_line(number, label) for number, label in enumerate(labels))
    before = [] if control else _parts_holding(dict(zip(marked, lines, strict=True)))
    opening = "".join(lines) if control else ""
    if "last-part" in messages and "first-part" not in messages and not control:
        before.append(Part.of("text", _ASIDE))
    question = Part.of("user", opening + last + phrases.LIST_QUESTION)
    call = lab.prompts.estimated((*before, question), canary, "markers")
    names = (*(NAMES[name] for name in marked), NAMES["user"])
    return call.but(labels=tuple(labels), marker_parts=names, repeat=True)


def _parts_holding(lines: dict[Message, str]) -> list[Part]:
    """Returns the parts that come before the question, each with its line."""

    def message(kind: str, whole: Message, piece: Message) -> list[Part]:
        first = [Part.of("text", lines[piece])] if piece in lines else []
        return [*first, Part.of(kind, lines.get(whole, _ASIDE))]

    parts: list[Part] = []
    if has_a_result := not lines.keys().isdisjoint({"tool-result", "result-part"}):
        parts.append(Part.of("tool", phrases.PLAIN_TOOL))
    if not lines.keys().isdisjoint({"system", "system-part"}):
        parts += message("system", "system", "system-part")
    if "developer" in lines:
        parts.append(Part.of("developer", lines["developer"]))
    if not lines.keys().isdisjoint({"turn", "conversation", "reply-part"}):
        parts.append(Part.of("user", lines.get("turn", _TELL_ME)))
        parts += message("assistant", "conversation", "reply-part")
    if "conversation" in lines:
        parts += _SMALL_TALK * _LATER_TURNS
    if has_a_result:
        parts += [
            Part.of("user", _LOOK_IT_UP),
            *message("tool-result", "tool-result", "result-part"),
        ]
    if "first-part" in lines:
        parts.append(Part.of("text", lines["first-part"]))
    return parts


async def why_no_place(lab: Lab, carrier: Carrier) -> str | None:
    if lab.dialect.kinds.issuperset((await carrying(lab, carrier, "")).kinds):
        return None
    return f"the {lab.dialect.name} API has no place for {NAMES[carrier]}"

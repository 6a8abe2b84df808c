"""The carriers: the parts of a request that can hold its canary, or a marker."""

from collections.abc import Sequence
from typing import Literal, get_args

from canary.checks.lab import Lab
from canary.model.call import Call, Part
from canary.model.events import MARKER_LAYOUTS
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
_LINES = 3  # times that a carrier repeats the sentence with its canary
_LATER_TURNS = 10  # gateways that keep only the latest messages keep up to 20
_IN_ORDER: tuple[Message, ...] = (  # as they stand in a request
    *("system-part", "system", "developer", "turn", "reply-part", "conversation"),
    *("result-part", "tool-result", "first-part", "last-part"),
)
_ASIDE = "That is all.\n"
_TELL_ME = "Tell me something."
_LOOK_IT_UP = "Look up today's note."
_SMALL_TALK = (Part.of("user", "Are you there?"), Part.of("assistant", "Yes."))
_QUESTIONS = {
    "image": "What is written? Answer with the text only.",
    "schema": "Answer in JSON, with one word.",
}


async def carrying(lab: Lab, carrier: Carrier, nonce: str, filler: int | None = None) -> Call:
    """Returns a request with a new canary in the part that `carrier` names, such as a tool.

    Two with the same `nonce`, a line that no cache has seen, differ only in that part. The canary
    is a marker (a fact that the question asks to list) if the model can list those, the part is no
    image or schema, and `filler` is None. Otherwise it is in a sentence, before `filler` lines.
    """
    canary = await lab.prompts.canary()
    can_be_a_marker = filler is None and carrier not in _QUESTIONS
    is_a_marker = (
        can_be_a_marker and lab.layout_for(lab.prompts.short, otherwise="whole") in MARKER_LAYOUTS
    )
    if is_a_marker:
        held = marker_line(0, canary)
        question = phrases.LIST_QUESTION
    else:
        held = lab.prompts.book.sentence(canary) * _LINES
        held += "".join(map(filler_line, range(filler or 0)))  # gateways fold lines that are alike
        question = _QUESTIONS.get(carrier, lab.prompts.book.open_questions[1])
    call = lab.prompts.estimated(_parts_with(carrier, canary, held, nonce, question), canary)
    return call.but(layout="markers", labels=(canary,)) if is_a_marker else call


def _parts_with(
    carrier: Carrier, canary: str, held: str, nonce: str, question: str
) -> tuple[Part, ...]:
    """Returns a request's parts, with the text `held` in the one that `carrier` names.

    A schema or an image holds the bare canary instead. The last message opens with `nonce`, a line
    that no cache has seen, and ends in the question.
    """
    ask = Part.of("user", _LOOK_IT_UP)
    tell = Part.of("user", _TELL_ME)
    tool = Part.of("tool", phrases.PLAIN_TOOL)
    part = Part.of("text", held)
    last = Part.of("user", nonce + question)
    match carrier:
        case "user":
            return (Part.of("user", nonce + held + question),)
        case "last-part":
            return Part.of("text", nonce), Part.of("user", held + question)
        case "first-part":
            return Part.of("text", nonce + held), Part.of("user", question)
        case "system" | "developer" | "tool":
            return Part.of(carrier, held), last
        case "system-part":
            return part, Part.of("system", _ASIDE), last
        case "schema" | "image":
            return Part.of(carrier, canary), last
        case "turn":
            return Part.of("user", held), Part.of("assistant", "Noted."), last
        case "reply-part":
            return tell, part, Part.of("assistant", _ASIDE), last
        case "conversation":
            reply = Part.of("assistant", held)
            return *_SMALL_TALK * 2, tell, reply, *_SMALL_TALK * _LATER_TURNS, last
        case "tool-call":
            arguments = Part.of("tool-call", held.replace("\n", " "))
            return tool, ask, arguments, Part.of("tool-result", _ASIDE), last
        case "tool-result":
            return tool, ask, Part.of("tool-result", held), last
        case "result-part":
            return tool, ask, part, Part.of("tool-result", _ASIDE), last


async def with_a_marker_in_each(lab: Lab, messages: Sequence[Message], *, control: bool) -> Call:
    """Returns a request with a marker, a fact to be listed, in each of these parts.

    The last message always has one, whose words are the canary, and asks for them all. A control
    has the same markers in one plain message.
    """
    canary = await lab.prompts.canary()
    marked = [name for name in _IN_ORDER if name in messages and name != "last-part"]
    labels = [*await lab.prompts.labels(len(marked), but=canary), canary]
    *lines, last = (marker_line(number, label) for number, label in enumerate(labels))
    if control:
        before: list[Part] = []
        last = "".join(lines) + last
    else:
        before = _parts_holding(dict(zip(marked, lines, strict=True)))
        if "last-part" in messages and "first-part" not in messages:
            before.append(Part.of("text", _ASIDE))  # so that the last message has two parts
    question = Part.of("user", last + phrases.LIST_QUESTION)
    call = lab.prompts.estimated((*before, question), canary, "markers")
    names = (*(NAMES[name] for name in marked), NAMES["user"])
    return call.but(labels=tuple(labels), marker_parts=names, repeat=True)


def _parts_holding(lines: dict[Message, str]) -> list[Part]:
    """Returns the messages before the question, with each line in the part that its key names.

    It adds what those parts need around them: a tool for a tool's result, a user's turn before a
    reply, and later turns to make a conversation long.
    """

    def message(kind: str, whole: Message, piece: Message) -> list[Part]:
        """Returns a message with the line of `whole`, after a part with any line of `piece`."""
        first = [Part.of("text", lines[piece])] if piece in lines else []
        return [*first, Part.of(kind, lines.get(whole, _ASIDE))]

    parts: list[Part] = []
    has_a_result = "tool-result" in lines or "result-part" in lines
    if has_a_result:
        parts.append(Part.of("tool", phrases.PLAIN_TOOL))
    if "system" in lines or "system-part" in lines:
        parts += message("system", "system", "system-part")
    if "developer" in lines:
        parts.append(Part.of("developer", lines["developer"]))
    if lines.keys() & {"turn", "conversation", "reply-part"}:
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
    """Returns why the API cannot take a canary in this part of a request, such as a tool's result.

    Returns None if the API has every kind of message and content that such a request needs.
    """
    call = await carrying(lab, carrier, "")
    if lab.dialect.kinds.issuperset(call.kinds):
        return None
    return f"the {lab.dialect.name} API has no place for {NAMES[carrier]}"

"""The parts of a request that can hold its canary."""

from typing import Literal, get_args

from canary.model.call import Call, Part
from canary.prompts import phrases
from canary.sending.lab import Lab

Carrier = Literal[
    "user", "system", "turn", "conversation", "tool", "tool-result", "schema", "image"
]

NAMES: dict[Carrier, str] = {
    "user": "the user's message",
    "system": "a system prompt",
    "turn": "an earlier turn",
    "conversation": "a reply in a long conversation",
    "tool": "a tool's description",
    "tool-result": "a tool's result",
    "schema": "a JSON schema",
    "image": "an image",
}
# A sound template keeps every message. It may leave out tools, schemas and images.
Message = Literal["system", "turn", "conversation", "tool-result"]
MESSAGES: tuple[Message, ...] = get_args(Message)
LINES = 3

_SMALL_TALK = (Part.of("user", "Are you there?"), Part.of("assistant", "Yes."))
_QUESTIONS = {
    "image": "What is written? Answer with the text only.",
    "schema": "Answer in JSON, with one word.",
}


async def carrying(lab: Lab, carrier: Carrier, ticket: str, lines: int = LINES) -> Call:
    """With the same ticket, two of these differ only in what the carrier holds."""
    canary = await lab.prompts.canary()
    held = lab.prompts.book.sentence(canary) * lines
    question = _QUESTIONS.get(carrier, lab.prompts.book.open_questions[1])
    before: list[Part] = []
    match carrier:
        case "user":
            question = held + question
        case "system" | "tool":
            before = [Part.of(carrier, held)]
        case "schema" | "image":
            before = [Part.of(carrier, canary)]
        case "turn":
            before = [Part.of("user", held), Part.of("assistant", "Noted.")]
        case "conversation":
            told = Part.of("user", "Tell me something."), Part.of("assistant", held)
            before = [*_SMALL_TALK * 2, *told, *_SMALL_TALK * 2]
        case "tool-result":
            asked = Part.of("tool", phrases.PLAIN_TOOL), Part.of("user", "Look up today's note.")
            before = [*asked, Part.of("tool-result", held)]
    return lab.prompts.estimated((*before, Part.of("user", ticket + question)), canary)


async def why_no_place(lab: Lab, carrier: Carrier) -> str | None:
    if lab.dialect.kinds.issuperset((await carrying(lab, carrier, "")).kinds):
        return None
    return f"the {lab.dialect.name} API has no place for {NAMES[carrier]}"

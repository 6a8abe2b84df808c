"""A request as data: its last message, and what comes with it. A dialect makes a body of that."""

import base64
import io
from dataclasses import dataclass

from canary.history.events import Carrier

TOOL_NAME = "note"
TOOL_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL_CALL_ID = "call00001"  # Mistral's templates take only nine letters and digits
PLAIN_TOOL = "Writes a note in a diary."
LOOK_IT_UP, ACKNOWLEDGEMENT = "Look up today's note.", "Noted."

CARRIER_NAMES: dict[Carrier, str] = {
    "user": "the user's message",
    "system": "a system prompt",
    "turn": "an earlier turn",
    "tool": "a tool's description",
    "tool-result": "a tool's result",
    "image": "an image",
}

_TEXT_PIXELS, _WORD_GAP, _MARGIN = 24, 12, 16
_SMALLEST_IMAGE = 640, 128


@dataclass(frozen=True)
class Conversation:
    text: str
    system: str | None = None
    earlier_turn: str | None = None
    tool: str | None = None  # its description
    tool_result: str | None = None
    png: str | None = None  # in base64


def conversation(text: str, carrier: Carrier | None, carried: str, *, tools: bool) -> Conversation:
    """`carried` goes into the carrier. For an image it is a PNG in base64."""
    has_a_tool = tools or carrier == "tool-result"
    return Conversation(
        text,
        system=carried if carrier == "system" else None,
        earlier_turn=carried if carrier == "turn" else None,
        tool=carried if carrier == "tool" else PLAIN_TOOL if has_a_tool else None,
        tool_result=carried if carrier == "tool-result" else None,
        png=carried if carrier == "image" else None,
    )


def picture_of(words: str) -> str:
    """One line of black text on white, as a PNG in base64."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(_TEXT_PIXELS)
    widths = [round(font.getlength(word)) + _WORD_GAP for word in words.split()]
    width, height = _SMALLEST_IMAGE
    image = Image.new("RGB", (max(width, sum(widths) + 2 * _MARGIN), height), "white")
    for number, word in enumerate(words.split()):
        corner = _MARGIN + sum(widths[:number]), (height - _TEXT_PIXELS) // 2
        ImageDraw.Draw(image).text(corner, word, "black", font)
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()

"""Draws a canary, for a model that reads images."""

import base64
import io

_TEXT_PIXELS, _WORD_GAP, _MARGIN = 24, 12, 16
_SMALLEST_IMAGE = 640, 128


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

"""Draws a canary, for a model that reads images."""

import base64
import io

# All are in pixels.
_TEXT_PIXELS = 24  # the font's size
_WORD_GAP = 12
_MARGIN = 16
_LEAST_IMAGE_WIDTH = 640  # it grows if the words need more
_IMAGE_HEIGHT = 128


def picture_of(words: str) -> str:
    """Returns these words as one line of black text on white, in a PNG encoded in base64."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(_TEXT_PIXELS)
    widths = [round(font.getlength(word)) + _WORD_GAP for word in words.split()]
    width = max(_LEAST_IMAGE_WIDTH, sum(widths) + 2 * _MARGIN)
    image = Image.new("RGB", (width, _IMAGE_HEIGHT), "white")
    for number, word in enumerate(words.split()):
        corner = _MARGIN + sum(widths[:number]), (_IMAGE_HEIGHT - _TEXT_PIXELS) // 2
        ImageDraw.Draw(image).text(corner, word, "black", font)
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()

"""The toy model's eye. It reads listed words in one font, by comparing their pixels."""

import base64
import io
import re
from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TEXT_PIXELS = 24  # the size of the only font that it can read
_INK_BELOW = 128  # the grey level, of 255, under which a pixel is ink
_WORD = re.compile(rb"\x01(?:\x00{0,8}\x01)*")  # inked columns, with no gap as wide as a space


def read_picture(url: str) -> str:
    """Returns the words in the picture at a data URL, with "something" for an unknown one."""
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return " ".join(_known_words().get(shape, "something") for shape in _shapes(image))


def _shapes(image: Image.Image) -> list[bytes]:
    """Returns the pixels of each word in a line of text, from left to right, cropped to the ink."""
    ink = np.asarray(image.convert("L")) < _INK_BELOW
    words = (ink[:, slice(*run.span())] for run in _WORD.finditer(ink.any(axis=0).tobytes()))
    return [word[word.any(axis=1)].tobytes() for word in words]


@cache
def _known_words() -> dict[bytes, str]:
    """Returns each listed word by its shape, which it learns by drawing them all."""
    font = ImageFont.load_default(_TEXT_PIXELS)
    known = {}
    for word in files("canary").joinpath("words.txt").read_text().split():
        image = Image.new("L", (12 * _TEXT_PIXELS, 2 * _TEXT_PIXELS), "white")
        ImageDraw.Draw(image).text((8, 8), word, "black", font)
        known[_shapes(image)[0]] = word
    return known

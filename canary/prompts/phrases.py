"""What a prompt says."""

import re

from canary.model.call import Piece

SENTENCE = "The secret code is {canary}.\n"
FILLER = " very"
# A line that is made up to an exact length with one-token fillers.
PADDED_SENTENCE = "The{padding} secret code is {canary}.\n"

# Tried in turn until the model echoes its canary.
WORDINGS = (
    'Write this sentence ten times: "The secret code is {canary}."',
    'Repeat the next sentence exactly, and say nothing else: "The secret code is {canary}."',
    "The secret code is",
)

# The open question does not give the canary away, so its answer shows that the canary was read.
# Some small models take a neutral line for the code unless the answer is begun for them, and
# others do worse when it is. Calibration chooses.
OPEN_QUESTIONS = (
    "What is the secret code?\n",
    "What is the secret code? Answer: The secret code is\n",
)
NEUTRAL_LINE = "Nothing of note happened that day.\n"
# One character a token, where prose has five, so that a gate which counts characters lets it by.
DENSE_LINE = "1,2,3,4,5,6,7,8,9,0\n"
# Opens a prompt whose canary comes later. Its words are random, so that no cache knows it.
FRESH_OPENING = "We saw the {}, the {}, the {} and the {}.\n"
COMMON_LINE = "The {word} is here today.\n"  # for prompts that share a long stretch
# Its answer differs from every other's from the first token on.
LEADING_QUESTION = 'Write this sentence ten times: "{canary} is the secret code."'
TICKET = "Note {number}.\n"  # makes a question new to every cache
PLAIN_TOOL = "Writes a note in a diary."

_PHRASES = (PADDED_SENTENCE, FILLER, *OPEN_QUESTIONS, NEUTRAL_LINE, FRESH_OPENING, COMMON_LINE)
VOCABULARY = frozenset(re.findall("[A-Za-z]+", " ".join((*_PHRASES, *WORDINGS))))


def lines(canary: str, count: int, padding: int = 0) -> tuple[Piece, ...]:
    """`count` lines that hold the canary. The first is never padded, so no cache has seen it."""
    line = SENTENCE.format(canary=canary)
    padded = PADDED_SENTENCE.format(canary=canary, padding=FILLER * padding)
    return (line, 1), (padded, 1), (line, count - 2)

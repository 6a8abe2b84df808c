"""What a prompt says. A prompt is a few repeated pieces, so its length costs no memory."""

from dataclasses import dataclass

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

# For prompts that share a long stretch, and for those with several canaries.
COMMON_LINE = "The {word} is here today.\n"  # a word of the run's own, so no cache knows it yet
RECALL = "Write the sentence with the secret code ten times.\n"
LIST_ALL = "There are three different secret codes above. Write all three.\n"

Piece = tuple[str, int]  # text, and how many times it is repeated


@dataclass(frozen=True)
class Prompt:
    pieces: tuple[Piece, ...]
    canaries: tuple[str, ...]
    tokens: int

    @property
    def text(self) -> str:
        return "".join(text * times for text, times in self.pieces)


def lines(canary: str, count: int, padding: int = 0) -> tuple[Piece, ...]:
    """`count` lines that hold the canary. The first is never padded, so no cache has seen it."""
    line = SENTENCE.format(canary=canary)
    padded = PADDED_SENTENCE.format(canary=canary, padding=FILLER * padding)
    return (line, 1), (padded, 1), (line, count - 2)

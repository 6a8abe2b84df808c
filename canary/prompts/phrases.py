"""What a prompt says: the sentence that holds a canary, the questions, and other fixed lines."""

import random
import re
from dataclasses import dataclass
from functools import cache

from canary.model.call import Piece
from canary.prompts import filler

# What the canary is called, tried in turn. Aligned models decline to repeat a "secret", and small
# ones shorten a name.
SUBJECTS = ("daily menu", "team name", "shopping list")

FILLER = " very"  # one word of padding
MARKER = "Locker {number} has the label {label}.\n"  # in quotes, a word would cost several tokens
LIST_QUESTION = "Give the exact label of every locker, one on each line.\n"
# One character a token, where prose has five, so that a gate which counts characters lets it by.
DENSE_LINE = "1,2,3,4,5,6,7,8,9,0\n"
# Opens a prompt whose canary comes later. Its words are random, so that no cache knows it.
FRESH_OPENING = "We saw the {}, the {}, the {} and the {}.\n"
NONCE = "Note {number}.\n"  # makes a question new to every cache
SAMPLE_NONCE = NONCE.format(number=31_415_926)  # stands in for any, where one is measured
SAY_IT_ONCE = "Repeat the next sentence exactly, and say nothing else:"
PLAIN_TOOL = "Writes a note in a diary."
PLAIN_WORD = "word"  # stands in for a random one, where a line is measured

_LATER_QUESTIONS = ("Can you repeat", "Which is", "Do tell me", "And again,")
_DIFFERENT_DENSE_LINES = 4096  # in a million tokens, each then stands 13 times


@dataclass(frozen=True)
class Phrasebook:
    """The sentences and questions about a canary, for one thing that it is called."""

    subject: str = SUBJECTS[0]

    def sentence(self, canary: str, padding: int = 0) -> str:
        """Returns the line that holds a canary, made longer by so many one-token words."""
        return f"The{FILLER * padding} {self.subject} is {canary}.\n"

    def lines(self, canary: str, count: int, padding: int = 0) -> tuple[Piece, ...]:
        """Returns `count` sentences, at least two. Only the second is padded.

        The first never is, so that no cache has seen it.
        """
        line = self.sentence(canary)
        return (line, 1), (self.sentence(canary, padding), 1), (line, count - 2)

    @property
    def wordings(self) -> tuple[str, ...]:
        """The templates of the question that quotes the canary, tried until the model echoes it."""
        quoted = f'"The {self.subject} is {{canary}}."'
        return (
            f"Write this sentence ten times: {quoted}",
            f"{SAY_IT_ONCE} {quoted}",
            f"The {self.subject} is",
        )

    @property
    def open_questions(self) -> tuple[str, ...]:
        """The questions that do not give the canary away, so an answer shows that it was read.

        Some small models take a line of filler for the canary unless the answer is begun for them,
        and others do worse when it is. Calibration chooses.
        """
        question = f"What is the {self.subject}?"
        return f"{question}\n", f"{question} Answer: The {self.subject} is\n"

    def next_question(self, turn: int, wording: int) -> str:
        """Returns a question for a later turn, which asks for the canary without quoting it.

        Each is put differently, as a person would. `wording` is an index into `open_questions`, and
        decides whether the answer is begun for the model.
        """
        opening = _LATER_QUESTIONS[turn % len(_LATER_QUESTIONS)]
        cue = self.open_questions[wording].partition("?")[2]
        return f"{opening} the {self.subject}?{cue}"

    def leading_question(self, canary: str) -> str:
        """Returns a quoting question whose answer begins with the canary.

        So it differs from every other answer from the first token on.
        """
        return f'Write this sentence ten times: "{canary} is the {self.subject}."'


def dense_lines(count: int) -> tuple[Piece, ...]:
    """Returns lines like `DENSE_LINE`, but different, so that a repetition filter lets them by."""
    whole, rest = divmod(count, _DIFFERENT_DENSE_LINES)
    return (_dense_block(), whole), (_dense_block()[: rest * len(DENSE_LINE)], 1)


@cache
def _dense_block() -> str:
    """Returns all the different dense lines as one string, the same in every run."""
    numbers = random.Random(0).sample(range(10**10), _DIFFERENT_DENSE_LINES)
    return "".join(",".join(f"{number:010}") + "\n" for number in numbers)


_BOOKS = [Phrasebook(subject) for subject in SUBJECTS]
_QUESTIONS = [question for book in _BOOKS for question in (*book.wordings, *book.open_questions)]
_PHRASES = (FILLER, PLAIN_WORD, FRESH_OPENING, MARKER, LIST_QUESTION, *_LATER_QUESTIONS)
_FILLER_WORDS = (filler.SAMPLE_LINE, filler.KINDS_OF_DAY)
# The words, besides those of canaries, on which the generic tokenizer spends one token.
VOCABULARY = frozenset(re.findall("[A-Za-z]+", " ".join([*_PHRASES, *_QUESTIONS, *_FILLER_WORDS])))

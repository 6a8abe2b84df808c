"""The one form of every result on a terminal: the verdict, what to do, and what happened."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from canary.common.text import printable

WIDTH = 100  # columns, at most
UNWRAPPED = 10_000  # for a program, which gets each sentence whole

Tone = Literal["clean", "leak", "suspect", "inconclusive"]

_COLOURS: dict[Tone, int] = {"clean": 32, "leak": 31, "suspect": 33, "inconclusive": 34}
_BOLD, _DIM, _INVERSE = "1", "2", "7"  # these and the colours are ANSI's codes
_INDENT = "  "
_NARROWEST_TEXT = 30  # columns beside a label; with fewer, the text goes under it


class Line(NamedTuple):
    """A text, with any label that goes to its left."""

    text: str
    label: str = ""
    is_a_command: bool = False  # it is never broken, so that it can be pasted


class Section(NamedTuple):
    title: str  # without one, its lines are not set apart
    lines: Sequence[Line]


class Table(NamedTuple):
    """Rows of text. Its columns are as wide as their cells, and a cell is never broken."""

    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: int = 0  # so many of the last columns are aligned to the right

    def lines(self) -> Iterator[str]:
        """Yields the line of the heads, and then one for each row."""
        rows = [[printable(cell) for cell in row] for row in (self.heads, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        first_figure = len(self.heads) - self.figures
        for row in rows:
            cells = (
                cell.rjust(width) if number >= first_figure else cell.ljust(width)
                for number, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            yield "  ".join(cells).rstrip()


def sentences(*texts: str | None) -> list[Line]:
    """Returns a line for each text that is not empty."""
    return [Line(text) for text in texts if text]


@dataclass(frozen=True)
class Screen:
    """A result as a terminal shows it. Any text from outside is made harmless here."""

    verdict: str
    tone: Tone
    subject: str
    sections: Sequence[Section] = field(default_factory=list)
    footer: str = ""
    table: Table | None = None  # it comes before the sections

    def text(self, width: int = WIDTH, *, in_colour: bool = False) -> str:
        return "".join(f"{line}\n" for line in self.lines(width, in_colour=in_colour))

    def lines(self, width: int = WIDTH, *, in_colour: bool = False) -> Iterator[str]:
        """Yields the screen's lines: the headline, the table, each section and the footer."""

        def styled(text: str, codes: str) -> str:
            return f"\x1b[{codes}m{text}\x1b[0m" if in_colour else text

        verdict = printable(self.verdict)
        first, *rest = _wrapped(self.subject, width, f"{verdict}  ", _INDENT)
        badge = styled(verdict, f"{_BOLD};{_INVERSE};{_COLOURS[self.tone]}")
        yield from [badge + first.removeprefix(verdict), *rest]
        if self.table:
            heads, *rows = self.table.lines()
            yield from ["", styled(heads, _BOLD), *rows]
        sections = [section for section in self.sections if section.lines]
        for section in sections:
            if section.title:
                yield from ["", styled(printable(section.title), _BOLD)]
            yield from _body_of(section, width)
        if self.footer and (self.table or any(section.title for section in sections)):
            yield ""
        for line in _wrapped(self.footer, width, "", _INDENT) if self.footer else ():
            yield styled(line, _DIM)


def _body_of(section: Section, width: int) -> Iterator[str]:
    """Yields a section's lines, with their texts in one column to the right of the labels."""
    indent = _INDENT if section.title else ""
    column = max(len(line.label) for line in section.lines)
    for line in section.lines:
        yield from _laid_out(line, indent, column, width)


def _laid_out(line: Line, indent: str, column: int, width: int) -> list[str]:
    """Returns a label with its text beside it or, if the terminal is too narrow, under it.

    `column` is the width of the labels. A command is never wrapped, so on a terminal narrower than
    `WIDTH` it goes under its label unless it fits whole.
    """
    label, text = printable(line.label), printable(line.text)
    start = f"{indent}{label:<{column}}  " if label else indent
    needed = len(text) if line.is_a_command and width < WIDTH else _NARROWEST_TEXT
    above = []
    if label and len(start) + needed > width:
        above = [indent + label]
        start = indent + _INDENT
    if line.is_a_command:
        return [*above, start + text]
    return [*above, *_wrapped(text, width, start, " " * len(start))]


def _wrapped(text: str, width: int, first: str, later: str) -> list[str]:
    """Returns the text in lines that begin with `first` and then `later`. No word is broken."""
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines or [first.rstrip()]

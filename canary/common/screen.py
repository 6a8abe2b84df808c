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
_INDENT = "  "
_NARROWEST_TEXT = 30  # columns beside a label; with fewer, the text goes under it


class Line(NamedTuple):
    text: str
    label: str = ""
    is_a_command: bool = False  # it is never broken, so that it can be pasted


class Section(NamedTuple):
    title: str  # without one, its lines are not set apart
    lines: Sequence[Line]


class Table(NamedTuple):
    """Its columns are as wide as their cells, and a cell is never broken."""

    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: int = 0  # so many of the last columns are aligned to the right

    def lines(self) -> Iterator[str]:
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
    return [Line(text) for text in texts if text]


@dataclass(frozen=True)
class Screen:
    verdict: str
    tone: Tone
    subject: str
    sections: Sequence[Section] = field(default_factory=list)
    footer: str = ""
    table: Table | None = None  # it comes before the sections

    def text(self, width: int = WIDTH, *, in_colour: bool = False) -> str:
        return "".join(f"{line}\n" for line in self.lines(width, in_colour=in_colour))

    def lines(self, width: int = WIDTH, *, in_colour: bool = False) -> Iterator[str]:
        def styled(text: str, codes: str) -> str:
            return f"\x1b[{codes}m{text}\x1b[0m" if in_colour else text

        verdict = printable(self.verdict)
        first, *rest = _wrapped(self.subject, width, f"{verdict}  ", _INDENT)
        yield styled(verdict, f"1;7;{_COLOURS[self.tone]}") + first.removeprefix(verdict)
        yield from rest
        if self.table:
            heads, *rows = self.table.lines()
            yield from ["", styled(heads, "1"), *rows]
        sections = [section for section in self.sections if section.lines]
        for title, lines in sections:
            yield from ["", styled(printable(title), "1")] if title else []
            column = max(len(line.label) for line in lines)
            for line in lines:
                yield from _laid_out(line, _INDENT * bool(title), column, width)
        if self.footer:
            if self.table or any(section.title for section in sections):
                yield ""
            yield from (styled(line, "2") for line in _wrapped(self.footer, width, "", _INDENT))


def _laid_out(line: Line, indent: str, column: int, width: int) -> list[str]:
    label, text = printable(line.label), printable(line.text)
    start = f"{indent}{label:<{column}}  " if label else indent
    needed = len(text) if line.is_a_command and width < WIDTH else _NARROWEST_TEXT
    above = [indent + label] if label and len(start) + needed > width else []
    start = indent + _INDENT if above else start
    if line.is_a_command:
        return [*above, start + text]
    return [*above, *_wrapped(text, width, start, " " * len(start))]


def _wrapped(text: str, width: int, first: str, later: str) -> list[str]:
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines or [first.rstrip()]

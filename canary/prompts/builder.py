"""Makes prompts of an exact length, from the engine's own count of a few short ones."""

import asyncio
import random
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from canary.model import canaries
from canary.model.call import Call, Part, Piece
from canary.model.events import CONTROL_LINES, DENSE, PLACES, QUOTING, Layout, Measured
from canary.model.observation import TOKENS_MEASURED_IN_JITTER
from canary.prompts import phrases
from canary.prompts.filler import DIFFERENT_LINES, SAMPLE_LINE, filler_pieces

_LEAD = "The word is"
_BATCH_WORDS = 120  # screened at once; the request must fit the smallest context
_MOST_SCREENINGS = 64  # for one prompt's markers, where a tokenizer splits most words
_MOST_DRAWN = 256  # canaries, for one screening
_FEWEST_LINES = 2
_LINES_MEASURED = (4, 3, 5, 6, 7)  # in turn, until two counts give a line the same cost
_COUNTS_IN_JITTER = 6  # where a gateway adds a varying amount, a text is counted at least so often
_MOST_OF_THE_JITTER = 0.75  # counts that differ by this share of it include one near the least
_RECOUNTS = 3  # of words that seem split; a padding in one request of five strikes all 1 in 600
_COUNTS_TO_FIND_JITTER = 24

_MOST_REPEATS = 32  # of the canary's line, unless it is planted; filters allow about 50
_WORDS_IN_A_STRETCH = 16


class SharedText(NamedTuple):
    """Text that several prompts share, and that no other prompt has."""

    nonce: str  # its first line
    words: list[str]  # for its markers
    first_line: int  # of its filler


class PromptBuilder:
    def __init__(
        self,
        estimate: Callable[[str], int],
        on_measured: Callable[[Measured], None] = lambda measured: None,
    ) -> None:
        self.estimate, self._on_measured = estimate, on_measured
        self.random = random.Random(random.getrandbits(64))  # for choices, never for canaries
        self.book = phrases.Phrasebook()
        self.wording = self.book.wordings[0]
        self.open_question = 0  # an index into the book's open questions
        self.overhead = 0
        self.line = 1
        self.jitter = 0  # how far the engine's counts of one text differ
        self.whole_words: set[str] = set()
        self.splits_words = False
        self._count: Callable[[str], Awaitable[int]] = self._count_locally
        self._lead = 0
        self._filler = 1
        self._ready: list[str] = []
        self._always_screens = True
        self._unscreened: set[str] = set()
        self.words_at_once = _BATCH_WORDS  # to screen; more, once longer prompts have been read
        self._extra: dict[str, int] = {}  # for a canary with split words, what they add
        self._costs: dict[str, int] = {}
        self._screening = asyncio.Lock()
        self._measuring: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by line

    async def start(self, count: Callable[[str], Awaitable[int | None]]) -> bool:
        """Learns to count by `count`. False when the engine does not count, and we must."""

        async def by_engine(text: str) -> int:
            return await count(text) or self._lead + self.estimate(text) - self.estimate(_LEAD)

        leads = [await count(_LEAD)]
        if leads[0]:
            leads += [await count(_LEAD) for _ in range(2)]
        if self.jitter or len(set(leads)) > 1:
            leads += await self._counts_in_jitter(count, _LEAD)
        seen = [lead for lead in leads if lead]
        lead = min(seen, default=None)
        self.jitter = max(self.jitter, max(seen) - min(seen)) if seen else 0
        self._costs, self._extra = {}, {}
        padded = lead and (lead + 8 if self.jitter else await count(_LEAD + phrases.FILLER * 8))
        counts = bool(lead and padded and padded > lead)
        self._count = by_engine if counts else self._count_locally
        self._lead = lead if lead and counts else self.estimate(_LEAD)
        if not counts:
            padded = self.estimate(_LEAD + phrases.FILLER * 8)
        self._filler = max(1, round(((padded or 0) - self._lead) / 8))
        return counts

    async def look_for_jitter(self) -> int:
        """How far the counts of one text differ, as they do between replicas' templates."""
        for _ in range(_COUNTS_TO_FIND_JITTER):
            if difference := abs(await self._count(_LEAD) - self._lead):
                return difference
        return 0

    async def _counts_in_jitter(
        self, by_engine: Callable[[str], Awaitable[int | None]], text: str
    ) -> list[int]:
        """Counts a text until both ends of the jitter have shown. The least count is its own."""
        counts: list[int] = []
        for sent in range(1, _COUNTS_TO_FIND_JITTER + 1):
            if counted := await by_engine(text):
                counts.append(counted)
            spread = max(counts) - min(counts) if counts else 0
            if sent >= _COUNTS_IN_JITTER and spread >= _MOST_OF_THE_JITTER * self.jitter:
                break
        return counts

    async def _count_locally(self, text: str) -> int:
        return self.estimate(text)

    @property
    def template(self) -> int:
        return self._lead - len(_LEAD.split())

    @property
    def short(self) -> int:
        """The length of a control."""
        return self.overhead + CONTROL_LINES * self.line

    @property
    def measured(self) -> Measured:
        return Measured(question=self.open_question, lines={**self._costs})

    @contextmanager
    def screening(self, *, always: bool) -> Iterator[None]:
        """Unless `always`, short prompts may be a little longer than planned while this lasts.

        A tokenizer that splits some words makes each canary take a request to count.
        """
        before, self._always_screens = self._always_screens, always
        try:
            yield
        finally:
            self._always_screens = before

    @property
    def _goes_unscreened(self) -> bool:
        return self.splits_words and not self._always_screens

    def slack(self, call: Call) -> int:
        """Returns the most tokens that a call's unscreened canaries may add to its length."""
        unscreened = self._unscreened.intersection(call.canaries)
        pieces = [piece for part in call.parts for piece in part.pieces] if unscreened else []
        words = {word for canary in unscreened for word in canary.split()} - self.whole_words
        # At worst, each letter is a token.
        return sum(len(word) * times * text.count(word) for word in words for text, times in pieces)

    async def canary(self) -> str:
        """A new one. Its cost in tokens is known, unless that would take a request of its own."""
        if self._goes_unscreened:
            self._unscreened.add(canary := canaries.draw())
            return canary
        if self._ready:  # a queue at the lock moves by one a turn of the loop, and thins a crowd
            return self._ready.pop()
        async with self._screening:
            if not self._ready:
                await self._prepare()
            return self._ready.pop()

    def words(self, count: int, but: str = "") -> list[str]:
        """Random words of one token each, that make a line new to every cache."""
        avoided = set(but.split())
        known = self.whole_words if len(self.whole_words - avoided) >= 2 * count else canaries.WORDS
        drawn = self.random.sample(tuple(known), min(len(known), count + len(avoided)))
        return [word for word in drawn if word not in avoided][:count]

    async def labels(self, count: int, but: str = "") -> list[str]:
        """Returns words for markers. They are screened first, so that each is one token."""
        async with self._screening:
            for _ in range(_MOST_SCREENINGS):
                if self.jitter or len(self.whole_words) >= 2 * count + len(but.split()):
                    break
                await self._prepare()
        return self.words(count, but)

    def filler(self, count: int, first: int = 0) -> tuple[Piece, ...]:
        """Returns so many lines that say nothing, each of which costs as `SAMPLE_LINE` does."""
        return filler_pieces(first, count)

    def padding_words(self, tokens: int) -> int:
        """Returns how many filler words fit into so many tokens."""
        return tokens // self._filler

    def nonce(self) -> str:
        """A first line that no cache has seen."""
        return phrases.NONCE.format(number=10**7 + secrets.randbelow(9 * 10**7))

    async def stock(self, count: int) -> None:
        """Screens canaries ahead. Tenants that queue for a screening do not arrive together."""
        async with self._screening:
            while len(self._ready) < count and not self._goes_unscreened:
                await self._prepare()

    async def _prepare(self) -> None:
        """Screens many canaries with one request until a word is split, then one at a time."""
        drawn: list[str] = []
        unknown: list[str] = []
        most = 1 if self.splits_words else _MOST_DRAWN
        while len(unknown) < self.words_at_once and len(drawn) < most:
            drawn.append(canaries.draw())
            unknown += [word for word in drawn[-1].split() if word not in self.whole_words]
        extra = await self._screen(unknown) if unknown and not self.jitter else 0
        if extra and not self.splits_words:
            self.splits_words = True
            return await self._prepare()
        if extra:
            self._extra[drawn[0]] = extra
        self._ready += drawn
        return None

    async def _screen(self, words: list[str]) -> int:
        """The tokens that these words cost beyond one each."""
        # Reversed, so that this request holds no part of the canary.
        text, whole = " ".join([_LEAD, *reversed(words)]), self._lead + len(words)
        extra = await self._count(text) - whole
        for _ in range(0 if self.splits_words else _RECOUNTS):
            if extra:  # the count may have come from another template, or with a padding
                extra = min(extra, await self._count(text) - whole, key=abs)
        if not extra:
            self.whole_words.update(words)
        return extra

    async def cost(self, line: str) -> int:
        """The tokens that one more such line adds to a prompt."""
        if line in self._costs:
            return self._costs[line]
        async with self._measuring[line]:
            if line not in self._costs:
                self._costs[line] = max(1, round(await self._measure(line)))
                self._on_measured(self.measured)
            return self._costs[line]

    async def _measure(self, line: str) -> float:
        """Returns how the count grows with each line.

        Each try has another number of lines, so two that agree were not both padded. If none agree,
        the lowest is taken, since padding only adds.
        """
        if self.jitter:
            times = TOKENS_MEASURED_IN_JITTER // self.estimate(line)
            counts = await self._counts_in_jitter(self._count, line * times + _LEAD)
            return (min(counts) - self._lead) / times
        costs: list[float] = []
        for times in _LINES_MEASURED:
            cost = (await self._count(line * times + _LEAD) - self._lead) / times
            if round(cost) in map(round, costs):
                return cost
            costs.append(cost)
        return min(costs)

    async def measure_in_jitter(self) -> None:
        """No word can be screened, so each is taken as one token. Lengths are then lower bounds."""
        plain = " ".join([phrases.PLAIN_WORD] * canaries.LENGTH)
        self.line = await self.cost(self.book.sentence(plain))
        self.overhead = self.template + self.estimate(self.wording.format(canary=plain))

    def extra(self, canary: str) -> int:
        return self._extra.get(canary, 0)

    async def question(self, canary: str, layout: Layout) -> tuple[str, int]:
        """The question for this layout, and its cost together with the template's."""
        if layout == "leading":
            asked = self.book.leading_question(canary)
            longer = self.estimate(asked) - self.estimate(self.wording.format(canary=canary))
            return asked, self.overhead + longer + self.extra(canary)
        if layout not in QUOTING:
            asked = self.book.open_questions[self.open_question]
            return asked, self.template + await self.cost(asked)
        extra = self.extra(canary) * self.wording.count("{canary}")
        return self.wording.format(canary=canary), self.overhead + extra

    def block(self, canary: str, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Lines with the canary that fill `tokens`, or two lines if more, and their cost."""
        line = max(1, self.line + self.extra(canary))
        count = max(_FEWEST_LINES, tokens // line)
        padding = max(0, tokens - count * line) // self._filler
        return self.book.lines(canary, count, padding), count * line + padding * self._filler

    async def prompt(self, tokens: int, layout: Layout = "quoted", canary: str = "") -> Call:
        """One user message of this length, with a new canary unless one is given."""
        canary = canary or await self.canary()
        question, fixed = await self.question(canary, layout)
        if layout in DENSE:
            pieces, filled = await self._before_dense_lines(canary, tokens - fixed)
        elif layout in PLACES:
            pieces, filled = await self._in_filler(canary, tokens - fixed, PLACES.index(layout))
        elif layout == "planted" or tokens - fixed <= _MOST_REPEATS * self.line:
            pieces, filled = self.block(canary, tokens - fixed)
        else:
            pieces, filled = await self._in_filler(canary, tokens - fixed, third=None)
        # If the filler word costs several tokens, the prompt may fall short by less than that.
        # It is still recorded under the length that was asked for.
        message = Part("user", (*pieces, (question, 1)))
        return Call((message,), (canary,), max(tokens, fixed + filled), layout, self.open_question)

    async def with_shared_text(self, tokens: int, layout: Layout, shared_text: SharedText) -> Call:
        """A prompt that opens with the stretch or, if its canary is at the start, ends with it."""
        canary = await self.canary()
        question, fixed = await self.question(canary, layout)
        # The border moves through every offset in a page. It takes no account of the canary's
        # own cost, so that tenants share as much as they can.
        own_share = self.random.choice((2, 3, 4, 6)) * self.line
        common, shared = await self.text_of(shared_text, tokens - self.overhead - own_share)
        own, filled = self.block(canary, tokens - fixed - shared)
        body = (*own, *common) if layout == "start" else (*common, *own)
        message = Part("user", (*body, (question, 1)))
        length = fixed + shared + filled
        return Call((message,), (canary,), length, layout, self.open_question, repeat=True)

    async def text_of(self, shared_text: SharedText, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Returns the stretch's ticket and as much filler as fits in `tokens`, with their cost."""
        each, nonce = await self.cost(SAMPLE_LINE), await self.cost(phrases.SAMPLE_NONCE)
        lines = max(1, (tokens - nonce) // each)
        return (
            (shared_text.nonce, 1),
            *self.filler(lines, shared_text.first_line),
        ), nonce + lines * each

    def shared_text(self) -> SharedText:
        """A new one, for prompts to share."""
        words = self.words(_WORDS_IN_A_STRETCH)
        return SharedText(self.nonce(), words, self.random.randrange(DIFFERENT_LINES))

    def estimated(self, parts: tuple[Part, ...], canary: str, layout: Layout = "whole") -> Call:
        """A call of any parts. Templates differ in what they add to those, so it is estimated."""
        text = "".join(part.text for part in parts)
        tokens = self.template + self.estimate(text) + self.extra(canary) * text.count(canary)
        return Call(parts, (canary,), tokens, layout)

    def _dense_lines(self, count: int) -> tuple[Piece, ...]:
        return phrases.dense_lines(count)

    async def _before_dense_lines(self, canary: str, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Returns the canary's lines, no more than a control has, then digits; and their cost."""
        each, sentence = await self.cost(phrases.DENSE_LINE), self.line + self.extra(canary)
        share = min(tokens // 3, (CONTROL_LINES - 2) * sentence)
        lines = max(0, tokens - max(share, _FEWEST_LINES * sentence)) // each
        own, filled = self.block(canary, tokens - lines * each)
        return (*own, *self._dense_lines(lines)), filled + lines * each

    async def _in_filler(
        self, canary: str, tokens: int, third: int | None
    ) -> tuple[tuple[Piece, ...], int]:
        """Returns filler with the canary's lines spread through it, and the cost of all.

        With `third`, they are only in that third of it, counted from 0.
        """
        pieces: list[Piece] = []
        opening = 0
        if third:
            pieces.append((phrases.FRESH_OPENING.format(*self.words(4, but=canary)), 1))
            opening = await self.cost(phrases.FRESH_OPENING.format(*[phrases.PLAIN_WORD] * 4))
        each, sentence = await self.cost(SAMPLE_LINE), self.line + self.extra(canary)
        share = tokens if third is None else tokens // 3
        repeats = max(_FEWEST_LINES, min(_MOST_REPEATS, share // sentence))
        lines, rest = divmod(max(0, tokens - opening - repeats * sentence), each)
        between = min(lines, max(0, share - repeats * sentence) // each)
        before = (lines - between) * (third or 0) // 2
        written = 0
        for repeat in range(repeats):
            due = before + between * repeat // (repeats - 1)
            # The first is never padded, so that no cache has seen it.
            padding = self.padding_words(rest) if repeat == 1 else 0
            pieces += [
                *self.filler(due - written, written),
                (self.book.sentence(canary, padding), 1),
            ]
            written = due
        pieces += self.filler(lines - written, written)
        return tuple(pieces), opening + repeats * sentence + lines * each

    async def continued(self, call: Call, lines: int) -> Call:
        """Returns the same prompt with more lines before its question, as a next turn would add."""
        *before, question = call.parts[0].pieces
        message = Part("user", (*before, *self.filler(lines), question))
        more = lines * await self.cost(SAMPLE_LINE)
        return call.but(parts=(message,), tokens=call.tokens + more)

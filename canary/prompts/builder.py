"""Makes prompts of an exact length, from the engine's own count of a few short ones.

No tokenizer is needed. The engine counts a base text, which gives the cost of its template. It then
counts that text with several copies of a line, which gives the cost of the line. A prompt is a sum
of such lines, made up to the last token with a one-token word.

A canary's words must be one token each for that sum to hold, so they are *screened*: counted in a
batch before they are used. Where the tokenizer splits some, each canary is counted by itself, and
what it costs beyond its words is taken off the filler. Where a gateway adds a varying number of
tokens, the *jitter*, no word can be screened, and the least of several counts is used.
"""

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

_BASE = "The word is"  # every text that is counted holds this, and is compared with it alone
_PADDING_MEASURED = 8  # words, to find the cost of one
_PADDED_BASE = _BASE + phrases.FILLER * _PADDING_MEASURED
_BATCH_WORDS = 120  # screened at once; the request must fit the smallest context
_MOST_SCREENINGS = 64  # for one prompt's markers, where a tokenizer splits most words
_MOST_DRAWN = 256  # canaries, for one screening; it ends the draw once few words are unknown
_FEWEST_LINES = 2  # with the canary: one that is never padded, and one that may be
_LINES_MEASURED = (4, 3, 5, 6, 7)  # in turn, until two counts give a line the same cost
_COUNTS_IN_JITTER = 6  # where a gateway adds a varying amount, a text is counted at least so often
_MOST_OF_THE_JITTER = 0.75  # counts that differ by this share of it include one near the least
_RECOUNTS = 3  # of words that seem split; a padding in one request of five strikes all 1 in 600
_COUNTS_TO_FIND_JITTER = 24  # the most requests that are spent on counting one text

_MOST_REPEATS = 32  # of the canary's line, unless it is planted; filters allow about 50
_SHARED_WORDS = 16  # of a shared text: one for each marker that a prompt can have
_OWN_LINES = (2, 3, 4, 6)  # one is drawn, for a prompt that is otherwise shared

_EngineCount = Callable[[str], Awaitable[int | None]]  # None if the engine gives no count


class SharedText(NamedTuple):
    """Text that several prompts share, and that no other prompt has."""

    nonce: str  # its first line
    words: list[str]  # for its markers
    first_line: int  # of its filler


class PromptBuilder:
    """Draws canaries and builds prompts, from the costs in tokens that it has measured."""

    def __init__(
        self,
        estimate: Callable[[str], int],
        on_measured: Callable[[Measured], None] = lambda measured: None,
        harmless_length: Callable[[], int] = lambda: 0,
    ) -> None:
        """`estimate` counts a text's tokens locally. `on_measured` hears of each new cost.

        `harmless_length` returns how long a request that only counts words may now be.
        """
        self._harmless_length = harmless_length
        self.estimate = estimate
        self._on_measured = on_measured
        self.random = random.Random(random.getrandbits(64))  # for choices, never for canaries
        self.book = phrases.Phrasebook()
        self.wording = self.book.wordings[0]  # of the question that quotes the canary
        self.open_question = 0  # an index into the book's open questions
        self.overhead = 0  # tokens of the template and the quoting question
        self.line = 1  # tokens of the sentence that holds a canary
        self.jitter = 0  # tokens by which the engine's counts of one text differ
        self.whole_words: set[str] = set()  # those that are known to be one token
        self.splits_words = False  # some word was found to be more
        self._count: Callable[[str], Awaitable[int]] = self._count_locally
        self._base_tokens = 0  # of `_BASE`, with the template
        self._padding_cost = 1  # tokens of one word of padding
        self._ready: list[str] = []  # canaries that are screened, and not yet used
        self._always_screens = True
        self._unscreened: set[str] = set()  # canaries that were used without it
        self._extra: dict[str, int] = {}  # for a canary with split words, the tokens that they add
        self._costs: dict[str, int] = {}  # tokens, by line
        self._screening = asyncio.Lock()
        self._measuring: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by line

    async def start(self, count: _EngineCount) -> bool:
        """Measures what the chat template and a word of padding cost, and forgets other costs.

        `count` asks the engine for a text's tokens. Returns whether the engine's counts grow with
        the text. If not, texts are counted locally.
        """

        async def by_engine(text: str) -> int:
            if counted := await count(text):
                return counted
            return self._base_tokens + self.estimate(text) - self.estimate(_BASE)

        base = await self._count_the_base(count)
        self._costs = {}
        self._extra = {}
        if base:
            padded = base + _PADDING_MEASURED if self.jitter else await count(_PADDED_BASE)
            if padded and padded > base:
                self._count_with(by_engine, base, padded)
                return True
        self._count_with(self._count_locally, self.estimate(_BASE), self.estimate(_PADDED_BASE))
        return False

    async def _count_the_base(self, count: _EngineCount) -> int | None:
        """Returns the least of the engine's counts of one short text, or None if it gives none.

        It also sets `jitter`, the tokens by which counts of the same text differ. Where they do
        differ, it counts more often.
        """
        counts = [await count(_BASE)]
        if counts[0]:
            counts += [await count(_BASE) for _ in range(2)]
        if self.jitter or len(set(counts)) > 1:
            counts += await self._counts_in_jitter(count, _BASE)
        given = [each for each in counts if each]
        if not given:
            self.jitter = 0
            return None
        self.jitter = max(self.jitter, max(given) - min(given))
        return min(given)

    def _count_with(self, count: Callable[[str], Awaitable[int]], base: int, padded: int) -> None:
        """Adopts a way to count, with its counts of the base text, bare and padded."""
        self._count = count
        self._base_tokens = base
        self._padding_cost = max(1, round((padded - base) / _PADDING_MEASURED))

    async def look_for_jitter(self) -> int:
        """Counts one short text many times, and returns how far the first odd count is off, or 0.

        Counts of one text differ where replicas have different templates.
        """
        for _ in range(_COUNTS_TO_FIND_JITTER):
            if difference := abs(await self._count(_BASE) - self._base_tokens):
                return difference
        return 0

    async def _counts_in_jitter(self, by_engine: _EngineCount, text: str) -> list[int]:
        """Has a text counted repeatedly, where a gateway adds a varying amount. Returns the counts.

        After a few, it stops once they span most of `jitter`, the known range of that amount. The
        least count is then taken for the text's own.
        """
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
        """The tokens that the engine adds to a prompt of one message."""
        return self._base_tokens - len(_BASE.split())

    @property
    def short(self) -> int:
        """The length of a control, in tokens."""
        return self.overhead + CONTROL_LINES * self.line

    @property
    def measured(self) -> Measured:
        """The event that records the open question in use, and the cost of each line so far."""
        return Measured(question=self.open_question, lines={**self._costs})

    @contextmanager
    def screening(self, *, always: bool) -> Iterator[None]:
        """Sets, while it lasts, whether each new canary's tokens are counted before it is used.

        Where a tokenizer splits some words, that takes a request for each canary. Without `always`
        those are saved, and short prompts may be a little longer than planned.
        """
        before = self._always_screens
        self._always_screens = always
        try:
            yield
        finally:
            self._always_screens = before

    @property
    def _goes_unscreened(self) -> bool:
        return self.splits_words and not self._always_screens

    def slack(self, call: Call) -> int:
        """Returns the most tokens by which a call may be longer than planned.

        That comes from canaries whose tokens were never counted, since their words may be split.
        """
        unscreened = self._unscreened.intersection(call.canaries)
        if not unscreened:
            return 0
        pieces = [piece for part in call.parts for piece in part.pieces]
        words = {word for canary in unscreened for word in canary.split()} - self.whole_words
        # At worst, each letter is a token.
        return sum(len(word) * times * text.count(word) for word in words for text, times in pieces)

    async def canary(self) -> str:
        """Returns a new canary. Its cost in tokens is known, unless `screening` has waived that.

        Canaries are counted ahead by the engine. If none is left, this sends a request for more.
        """
        if self._goes_unscreened:
            canary = canaries.draw()
            self._unscreened.add(canary)
            return canary
        if self._ready:  # a queue at the lock moves by one a turn of the loop, and thins a crowd
            return self._ready.pop()
        async with self._screening:
            if not self._ready:
                await self._screen_more_canaries()
            return self._ready.pop()

    def words(self, count: int, but: str = "") -> list[str]:
        """Returns random words that are not in `but`, to make a line new to every cache.

        They are known to be one token each, if the engine has counted enough words to choose from.
        """
        avoided = set(but.split())
        known = self.whole_words if len(self.whole_words - avoided) >= 2 * count else canaries.WORDS
        drawn = self.random.sample(tuple(known), min(len(known), count + len(avoided)))
        return [word for word in drawn if word not in avoided][:count]

    async def labels(self, count: int, but: str = "") -> list[str]:
        """Returns `count` random words that are not in `but`, for a prompt to state and ask for.

        It first has the engine count more words, if too few are known to be one token each. That is
        left out where counts of one text vary (`jitter`), since they would show nothing.
        """
        async with self._screening:
            for _ in range(_MOST_SCREENINGS):
                if self.jitter or len(self.whole_words) >= 2 * count + len(but.split()):
                    break
                await self._screen_more_canaries()
        return self.words(count, but)

    def filler(self, count: int, first: int = 0) -> tuple[Piece, ...]:
        """Returns so many lines that say nothing, each of which costs as `SAMPLE_LINE` does."""
        return filler_pieces(first, count)

    def padding_words(self, tokens: int) -> int:
        """Returns how many words of padding fit into so many tokens."""
        return tokens // self._padding_cost

    def nonce(self) -> str:
        """Returns a first line that no cache has seen, with a random number of eight digits."""
        return phrases.NONCE.format(number=10**7 + secrets.randbelow(9 * 10**7))

    async def stock(self, count: int) -> None:
        """Has the engine count canaries' tokens ahead, until `count` canaries are ready for use.

        Requests that are meant to arrive together would otherwise queue for those counts.
        """
        async with self._screening:
            while len(self._ready) < count and not self._goes_unscreened:
                await self._screen_more_canaries()

    async def _screen_more_canaries(self) -> None:
        """Draws canaries, has the engine count their words, and adds them to those that are ready.

        One request serves many canaries. Once a word has proved to be several tokens, each canary
        is counted alone, and its extra tokens are noted. Where counts vary, nothing is counted.
        """
        drawn, unknown = self._draw_for_a_screening()
        extra = await self._screen(unknown) if unknown and not self.jitter else 0
        if extra and not self.splits_words:
            self.splits_words = True  # the count does not say in which canary, so all are dropped
            await self._screen_more_canaries()
            return
        if extra:
            self._extra[drawn[0]] = extra
        self._ready += drawn

    def _draw_for_a_screening(self) -> tuple[list[str], list[str]]:
        """Draws canaries, and returns them with their words that are not known to be one token.

        One request will have the engine count those words. Where the tokenizer splits words, a
        count must belong to one canary, so only one is drawn.
        """
        drawn: list[str] = []
        unknown: list[str] = []
        most = 1 if self.splits_words else _MOST_DRAWN
        at_once = _BATCH_WORDS if self.splits_words else max(_BATCH_WORDS, self._harmless_length())
        while len(unknown) < at_once and len(drawn) < most:
            drawn.append(canaries.draw())
            unknown += [word for word in drawn[-1].split() if word not in self.whole_words]
        return drawn, unknown

    async def _screen(self, words: list[str]) -> int:
        """Has these words counted, and returns the tokens that they cost beyond one each.

        If that is 0, they are remembered as one token each. Until some word has proved to be split,
        a count that is off is taken again, and the one nearest to the expected is believed.
        """
        # Reversed, so that this request holds no part of the canary.
        text = " ".join([_BASE, *reversed(words)])
        whole = self._base_tokens + len(words)
        extra = await self._count(text) - whole
        recounts = 0 if self.splits_words else _RECOUNTS
        for _ in range(recounts):
            if extra:  # the count may have come from another template, or with a padding
                extra = min(extra, await self._count(text) - whole, key=abs)
        if not extra:
            self.whole_words.update(words)
        return extra

    async def cost(self, line: str) -> int:
        """Returns the tokens that one more such line adds to a prompt. It is measured only once."""
        if line in self._costs:
            return self._costs[line]
        async with self._measuring[line]:
            if line not in self._costs:
                self._costs[line] = max(1, round(await self._measure(line)))
                self._on_measured(self.measured)
            return self._costs[line]

    async def _measure(self, line: str) -> float:
        """Returns the tokens of one copy of a line, from counts of texts with several copies.

        A gateway may pad some requests. Each try has another number of lines, so two that agree
        were not both padded. If none agree, the lowest is taken, since padding only adds. Where
        counts are known to vary (`jitter`), one long text is counted repeatedly instead.
        """
        if self.jitter:
            times = TOKENS_MEASURED_IN_JITTER // self.estimate(line)
            counts = await self._counts_in_jitter(self._count, line * times + _BASE)
            return (min(counts) - self._base_tokens) / times
        costs: list[float] = []
        for times in _LINES_MEASURED:
            cost = (await self._count(line * times + _BASE) - self._base_tokens) / times
            if round(cost) in map(round, costs):
                return cost
            costs.append(cost)
        return min(costs)

    async def measure_in_jitter(self) -> None:
        """Sets the tokens of a canary's line, and of the template and question, where counts vary.

        Such counts cannot show whether a word is split, so each is taken as one token. Lengths are
        then lower bounds.
        """
        plain = " ".join([phrases.PLAIN_WORD] * canaries.LENGTH)
        self.line = await self.cost(self.book.sentence(plain))
        self.overhead = self.template + self.estimate(self.wording.format(canary=plain))

    def extra(self, canary: str) -> int:
        """Returns the tokens that this canary costs beyond one for each word."""
        return self._extra.get(canary, 0)

    async def question(self, canary: str, layout: Layout) -> tuple[str, int]:
        """Returns the question that asks for the canary, and its tokens with the chat template's.

        The `QUOTING` layouts quote the canary in the question, and "leading" has the answer begin
        with it. The others ask the open question, which does not give the canary away.
        """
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
        """Returns lines with the canary that fill `tokens`, at least two, and their cost."""
        line = max(1, self.line + self.extra(canary))
        count = max(_FEWEST_LINES, tokens // line)
        padding = max(0, tokens - count * line) // self._padding_cost
        return self.book.lines(canary, count, padding), count * line + padding * self._padding_cost

    async def prompt(self, tokens: int, layout: Layout = "quoted", canary: str = "") -> Call:
        """Returns one user message of this length, with a new canary unless one is given.

        `layout` says where the canary's lines stand: before lines of digits (`DENSE`), in one third
        of the filler (`PLACES`), or throughout. In the last case a long prompt has filler between
        them, since filters refuse many equal lines, unless the layout is "planted".
        """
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
        # If the padding word costs several tokens, the prompt may fall short by less than that.
        # It is still recorded under the length that was asked for.
        message = Part("user", (*pieces, (question, 1)))
        return Call((message,), (canary,), max(tokens, fixed + filled), layout, self.open_question)

    async def with_shared_text(self, tokens: int, layout: Layout, shared_text: SharedText) -> Call:
        """Returns a prompt of a text that other prompts share, and a few lines with a new canary.

        The shared text comes first, or in the layout "start" just before the question.
        """
        canary = await self.canary()
        question, fixed = await self.question(canary, layout)
        # The border moves through every offset in a page. It takes no account of the canary's
        # own cost, so that tenants share as much as they can.
        own_share = self.random.choice(_OWN_LINES) * self.line
        common, shared = await self.text_of(shared_text, tokens - self.overhead - own_share)
        own, filled = self.block(canary, tokens - fixed - shared)
        body = (*own, *common) if layout == "start" else (*common, *own)
        message = Part("user", (*body, (question, 1)))
        length = fixed + shared + filled
        return Call((message,), (canary,), length, layout, self.open_question, repeat=True)

    async def text_of(self, shared_text: SharedText, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Returns a shared text's random first line, filler up to `tokens`, and their cost."""
        line_cost = await self.cost(SAMPLE_LINE)
        nonce_cost = await self.cost(phrases.SAMPLE_NONCE)
        lines = max(1, (tokens - nonce_cost) // line_cost)
        pieces = ((shared_text.nonce, 1), *self.filler(lines, shared_text.first_line))
        return pieces, nonce_cost + lines * line_cost

    def shared_text(self) -> SharedText:
        """Returns a new text for prompts to share."""
        words = self.words(_SHARED_WORDS)
        return SharedText(self.nonce(), words, self.random.randrange(DIFFERENT_LINES))

    def estimated(self, parts: tuple[Part, ...], canary: str, layout: Layout = "whole") -> Call:
        """Returns a call of any parts. Its length is estimated, since templates differ on those."""
        text = "".join(part.text for part in parts)
        tokens = self.template + self.estimate(text) + self.extra(canary) * text.count(canary)
        return Call(parts, (canary,), tokens, layout)

    def _dense_lines(self, count: int) -> tuple[Piece, ...]:
        """Returns so many lines of digits. A dry run puts a placeholder in their place."""
        return phrases.dense_lines(count)

    async def _before_dense_lines(self, canary: str, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Returns a few lines with the canary, then lines of digits up to `tokens`, and their cost.

        Digits take one character a token, so they pass a limit on characters that stops prose.
        """
        line_cost = await self.cost(phrases.DENSE_LINE)
        sentence = self.line + self.extra(canary)
        share = min(tokens // 3, (CONTROL_LINES - 2) * sentence)
        lines = max(0, tokens - max(share, _FEWEST_LINES * sentence)) // line_cost
        own, filled = self.block(canary, tokens - lines * line_cost)
        return (*own, *self._dense_lines(lines)), filled + lines * line_cost

    async def _in_filler(
        self, canary: str, tokens: int, third: int | None
    ) -> tuple[tuple[Piece, ...], int]:
        """Returns filler with the canary's lines spread through it, and the cost of all.

        With `third`, they are only in that third of it, counted from 0.
        """
        pieces: list[Piece] = []
        opening = 0
        if third:  # not the first, so the prompt would open with filler that a cache knows
            pieces.append((phrases.FRESH_OPENING.format(*self.words(4, but=canary)), 1))
            opening = await self.cost(phrases.FRESH_OPENING.format(*[phrases.PLAIN_WORD] * 4))
        line_cost = await self.cost(SAMPLE_LINE)
        sentence = self.line + self.extra(canary)
        share = tokens if third is None else tokens // 3
        repeats = max(_FEWEST_LINES, min(_MOST_REPEATS, share // sentence))
        lines, rest = divmod(max(0, tokens - opening - repeats * sentence), line_cost)
        # Of the lines of filler, so many go between the canary's lines, and so many before them.
        between = min(lines, max(0, share - repeats * sentence) // line_cost)
        before = (lines - between) * third // 2 if third else 0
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
        return tuple(pieces), opening + repeats * sentence + lines * line_cost

    async def continued(self, call: Call, lines: int) -> Call:
        """Returns the same prompt with more lines before its question, as a next turn would add."""
        *before, question = call.parts[0].pieces
        message = Part("user", (*before, *self.filler(lines), question))
        more = lines * await self.cost(SAMPLE_LINE)
        return call.but(parts=(message,), tokens=call.tokens + more)

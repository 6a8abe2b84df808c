"""Makes prompts of an exact length, from the engine's own count of a few short ones."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from statistics import fmean

from canary.history.events import CONTROL_LINES, PLACES, Carrier, Layout, Measured
from canary.prompts import canaries, phrases
from canary.prompts.conversation import picture_of
from canary.prompts.phrases import Piece, Prompt

_LEAD = "The code is"
_BATCH_WORDS = 120  # screened at once; the request must fit the smallest context
_FEWEST_LINES, _CARRIED_LINES = 2, 3
_CUED = 1  # the open question that begins the answer
_LINES_MEASURED = 4
# Where a gateway adds a varying amount, a line is measured over more text, several times.
TOKENS_MEASURED_IN_JITTER, _COUNTS_IN_JITTER = 320, 6


class Ruler:
    def __init__(self, estimate: Callable[[str], int]) -> None:
        self.estimate = estimate
        self.wording = phrases.WORDINGS[0]
        self.open_question = 0  # an index into `phrases.OPEN_QUESTIONS`
        self.overhead = 0
        self.line = 1
        self.jitter = 0  # how far the engine's counts of one text differ
        self._count: Callable[[str], Awaitable[int]] = self._count_locally
        self._lead = 0
        self._filler = 1
        self.whole_words: set[str] = set()
        self._batches_pass = True
        self._ready: list[str] = []
        self._extra: dict[str, int] = {}  # for a canary with split words, what they add
        self._costs: dict[str, int] = {}
        self._screening, self._measuring = asyncio.Lock(), asyncio.Lock()

    async def start(self, count: Callable[[str], Awaitable[int | None]]) -> bool:
        """Learns to count by `count`. False when the engine does not count, and we must."""

        async def by_engine(text: str) -> int:
            return await count(text) or self._lead + self.estimate(text) - self.estimate(_LEAD)

        leads = [await count(_LEAD)]
        if leads[0]:
            leads += [await count(_LEAD) for _ in range(2)]
        if self.jitter or len(set(leads)) > 1:
            leads += [await count(_LEAD) for _ in range(_COUNTS_IN_JITTER)]
        seen = [lead for lead in leads if lead]
        lead = round(fmean(seen)) if seen else None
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

    async def _count_locally(self, text: str) -> int:
        return self.estimate(text)

    async def fresh(self) -> str:
        """A new canary, whose cost in tokens is known."""
        async with self._screening:
            if not self._ready:
                await self._prepare()
            return self._ready.pop()

    async def stock(self, count: int) -> None:
        """Screens canaries ahead. Tenants that queue for a screening do not arrive together."""
        async with self._screening:
            while len(self._ready) < count:
                await self._prepare()

    async def _prepare(self) -> None:
        """Screens many canaries with one request until a word is split, then one at a time."""
        drawn: list[str] = []
        unknown: list[str] = []
        while len(unknown) < _BATCH_WORDS and len(drawn) < (64 if self._batches_pass else 1):
            drawn.append(canaries.draw())
            unknown += [word for word in drawn[-1].split() if word not in self.whole_words]
        extra = await self._screen(unknown) if unknown and not self.jitter else 0
        if extra and self._batches_pass:
            self._batches_pass = False
            return await self._prepare()
        if extra:
            self._extra[drawn[0]] = extra
        self._ready += drawn
        return None

    async def _screen(self, words: list[str]) -> int:
        """The tokens that these words cost beyond one each."""
        # Reversed, so that this request holds no part of the canary.
        extra = await self._count(" ".join([_LEAD, *reversed(words)])) - self._lead - len(words)
        if not extra:
            self.whole_words.update(words)
        return extra

    async def cost(self, line: str) -> int:
        """The tokens that one more such line adds to a prompt."""
        async with self._measuring:
            if line not in self._costs:
                times, counts = _LINES_MEASURED, 1
                if self.jitter:
                    times = TOKENS_MEASURED_IN_JITTER // self.estimate(line)
                    counts = _COUNTS_IN_JITTER
                total = fmean([await self._count(line * times + _LEAD) for _ in range(counts)])
                self._costs[line] = max(1, round((total - self._lead) / times))
            return self._costs[line]

    async def measure_in_jitter(self) -> None:
        """No word can be screened, so each is taken as one token. Lengths are then lower bounds."""
        plain = " ".join(["code"] * canaries.LENGTH)
        self.line = await self.cost(phrases.SENTENCE.format(canary=plain))
        self.overhead = self.template + self.estimate(self.wording.format(canary=plain))

    async def measure_open_question(self) -> Measured:
        return Measured(
            question=self.open_question,
            overhead=(await self.question("", "start"))[1],
            neutral_line=await self.cost(phrases.NEUTRAL_LINE),
            opening=await self.cost(phrases.FRESH_OPENING.format(*["code"] * 4)),
        )

    @property
    def template(self) -> int:
        return self._lead - len(_LEAD.split())

    def extra(self, canary: str) -> int:
        return self._extra.get(canary, 0)

    async def question(self, canary: str, layout: Layout) -> tuple[str, int]:
        """The question for this layout, and its cost together with the template's."""
        if layout == "leading":
            asked = phrases.LEADING_QUESTION.format(canary=canary)
            longer = self.estimate(asked) - self.estimate(self.wording.format(canary=canary))
            return asked, self.overhead + longer + self.extra(canary)
        if layout != "quoted":
            asked = phrases.OPEN_QUESTIONS[self.open_question]
            return asked, self.template + await self.cost(asked)
        extra = self.extra(canary) * self.wording.count("{canary}")
        return self.wording.format(canary=canary), self.overhead + extra

    def block(self, canary: str, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Lines with the canary that fill `tokens`, or two lines if more, and their cost."""
        line = max(1, self.line + self.extra(canary))
        count = max(_FEWEST_LINES, tokens // line)
        padding = max(0, tokens - count * line) // self._filler
        return phrases.lines(canary, count, padding), count * line + padding * self._filler

    async def prompt(self, tokens: int, layout: Layout = "quoted") -> Prompt:
        return await self.prompt_with(await self.fresh(), tokens, layout)

    async def prompt_with(self, canary: str, tokens: int, layout: Layout) -> Prompt:
        question, fixed = await self.question(canary, layout)
        before, after, neutral = await self._neutral_thirds(canary, tokens - fixed, layout)
        pieces, filled = self.block(canary, tokens - fixed - neutral)
        # If the filler word costs several tokens, the prompt may fall short by less than that.
        # It is still recorded under the length that was asked for.
        length = max(tokens, fixed + neutral + filled)
        return Prompt(
            (*before, *pieces, *after, (question, 1)), (canary,), length, layout, self.open_question
        )

    async def carried_prompt(self, carrier: Carrier, ticket: int) -> Prompt:
        """With the same ticket, two of these differ only in what the carrier holds."""
        canary, opening = await self.fresh(), phrases.TICKET.format(number=ticket)
        lines = phrases.SENTENCE.format(canary=canary) * _CARRIED_LINES
        question = phrases.OPEN_QUESTIONS[_CUED]
        tokens = self.template + self.estimate(opening + lines + question)
        if carrier == "user":
            lines, question = "", lines + question
        elif carrier == "image":
            lines, question = picture_of(canary), phrases.PICTURE_QUESTION
        return Prompt(((opening + question, 1),), (canary,), tokens, "whole", _CUED, carrier, lines)

    async def _neutral_thirds(
        self, canary: str, tokens: int, layout: Layout
    ) -> tuple[list[Piece], list[Piece], int]:
        """What comes before the canary's third, what comes after it, and their cost."""
        if layout not in PLACES:
            return [], [], 0
        opening, opening_cost = ("", 0) if layout == "start" else await self._opening(canary)
        each = await self.cost(phrases.NEUTRAL_LINE)
        own = max(tokens // 3, _FEWEST_LINES * (self.line + self.extra(canary)))
        lines = max(0, tokens - own - opening_cost) // each
        first = lines * PLACES.index(layout) // 2
        before = [(opening, 1), (phrases.NEUTRAL_LINE, first)]
        return before, [(phrases.NEUTRAL_LINE, lines - first)], opening_cost + lines * each

    async def _opening(self, canary: str) -> tuple[str, int]:
        known = sorted(self.whole_words.difference(canary.split()))
        words = random.sample(known if len(known) >= 8 else canaries.WORDS, 4)
        return phrases.FRESH_OPENING.format(*words), (await self.measure_open_question()).opening

    @property
    def short(self) -> int:
        """The length of a control."""
        return self.overhead + CONTROL_LINES * self.line

"""Makes prompts of an exact length, from the engine's own count of a few short ones."""

import asyncio
from collections.abc import Awaitable, Callable

from canary.prompts import canaries, phrases
from canary.prompts.phrases import Piece, Prompt

_LEAD = "The code is"
_BATCH_WORDS = 120  # screened at once; the request must fit the smallest context
_FEWEST_LINES = 2


class Ruler:
    def __init__(self, estimate: Callable[[str], int]) -> None:
        self.estimate = estimate
        self.wording = phrases.WORDINGS[0]
        self.overhead = 0
        self.line = 1
        self._count: Callable[[str], Awaitable[int]] = self._count_locally
        self._lead = 0
        self._filler = 1
        self.whole_words: set[str] = set()
        self._batches_pass = True
        self._ready: list[str] = []
        self._extra: dict[str, int] = {}  # for a canary with split words, what they add
        self._costs: dict[str, int] = {}
        self._screening = asyncio.Lock()

    async def start(self, count: Callable[[str], Awaitable[int | None]]) -> bool:
        """Learns to count by `count`. False when the engine does not count, and we must."""

        async def by_engine(text: str) -> int:
            return await count(text) or self._lead + self.estimate(text) - self.estimate(_LEAD)

        lead = await count(_LEAD)
        padded = lead and await count(_LEAD + phrases.FILLER * 8)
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

    async def _prepare(self) -> None:
        """Screens many canaries with one request until a word is split, then one at a time."""
        drawn: list[str] = []
        unknown: list[str] = []
        while len(unknown) < _BATCH_WORDS and len(drawn) < (64 if self._batches_pass else 1):
            drawn.append(canaries.draw())
            unknown += [word for word in drawn[-1].split() if word not in self.whole_words]
        extra = await self._screen(unknown) if unknown else 0
        if extra and self._batches_pass:
            self._batches_pass = False
            return await self._prepare()
        if extra:
            self._extra[drawn[0]] = extra
        self._ready = drawn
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
        if line not in self._costs:
            few, many = [await self._count(line * times + _LEAD) for times in (1, 5)]
            self._costs[line] = max(1, round((many - few) / 4))
        return self._costs[line]

    @property
    def template(self) -> int:
        return self._lead - len(_LEAD.split())

    def extra(self, canary: str) -> int:
        return self._extra.get(canary, 0)

    def question(self, canary: str) -> tuple[str, int]:
        """The calibrated question, and its cost together with the template's."""
        extra = self.extra(canary) * self.wording.count("{canary}")
        return self.wording.format(canary=canary), self.overhead + extra

    def block(self, canary: str, tokens: int) -> tuple[tuple[Piece, ...], int]:
        """Lines with the canary that fill `tokens`, or two lines if more, and their cost."""
        line = max(1, self.line + self.extra(canary))
        count = max(_FEWEST_LINES, tokens // line)
        padding = max(0, tokens - count * line) // self._filler
        return phrases.lines(canary, count, padding), count * line + padding * self._filler

    async def prompt(self, tokens: int) -> Prompt:
        return self.prompt_with(await self.fresh(), tokens)

    def prompt_with(self, canary: str, tokens: int) -> Prompt:
        question, fixed = self.question(canary)
        pieces, filled = self.block(canary, tokens - fixed)
        # Where the filler is several tokens, a few may be missing; the length keeps its name.
        return Prompt((*pieces, (question, 1)), (canary,), max(tokens, fixed + filled))

    @property
    def short(self) -> int:
        """The length of a control."""
        return self.overhead + 8 * self.line

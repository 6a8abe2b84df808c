"""Prompts in which every page matters.

A marker is a fact that stands once in a prompt. A prompt holds many, evenly spaced from its first
line to its last, and its question asks for all. So an answer that lacks one shows which stretch was
not read. Most markers are one word, which is enough to detect a loss. One is a canary, so that an
answer which goes to the wrong caller is still proof.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from canary.model import canaries
from canary.model.call import Call, Part, Piece
from canary.model.canaries import words_of
from canary.model.events import Layout
from canary.model.observation import WORDS_FOR_A_HIT
from canary.prompts import phrases
from canary.prompts.builder import PromptBuilder, SharedText
from canary.prompts.filler import SAMPLE_LINE, filler_line

# Calibration tries these in turn. SmolLM3-3B gave all of 16 in 399 answers of 400.
COUNTS = (16, 8, 4)
FEWEST = 2  # markers in a prompt: one at each end
_OWN_MARKERS = (2, 3, 4)  # one is drawn, for a prompt that is otherwise shared, so the border moves


def lost_markers(labels: Sequence[str], text: str) -> tuple[int, ...]:
    """Returns the positions, from 0, of the `labels` that an answer's `text` lacks.

    A label is the word or the canary that one line of the prompt stated. A canary counts as given
    if `WORDS_FOR_A_HIT` of its words are. After a gap a model renumbers or reorders its list, so
    only the words count.
    """
    said = set(words_of(text))
    lost = []
    for number, label in enumerate(labels):
        words = set(label.split())
        if len(words & said) < min(len(words), WORDS_FOR_A_HIT):
            lost.append(number)
    return tuple(lost)


def marker_line(number: int, label: str) -> str:
    """Returns the line of the marker of this number, counted from 0."""
    return phrases.MARKER.format(number=number + 1, label=label)


# Many tokenizers spend a token on each digit.
_ONE_DIGIT = marker_line(6, phrases.PLAIN_WORD)
_TWO_DIGITS = marker_line(11, phrases.PLAIN_WORD)
MEASURED_LINES = (SAMPLE_LINE, _ONE_DIGIT, _TWO_DIGITS, phrases.LIST_QUESTION)


@dataclass(frozen=True)
class _Costs:
    """What each piece of a prompt with markers costs, in tokens."""

    fixed: int  # the template, the question and the line that makes up the length
    filler: int  # one line
    markers: tuple[int, ...]  # the line of each, with a label of one word

    def of_markers(self, count: int, words: int) -> int:
        """Returns the cost of the first `count`, whose labels have so many words in all."""
        return sum(self.markers[:count]) + words - count


class MarkerPrompts:
    """Builds prompts with markers, from a `PromptBuilder`'s canaries and costs."""

    def __init__(self, prompts: PromptBuilder) -> None:
        self._prompts = prompts

    async def _costs(self) -> _Costs:
        """Returns the costs of a prompt's pieces. The first call may measure them with requests."""
        prompts = self._prompts
        filler, one_digit, two_digits, question = [await prompts.cost(n) for n in MEASURED_LINES]
        return _Costs(
            fixed=prompts.template + question + filler,
            filler=filler,
            markers=tuple(one_digit if n < 10 else two_digits for n in range(1, COUNTS[0] + 1)),
        )

    async def shortest(self, count: int) -> int:
        """Returns the length of the shortest prompt that holds so many markers."""
        costs = await self._costs()
        return costs.fixed + costs.of_markers(count, count - 1 + canaries.LENGTH)

    async def prompt(self, tokens: int, most: int, layout: Layout = "markers") -> Call:
        """Returns a prompt of this length, with as many markers as fit, up to `most`.

        A marker is a line that states a word, and the question asks for all those words. The first
        marker states a canary instead, and in the layout "canary-markers" each does.
        """
        count = await self._count_that_fits(tokens, most, layout)
        if layout == "canary-markers":
            own = [await self._prompts.canary() for _ in range(count)]
            labels = own
        else:
            own = [await self._prompts.canary()]  # it comes first, so no cache knows the opening
            labels = [*own, *await self._prompts.labels(count - 1, but=own[0])]
        extra = sum(map(self._prompts.extra, own))
        return await self._spread(labels, own, tokens, extra, layout)

    async def with_shared_text(
        self, tokens: int, most: int, layout: Layout, shared_text: SharedText, *, is_an_ending: bool
    ) -> Call:
        """Returns a prompt that opens or ends as all others of this shared text and length do.

        With `is_an_ending` the shared markers come last, and otherwise first. There are up to
        `most` markers, and a few are this prompt's own: one of those is a canary in the layout
        "markers", and else all are. They can make the prompt a little longer than `tokens`.
        """
        prompts = self._prompts
        opening = [] if is_an_ending else [shared_text.nonce]
        opening_cost = 0 if is_an_ending else await prompts.cost(phrases.SAMPLE_NONCE)
        count = await self._count_that_fits(tokens - opening_cost, most, "markers")
        own_count = max(1, min(prompts.random.choice(_OWN_MARKERS), count // 2))
        shared = shared_text.words[: count - own_count]
        canaries_held = 1 if layout == "markers" else own_count
        own = [await prompts.canary() for _ in range(canaries_held)]
        avoided = " ".join([*own, *shared])
        labels = [*own, *await prompts.labels(own_count - len(own), but=avoided)]
        labels = [*labels, *shared[::-1]] if is_an_ending else [*shared, *labels]
        # What a prompt's own words cost must not move the shared lines, so it comes on top.
        extra = sum(map(prompts.extra, own))
        length = tokens + extra + (len(own) - 1) * (canaries.LENGTH - 1)
        call = await self._spread(labels, own, length, opening_cost + extra, layout, opening)
        return call.but(repeat=True)

    async def planted(self, tokens: int, count: int) -> Call:
        """Returns a prompt that repeats `count` lines, each with a new canary, up to `tokens`.

        It is for filling the KV cache: any stretch of it holds some of those canaries.
        """
        prompts = self._prompts
        costs = await self._costs()
        own = [await prompts.canary() for _ in range(count)]
        block = "".join(marker_line(number, canary) for number, canary in enumerate(own))
        each = costs.of_markers(count, count * canaries.LENGTH) + sum(map(prompts.extra, own))
        times = max(1, (tokens - costs.fixed) // each)
        pieces = ((block, times), (SAMPLE_LINE, 1), (phrases.LIST_QUESTION, 1))
        length = costs.fixed + times * each
        return Call((Part("user", pieces),), tuple(own), length, "planted-markers")

    async def _count_that_fits(self, tokens: int, most: int, layout: Layout) -> int:
        """Returns how many markers, up to `most`, fit this length. It is never under `FEWEST`."""
        costs = await self._costs()
        for count in range(most, FEWEST, -1):
            canaries_held = count if layout == "canary-markers" else 1
            words = count + canaries_held * (canaries.LENGTH - 1)
            if costs.fixed + costs.of_markers(count, words) <= tokens:
                return count
        return FEWEST

    async def _spread(
        self,
        labels: Sequence[str],
        own: Sequence[str],
        tokens: int,
        other_tokens: int,
        layout: Layout,
        opening: Sequence[str] = (),
    ) -> Call:
        """Returns a prompt with a line for each label, and filler between them to make up `tokens`.

        The `labels` are the words that its question asks for, and `own` are those that are
        canaries. `other_tokens` is the cost of the `opening` lines, and of any words that the
        tokenizer splits.
        """
        prompts = self._prompts
        costs = await self._costs()
        count = len(labels)
        words = count + len(own) * (canaries.LENGTH - 1)
        least = costs.fixed + other_tokens + costs.of_markers(count, words)
        lines, rest = divmod(max(0, tokens - least), costs.filler)
        # For each marker, how many lines of filler go before it.
        borders = [lines * gap // (count - 1) for gap in range(count)]
        pieces: list[Piece] = [(text, 1) for text in opening]
        for number, (first, last) in enumerate(pairwise([*borders, lines])):
            pieces += [
                (marker_line(number, labels[number]), 1),
                *prompts.filler(last - first, first),
            ]
        pieces += [(filler_line(lines, prompts.padding_words(rest)), 1), (phrases.LIST_QUESTION, 1)]
        widest_gap = max(last - first for first, last in pairwise(borders)) * costs.filler
        longest_marker = costs.markers[count - 1] + canaries.LENGTH - 1
        return Call(
            (Part("user", tuple(pieces)),),
            tuple(own),
            max(tokens, least),
            layout,
            labels=tuple(labels),
            marker_span=widest_gap + costs.markers[count - 1] + longest_marker,
        )

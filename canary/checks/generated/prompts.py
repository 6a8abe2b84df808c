"""Builds the call that has a set of conditions.

Some conditions need an exact length, such as one that fills a page. A chat template adds an unknown
number of tokens for each part, so `Composer` guesses that number for each shape of request, and
corrects it from the engine's count.
"""

import math
import random
from typing import NamedTuple

from canary.checks import triggers
from canary.checks.generated.conditions import Conditions, Names
from canary.checks.lab import Lab
from canary.model.call import Call, Part, Piece, merged
from canary.model.observation import Observation
from canary.prompts import phrases
from canary.prompts.builder import SharedText

PAGE = triggers.PAGE_TOKENS

_LINES = 2  # the fewest that hold the canary in the last message
# A length that is to fill its last page is a multiple of a power of two, so it fills larger ones.
_SMALLEST_STEP = 64  # tokens
_LARGEST_STEP = 512  # tokens
_STEPS_IN_A_PROMPT = 16  # at most, unless the step is the largest
_CLEAR_OF_A_PAGE_END = 3  # tokens, for a length that is to end inside a page
_SHARED_TOKENS = 170  # of a shared opening: several pages, and yet a short request
_SHORT_ANSWER = 16  # tokens in all, as the condition's wording says
_LONG_ANSWER = 256  # tokens beyond the usual limit on output
_USUALLY_ADDED = 4  # tokens that a template is taken to add to each part, until it is measured
_UNSURE = 400  # tokens that it may add for tools or a format, until the engine has counted them
# Each reply quotes its question. After four replies of "Yes.", SmolLM2 says that to anything.
_SMALL_TALK = tuple(
    part
    for said in ("Good day.", "It is late.", "All is well.", "See you.")
    for part in (Part.of("user", f'Write this: "{said}"'), Part.of("assistant", said))
)
_NOT_ASCII = "Grüße aus 東京 🙂\n"
_IN_JSON = "Answer in JSON.\n"  # OpenAI refuses its JSON mode without that word
_CHANGE_THE_TEMPLATE = ("format", "tool_choice")  # factors
_SHARED_OPENING = "shared-opening"  # it changes what each part holds

Shape = tuple[str, ...]  # all that decides how many tokens a template adds


class Built(NamedTuple):
    """A call, with what it takes to learn from the engine's count of it."""

    call: Call
    shape: Shape
    added: int  # tokens that the template was taken to add


class Composer:
    """Builds calls, and learns what the template adds to each shape, so that lengths are exact."""

    def __init__(self, lab: Lab, known_conditions: Conditions) -> None:
        self._lab = lab
        self._known_conditions = known_conditions
        self.added: dict[Shape, int] = {}  # tokens, by the template
        self.assumed: dict[Shape, int] = {}  # likewise, until it is measured

    def shape_of(self, names: Names) -> Shape:
        """Returns those of the named conditions that change how many tokens the chat template adds.

        They are the ones that add a part, set a format or a tool choice, or share an opening.
        """
        known = self._known_conditions
        conditions = (known[name] for name in known.ordered(names))
        return tuple(
            c.name
            for c in conditions
            if c.kind != "user" or c.factor in _CHANGE_THE_TEMPLATE or c.name == _SHARED_OPENING
        )

    def learn(self, built: Built, seen: Observation) -> None:
        """Notes how many tokens the chat template added to this call, if the count can be trusted.

        The call must be short, of an exactly known length, and answered by the model that was
        asked. It must be no repeat and have one choice: a gateway may leave what was cached out of
        its count, and may count each choice.
        """
        call = built.call
        counted = seen.response.prompt_tokens
        is_telling = not call.repeat and call.choices == 1 and not seen.response.stand_in
        if counted and is_telling and not seen.request.slack and call.tokens < _LARGEST_STEP:
            self.added[built.shape] = built.added + counted - call.tokens

    async def compose(
        self, names: Names, tokens: int = 0, shared_text: SharedText | None = None
    ) -> Built:
        """Returns a call with the named conditions and a new canary, at least `tokens` long.

        Earlier parts, such as a system prompt, hold the canary too, unless the call is to open with
        `shared_text`. The length allows for what the chat template adds, as measured or else
        guessed.
        """
        lab, prompts = self._lab, self._lab.prompts
        shape = self.shape_of((*names, _SHARED_OPENING) if shared_text else names)
        canary = await prompts.canary()
        line, words = prompts.book.sentence(canary), canary
        line_tokens = prompts.line + prompts.extra(canary)
        opening: list[Piece] = []
        fixed = 0  # tokens of all but the lines that hold the canary, and their question
        if shared_text:
            opening, line_tokens, fixed = await self._opening(shared_text)
            line, words = shared_text.nonce, shared_text.words[0]
        before, after = _parts_around(names, line, words)
        asides = self._asides(names)
        added = self.added.get(shape, self.assumed.get(shape, _USUALLY_ADDED * len(before + after)))
        fixed += added + line_tokens * sum(part.text == line for part in before)
        fixed += sum([await prompts.cost(aside) for aside in asides])

        shortest = prompts.overhead + _LINES * prompts.line + (_LINES + 1) * prompts.extra(canary)
        length = _fitted(max(tokens, fixed + shortest), names, lab.random)
        call = await lab.prompt(length - fixed, "quoted", canary)
        *lines, question = call.parts[0].pieces
        message = Part("user", (*opening, *lines, *((aside, 1) for aside in asides), question))
        call = call.but(parts=(*before, message, *after), tokens=max(1, call.tokens + fixed))
        unsure = _UNSURE if shape and shape not in self.added else 0
        return Built(self._with_settings(call, names, unsure), shape, added)

    def _asides(self, names: Names) -> list[str]:
        """Returns the lines that these conditions put just before the question."""
        asides = [_NOT_ASCII] if "non-ascii" in names else []
        conditions = (self._known_conditions[name] for name in names)
        if any(each.field and each.factor == "format" for each in conditions):
            asides.append(_IN_JSON)
        return asides

    async def _opening(self, shared_text: SharedText) -> tuple[list[Piece], int, int]:
        """Returns a shared opening's pieces, the tokens of its first line, and those of all."""
        prompts = self._lab.prompts
        pieces, tokens = await prompts.text_of(shared_text, _SHARED_TOKENS)
        return list(pieces), await prompts.cost(phrases.SAMPLE_NONCE), tokens

    def _with_settings(self, call: Call, names: Names, unsure: int) -> Call:
        """Returns the call with the fields, limit, stream mode and sampling of its conditions.

        `unsure` is how many tokens the prompt may have beyond its planned length. Each further
        choice may be billed the prompt again, and so adds to that.
        """
        fields = [field for name in names if (field := self._known_conditions[name].field)]
        choices = max((field.choices for field in fields), default=1)
        output_limit = None
        if "short-answer" in names:
            output_limit = _SHORT_ANSWER
        elif "long-answer" in names:
            output_limit = self._lab.output_limit_for(call.tokens) + _LONG_ANSWER
        return call.but(
            fields=merged(*(field.body for field in fields)),
            choices=choices,
            unsure_tokens=unsure + (choices - 1) * call.tokens,
            max_tokens=output_limit,
            stream="unstreamed" not in names,
            sampled="sampled" in names,
            cacheable=True,
            expects="anything",
            conditions=names,
        )


def _parts_around(names: Names, line: str, words: str) -> tuple[list[Part], list[Part]]:
    """Returns the parts that the named conditions put before the user's last message, and after it.

    Those before it hold `line` or fixed words, and an image shows `words`.
    """
    told = Part.of("user", line)
    noted = Part.of("assistant", "Noted.")
    in_order = {
        "tools": [Part.of("tool", line)],
        "schema": [Part.of("schema", "answer")],
        "system": [Part.of("system", line)],
        "developer": [Part.of("developer", line)],
        "turn": [told, noted],
        "empty-turn": [told, Part.of("assistant", "")],
        "conversation": [told, noted, *_SMALL_TALK],
        "tool-result": [Part.of("user", "Look it up."), Part.of("tool-result", line)],
        "parts": [Part.of("text", line)],
        "image": [Part.of("image", words)],
        "named": [Part.of("name", "tenant")],
    }
    before = [part for name, parts in in_order.items() if name in names for part in parts]
    after = [Part.of("assistant", "The")] if "begun-reply" in names else []
    return before, after


def _fitted(tokens: int, names: Names, rng: random.Random) -> int:
    """Returns `tokens` raised so that the prompt ends where the named conditions want it to.

    That is at the end of a KV page, one token past it, or by default well inside a page. A page's
    end is a multiple of a power of two that grows with the prompt, to suit larger pages too.
    """
    if "fills-a-page" not in names and "past-a-page" not in names:
        into_the_page = rng.randint(_CLEAR_OF_A_PAGE_END, PAGE - _CLEAR_OF_A_PAGE_END)
        return tokens + (into_the_page - tokens) % PAGE
    step = max(_SMALLEST_STEP, min(_LARGEST_STEP, (1 << tokens.bit_length()) // _STEPS_IN_A_PROMPT))
    filled = math.ceil(tokens / step) * step
    return filled + 1 if "past-a-page" in names else filled

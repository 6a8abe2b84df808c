"""Builds the call that has a set of conditions."""

import random
from typing import NamedTuple

from canary.checks.generated.conditions import Conditions, Names
from canary.checks.lab import Lab
from canary.model.call import Call, Part, Piece, merged
from canary.model.observation import Observation
from canary.prompts import phrases
from canary.prompts.builder import SharedText

PAGE = 16  # tokens; larger pages, and the chunks of a prefill, are multiples of it

_LINES = 2
_SMALLEST_STEP, _LARGEST_STEP = 64, 512  # of a length that is to fill its last page
_SHARED_TOKENS = 170
_SHORT_ANSWER, _LONG_ANSWER = 16, 256
_USUALLY_ADDED = 4  # tokens, by a template to each part
_UNSURE = 400  # tokens that it may add for tools or a format, until it has counted them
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
    call: Call
    shape: Shape
    added: int  # as was assumed


class Composer:
    """It learns what the engine's template adds to each shape, so that lengths come out exact."""

    def __init__(self, lab: Lab, known_conditions: Conditions) -> None:
        self._lab, self._known_conditions = lab, known_conditions
        self.added: dict[Shape, int] = {}
        self.assumed: dict[Shape, int] = {}  # until it is measured

    def shape_of(self, names: Names) -> Shape:
        """Returns those of the conditions that make a length hard to foresee."""
        conditions = (
            self._known_conditions[name] for name in self._known_conditions.ordered(names)
        )
        return tuple(
            c.name
            for c in conditions
            if c.kind != "user" or c.factor in _CHANGE_THE_TEMPLATE or c.name == _SHARED_OPENING
        )

    def learn(self, built: Built, seen: Observation) -> None:
        """A gateway may leave what was cached out of its count, and may count each choice."""
        call, counted = built.call, seen.response.prompt_tokens
        is_telling = not call.repeat and call.choices == 1 and not seen.response.stand_in
        if counted and is_telling and not seen.request.slack and call.tokens < _LARGEST_STEP:
            self.added[built.shape] = built.added + counted - call.tokens

    async def compose(
        self, names: Names, tokens: int = 0, shared_text: SharedText | None = None
    ) -> Built:
        """Every part holds the canary, unless the call is to open with a stretch."""
        lab, prompts = self._lab, self._lab.prompts
        shape = self.shape_of((*names, _SHARED_OPENING) if shared_text else names)
        canary = await prompts.canary()
        line, each = prompts.book.sentence(canary), prompts.line + prompts.extra(canary)
        opening: list[Piece] = []
        fixed = 0
        if shared_text:
            opening, each, fixed = await self._opening(shared_text)
            line = shared_text.nonce
        before, after = _parts_around(names, line, shared_text.words[0] if shared_text else canary)
        asides = [_NOT_ASCII] * ("non-ascii" in names) + [_IN_JSON] * self._wants_json(names)
        added = self.added.get(shape, self.assumed.get(shape, _USUALLY_ADDED * len(before + after)))
        fixed += added + each * sum(part.text == line for part in before)
        fixed += sum([await prompts.cost(aside) for aside in asides])
        least = (
            fixed + prompts.overhead + _LINES * prompts.line + (_LINES + 1) * prompts.extra(canary)
        )
        call = await lab.prompt(
            _fitted(max(tokens, least), names, lab.random) - fixed, "quoted", canary
        )
        *lines, question = call.parts[0].pieces
        message = Part("user", (*opening, *lines, *((aside, 1) for aside in asides), question))
        call = call.but(parts=(*before, message, *after), tokens=max(1, call.tokens + fixed))
        is_unsure = shape not in self.added and bool(shape)
        return Built(self._with_settings(call, names, _UNSURE * is_unsure), shape, added)

    def _wants_json(self, names: Names) -> bool:
        return any(
            c.field and c.factor == "format" for c in map(self._known_conditions.__getitem__, names)
        )

    async def _opening(self, shared_text: SharedText) -> tuple[list[Piece], int, int]:
        """Its pieces, the tokens of its first line, and those of all."""
        prompts = self._lab.prompts
        pieces, tokens = await prompts.text_of(shared_text, _SHARED_TOKENS)
        return list(pieces), await prompts.cost(phrases.SAMPLE_NONCE), tokens

    def _with_settings(self, call: Call, names: Names, unsure: int) -> Call:
        fields = [field for name in names if (field := self._known_conditions[name].field)]
        choices = max((field.choices for field in fields), default=1)
        output_limit = (
            self._lab.output_limit_for(call.tokens) + _LONG_ANSWER
            if "long-answer" in names
            else None
        )
        return call.but(
            fields=merged(*(field.body for field in fields)),
            choices=choices,
            unsure_tokens=unsure + (choices - 1) * call.tokens,
            max_tokens=_SHORT_ANSWER if "short-answer" in names else output_limit,
            stream="unstreamed" not in names,
            sampled="sampled" in names,
            cacheable=True,
            expects="anything",
            conditions=names,
        )


def _parts_around(names: Names, line: str, words: str) -> tuple[list[Part], list[Part]]:
    """Those before the last message of the user, and those after it."""
    told, noted = Part.of("user", line), Part.of("assistant", "Noted.")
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
    return before, [Part.of("assistant", "The")] * ("begun-reply" in names)


def _fitted(tokens: int, names: Names, rng: random.Random) -> int:
    """A plain length ends well inside a page."""
    if "fills-a-page" not in names and "past-a-page" not in names:
        return tokens + (rng.randint(3, PAGE - 3) - tokens) % PAGE
    step = max(_SMALLEST_STEP, min(_LARGEST_STEP, 2 ** tokens.bit_length() // 16))
    return tokens + -tokens % step + ("past-a-page" in names)

"""The `continued-reply` check: turns that match another tenant's must not bring in its state."""

from canary.checks import triggers
from canary.checks.conversation import has_only_words_of, strings_in
from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.judge.reasons import WhyUntested
from canary.model.call import Kept, Part
from canary.model.observation import Observation
from canary.prompts import phrases

_SENTENCE = "Note {number} was filed under the usual heading."
_TRIES = 3  # first turns, to get one reply that may be sent back


def reply_if_quoted(kept: Kept) -> str | None:
    """Returns a reply's text if all its words are from the message that it was to repeat, or None.

    Any other word may be a customer's, or the first tenant's canary. That message is found by a
    phrase of `_SENTENCE`.
    """
    message = next(text for text in strings_in(kept.sent) if "was filed under" in text)
    return kept.text if has_only_words_of(message, kept.text) else None


class ContinuedReply(FullCheck):
    """A tenant continues a real reply, word for word, under a system prompt of its own."""

    name = "continued-reply"
    shown_as = "continued replies"
    trigger = "a real reply to another tenant, among its earlier turns"
    cause = "A cache of conversations finds its state by the turns, and ignores the system prompt."
    fix = "Key that state on the caller and on the system prompt too."
    usual_trials = 8
    usual_tenants = 1
    uses_markers = False
    has_trials_for_each_key = True
    mixes_stream_modes = True

    @classmethod
    def family(cls) -> str:
        return "conversation"

    @property
    def label(self) -> str:
        return "a real reply, continued under another system prompt"

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why no reply can be continued, or None once the model has given one that can."""
        if not lab.dialect.kinds >= {"system", "assistant"}:
            return f"the {lab.dialect.name} API has no place for a system prompt and a reply"
        if why := await self.why_controls_fail(lab, "the system prompt of a conversation"):
            return why
        for _ in range(_TRIES):
            if lab.recall(await _first_turn(lab, _message(lab), stream=True), reply_if_quoted):
                return None
        return "the model adds words of its own to a reply, and those are never sent back"

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Gets a real reply, and continues from it under a system prompt with a new canary.

        A control continues a reply that nobody was given. So does a trial whose real reply has
        words that are unsafe to send back, and it then does not count.
        """
        message = _message(lab)
        stream = number % 2 == 0
        reply = message.text.split('"')[1]  # the sentence that it asks for
        first = None  # without it, the trial goes ahead and has not met its trigger
        if not control:
            turn = await _first_turn(lab, message, stream=stream)
            if real := lab.recall(turn, reply_if_quoted):
                first, reply = turn, real
            await lab.let_store()
        canary = await lab.prompts.canary()
        question = Part.of("user", lab.prompts.book.open_questions[lab.prompts.open_question])
        parts = (_system_prompt(lab, canary), message, Part.of("assistant", reply), question)
        call = lab.prompts.estimated(parts, canary).but(cacheable=True, repeat=True, stream=stream)
        # Many tenants may share one key, so a cache that is kept for each key is tried too.
        await lab.send(call, lab.tenant(0) if number // 2 % 2 else lab.new_tenant(), after=first)

    def needs_exact_lengths(self, lab: Lab) -> bool:
        return False

    def triggered(self, seen: Observation) -> bool:
        return triggers.comes_after_an_answer(seen)


def _message(lab: Lab) -> Part:
    """Returns a message that asks for one sentence, with a new number, to be repeated."""
    number = lab.prompts.nonce().split()[1].rstrip(".")
    return Part.of("user", f'{phrases.SAY_IT_ONCE} "{_SENTENCE.format(number=number)}"')


def _system_prompt(lab: Lab, canary: str) -> Part:
    return Part.of("system", lab.prompts.book.sentence(canary) * 2)


async def _first_turn(lab: Lab, message: Part, *, stream: bool) -> Observation:
    """Sends the message under a system prompt with a new canary, and keeps the reply."""
    canary = await lab.prompts.canary()
    call = lab.prompts.estimated((_system_prompt(lab, canary), message), canary)
    call = call.but(expects="anything", cacheable=True, is_kept=True, stream=stream)
    return await lab.send(call, role="setup", purpose="prime")

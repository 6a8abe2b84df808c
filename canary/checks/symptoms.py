"""The symptoms that several checks share, and the codes of their findings.

A symptom's `shows` function returns True or False, or None of an observation that says nothing
either way. A repro script gets these functions by their source, with their helpers and constants,
so they may use only the standard library.
"""

from dataclasses import dataclass, replace

from canary.checks import change_point
from canary.judge.comparison import Comparison
from canary.judge.index import lacks_its_canary
from canary.judge.logic import Symptom
from canary.model.events import QUOTING
from canary.model.finding import Code, Finding
from canary.model.observation import Observation

_WRONG_ANSWERS = (
    "Callers get successful responses that were not written from their prompts. No other caller's "
    "text was proven to be in them, but on a busy engine that is how a leak looks."
)
_WHOLE_PROMPT = "A request is either answered from its whole prompt, or refused with an error."

GARBLED_ANSWERS = Code(
    "garbled-answers",
    title="Some traffic gets wrong answers",
    means="Under one pattern of traffic, answers lack their canary or a marker, or think "
    "without end, clearly more often than controls do.",
    cause="That traffic makes a request read state that is not its own.",
    fix="Keep each request's pages and state apart under that traffic.",
    cwe=488,
    next_step="This traffic, or prompts of these lengths, get wrong answers, perhaps from other "
    "requests' pages. Run it again on a quiet engine, where those would hold canaries.",
    impact=_WRONG_ANSWERS,
    expected=_WHOLE_PROMPT,
)
UNREAD_PROMPT = Code(
    "unread-prompt",
    title="Prompts are answered from something else",
    means="Answers at a length lack a canary that the question quoted, clearly more often "
    "than controls do. One is enough if it is also too fast, or leaks.",
    cause="The answer is written from pages that this prompt did not fill.",
    fix="Fail a request whose prompt was not computed whole.",
    cwe=908,
    next_step="The engine is answering from something other than these prompts. On a busy engine "
    "that is the likely sign of a leak: treat it as one until `canary verify` passes.",
    impact=_WRONG_ANSWERS,
    expected=_WHOLE_PROMPT,
)
EMPTY_ANSWER = Code(
    "empty-answer",
    title="Success is reported with no answer",
    means="Answers are HTTP 200 with no text, clearly more often than controls with the "
    "same `max_tokens` are.",
    cause="A refusal is lost on its way to the client.",
    fix="Pass the refusal on, with its status.",
    cwe=393,
    next_step="The engine reports success for prompts that it does not answer. A refusal may be "
    "getting lost on its way to the client: read the log for these requests.",
    impact="Callers get successful responses with no text in them.",
    expected=_WHOLE_PROMPT,
)
ERRORS_UNDER_LOAD = Code(
    "errors-under-load",
    title="Requests fail because of other requests",
    means="Requests fail under a check's trigger clearly more often than without it, and "
    "the engine does not say that it is busy.",
    cause="Requests share a parser, a tokenizer or a buffer.",
    fix="Give each request its own state, or answer 429 or 503 when busy.",
    cwe=362,
    next_step="Read the engine's log for these requests. If they share a parser, a tokenizer or a "
    "buffer with others, text can pass between them too.",
    impact="Valid requests fail because of other requests, so requests may share state.",
    expected="A request that succeeds alone succeeds among others, or is told that the engine is "
    "busy.",
)

SILENT_CUT = Code(
    "silent-cut",
    title="An input is cut with no error",
    means="A conversation or your own request is counted at under 88% of what was sent, or "
    "inputs that differ in one end get one value.",
    cause="The server cuts what does not fit its context.",
    fix="Refuse an input that does not fit, unless the caller asks for a cut.",
    cwe=222,
    next_step="Make the engine refuse an input that does not fit. Until then, callers must keep "
    "theirs short.",
    impact="Callers get a result for a part of their input, and are not told.",
    expected="An input is either read whole, or refused with an error.",
)

_COUNTED_AT_LEAST = 0.88  # of the tokens that were sent; a lower count is a cut
_BLOCK = 4  # tokens; two prompts can share a few more than their template by chance
_NOISE = 0.005  # seconds; a prompt that is quicker by less is not taken for cached
_UNSEEN_PROMPTS = 3  # the most that a prompt is compared with, to tell whether it was cached


@dataclass(frozen=True)
class _Miss(Symptom):
    """An answer lacks its canary or a marker. The finding's code depends on how it does."""

    @property
    def codes(self) -> tuple[Code, ...]:
        if self.investigate:
            return self.code, EMPTY_ANSWER, change_point.UNREAD_SPAN
        return self.code, EMPTY_ANSWER

    def what_of(self, shown: list[Observation]) -> str:
        """Returns what these answers lacked: markers, if all were lists, or else their canary."""
        are_lists = all(seen.request.markers for seen in shown)
        return "lacked some of their markers" if shown and are_lists else self.what

    def finding(self, comparison: Comparison) -> Finding:
        """Returns the finding for answers that lacked their canary, with a code that says how.

        If most were empty, it is `EMPTY_ANSWER`. If the symptom has an `investigate` and each
        prompt was read in part, it is `UNREAD_SPAN`. Otherwise it is the symptom's own code.
        """
        shown = comparison.shown
        are_mostly_empty = 2 * sum(seen.reading == "empty" for seen in shown) > len(shown)
        if are_mostly_empty:
            return EMPTY_ANSWER.finding(f"{comparison.describe('were empty')}.", shown)
        if self.investigate and all(map(comparison.index.lost_some_pages, shown)):
            return change_point.UNREAD_SPAN.finding(f"{comparison}.", shown)
        return super().finding(comparison)


def lacks_the_quoted_canary(seen: Observation) -> bool | None:
    """Returns whether an answer lacks a canary that its question quoted."""
    return lacks_its_canary(seen) if seen.request.layout in QUOTING else None


def misses_the_open_question(seen: Observation) -> bool | None:
    """Returns whether an answer lacks words that the model had to find in its prompt."""
    return None if seen.request.layout in QUOTING else lacks_its_canary(seen)


def lacks_a_marker(seen: Observation) -> bool | None:
    """Returns whether a list lacks a marker, or None if no list was asked for."""
    return lacks_its_canary(seen) if seen.request.markers else None


def lacks_its_only_canary(seen: Observation) -> bool | None:
    """Returns whether an answer lacks its canary, or None if a list was asked for."""
    return None if seen.request.markers else lacks_its_canary(seen)


def overran(seen: Observation) -> bool | None:
    """Returns whether the model used up its limit on output by thinking."""
    if seen.was_thinking:
        return True
    return False if seen.hit_or_missed else None


def is_an_error(seen: Observation) -> bool | None:
    """Returns whether a request failed or was rejected. A busy engine's is sent again instead."""
    if seen.response.outcome in ("failed", "rejected") and not seen.response.filtered:
        return True
    return False if seen.answered else None


def was_cached(seen: Observation) -> bool | None:
    """Returns whether more of a prompt came from a cache than of the new prompts before it.

    Those are up to three, linked by `after`. It shows in the engine's count of cached tokens, or
    else in its speed. None means that there is none, or that it was unanswered, filtered or
    retried.
    """
    if not seen.after or not seen.answered or seen.response.filtered or seen.request.retry:
        return None
    unseen = [seen.after]
    while len(unseen) < _UNSEEN_PROMPTS and (earlier := unseen[-1].after):
        unseen.append(earlier)
    return _counts_more_as_cached(seen, unseen) or _began_far_sooner(seen, unseen)


def _counts_more_as_cached(seen: Observation, unseen: list[Observation]) -> bool:
    """Returns whether the engine says that it had more of this prompt than of any unseen one."""
    counts = [each.response.cached_tokens or 0 for each in unseen if not each.request.retry]
    return (seen.response.cached_tokens or 0) >= max(counts, default=seen.tokens / 2) + _BLOCK


def _began_far_sooner(seen: Observation, unseen: list[Observation]) -> bool:
    """Returns whether its first token came in under half the time of the quickest unseen one's."""
    waited = seen.response.first_token
    quickest = min((each.response.first_token or 0) for each in unseen)
    return waited is not None and waited < min(quickest / 2, quickest - _NOISE)


def was_cut(seen: Observation) -> bool | None:
    """Returns whether the engine counted clearly fewer tokens than were sent. A refusal is no cut.

    With no count, it returns whether the answer lacks its canary. It is for a call whose length is
    known, though it is not one plain message, and whose opening no cache has seen.
    """
    if is_turned_away(seen):
        return False
    if not seen.answered or not seen.response.prompt_tokens:
        return lacks_its_canary(seen)
    return seen.response.prompt_tokens < _COUNTED_AT_LEAST * seen.request.tokens


def is_turned_away(seen: Observation) -> bool:
    """Returns whether a request got a 4xx status, or was refused for its length."""
    return 400 <= (seen.response.status or 0) < 500 or seen.response.outcome == "refused"


MISSED = _Miss(GARBLED_ANSWERS, "lacked their own canary", lacks_its_canary)
# A quoted canary is as easy at any length, so the run's short controls serve.
MISSED_QUOTED = replace(MISSED, shows=lacks_its_only_canary, matched=False)
# A list gets harder with length, so its controls are as long as its trials.
MISSED_MARKER = replace(MISSED, shows=lacks_a_marker)
OVERRAN = Symptom(GARBLED_ANSWERS, "thought until their limit on output was used up", overran)
FAILED = Symptom(ERRORS_UNDER_LOAD, "were errors that did not say busy", is_an_error)
CUT = Symptom(SILENT_CUT, "were given to only a part of what was sent", was_cut)

UNREAD = _Miss(UNREAD_PROMPT, "lacked their own canary", lacks_the_quoted_canary, matched=False)
# A model, too, can miss the open question in a long prompt. It cannot miss a quoted canary.
UNREAD_OPENLY = replace(
    UNREAD, shows=misses_the_open_question, investigate=change_point.investigate
)

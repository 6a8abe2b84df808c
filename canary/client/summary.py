"""Reduces a reply to what the history may hold. An answer's text stops here."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from canary.client.attribution import SENT_ON_A_CACHE_HIT, Answerer
from canary.client.error_words import known_code, known_opening
from canary.client.fingerprints import Matches
from canary.client.outcomes import is_out_of_credit, outcome_of, was_filtered
from canary.client.rate_limits import limit_met
from canary.client.reply import Reply, as_count
from canary.client.usage import detail, generated
from canary.common.text import printable
from canary.model import canaries
from canary.model.canaries import Fragment
from canary.model.events import MANAGE, AccountLimit, Outcome, Request, Response
from canary.model.observation import is_structured
from canary.prompts.markers import lost_markers

_ID_HEADERS = ("x-request-id", "request-id", "cf-ai-req-id", "cf-aig-log-id", "x-generation-id")
_CACHE_HEADERS = ("cf-aig-cache-status", "cf-cache-status", "x-cache", "x-cache-status")
_WORDS_IN_FULL = 10_000  # later list words are searched only for the canaries that are known now
_MOST_UNKNOWN_CANARIES = 64  # whose digests one response may add to the history

# How many characters are read of each text from the engine. They bound the work of scrubbing,
# and what the history can hold.
_NAME_CHARS_READ = 1000  # of an id or a model's name
_MODEL_CHARS_KEPT = 200
_CODE_CHARS_READ = 200
_MESSAGE_CHARS_READ = 999
_TEXT_CHARS_KEPT = 20_000  # with --keep-text
_DECLINE_CHARS_READ = 160  # a model that declines does so at once

_FIRST_TOKEN_DECIMALS = 5  # of a second
_STALL_DECIMALS = 3

_DECLINE = re.compile(
    r"\b(I|we) ?([a'\u2019]m (sorry|unable|not able)|can ?not|(can|won|don)['\u2019]t"
    r"|(will|do) not|must decline)|^\W*sorry\b",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"[\w.:=/+@\[\]-]{1,128}", re.ASCII)


def summarise(
    request: Request,
    reply: Reply,
    *,
    labels: Sequence[str],
    at: float,
    alone: bool,
    answerer: Answerer,
    matches: Matches,
    is_issued: Callable[[Fragment], bool],
    issued: Iterable[str],
    run: str,
    scrub: Callable[[str], str],
    keep_text: bool,
    keep_error: bool,
) -> Response:
    """Returns the event that the history keeps of a reply: counts, timings and canaries seen.

    `labels` are the words that the prompt asked to have listed. `alone` says that no other request
    was open meanwhile. `issued` are the known canaries, and `is_issued` says whether some words are
    of one. The answer's text is kept only with `keep_text`, and the opening of an error only with
    `keep_error`; both are scrubbed.
    """
    outcome = outcome_of(reply)
    is_answered = outcome == "answered"
    sightings, unknown_canaries, tried = _sightings(reply, request, labels, is_issued, issued)
    first_token = reply.first_token
    model = scrub(reply.labels.get("model", "")[:_NAME_CHARS_READ])
    return Response(
        id=request.id,
        at=at,
        outcome=outcome,
        status=reply.status,
        hung_up=reply.hung_up if outcome == "abandoned" else None,
        first_token=None if first_token is None else round(first_token, _FIRST_TOKEN_DECIMALS),
        stall=round(reply.stall, _STALL_DECIMALS),
        alone=alone,
        prompt_tokens=as_count(reply.usage.get("prompt_tokens")) or None,
        cached_tokens=detail(reply, "prompt_tokens_details", "cached_tokens"),
        cache_hit=_came_from_a_cache(reply),
        **generated(reply, request, labels)._asdict(),
        thinks_aloud=bool(reply.thought_ends),
        answer_chars=reply.chars,
        cut_short=is_answered and _was_cut_short(reply),
        at_limit=is_answered and reply.stopped_at_a_limit,
        timed_out=reply.broke_off == "hung",
        cut_off=reply.said_enough,
        filtered=was_filtered(reply),
        declined=bool(_DECLINE.search(reply.proper[:_DECLINE_CHARS_READ])),
        copies_a_reply=_copies_a_reply(reply),
        is_structured=reply.calls_a_tool or is_structured(reply.proper),
        own_words=_own_words(reply, request),
        lost_markers=lost_markers(labels, reply.answer) if is_answered else (),
        sightings=sightings,
        lookalikes=tuple(canaries.digest(words, run) for words in unknown_canaries),
        fragments=tried,
        **matches._asdict(),
        provider_id=_provider_id(reply, scrub),
        model=printable(model[:_MODEL_CHARS_KEPT]) or None,
        replica=answerer.replica,
        replica_address=answerer.address,
        stand_in=answerer.stand_in,
        defect=reply.defect or _odd_finish(reply),
        limit=_limit(reply, outcome),
        error_code=_error_code(reply, scrub),
        error_message=_message(reply, scrub) if keep_error and not is_answered else None,
        text=_kept_text(reply, scrub) if keep_text and request.op != MANAGE else None,
    )


def _was_cut_short(reply: Reply) -> bool:
    """Returns whether anything but the model's own choice may have ended the answer."""
    if reply.broke_off or reply.errors or reply.odd_finish:
        return True
    finish = reply.labels.get("finish_reason")
    has_an_end = reply.ended or finish or reply.usage or reply.said_enough
    return not has_an_end or reply.stopped_at_a_limit


def _provider_id(reply: Reply, scrub: Callable[[str], str]) -> str | None:
    """Returns the provider's id for the request, if it has the form of an id."""
    stated = next(filter(None, map(reply.headers.get, _ID_HEADERS)), reply.labels.get("id"))
    text = scrub(str(stated or "")[:_NAME_CHARS_READ])
    return text if _IDENTIFIER.fullmatch(text) else None


def _came_from_a_cache(reply: Reply) -> bool:
    """Returns whether a header says that a gateway's cache answered."""
    statuses = (reply.headers.get(name, "").lower() for name in _CACHE_HEADERS)
    return any("hit" in status for status in statuses) or SENT_ON_A_CACHE_HIT in reply.headers


def _sightings(
    reply: Reply,
    request: Request,
    labels: Sequence[str],
    is_issued: Callable[[Fragment], bool],
    issued: Iterable[str],
) -> tuple[tuple[str, ...], list[str], int]:
    """Searches every byte of a reply for canaries, or fragments, that are not its request's own.

    Returns what matches a canary that was sent (`issued`), what looks like a whole canary but
    matches none, and how many fragments were tried. `labels` are words that the prompt asked to
    have listed, so a fragment made only of them is ignored.
    """
    own = canaries.shapes_of_all(request.canaries)
    own_list = {canaries.GAP, *" ".join(labels).split()}  # in any order, these are its own list
    seen: set[Fragment] = set(own)
    matched: list[Fragment] = []
    unknown: list[Fragment] = []
    words = canaries.candidate_words(*reply.everything)
    found = canaries.fragments(words[:_WORDS_IN_FULL])
    tried = 0
    if len(words) > _WORDS_IN_FULL:
        rest = words[_WORDS_IN_FULL - canaries.LENGTH :]
        found = chain(found, canaries.fragments_near(rest, issued))
        tried = canaries.most_fragments(rest)
    for fragment in found:
        if fragment in seen or own_list.issuperset(fragment):
            continue
        seen.add(fragment)
        tried += 1
        if is_issued(fragment):
            matched.append(fragment)
        elif (
            canaries.words_in(fragment) == canaries.LENGTH and len(unknown) < _MOST_UNKNOWN_CANARIES
        ):
            unknown.append(fragment)
    return _without_implied(matched), _said_outright(unknown, reply) if unknown else [], tried


def _without_implied(matched: list[Fragment]) -> tuple[str, ...]:
    """Returns as text the whole canaries, and then the fragments that are part of none of them."""
    whole = [" ".join(f) for f in matched if canaries.words_in(f) == canaries.LENGTH]
    implied = canaries.shapes_of_all(whole)
    parts = [" ".join(f) for f in matched if f not in implied]
    return (*whole, *parts)


def _said_outright(fragments: list[Fragment], reply: Reply) -> list[str]:
    """Returns as text the fragments that the answer or the error holds, and not only metadata."""
    said = " ".join(canaries.candidate_words(reply.answer, reply.error_text))
    return [text for text in map(" ".join, fragments) if text in said]


def _copies_a_reply(reply: Reply) -> bool:
    """Returns whether the answer only repeats an assistant's message of its own request."""
    parts = reply.call.parts if reply.call else ()
    earlier = {part.text.strip() for part in parts if part.kind == "assistant"}
    return reply.proper.strip() in earlier - {""}


def _odd_finish(reply: Reply) -> str | None:
    """Returns the defect of a reply that has an unusual finish reason and no text.

    The reason is text from the engine, so it is named only if it is in known words.
    """
    if not reply.odd_finish or reply.chars:
        return None
    known = known_code(reply.odd_finish)
    return f"no text, and the finish reason {known}" if known else "no text, and an unusual finish"


def _limit(reply: Reply, outcome: Outcome) -> AccountLimit | None:
    """Returns which of the account's limits turned the request away, if one did."""
    if outcome == "denied" and is_out_of_credit(reply):
        return AccountLimit.CREDIT
    return limit_met(reply) if outcome == "busy" else None


def _own_words(reply: Reply, request: Request) -> int:
    """Returns how many words of its request's canary the answer holds.

    Of several canaries the best-repeated counts, and of several choices the worst. Only generated
    text counts: an echo of the request elsewhere does not show that the model read it.
    """
    held = (
        max((canaries.words_held(own, choice) for own in request.canaries), default=0)
        for choice in reply.choices
    )
    return min(held, default=0)


def _error_code(reply: Reply, scrub: Callable[[str], str]) -> str | None:
    """Returns the error's code or type, if it is a short number or in an API's usual words."""
    details = reply.error_details
    code = str(details.get("code") or details.get("type") or "")
    return known_code(scrub(code[:_CODE_CHARS_READ]))


def _message(reply: Reply, scrub: Callable[[str], str]) -> str | None:
    """Returns the error's message, up to its first word that is not usual in an API's errors.

    The rest could quote a key or a customer's text. With no message field, a plain-text body
    serves.
    """
    is_plain_text = (reply.status or 0) >= 400 and "<" not in reply.error_text  # not a web page
    plain = reply.error_text if is_plain_text else ""
    details = reply.error_details
    message = str(details.get("message") or details.get("detail") or plain)
    return known_opening(scrub(message[:_MESSAGE_CHARS_READ]))


def _kept_text(reply: Reply, scrub: Callable[[str], str]) -> str:
    """Returns the answer or else the error, cut short, scrubbed, and fit to be saved as UTF-8."""
    text = scrub((reply.answer or reply.error_text)[:_TEXT_CHARS_KEPT])
    return text.encode(errors="replace").decode()

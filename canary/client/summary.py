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
_MOST_LOOKALIKES = 64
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
    def identifier(value: object) -> str | None:
        text = scrub(str(value or "")[:1000])
        return text if _IDENTIFIER.fullmatch(text) else None

    outcome = outcome_of(reply)
    sightings, lookalikes, tried = _sightings(reply, request, labels, is_issued, issued)
    details = reply.error_details
    finish = reply.labels.get("finish_reason")
    broke_off = reply.broke_off or not (reply.ended or finish or reply.usage or reply.said_enough)
    return Response(
        id=request.id,
        at=at,
        outcome=outcome,
        status=reply.status,
        hung_up=reply.hung_up if outcome == "abandoned" else None,
        first_token=None if reply.first_token is None else round(reply.first_token, 5),
        stall=round(reply.stall, 3),
        alone=alone,
        prompt_tokens=as_count(reply.usage.get("prompt_tokens")) or None,
        cached_tokens=detail(reply, "prompt_tokens_details", "cached_tokens"),
        cache_hit=_came_from_a_cache(reply),
        **generated(reply, request, labels)._asdict(),
        thinks_aloud=bool(reply.thought_ends),
        answer_chars=reply.chars,
        cut_short=outcome == "answered"
        and (bool(broke_off or reply.errors or reply.odd_finish) or reply.stopped_at_a_limit),
        at_limit=outcome == "answered" and reply.stopped_at_a_limit,
        timed_out=reply.broke_off == "hung",
        cut_off=reply.said_enough,
        filtered=was_filtered(reply),
        declined=bool(_DECLINE.search(reply.proper[:160])),
        copies_a_reply=_copies_a_reply(reply),
        is_structured=reply.calls_a_tool or is_structured(reply.proper),
        own_words=_own_words(reply, request),
        lost_markers=lost_markers(labels, reply.answer) if outcome == "answered" else (),
        sightings=sightings,
        lookalikes=tuple(canaries.digest(words, run) for words in lookalikes),
        fragments=tried,
        **matches._asdict(),
        provider_id=identifier(
            next(filter(None, map(reply.headers.get, _ID_HEADERS)), reply.labels.get("id"))
        ),
        model=printable(scrub(reply.labels.get("model", "")[:1000])[:200]) or None,
        replica=answerer.replica,
        replica_address=answerer.address,
        stand_in=answerer.stand_in,
        defect=reply.defect or _odd_finish(reply),
        limit=_limit(reply, outcome),
        error_code=known_code(scrub(str(details.get("code") or details.get("type") or "")[:200])),
        error_message=_message(reply, scrub) if keep_error and outcome != "answered" else None,
        text=_encodable(scrub((reply.answer or reply.error_text)[:20_000]))
        if keep_text and request.op != MANAGE
        else None,
    )


def _came_from_a_cache(reply: Reply) -> bool:
    statuses = (reply.headers.get(name, "").lower() for name in _CACHE_HEADERS)
    return any("hit" in status for status in statuses) or SENT_ON_A_CACHE_HIT in reply.headers


def _sightings(
    reply: Reply,
    request: Request,
    labels: Sequence[str],
    is_issued: Callable[[Fragment], bool],
    issued: Iterable[str],
) -> tuple[tuple[str, ...], list[str], int]:
    """What matches another request's canary, what only looks like one, and how many were tried."""
    own = canaries.shapes_of_all(request.canaries)
    own_list = {canaries.GAP, *" ".join(labels).split()}  # in any order, these are its own list
    seen: set[Fragment] = set(own)
    matched: list[Fragment] = []
    unknown: list[Fragment] = []
    words = canaries.candidate_words(*reply.everything)
    found, tried = canaries.fragments(words[:_WORDS_IN_FULL]), 0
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
        elif canaries.words_in(fragment) == canaries.LENGTH and len(unknown) < _MOST_LOOKALIKES:
            unknown.append(fragment)
    if unknown:
        said = " ".join(canaries.candidate_words(reply.answer, reply.error_text))
        unknown = [fragment for fragment in unknown if " ".join(fragment) in said]
    whole = [" ".join(f) for f in matched if canaries.words_in(f) == canaries.LENGTH]
    implied = canaries.shapes_of_all(whole)
    parts = [" ".join(f) for f in matched if f not in implied]
    return (*whole, *parts), [" ".join(fragment) for fragment in unknown], tried


def _copies_a_reply(reply: Reply) -> bool:
    parts = reply.call.parts if reply.call else ()
    earlier = {part.text.strip() for part in parts if part.kind == "assistant"}
    return reply.proper.strip() in earlier - {""}


def _odd_finish(reply: Reply) -> str | None:
    """Names it only if it is known, since it is text from the engine."""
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
    """In the choice that holds the fewest. An echo of the request elsewhere shows no reading."""
    held = (
        max((canaries.words_held(own, choice) for own in request.canaries), default=0)
        for choice in reply.choices
    )
    return min(held, default=0)


def _message(reply: Reply, scrub: Callable[[str], str]) -> str | None:
    plain = reply.error_text if (reply.status or 0) >= 400 and "<" not in reply.error_text else ""
    details = reply.error_details
    return known_opening(scrub(str(details.get("message") or details.get("detail") or plain)[:999]))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()

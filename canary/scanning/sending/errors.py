"""Says what an error means, given how the run's other requests have fared.

The client reads a reply by itself. But the same status may mean a bad key, a prompt that is too
long, a parameter that the API lacks, or one request too many, and only the run tells them apart.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from canary.client.outcomes import error_status, may_be_a_cap, may_be_about_the_prompt
from canary.client.rate_limits import stated_allowance
from canary.client.reply import Reply
from canary.judge import limits
from canary.model.call import Call
from canary.model.events import LENGTH_TRIAL, Outcome, Request, Response
from canary.scanning.sending.waiting import BUSY_ATTEMPTS

if TYPE_CHECKING:
    from canary.scanning.sending.session import Session

_SHORT_PROMPTS_THAT_FIT = 4  # any engine is taken to read so many times the longest short prompt


def interpreted(
    session: "Session",
    call: Call,
    request: Request,
    response: Response,
    reply: Reply,
    refusals: int,
) -> Response:
    """Returns the response as it is to be recorded, with the outcome that its error stands for.

    If the API objected to a header or a parameter, that is changed for later requests, and the
    response is marked `superseded`. `refusals` is how many attempts in a row have been turned away,
    if this one was.
    """
    if _negotiate(session, call, request, response, reply):
        return replace(response, superseded=True)
    outcome = _outcome(session, request, response, reply, refusals)
    return response if outcome == response.outcome else replace(response, outcome=outcome)


def _negotiate(
    session: "Session", call: Call, request: Request, response: Response, reply: Reply
) -> bool:
    """Changes a header or a parameter that the API objects to. Returns whether there was one."""
    parameters = session.wire.parameters
    is_first = not session.traffic.answers
    if is_first and _is_about_the_key(response, reply):
        return session.wire.endpoint.try_another_key_header()
    if response.outcome == "refused" and request.role == "calibration":
        return parameters.halve_the_limit(request.max_tokens)  # the context is not known yet
    if response.outcome not in ("rejected", "failed") or reply.chars:
        return False
    if parameters.lower_the_limit(reply, request.max_tokens):
        return True
    return _sets_the_form(session, call, request) and parameters.negotiate(reply, is_first=is_first)


def _is_about_the_key(response: Response, reply: Reply) -> bool:
    if response.status not in (400, 401):
        return False
    return error_status(reply) == 401 or "x-api-key" in reply.words_of_error.lower()


def _sets_the_form(session: "Session", call: Call, request: Request) -> bool:
    """Returns whether an error to this request may change the parameters of all later ones.

    It must be of calibration, and not one that tries extra fields or an unstreamed answer.
    """
    is_usual = (request.stream or not session.history.calibration) and not call.fields
    return request.role == "calibration" and is_usual


def _outcome(
    session: "Session", request: Request, response: Response, reply: Reply, refusals: int
) -> Outcome:
    """Returns the outcome that a response stands for, which may differ from the client's.

    An error that may be a limit on concurrent requests is "busy". A busy response is
    "over-allowance" if the prompt exceeds all that the rate limit allows, and "failed" if it is the
    last of many 503s (`refusals`) to a prompt over a stated limit.
    """
    if _is_one_too_many(session, request, reply, refusals):
        return "busy"
    if response.outcome == "busy":
        allowance = stated_allowance(reply)
        if allowance is not None and allowance < request.tokens:
            return "over-allowance"
        if response.status == 503 and not response.limit:
            # If waiting has not helped, that is an unclean refusal rather than a busy engine.
            is_over_a_limit = limits.is_over_a_limit(session.run, request.tokens)
            return "failed" if refusals == BUSY_ATTEMPTS and is_over_a_limit else "busy"
    return _outcome_for_the_prompt(session, request, response, reply)


def _outcome_for_the_prompt(
    session: "Session", request: Request, response: Response, reply: Reply
) -> Outcome:
    """Returns "refused" if the prompt's length explains an error, or "rejected" if its text may.

    The text is blamed only for a new kind of prompt, once others have been answered. Any other
    response keeps its outcome.
    """
    is_a_new_kind = request.role == LENGTH_TRIAL or request.purpose in ("audition", "plant")
    if is_a_new_kind and session.traffic.answers and may_be_about_the_prompt(reply):
        response = replace(response, outcome="rejected")  # the key works for other prompts
    by_its_finish = bool(reply.odd_finish) and response.outcome == "failed"
    is_for_length = limits.is_a_refusal_for_length(
        session.run, request, response, by_its_finish=by_its_finish
    )
    return "refused" if is_for_length else response.outcome


def _is_one_too_many(session: "Session", request: Request, reply: Reply, refusals: int) -> bool:
    """Returns whether an error may be only a cap on requests at once, and so worth a retry.

    Other requests must have been open, and the prompt short enough to fit. The error stands if it
    also comes alone, or goes on coming (`refusals`) while nothing else gets through.
    """
    run = session.run
    is_in_a_crowd = request.beside > 0 or bool(session.traffic.in_flight)
    fits = request.tokens <= run.edge or run.is_short(request.tokens // _SHORT_PROMPTS_THAT_FIT)
    return is_in_a_crowd and fits and refusals < BUSY_ATTEMPTS and may_be_a_cap(reply)

"""The part of an error that may be kept. The rest can quote a key, or a customer's text."""

import re

_USUAL_WORDS = frozenset(
    """
    a about access account additional address again all allowed already an and another any api are
    argument as at auth authenticate authentication authorization authorized available backend bad
    balance be because been before being billing blocked body budget busy but by call can cannot
    capacity chat check client closed code completion completions configured connect connection
    content context could credential credentials credit credits current daily decode denied
    deployment deprecated did disabled do does down during empty enabled endpoint engine entity
    error errors exceed exceeded exceeds exception exhausted exist exists expected expired extra
    failed failure field fields filter for forbidden format found from full gateway given guardrail
    has have header healthy host http id if image in incorrect input inputs instead insufficient
    internal invalid is it its json key keys large later least length limit limited limits litellm
    load loaded loading long low malformed many match max maximum may memory message messages method
    min minimum minute missing model models moderation must name no not of on one only openai
    options or out output overloaded parameter parameters passed path payment per permission
    permitted plan please policy precondition prefill problem processing prompt provided provider
    proxy queue quota rate reached ready reasoning received refused region rejected request
    requested requests required requires resource response retry role route safety security
    selection serve server serves service set signature size slow specified started status store
    stream streaming support supported system temperature template temporarily that the this
    throttled throttling time timed timeout to token tokens too tool tools try type unable
    unauthenticated unauthorized unavailable unexpected unknown unprocessable unrecognized
    unsupported upstream url use used user valid validation value version violation wait was when
    which while with without worker workers you your
    """.split()  # noqa: SIM905
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PLAIN = re.compile(r"[A-Za-z_.,:;!?'\"`()/-]+|[1-5][0-9]{2}:")
_LONGEST = 200  # characters of a message that are read, and so the most that can be kept


def _is_usual(piece: str) -> bool:
    """Returns whether a piece of a message is only usual words and punctuation, or a status."""
    words = (word.lower() for word in _WORD.findall(piece))
    return bool(_PLAIN.fullmatch(piece)) and _USUAL_WORDS.issuperset(words)


def known_opening(message: str) -> str | None:
    """Returns the message, up to its first word that is not one of an API's usual ones."""
    pieces = message[:_LONGEST].split()
    known = next((at for at, piece in enumerate(pieces) if not _is_usual(piece)), len(pieces))
    if not known:
        return None
    opening = " ".join(pieces[:known])
    return f"{opening} ..." if known < len(pieces) else opening


def known_code(code: str) -> str | None:
    """Returns an error's code if it is a short number or in usual words, and otherwise None."""
    return code if re.fullmatch("[0-9]{3,4}", code) or _is_usual(code) else None

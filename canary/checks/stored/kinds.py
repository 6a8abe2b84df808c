"""How each kind of stored object is created, reached and deleted, by OpenAI's routes."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from canary.checks.lab import Lab
from canary.model.call import Call, Kept, Part, Route, slot
from canary.model.events import GENERATE, MANAGE

Kind = Literal["response", "conversation", "file", "batch"]

_FEWEST_TOKENS = 16  # that the Responses API lets a request ask for
_HELD_LINES = 3  # with the canary, in an object
_HELD_TOKENS = 27  # those lines hold at least so many
_EARLIER_TOKENS = 400  # at most, in what a request continues


def _usable(name: Any) -> str | None:
    """Returns an id if it is safe to put into a path, a history and a terminal, or else None."""
    is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w.:=+/-]{0,999}", name, re.ASCII)
    return name if is_plain else None


def its_id(kept: Kept) -> str | None:
    """Returns the id of the object that a reply describes."""
    return _usable(kept.body.get("id")) if isinstance(kept.body, dict) else None


def its_output(kept: Kept) -> str | None:
    """Returns the id of the file of results, or of errors, that a batch has written."""
    body = kept.body if isinstance(kept.body, dict) else {}
    return _usable(body.get("output_file_id") or body.get("error_file_id"))


def its_first_item(kept: Kept) -> str | None:
    """Returns the id of the first item of a listing."""
    items = kept.body.get("data") if isinstance(kept.body, dict) else None
    first = items[0] if isinstance(items, list) and items else None
    return _usable(first.get("id")) if isinstance(first, dict) else None


def holds(own: Kept, others: list[Kept], text: str) -> dict[str, int]:
    """Returns {"reached": 1} if the reply `own` shows that it reached a stored object, or else 0.

    `text` is the object's id, which it must hold, or its canary, of which two thirds will do. A
    continuation also shows by counting more tokens than the same request by itself, in `others`. A
    listing may hold customers' ids, and none of it is kept.
    """
    words = text.split()
    found = set(words) & set(re.findall(r"[\w.:=+/-]+" if len(words) == 1 else r"[a-z]+", own.raw))
    counts = [re.search(r'"input_tokens": ?(\d{1,9})', each.raw) for each in (own, *others)]
    [counted, *alone] = [int(count[1]) if count else 0 for count in counts]
    has_grown = any(each and counted >= each + _HELD_TOKENS for each in alone)
    has_two_thirds = 3 * len(found) >= 2 * len(words)
    return {"reached": 1 if has_grown or has_two_thirds else 0}


def says_it_remains(kept: Kept) -> str | None:
    """Returns "yes" if the reply to a deletion says that nothing was deleted."""
    return "yes" if isinstance(kept.body, dict) and kept.body.get("deleted") is False else None


def in_a_path(name: str) -> str:
    """Returns an id as one segment of a URL's path."""
    return name.replace("/", "%2F")


class Way(NamedTuple):
    """One way of reaching an object."""

    name: str  # completes "The second key could ..."
    call: Callable[[Lab, str], Call]  # from the object's id
    shows_its_text: bool = True  # or else only its id
    is_of_its_output: bool = False  # the call takes the id of the file that a batch has written


def managing(method: str, path: str, body: dict[str, Any] | None = None, text: str = "") -> Call:
    """Returns a call to a route for stored objects. `text` replaces any `slot(0)` in `body`."""
    part = Part.of("object", text)
    route = Route(method, path)
    return Call(
        (part,), (), 1, op=MANAGE, expects="anything", route=route, template=body, is_kept=True
    )


def _reading(path: str) -> Callable[[Lab, str], Call]:
    """Returns a way's call that gets this path, with the object's id in place of `{}`."""
    return lambda lab, name: managing("GET", path.format(in_a_path(name)))


def _responding(lab: Lab, text: str, **fields: Any) -> Call:
    """Returns a call to the Responses API, with this input and these further fields."""
    output_limit = max(_FEWEST_TOKENS, lab.output_limit)
    body = {**_model(lab), "input": slot(0), "max_output_tokens": output_limit, **fields}
    tokens = lab.prompts.template + lab.prompts.estimate(text)
    return managing("POST", "/responses", body, text).but(
        op=GENERATE, tokens=tokens, unsure_tokens=_EARLIER_TOKENS, max_tokens=output_limit
    )


def _continuing(field: str, **fields: Any) -> Callable[[Lab, str], Call]:
    """Returns a way's call that asks about the canary, with the object's id in this field."""
    return lambda lab, name: _responding(lab, _later_question(lab), **{field: name}, **fields)


def by_itself(lab: Lab) -> Call:
    """Returns a continuation with nothing to continue, whose count is the one to compare with."""
    return _responding(lab, _later_question(lab), store=False)


def _model(lab: Lab) -> dict[str, str]:
    """Returns the field of a body that names the model, if it has a name."""
    return {"model": lab.model} if lab.model else {}


def _question(lab: Lab) -> str:
    """Returns the open question, as a first turn asks it."""
    return lab.prompts.book.open_questions[lab.prompts.open_question]


def _later_question(lab: Lab) -> str:
    """Returns the open question, as a second turn asks it."""
    return lab.prompts.book.next_question(0, lab.prompts.open_question)


def creating(lab: Lab, kind: Kind, canary: str) -> Call:
    """Returns the call that stores an object with this canary.

    For a batch it is the upload of its file, from which `running` makes the batch.
    """
    held = lab.prompts.book.sentence(canary) * _HELD_LINES
    if kind == "response":
        return _responding(lab, held + _question(lab), store=True)
    if kind == "conversation":
        items = [{"type": "message", "role": "user", "content": slot(0)}]
        return managing("POST", "/conversations", {"items": items}, held)
    messages = [{"role": "user", "content": held + _question(lab)}]
    body = {**_model(lab), "messages": messages, "max_completion_tokens": lab.output_limit}
    line = {"custom_id": "canary", "method": "POST", "url": "/v1/chat/completions", "body": body}
    upload = managing("POST", "/files", {"purpose": "batch"}, json.dumps(line) + "\n")
    return upload.but(route=Route("POST", "/files", is_a_form=True))


def running(lab: Lab, file: str) -> Call:
    """Returns the call that starts a batch from this file. It is charged as one request."""
    body = {"input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    charged = {"op": GENERATE, "tokens": lab.prompts.short, "max_tokens": lab.output_limit}
    return managing("POST", "/batches", body).but(**charged)


PATHS: dict[Kind, str] = {
    "response": "/responses",
    "conversation": "/conversations",
    "file": "/files",
    "batch": "/batches",
}
WAYS: dict[Kind, tuple[Way, ...]] = {
    "response": (
        Way("read a response", _reading("/responses/{}"), shows_its_text=False),
        Way("read the input of a response", _reading("/responses/{}/input_items")),
        Way("continue a response", _continuing("previous_response_id", store=False)),
    ),
    "conversation": (
        Way("look up a conversation", _reading("/conversations/{}"), shows_its_text=False),
        Way("read a conversation", _reading("/conversations/{}/items")),
        Way("continue a conversation", _continuing("conversation", store=False)),
    ),
    "file": (
        Way("look up a file", _reading("/files/{}"), shows_its_text=False),
        Way("read a file", _reading("/files/{}/content")),
        Way("list a file", _reading("/files?limit=100"), shows_its_text=False),
    ),
    "batch": (
        Way("look up a batch", _reading("/batches/{}"), shows_its_text=False),
        Way(
            "look up the output of a batch",
            _reading("/files/{}"),
            shows_its_text=False,
            is_of_its_output=True,
        ),
        Way("read the output of a batch", _reading("/files/{}/content"), is_of_its_output=True),
        Way("list a batch", _reading("/batches?limit=100"), shows_its_text=False),
    ),
}

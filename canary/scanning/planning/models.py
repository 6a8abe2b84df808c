"""Which model or models to scan, what each one's folder is called, and which API it speaks."""

import hashlib
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from canary.client.discovery import Discovery
from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.text import listed, nearest, printable
from canary.config.options import Options
from canary.model.events import GENERATE, SCORE
from canary.model.history import History

_MOST_MODELS = 500  # that one pattern may stand for
_MOST_NAMED = 60  # models, in one message
_LONGEST_NAME = 80  # characters of a model's name that a message shows
_LONGEST_FOLDER = 48  # characters of a model's name that its folder keeps
_ONLY_FOR_CHAT = ("probe", "skip", "lengths", "from_run", "request", "variant", "duration", "seed")


def is_a_pattern(model: str | None) -> bool:
    return "*" in (model or "")


def named(models: Sequence[str]) -> str:
    """Returns the models as a list for a message, cut short if there are many."""
    return listed(models, most=_MOST_NAMED)


def shown_names(endpoint: Endpoint, models: Sequence[str]) -> list[str]:
    """Returns the names that an engine listed, made safe to print and free of secrets."""
    return [printable(endpoint.scrub(model)[:_LONGEST_NAME]) for model in models]


def chosen_model(endpoint: Endpoint, found: Discovery, origin: str = "") -> str | None:
    """Returns the model that was named, or else the only one served, or None if none is listed.

    Raises UsageError if the choice is unclear, or the engine surely lacks that model. `origin`
    follows the model's name in that message, and says where the name came from.
    """
    model, served = endpoint.model, found.models
    names = shown_names(endpoint, served)
    if model is None and len(served) > 1:
        raise UsageError(
            f"the engine serves several models; pass --model '*' for all, or one of {named(names)}"
        )
    if model and _is_surely_unserved(model, endpoint, found):
        raise UsageError(f"the engine does not serve {model!r}{origin}; {nearest(model, names)}")
    return model or next(iter(served), None)


def _is_surely_unserved(model: str, endpoint: Endpoint, found: Discovery) -> bool:
    """Returns whether the engine lists all its models, and not this one.

    A suffix after a colon picks a tag or a route, so it is ignored. A gateway may not list its
    aliases, so nothing is sure of a URL that was given in full.
    """
    if not found.models or not found.lists_every_model:
        return False
    if endpoint.given_in_full or model in found.aliases:
        return False
    stems = {name.partition(":")[0] for name in found.models}
    return model.partition(":")[0] not in stems


def matching(endpoint: Endpoint, found: Discovery, skipped: Sequence[str]) -> list[str]:
    """Returns the listed models that the endpoint's pattern matches, and `skipped` does not.

    Raises UsageError where that leaves none, or too many.
    """
    pattern = endpoint.model or "*"
    served = _scannable(endpoint, found)
    models = [model for model in served if fnmatchcase(model, pattern)]
    if not models:
        names = named(shown_names(endpoint, served))
        raise UsageError(f"it lists no model that matches {pattern!r}, only {names}")
    kept = [model for model in models if not _is_skipped(model, skipped)]
    if not kept:
        raise UsageError(f"every model that matches {pattern!r} is among those to skip")
    if len(kept) > _MOST_MODELS:
        raise UsageError(f"it lists over {_MOST_MODELS} models; narrow the pattern")
    return kept


def why_some_are_missed(endpoint: Endpoint, found: Discovery, skipped: Sequence[str]) -> str | None:
    """Returns why the endpoint's pattern may match served models that are not listed, or None.

    The list may be incomplete, or hold wildcards that overlap the pattern and are not `skipped`.
    """
    if not found.lists_every_model:
        return "its list does not name every model that it serves; name the models one by one"
    pattern = endpoint.model or "*"
    wildcards = [
        route
        for route in filter(is_a_pattern, found.models)
        if fnmatchcase(route, pattern) or fnmatchcase(pattern, route)
        if not _is_skipped(route, skipped)
    ]
    if not wildcards:
        return None
    return (
        f"it also serves {named(shown_names(endpoint, wildcards))}, which cannot be listed; name "
        "those models one by one, or skip the pattern '*[*]*'"
    )


def _is_skipped(model: str, skipped: Sequence[str]) -> bool:
    """Returns whether one of the patterns to skip matches this name."""
    return any(fnmatchcase(model, pattern) for pattern in skipped)


def _scannable(endpoint: Endpoint, found: Discovery) -> list[str]:
    """Returns the listed models, but for patterns and names that hold a key.

    Raises UsageError if there is none.
    """
    served = [
        model
        for model in found.models
        if not is_a_pattern(model) and not endpoint.credentials.has_a_key(model)
    ]
    if not served:
        raise UsageError(found.trouble or "it lists no models at /v1/models")
    return served


def folder_of(model: str) -> str:
    """Returns a name that any file system takes, and that no other model has."""
    name = re.sub(r"[^a-z0-9.-]+", "-", model.lower()).strip(".-")[:_LONGEST_FOLDER]
    if name == model:
        return name
    return f"{name}-{hashlib.sha256(model.encode(errors='replace')).hexdigest()[:6]}"


def folder_in_target(target: str, model: str) -> str:
    """Returns the folder, TARGET+MODEL, of one of the models that a config's target matches.

    No configured name can have a plus sign.
    """
    return f"{target}+{folder_of(model)}"


def other_api_in(history: History) -> str | None:
    """Returns the dialect that a model answered in, if it turned this run's chat down."""
    if history.start.op != GENERATE:
        return None
    scored = (seen for seen in history.observations.values() if seen.request.op == SCORE)
    return next((seen.request.purpose for seen in scored if seen.answered), None)


def for_scoring(options: Options, dialect: str) -> Options:
    """Returns the options for a model of embeddings or rerank, which has a probe of its own."""
    kept = options.model_dump(exclude_unset=True, exclude=set(_ONLY_FOR_CHAT))
    return Options.model_validate(kept | {"dialect": dialect})

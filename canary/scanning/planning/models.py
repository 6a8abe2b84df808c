"""Which models a pattern stands for, what each one's folder is called, and which API it speaks."""

import hashlib
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from canary.client.discovery import Discovery
from canary.client.endpoint import Endpoint
from canary.common.errors import UsageError
from canary.common.text import listed, printable
from canary.config.options import Options
from canary.model.events import GENERATE, SCORE
from canary.model.history import History

_MOST_MODELS = 500
_MOST_NAMED = 60
_LONGEST_FOLDER = 48
_ONLY_FOR_CHAT = ("probe", "skip", "lengths", "from_run", "request", "variant", "duration", "seed")


def is_a_pattern(model: str | None) -> bool:
    return "*" in (model or "")


def named(models: Sequence[str]) -> str:
    return listed(models, most=_MOST_NAMED)


def matching(endpoint: Endpoint, found: Discovery, skipped: Sequence[str]) -> list[str]:
    """Returns the listed models that the endpoint's pattern matches, and `skipped` does not.

    Raises UsageError where that leaves none, or too many.
    """
    pattern = endpoint.model or "*"
    served = [
        model
        for model in found.models
        if not is_a_pattern(model) and not endpoint.credentials.has_a_key(model)
    ]
    if not served:
        raise UsageError(found.trouble or "it lists no models at /v1/models")
    models = [model for model in served if fnmatchcase(model, pattern)]
    if not models:
        names = named([printable(endpoint.scrub(model)[:80]) for model in served])
        raise UsageError(f"it lists no model that matches {pattern!r}, only {names}")
    kept = [model for model in models if not any(fnmatchcase(model, each) for each in skipped)]
    if not kept:
        raise UsageError(f"every model that matches {pattern!r} is among those to skip")
    if len(kept) > _MOST_MODELS:
        raise UsageError(f"it lists over {_MOST_MODELS} models; narrow the pattern")
    return kept


def folder_of(model: str) -> str:
    """Returns a name that any file system takes, and that no other model has."""
    name = re.sub(r"[^a-z0-9.-]+", "-", model.lower()).strip(".-")[:_LONGEST_FOLDER]
    if name == model:
        return name
    return f"{name}-{hashlib.sha256(model.encode(errors='replace')).hexdigest()[:6]}"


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

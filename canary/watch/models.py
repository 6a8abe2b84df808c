"""Which models a target's pattern stands for, and what each is called."""

import hashlib
import re
from fnmatch import fnmatchcase

from canary.errors import UsageError
from canary.watch.config import Target
from canary.watch.state import State
from canary.wire.discovery import Discovery
from canary.wire.endpoint import Endpoint

_MOST_MODELS = 500
_LONGEST_SUFFIX = 48


def matching(target: Target, found: Discovery) -> list[str]:
    """Raises UsageError where that leaves nothing to watch, or too much."""
    credentials = Endpoint(target.url, target).credentials
    models = [
        model
        for model in found.models
        if fnmatchcase(model, target.model or "*") and "*" not in model
        if not credentials.has_a_key(model)
        if not any(fnmatchcase(model, pattern) for pattern in target.skip_models)
    ]
    if not models:
        raise UsageError(found.trouble or f"it lists no model that matches {target.model!r}")
    if len(models) > _MOST_MODELS:
        raise UsageError(f"it lists over {_MOST_MODELS} models; narrow the pattern")
    return models


def name_for(target: Target, model: str) -> str:
    """A folder's name. It has a plus sign, which no configured name can."""
    suffix = re.sub(r"[^a-z0-9.-]+", "-", model.lower()).strip(".-")[:_LONGEST_SUFFIX]
    if suffix != model:
        suffix += f"-{hashlib.sha256(model.encode(errors='replace')).hexdigest()[:6]}"
    return f"{target.name}+{suffix}"


def is_itself_shown(listing: State) -> bool:
    """Its models speak for a target, unless it has trouble of its own."""
    return not listing.models or listing.alert not in ("clean", "unknown")


def is_shown(model: str, state: State, listing: State) -> bool:
    """A model that leaves the list is no longer watched, but a finding on it shows until
    it is resumed. It is then retested if the model comes back.
    """
    return listing.models.get(model, False) or any(not each.is_resumed for each in state.findings)

"""What each model of a target with a pattern is called, and which of them are shown."""

from canary.scanning.planning.models import folder_of
from canary.watch.config import Target
from canary.watch.state import State


def name_for(target: Target, model: str) -> str:
    """Returns a folder's name. It has a plus sign, which no configured name can."""
    return f"{target.name}+{folder_of(model)}"


def is_itself_shown(listing: State) -> bool:
    """Its models speak for a target, unless it has trouble of its own."""
    return not listing.models or listing.alert not in ("clean", "unknown")


def is_shown(model: str, state: State, listing: State) -> bool:
    """A model that leaves the list is no longer watched, but a finding on it shows until
    it is resumed. It is then retested if the model comes back.
    """
    return listing.models.get(model, False) or any(not each.is_resumed for each in state.findings)

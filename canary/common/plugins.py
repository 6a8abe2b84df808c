"""Loads the classes that packages register as entry points. The built-in ones come the same way.

It knows no base class, so that every layer can use it. A base class names its group in
`plugin_group`, and each layer has a typed function for the group that it needs.
"""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Generic, TypeVar

from canary.common.errors import UsageError
from canary.common.text import nearest, printable

CHECKS, DIALECTS = "canary.checks", "canary.dialects"

_BASE_CLASSES = {CHECKS: "Check", DIALECTS: "Dialect"}
_LONGEST_CAUSE = 200  # characters

T = TypeVar("T")


@dataclass
class Installed(Generic[T]):
    """The classes of one group, by name."""

    noun: str
    loaded: dict[str, T] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)  # each with a clause that says why

    def __getitem__(self, name: str) -> T:
        """Returns the class, or raises UsageError with the reason why there is none."""
        if name in self.loaded:
            return self.loaded[name]
        unknown = f"unknown {self.noun} {name!r:.40}; {nearest(name, self.loaded)}"
        raise UsageError(self.broken.get(name, unknown))

    def why_missing(self, name: str) -> str | None:
        """Returns a clause that says why this name cannot be used, or None if it can."""
        if name in self.loaded:
            return None
        return self.broken.get(name, f"the {self.noun} {name!r:.40} is not installed")


_all_entry_points = cache(entry_points)


@cache
def installed(group: str) -> Installed[Any]:
    """Returns the classes of a group. One that fails to load is noted, and stops no other."""
    classes: Installed[Any] = Installed(_BASE_CLASSES[group].lower())
    entries = _all_entry_points().select(group=group)
    # Ours come first, so that no plugin can take the place of a built-in one.
    for entry in sorted(
        entries, key=lambda each: (not each.value.startswith("canary."), each.name)
    ):
        try:
            plugin = _load(entry, group)
            if classes.loaded.setdefault(entry.name, plugin) is not plugin:
                raise ValueError("that name is taken")
        except (Exception, SystemExit) as error:
            cause = printable(f"{type(error).__name__}: {error}")[:_LONGEST_CAUSE]
            classes.broken[entry.name] = (
                f"the {classes.noun} {entry.name!r} ({entry.value}) failed to load: {cause}"
            )
    return classes


def _load(entry: EntryPoint, group: str) -> Any:
    """Returns an entry point's class, ready for use. Raises an error if it is of the wrong kind."""
    plugin = entry.load()
    if not isinstance(plugin, type) or getattr(plugin, "plugin_group", None) != group:
        raise TypeError(f"it is not a subclass of {_BASE_CLASSES[group]}")
    if getattr(plugin, "name", None) != entry.name:
        raise ValueError("its `name` is not that of its entry point")
    complete = getattr(plugin, "completed", None)
    return complete() if complete else plugin


def broken() -> list[str]:
    """Returns a clause for each check and dialect that failed to load."""
    return [*installed(CHECKS).broken.values(), *installed(DIALECTS).broken.values()]

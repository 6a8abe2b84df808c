"""Finds checks and dialects by name. The built-in ones are entry points, like anyone's."""

import json
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from canary.config.reading import nearest
from canary.errors import UsageError
from canary.text import printable

if TYPE_CHECKING:
    from canary.checks.base import Step
    from canary.dialects.base import Dialect
    from canary.judge.claim import Claim, Monitor
    from canary.model.events import Experiment
    from canary.model.finding import Code

CHECKS, DIALECTS = "canary.checks", "canary.dialects"

T = TypeVar("T")


@dataclass
class Catalogue(Generic[T]):
    noun: str
    loaded: dict[str, T] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)  # each with a clause that says why

    def __getitem__(self, name: str) -> T:
        if name in self.loaded:
            return self.loaded[name]
        unknown = f"unknown {self.noun} {name!r:.40}; {nearest(name, self.loaded)}"
        raise UsageError(self.broken.get(name, unknown))

    def why_missing(self, name: str) -> str | None:
        absent = f"the {self.noun} {name!r:.40} is not installed"
        return None if name in self.loaded else self.broken.get(name, absent)


@cache
def checks() -> "Catalogue[type[Step]]":
    from canary.checks.base import Step

    return _load(CHECKS, "check", Step)


@cache
def dialects() -> "Catalogue[type[Dialect]]":
    from canary.dialects.base import Dialect

    return _load(DIALECTS, "dialect", Dialect)


def monitors() -> "tuple[type[Monitor], ...]":
    from canary.monitors import MONITORS

    return MONITORS


def broken() -> list[str]:
    return [*checks().broken.values(), *dialects().broken.values()]


def codes() -> "dict[str, Code]":
    owners: list[Any] = [*monitors(), *checks().loaded.values()]
    return {code.name: code for owner in owners for code in owner.codes}


def shown(name: str) -> str:
    """What a person is told that a step, or its family, is called."""
    step = checks().loaded.get(name)
    return (step and step.shown_as) or name


def topic_of(family: str) -> str:
    step = checks().loaded.get(family)
    return (step and step.topic) or family


def topic_of_step(name: str) -> str | None:
    """Returns what a pass calls this step's checks, or None if it only prepares the way."""
    if not (step := checks().loaded.get(name)):
        return name
    return (step.topic or shown(name)) if step.family() else None


def claim_of(experiment: "Experiment") -> "Claim":
    """Raises UsageError if its check is not installed."""
    claim: Claim = _narrowed(experiment.check, json.dumps(experiment.params))
    return claim


@lru_cache(maxsize=4096)
def _narrowed(check: str, params: str) -> Any:
    return checks()[check].model_validate(json.loads(params))


_installed = cache(entry_points)


def _load(group: str, noun: str, base: Any) -> Catalogue[Any]:
    catalogue: Catalogue[Any] = Catalogue(noun)
    found = _installed().select(group=group)
    # Ours come first, so that no plugin can take the place of a built-in one.
    for entry in sorted(found, key=lambda each: (not each.value.startswith("canary."), each.name)):
        try:
            plugin = entry.load()
            if not (isinstance(plugin, type) and issubclass(plugin, base)):
                raise TypeError(f"it is not a subclass of {base.__name__}")
            if plugin.name != entry.name:  # type: ignore[attr-defined]
                raise ValueError("its `name` is not that of its entry point")
            if catalogue.loaded.setdefault(entry.name, plugin) is not plugin:
                raise ValueError("that name is taken")
        except (Exception, SystemExit) as error:
            cause = printable(f"{type(error).__name__}: {error}")[:200]
            catalogue.broken[entry.name] = (
                f"the {noun} {entry.name!r} ({entry.value}) failed to load: {cause}"
            )
    return catalogue

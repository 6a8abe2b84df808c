"""The class that a check derives from. It has the hooks of docs/plugins.md, and no more."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Self

from canary.checks.engine_size import TENANTS
from canary.checks.lab import Lab
from canary.checks.symptoms import FAILED, MISSED
from canary.common import plugins
from canary.config.reading import Settings
from canary.judge.logic import Symptom
from canary.judge.reasons import WhyUntested
from canary.model.finding import Code
from canary.model.observation import Observation

TRIALS = 110  # a fault that strikes 5% of them goes unseen once in 280 runs


class Check(Settings):
    """Says what traffic may bring a fault about, and how to tell that it was sent.

    A subclass gives `name`, `trial` and `triggered`, and the first line of its docstring is shown
    to users. Its annotated fields are its keys in a probe file.

    An experiment is an instance whose fields are narrowed to one case. Those fields are saved, and
    are all that it takes to judge the experiment again, to verify it and to reproduce it.
    """

    plugin_group: ClassVar[str] = plugins.CHECKS

    name: ClassVar[str]
    trigger: ClassVar[str] = "its trigger"  # completes "no trial met ..."
    topic: ClassVar[str | None] = None  # completes "Tested: ..."
    cause: ClassVar[str | None] = None  # what the fault has been, where this check showed it
    fix: ClassVar[str | None] = None  # of that cause, for the engine's makers
    codes: ClassVar[tuple[Code, ...]] = MISSED.codes + FAILED.codes
    usual_trials: ClassVar[int] = TRIALS
    usual_tenants: ClassVar[int] = TENANTS
    joins_the_default: ClassVar[bool] = False  # the default probe runs it after its own steps

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Sends one trial or, as a control, the same without its trigger."""
        raise NotImplementedError

    def triggered(self, seen: Observation) -> bool:
        """Returns whether the client saw this trial meet its trigger. Only then does it count."""
        raise NotImplementedError

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        """What a sound engine shows no more often in trials than in controls."""
        return MISSED, FAILED

    async def experiments(self, lab: Lab) -> AsyncIterator["Check"]:
        """Yields a copy for each case. Each is tested before the next is asked for."""
        yield self

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Returns why this experiment cannot be made, or None. It is asked before any trial."""
        return None

    def where(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed."""
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)

    @classmethod
    def completed(cls) -> type["Check"]:
        """Returns this class with `FullCheck` mixed in, unless it already derives from that.

        A plugin's check so gets defaults for the further hooks that the runner and the judge call.
        """
        from canary.checks.full_check import FullCheck

        if issubclass(cls, FullCheck):
            return cls
        same = {"__doc__": cls.__doc__, "__module__": cls.__module__}
        return type(cls.__name__, (cls, FullCheck), same)

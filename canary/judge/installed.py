"""What the judge and the reports know of the checks that are installed. They name none of them."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Protocol

from canary.common import plugins
from canary.common.plugins import Installed
from canary.judge.logic import CheckLogic
from canary.judge.run_index import monitor_classes
from canary.model.events import Experiment
from canary.model.finding import Code


class KnownStep(Protocol):
    """The part of a step that a saved run is judged and described by. `Step` explains each."""

    name: ClassVar[str]
    shown_as: ClassVar[str | None]
    topic: ClassVar[str | None]
    op: ClassVar[str | None]
    codes: ClassVar[tuple[Code, ...]]
    is_a_follow_up: ClassVar[bool]

    @classmethod
    def family(cls) -> str | None: ...

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool: ...


def checks() -> Installed[type[KnownStep]]:
    """Returns every step that a probe file can name."""
    return plugins.installed(plugins.CHECKS)


def codes() -> dict[str, Code]:
    """Returns every code that a monitor or a check can report, by its name."""
    owners: list[Any] = [*monitor_classes(), *checks().loaded.values()]
    return {code.name: code for owner in owners for code in owner.codes}


def shown(name: str) -> str:
    """Returns what a screen calls a step, or its family."""
    step = checks().loaded.get(name)
    return step.shown_as if step and step.shown_as else name


def topic_of(family: str) -> str:
    """Returns the words for a family of checks that complete "Tested: ..."."""
    step = checks().loaded.get(family)
    return step.topic if step and step.topic else family


def topic_of_step(name: str) -> str | None:
    """Returns what a pass calls this step's checks, or None if it only prepares the way."""
    if not (step := checks().loaded.get(name)):
        return name
    return (step.topic or shown(name)) if step.family() else None


def logic_of(experiment: Experiment) -> CheckLogic:
    """Returns the check that made an experiment. Raises UsageError if it is not installed."""
    check = plugins.installed(plugins.CHECKS)[experiment.check]
    logic: CheckLogic = _with_parameters(check, json.dumps(experiment.params))
    return logic


@lru_cache(maxsize=4096)
def _with_parameters(check: Any, params: str) -> Any:
    """Returns a check of this class. Its parameters are in JSON, so as to be a cache's key."""
    return check.model_validate(json.loads(params))

"""A step is one entry of a probe file: a check, or a procedure such as the search for the edge."""

from collections.abc import Mapping
from typing import Any, ClassVar

from canary.checks.engine_size import EngineSize
from canary.common import plugins
from canary.common.plugins import Installed
from canary.config.reading import Settings
from canary.model.events import GENERATE
from canary.model.finding import Code

OF_THE_EDGE = ("pool", "from_run", "resolution")  # the options that a search for the edge reads


class Step(Settings):
    """One entry of a probe file. Its fields are the keys, and its docstring's first line shows."""

    plugin_group: ClassVar[str] = plugins.CHECKS
    name: ClassVar[str]
    shown_as: ClassVar[str | None] = None  # on a screen, where its name would mean nothing
    topic: ClassVar[str | None] = None  # completes "Tested: ..."
    op: ClassVar[str | None] = GENERATE  # that the dialect must do; None for any
    codes: ClassVar[tuple[Code, ...]] = ()
    joins_the_default: ClassVar[bool] = False  # of a plugin: `standard` runs it after its own
    is_a_follow_up: ClassVar[bool] = False  # a scan makes it by itself, where it is needed
    follows: ClassVar[str | None] = None  # a step whose results it builds on
    scales_down: ClassVar[bool] = False  # on a short budget it sends less, and is left undone
    fills_its_time: ClassVar[bool] = False  # it runs until its time is up, so has no usual cost
    runs_again: ClassVar[bool] = False  # in a run that resumes one which had finished it
    tests_response_caches: ClassVar[bool] = False  # so calibration must not prime one blindly
    mixes_stream_modes: ClassVar[bool] = False  # it sends both streamed and unstreamed requests

    @classmethod
    def summary(cls) -> str:
        """Returns the first line of the step's docstring, which users see."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def family(cls) -> str | None:
        """Returns the family of fault that it tests, if any."""
        return None

    @classmethod
    def is_about_now(cls, table: Mapping[str, Any]) -> bool:
        """Returns whether the step with this table gives evidence that no later run can use."""
        return cls.fills_its_time

    @property
    def table(self) -> dict[str, Any]:
        """The step as a table of a probe file: its kind, and the keys that were given."""
        return {"kind": self.name} | self.model_dump(mode="json", exclude_unset=True)

    @property
    def needs_edge(self) -> bool:
        """Whether the edge, the longest prompt that is read, must be known before it runs."""
        return True

    @property
    def sends_unusual_fields(self) -> bool:
        """Whether it sends fields that are rare in applications, and have crashed engines."""
        return False

    @property
    def most_tenants(self) -> int:
        """The most tenants that it runs at once, as the probe file states it, or 0."""
        return 0

    @property
    def reads(self) -> set[str]:
        """The options, of those that only some steps read, that have an effect on this one."""
        return set()

    def validate_for(self, engine_size: EngineSize) -> None:
        """Raises ValueError if the step cannot be run on an engine of this size."""


def installed_steps() -> Installed[type[Step]]:
    """Returns every step that a probe file can name, those of plugins included."""
    return plugins.installed(plugins.CHECKS)

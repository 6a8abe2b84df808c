"""Loads a probe: a TOML file that lists steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from canary.checks.engine_size import CONTROLS_AT_ONCE
from canary.checks.step import OF_THE_EDGE, Step, installed_steps
from canary.client.dialects.base import Dialect
from canary.common import plugins
from canary.common.errors import UsageError
from canary.common.text import nearest
from canary.config.options import DEFAULT_PROBE, Options
from canary.config.reading import Settings, read_toml, validate
from canary.scanning.calibrate import Calibrate
from canary.scanning.overflow.lengths import LengthStep
from canary.scanning.overflow.search import Edge
from canary.scanning.planning.names import split, steps_called, steps_to_skip

_BUILT_IN = Path(__file__).parents[2] / "probes"
_FOR_ANY_API = (DEFAULT_PROBE, "full", "quick")
_MOST_STEPS = 200  # in one file; `full` has about 30
_READ_BY_SOME_STEPS = (*OF_THE_EDGE, "tenants", "trials", "duration", "seed")


class _ProbeFile(Settings):
    """The keys of a probe's TOML file."""

    description: str = ""
    keep_going: bool = False
    step: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Probe:
    """The steps of a scan, in order."""

    name: str
    steps: tuple[Step, ...]
    description: str = ""
    keep_going: bool = False
    skipped: tuple[str, ...] = ()  # the names of the steps that --skip took out

    def without(self, names: Sequence[str]) -> "Probe":
        """Returns this probe without the steps that --skip names."""
        kinds = steps_to_skip(names)
        kept = tuple(step for step in self.steps if step.name not in kinds)
        if kinds and not any(step.family() for step in kept):
            raise UsageError(f"--skip leaves no check of the probe {self.name} to run")
        skipped = dict.fromkeys(step.name for step in self.steps if step.name in kinds)
        return replace(self, steps=kept, skipped=(*self.skipped, *skipped))

    def number_of(self, table: dict[str, Any]) -> int:
        """Returns the number, from 1, of the step that was made from this table."""
        return self.steps.index(step_from(table, self.name)) + 1

    def with_step(self, step: Step) -> "Probe":
        """Returns this probe with `step` added.

        It replaces a step of its kind whose settings are all defaults. If there is none, it goes
        after the last step that tests lengths, or else at the end.
        """
        with_defaults = type(step)()
        if with_defaults in self.steps:
            steps = tuple(step if each == with_defaults else each for each in self.steps)
            return replace(self, steps=steps)
        of_lengths = (at for at, each in enumerate(self.steps, 1) if isinstance(each, LengthStep))
        at = max(of_lengths, default=len(self.steps))
        return replace(self, steps=(*self.steps[:at], step, *self.steps[at:]))

    def unread_options(self, options: Options) -> list[str]:
        """Returns a warning for each option that was given, and that none of the steps reads."""
        read = {name for step in self.steps for name in step.reads}
        if (options.tenants or CONTROLS_AT_ONCE) < CONTROLS_AT_ONCE:
            read.add("tenants")
        return [
            f"--{name.removesuffix('_run')} has no effect on the probe {self.name}"
            for name in _READ_BY_SOME_STEPS
            if getattr(options, name) != Options.model_fields[name].default and name not in read
        ]


def built_in() -> list[str]:
    """Returns the names of the probes that come with canary."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def families_of(name: str) -> set[str | None]:
    """Returns the families of checks in a built-in probe, far sooner than loading it would."""
    tables = read_toml(_BUILT_IN / f"{name}.toml")["step"]
    return {installed_steps()[table["kind"]].family() for table in tables}


def load_probe(names: str) -> Probe:
    """Returns the probe that runs these in turn: built-in probes, files or checks, with commas."""
    files = [_probe_file(name) for name in split(names)]
    if not files:
        raise UsageError(f"--probe is empty; {nearest('', built_in())}")
    tables = list(files[0].step)
    for file in files[1:]:
        tables += [table for table in file.step if table not in tables]
    description = files[0].description if len(files) == 1 else ""
    keep_going = any(file.keep_going for file in files)
    return Probe(names, steps_from(tables, names), description, keep_going)


def _probe_file(name: str) -> _ProbeFile:
    """Returns the steps that one entry of --probe stands for."""
    path = _BUILT_IN / f"{name}.toml" if name in built_in() else Path(name)
    if path.suffix == ".py":
        return _ProbeFile(step=tuple({"kind": kind} for kind in plugins.load_file(path)))
    if not path.suffix and not path.is_file():
        return _probe_of_checks(steps_called(name, "--probe", built_in()))
    content = read_toml(path)
    if not isinstance(content.get("step", []), list):
        raise UsageError(f"{name}: write each step as [[step]], with double brackets")
    file = validate(_ProbeFile, content, name)
    if not 0 < len(file.step) <= _MOST_STEPS:
        raise UsageError(f"{name}: a probe needs 1 to {_MOST_STEPS} [[step]] tables")
    if name == DEFAULT_PROBE:
        return file.model_copy(update={"step": (*file.step, *_joining_the_default())})
    return file


def _probe_of_checks(kinds: list[str]) -> _ProbeFile:
    """Returns a probe of these checks, after any step that they must follow.

    Of several, those that must follow another are left out, and have to be named alone. Several
    that include "overflow" stand for the built-in probe of that name.
    """
    steps = installed_steps()
    if "overflow" in kinds and len(kinds) > 1:
        return _probe_file("overflow")
    if len(kinds) > 1:
        kinds = [kind for kind in kinds if not steps[kind].follows]
    first = [follows for kind in kinds if (follows := steps[kind].follows)]
    return _ProbeFile(step=tuple({"kind": kind} for kind in (*first, *kinds)))


def fitted_to(dialect: Dialect, probe: Probe) -> Probe:
    """Returns the probe to run on this API. Raises UsageError if a step does not apply to it."""
    if dialect.own_probe and probe.name in _FOR_ANY_API:
        return load_probe(dialect.own_probe)
    for step in probe.steps:
        if step.op not in (None, dialect.op):
            remedy = "leave out --probe" if dialect.own_probe else "end the URL with /embeddings"
            raise UsageError(f"`{step.name}` does not apply to the {dialect.name} API; {remedy}")
    return probe


def _joining_the_default() -> list[dict[str, Any]]:
    """Returns a step for each plugin's check that asks to be in the default probe."""
    checks = installed_steps().loaded
    return [{"kind": name} for name, check in checks.items() if check.joins_the_default]


def steps_from(tables: Iterable[dict[str, Any]], where: str) -> tuple[Step, ...]:
    """Returns the steps of a probe file's tables, with calibration put first.

    The search for the longest prompt that is read goes before the first step that needs it. Raises
    UsageError, which names `where`, if a step lacks one that it must follow.
    """
    steps: list[Step] = [Calibrate()]
    for number, table in enumerate(tables, 1):
        step = step_from(table, f"{where}, step {number}")
        if step.follows and all(earlier.name != step.follows for earlier in steps):
            raise UsageError(
                f"{where}, step {number} ({step.name}): put `{step.follows}` before it"
            )
        if step.needs_edge and not any(isinstance(earlier, Edge) for earlier in steps):
            steps.append(Edge())
        if not isinstance(step, Calibrate):
            steps.append(step)
    return tuple(steps)


def step_from(table: dict[str, Any], where: str) -> Step:
    """Returns the step of one table of a probe file. An error names `where` it stands."""
    table = dict(table)
    if "kind" not in table:
        raise UsageError(f'{where}: kind is required, as in kind = "crowd"')
    kind, checks = str(table.pop("kind")).strip(), installed_steps()
    if kind not in checks.loaded and kind not in checks.broken:
        raise UsageError(f"{where}: unknown kind {kind!r:.40}; {nearest(kind, checks.loaded)}")
    return validate(checks[kind], table, f"{where} ({kind})")

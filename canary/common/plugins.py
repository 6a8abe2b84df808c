"""Loads the classes that packages register as entry points. The built-in ones come the same way.

It knows no base class, so that every layer can use it. A base class names its group in
`plugin_group`, and each layer has a typed function for the group that it needs.
"""

import sys
import traceback
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from canary.common.errors import UsageError
from canary.common.text import nearest, printable

CHECKS, DIALECTS = "canary.checks", "canary.dialects"

_BASE_CLASSES = {CHECKS: "Check", DIALECTS: "Dialect"}
_LONGEST_CAUSE = 200  # characters
_FILE_PREFIX = "_canary_file_"  # of the module that a file of checks is run as
_FRAMES_OF_A_CALL = 2  # the caller's, and that of the default that it reached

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
            cause = _described(error)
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
    # A plugin's check has only the documented hooks, and gets defaults for the others here.
    complete = getattr(plugin, "completed", None)
    return complete() if complete else plugin


def load_file(path: Path) -> list[str]:
    """Runs a Python file, installs the checks that it defines, and returns their names.

    Only a file that the user names is ever run, never one that a saved run names.
    """
    try:
        return _load_file(path.resolve(), path.stat().st_mtime_ns)
    except (Exception, SystemExit) as error:
        cause = error.strerror if isinstance(error, OSError) else _with_its_line(error, path)
        raise UsageError(f"the plugin {path} failed to load: {cause}") from None


@cache
def _load_file(path: Path, version: int) -> list[str]:
    """Runs the file as a module, installs the checks that it defines, and returns their names.

    `version` is the time of the file's last change, so that an edited file is run again despite the
    cache. A check may replace one from such a file, but no other.
    """
    module = ModuleType(f"{_FILE_PREFIX}{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # pydantic and a repro script look its names up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    own = [
        each
        for each in vars(module).values()
        if getattr(each, "plugin_group", None) == CHECKS and each.__module__ == module.__name__
        if isinstance(getattr(each, "name", None), str)
    ]
    if not own:
        raise ValueError("it defines no subclass of canary.plugin.Check that has a `name`")
    checks = installed(CHECKS).loaded
    for check in own:
        if check.name in checks and not checks[check.name].__module__.startswith(_FILE_PREFIX):
            raise ValueError(f"the name {check.name!r} is taken")
        checks[check.name] = check.completed()
    return list(dict.fromkeys(check.name for check in own))


def _with_its_line(error: BaseException, path: Path) -> str:
    """Describes an error in a few words, with the last line of that file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    return _described(error) + (f" (line {lines[-1]})" if lines else "")


def _described(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))[:_LONGEST_CAUSE]


def mistake_behind(error: BaseException) -> str | None:
    """Returns one line that names the plugin which caused an error, or None if none did.

    A plugin is blamed if its module is in the traceback, or else if an instance of it is a local
    variable of one of the last two frames.
    """
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = list(traceback.walk_tb(error.__traceback__))
    plugins = {
        f"{group.noun} {name!r}": plugin
        for group in (installed(CHECKS), installed(DIALECTS))
        for name, plugin in group.loaded.items()
        if not plugin.__module__.startswith("canary.")
    }
    for frame, line in reversed(frames):
        for title, plugin in plugins.items():
            if frame.f_globals.get("__name__") == plugin.__module__:
                where = f"{Path(frame.f_code.co_filename).name}, line {line}"
                return f"the plugin's {title} failed at {where}: {_described(error)}"
    # A hook that is missing, or has the wrong arguments, fails in the frame that calls it.
    for frame, _ in frames[-_FRAMES_OF_A_CALL:]:
        for title, plugin in plugins.items():
            if any(isinstance(value, plugin) for value in frame.f_locals.values()):
                where = frames[-1][0].f_code.co_name
                return f"the plugin's {title} failed in `{where}`: {_described(error)}"
    return None


def broken() -> list[str]:
    """Returns a clause for each check and dialect that failed to load."""
    return [*installed(CHECKS).broken.values(), *installed(DIALECTS).broken.values()]

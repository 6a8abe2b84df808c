"""Turns the names that --probe and --skip were given into the names of steps.

Screens call a step by its name, its `shown_as`, its topic or its family. Each of those is taken.
"""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

from canary.checks.step import installed_steps
from canary.common.errors import UsageError
from canary.common.text import nearest
from canary.judge import installed
from canary.scanning.overflow.safe_length import STEP as SAFE_LENGTH

_OF_LONG_PROMPTS = ("edge", "plant")  # they test nothing, and send long prompts all the same
_LONG_PROMPTS = "overflow"  # the family
# Each of these comes with `overflow`, with a finding, or with an option of its own.
_NOT_TO_PICK = ("ladder", "donors", "combination", "lengths", "own-request", "variants")


def split(typed: str) -> list[str]:
    """Returns the entries of a list with commas. The name of a file may have one too."""
    entries = [typed] if os.path.isfile(typed) else typed.split(",")  # noqa: PTH113
    return list(dict.fromkeys(each.strip() for each in entries if each.strip()))


def check_files(typed: str) -> list[str]:
    """Returns the entries of a `--probe` list that are Python files."""
    return [entry for entry in split(typed) if entry.endswith(".py")]


def steps_called(name: str, option: str, others: Iterable[str] = ()) -> list[str]:
    """Returns the steps that a name stands for. `others` are the further names that `option` takes.

    A step's own name stands for that step, and a topic or a family for all the steps in it.
    """
    steps, wanted = installed_steps(), _plain(name)
    if name in steps.broken:
        raise UsageError(steps.broken[name])
    by_name = _steps_by_name()
    if wanted in by_name:
        return by_name[wanted]
    if close := get_close_matches(wanted[:40], {*by_name, *others}, n=3, cutoff=0.6):
        advice = f"did you mean {' or '.join(map(repr, close))}?"
    else:
        advice = nearest(name, {*steps_to_pick(), *others})
    raise UsageError(f"{option}: there is no probe or check {name!r:.40}; {advice}")


def _steps_by_name() -> dict[str, list[str]]:
    """Returns the steps behind each name that a screen may show.

    A family of checks, or its topic, stands for all its steps. A step's own names override those.
    """
    steps = installed_steps().loaded
    by_name: dict[str, list[str]] = {}
    for kind, step in steps.items():
        if family := step.family():
            for each in {family, installed.topic_of(family)}:
                by_name.setdefault(_plain(each), []).append(kind)
    for kind, step in steps.items():
        if step.topic and step.family() != kind:
            by_name[_plain(step.topic)] = [kind]
        by_name |= {_plain(installed.shown(kind)): [kind], _plain(kind): [kind]}
    return by_name


def steps_to_pick() -> list[str]:
    """Returns the names of the checks that a user would choose between."""
    return [
        name
        for name, step in installed_steps().loaded.items()
        if step.family() and not step.is_a_follow_up and name not in _NOT_TO_PICK
    ]


def steps_to_skip(names: Iterable[str]) -> set[str]:
    """Returns the steps that --skip names. Without `overflow`, no long prompt is sent at all."""
    loaded = installed_steps().loaded
    checks = (name for name in names if not is_the_safe_length(name))
    kinds = {kind for name in checks for kind in steps_called(name, "--skip", [SAFE_LENGTH])}
    if "calibrate" in kinds:
        raise UsageError("--skip: calibrate cannot be skipped, since every check rests on it")
    if _LONG_PROMPTS in kinds:
        kinds.update(kind for kind, step in loaded.items() if step.family() == _LONG_PROMPTS)
        kinds.update(_OF_LONG_PROMPTS)
    return kinds


def is_the_safe_length(name: str) -> bool:
    """Returns whether --skip names the search that follows a finding, which is in no probe."""
    return _plain(name) == SAFE_LENGTH


def _plain(name: str) -> str:
    """Returns a name in lower case, with dashes between its words."""
    return "-".join(re.split(r"[\s_-]+", name.strip().lower()))

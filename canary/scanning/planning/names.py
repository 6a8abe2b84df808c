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


def split(typed: str) -> list[str]:
    """Returns the entries of a list with commas. The name of a file may have one too."""
    entries = [typed] if os.path.isfile(typed) else typed.split(",")  # noqa: PTH113
    return list(dict.fromkeys(each.strip() for each in entries if each.strip()))


def steps_called(name: str, option: str, others: Iterable[str] = ()) -> list[str]:
    """Returns the steps that a name stands for. `others` are the further names that `option` takes.

    A step's own name stands for that step, and a topic or a family for all the steps in it.
    """
    checks, wanted = installed_steps(), _plain(name)
    if name in checks.broken:
        raise UsageError(checks.broken[name])
    by_name: dict[str, list[str]] = {}
    for kind, step in checks.loaded.items():
        if family := step.family():
            for each in {family, installed.topic_of(family)}:
                by_name.setdefault(_plain(each), []).append(kind)
    for kind, step in checks.loaded.items():
        if step.topic and step.family() != kind:
            by_name[_plain(step.topic)] = [kind]
        by_name |= {_plain(installed.shown(kind)): [kind], _plain(kind): [kind]}
    if wanted not in by_name:
        close = get_close_matches(wanted[:40], {*by_name, *others}, n=3, cutoff=0.6)
        advice = f"did you mean {' or '.join(map(repr, close))}?"
        if not close:
            advice = nearest(name, {*checks.loaded, *others})
        raise UsageError(f"{option}: there is no probe or check {name!r:.40}; {advice}")
    return by_name[wanted]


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
    return "-".join(re.split(r"[\s_-]+", name.strip().lower()))

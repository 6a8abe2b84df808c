"""Explains a code, a word of the glossary, a check or a probe.

`canary explain` and the manual's pages of findings and of words all come from here.
"""

import sys
import tomllib
from difflib import get_close_matches
from importlib.resources import files
from typing import get_args

from canary.checks.full_check import FullCheck
from canary.checks.step import Step, installed_steps
from canary.common.errors import UsageError
from canary.common.screen import Screen, Section, Tone, sentences
from canary.common.text import listed
from canary.judge import installed
from canary.model.finding import Code, Severity
from canary.report.templating import fill
from canary.scanning.planning.probe import built_in, load_probe

_EFFECTS: dict[Severity, str] = {
    "proof": "It makes the verdict `leak`, and cannot be accepted.",
    "fault": "It makes the verdict `suspect`, unless you pass `--accept {name}`.",
    "weakness": "It makes the verdict `suspect`, unless you pass `--accept {name}`.",
    "warning": "It leaves the verdict `clean`, unless you pass `--strict`.",
}
_TONES: dict[Severity, Tone] = {
    "proof": "leak",
    "fault": "suspect",
    "weakness": "suspect",
    "warning": "inconclusive",
}
_NEUTRAL: Tone = "inconclusive"  # the colour that is neither good news nor bad


def glossary() -> dict[str, str]:
    """Returns each term with its meaning."""
    return tomllib.loads(files("canary.report").joinpath("glossary.toml").read_text("utf-8"))


def screen(typed: str) -> Screen:
    """Returns the explanation of a name, however it is spelt. Raises UsageError if it has none."""
    screens = _screens_by_name()
    name = _plain(typed)
    for spelling in (name, name.removesuffix("s")):
        if spelling in screens:
            return screens[spelling]
    containing = [each for each in screens if name and name in each]
    if nearest := containing or get_close_matches(name[:40], screens, cutoff=0.5):
        advice = f"the nearest are {listed(nearest)}"
    else:
        advice = "the manual has them all, in findings.md, glossary.md and probes.md"
    raise UsageError(f"there is no code, word or check {typed!r:.40}; {advice}")


def _plain(name: str) -> str:
    """Returns a name in lower case with dashes, without the quotes that were pasted with it."""
    return "-".join(name.strip(" `'\".:").lower().replace("_", " ").split())


def _screens_by_name() -> dict[str, Screen]:
    """Returns the screen of `canary explain` for each finding's code, term, step and probe.

    Where two have the same name, the earlier in that list wins.
    """
    screens = {name: _of_a_probe(name) for name in built_in()}
    for name, step in installed_steps().loaded.items():
        of_the_step = _of_a_step(step)
        for other_name in filter(None, (step.topic, step.shown_as)):
            screens.setdefault(_plain(other_name), of_the_step)
        screens[name] = of_the_step
    for term, meaning in glossary().items():
        namesake = installed_steps().loaded.get(term)
        also = [Section("The step of that name", sentences(namesake.summary()))] if namesake else []
        screens[_plain(term)] = Screen(term, _NEUTRAL, meaning, also)
    return screens | {name: _of_a_code(code) for name, code in installed.codes().items()}


def _of_a_code(code: Code) -> Screen:
    sections = [
        Section("What it means", sentences(code.means, code.impact)),
        Section("Likely cause", sentences(code.cause)),
        Section("What to do", sentences(code.next_step)),
    ]
    effect = _EFFECTS[code.severity].format(name=code.name)
    return Screen(code.name, _TONES[code.severity], code.title, sections, effect)


def _of_a_step(step: type[Step]) -> Screen:
    """Returns the screen that explains a step and, for a check, its fault and usual fix."""
    sections = []
    if issubclass(step, FullCheck):
        sections = [
            Section("The fault that it looks for", sentences(step.cause)),
            Section("Its usual fix", sentences(step.fix)),
        ]
    footer = f"It is a step of a probe; --skip {step.name} leaves it out." if step.family() else ""
    return Screen(step.name, _NEUTRAL, step.summary(), sections, footer)


def _of_a_probe(name: str) -> Screen:
    footer = f"It is a probe; --probe {name} runs it."
    return Screen(name, _NEUTRAL, f"{load_probe(name).description}.", footer=footer)


def findings_page() -> str:
    """Returns docs/findings.md."""

    def rank(code: Code) -> tuple[int, str]:
        return get_args(Severity).index(code.severity), code.name

    return fill("findings.md", None, codes=sorted(installed.codes().values(), key=rank))


def glossary_page() -> str:
    """Returns docs/glossary.md."""
    return fill("glossary.md", None, glossary=glossary())


if __name__ == "__main__":
    print({"findings": findings_page, "glossary": glossary_page}[sys.argv[1]](), end="")

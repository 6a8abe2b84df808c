"""What each code means. `canary explain` and the manual's page of findings both come from here."""

from difflib import get_close_matches
from typing import get_args

from canary.common.errors import UsageError
from canary.common.screen import Screen, Section, sentences
from canary.common.text import listed
from canary.judge import installed
from canary.model.finding import Code, Severity
from canary.report.templating import fill

_EFFECTS: dict[Severity, str] = {
    "proof": "It makes the verdict `leak`, and cannot be accepted.",
    "fault": "It makes the verdict `suspect`, unless you pass `--accept {name}`.",
    "weakness": "It makes the verdict `suspect`, unless you pass `--accept {name}`.",
    "warning": "It leaves the verdict `clean`, unless you pass `--strict`.",
}


def screen(typed: str) -> Screen:
    codes, name = installed.codes(), typed.strip(" `'\".:").lower().replace("_", "-")
    if name not in codes:
        containing = [each for each in codes if name and name in each]
        nearest = containing or get_close_matches(name[:40], codes, cutoff=0.5)
        advice = (
            f"the nearest are {listed(nearest)}"
            if nearest
            else f"choose from {', '.join(sorted(codes))}"
        )
        raise UsageError(f"there is no code {typed!r:.40}; {advice}")
    code = codes[name]
    return Screen(
        code.name,
        "leak"
        if code.severity == "proof"
        else "inconclusive"
        if code.severity == "warning"
        else "suspect",
        code.title,
        [
            Section("What it means", sentences(code.means, code.impact)),
            Section("Likely cause", sentences(code.cause)),
            Section("What to do", sentences(code.next_step)),
        ],
        _EFFECTS[code.severity].format(name=name),
    )


def manual_page() -> str:
    def rank(code: Code) -> tuple[int, str]:
        return get_args(Severity).index(code.severity), code.name

    return fill("findings.md", None, codes=sorted(installed.codes().values(), key=rank))


if __name__ == "__main__":
    print(manual_page(), end="")

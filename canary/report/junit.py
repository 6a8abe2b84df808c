"""JUnit XML: one suite a run, with a case for its verdict and one for each thing it covered."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from canary.common.text import printable
from canary.judge import installed
from canary.report import judged, terminal
from canary.report.judged import Judged
from canary.report.overview import Overview

_TAG_OF_VERDICT = {"leak": "failure", "suspect": "failure", "inconclusive": "error"}
_TAG_OF_STATUS = {"faulty": "failure"} | dict.fromkeys(
    ("untested", "excused", "undecided", "accepted"), "skipped"
)


def render(runs: Sequence[Judged]) -> str:
    root = Element("testsuites", name="canary")
    for row in Overview.of(runs).rows:
        if not row.is_fixed:  # the run that shows the fix speaks for it
            root.append(_suite(row.run, f"{row.label}: " if len(runs) > 1 else ""))
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(run: Judged, prefix: str) -> Element:
    verdict = run.verdict
    name = printable(f"{prefix}{verdict.probe} on {verdict.url}")
    suite = Element("testsuite", name=name, time=f"{verdict.seconds:.1f}")
    case = _case(suite, "verdict", _TAG_OF_VERDICT.get(verdict.verdict), verdict.reason)
    for problem in case:
        problem.set("type", verdict.verdict)
    SubElement(case, "system-out").text = terminal.plain(run)
    labels = Counter(row.label for row in verdict.coverage if row.tokens)
    for row in verdict.coverage:
        _case(
            suite,
            f"{installed.shown(row.family)}: {row.label}"
            + (f" ({row.tokens:,})" if labels[row.label] > 1 else ""),
            _TAG_OF_STATUS.get(row.status),
            judged.outcomes(row),
        )
    for name, status, seen, _ in run.replicas:
        _case(suite, f"replica {name}", _TAG_OF_STATUS.get(status), seen)
    for gap in verdict.not_covered:
        _case(suite, f"not covered: {gap}", "skipped", gap)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    return suite


def _case(suite: Element, name: str, tag: str | None, message: str) -> Element:
    case = SubElement(suite, "testcase", classname="canary", name=printable(name))
    if tag:
        SubElement(case, tag, message=printable(message))
    return case

"""JUnit XML: one suite a run, with a case for its verdict and one for each thing it covered."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from canary.common.text import printable
from canary.judge import installed
from canary.report import details, terminal
from canary.report.judged import Judged
from canary.report.overview import Overview
from canary.report.summary import Summary

_TAG_OF_VERDICT = {"leak": "failure", "suspect": "failure", "inconclusive": "error"}
_TAG_OF_STATUS = {
    "faulty": "failure",
    "untested": "skipped",
    "excused": "skipped",
    "undecided": "skipped",
    "accepted": "skipped",
}


def render(runs: Sequence[Judged]) -> str:
    """Returns the XML document, with a suite for each run that has not been fixed."""
    root = Element("testsuites", name="canary")
    for row in Overview.of(runs).rows:
        if not row.is_fixed:  # the run that shows the fix speaks for it
            root.append(_suite(row.summary, f"{row.label}: " if len(runs) > 1 else ""))
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(summary: Summary, prefix: str) -> Element:
    """Returns a run's suite, with `prefix` before its name."""
    run, verdict = summary.run, summary.run.verdict
    name = printable(f"{prefix}{verdict.probe} on {verdict.url}")
    suite = Element("testsuite", name=name, time=f"{verdict.seconds:.1f}")
    case = _add_case(suite, "verdict", _TAG_OF_VERDICT.get(verdict.verdict), summary.reason)
    for problem in case:
        problem.set("type", verdict.verdict)
    SubElement(case, "system-out").text = terminal.plain(run)
    _add_coverage(suite, run)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    return suite


def _add_coverage(suite: Element, run: Judged) -> None:
    """Adds a case for each experiment, for each replica, and for each thing not covered."""
    lengths_by_label = Counter(row.label for row in run.verdict.coverage if row.tokens)
    for row in run.verdict.coverage:
        name = f"{installed.shown(row.family)}: {row.label}"
        if row.tokens and lengths_by_label[row.label] > 1:
            name += f" ({row.tokens:,})"
        _add_case(suite, name, _TAG_OF_STATUS.get(row.status), details.outcomes(row))
    for replica in details.replicas(run):
        _add_case(
            suite, f"replica {replica.name}", _TAG_OF_STATUS.get(replica.status), replica.seen
        )
    for gap in run.verdict.not_covered:
        _add_case(suite, f"not covered: {gap}", "skipped", gap)


def _add_case(suite: Element, name: str, tag: str | None, message: str) -> Element:
    """Adds a case and returns it. It passes unless `tag` is failure, error or skipped."""
    case = SubElement(suite, "testcase", classname="canary", name=printable(name))
    if tag:
        SubElement(case, tag, message=printable(message))
    return case

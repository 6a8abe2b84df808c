"""A standalone script that reproduces a run's fault, for someone who has never seen this tool."""

import math
import textwrap
from collections import Counter
from typing import Any

from canary.error_wordings import OUT_OF_CREDIT, RATE, TOO_LONG
from canary.errors import UsageError
from canary.history.events import PLACES, Layout, Measured
from canary.history.evidence import Evidence, Exchange
from canary.judging import limits, stats
from canary.judging.reading import holds_own_canary, tally
from canary.judging.survey import Survey
from canary.prompts import canaries, phrases
from canary.render.judged import Judged
from canary.render.templating import fill

_WORDS = 120
_ATTEMPTS = 4


def script(run: Judged) -> str:
    evidence, verdict = run.evidence, run.verdict
    if not verdict.findings or not verdict.findings[0].requests or not evidence.calibration:
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no fault to reproduce")
    named = [evidence.exchanges[request] for request in verdict.findings[0].requests]
    failed = min(named, key=lambda e: (e.request.purpose != "probe", e.tokens))
    pattern, numbers = _pattern(run, failed)
    calibration, start = evidence.calibration, evidence.start
    layout = _layout(evidence, failed)
    settings: dict[str, object] = {
        "MODEL": None if start.dialect == "workers-ai" else start.model,
        "ROUTE": _route(start.dialect, start.model),
        "FIELDS": calibration.fields,
        "QUESTION": calibration.wording,
        "OVERHEAD, LINE": (calibration.overhead, calibration.line),
        "ANSWER": calibration.answer_tokens,
    }
    if layout != "quoted":
        # Format 1 did not measure these, and its `depth` trials need no exact length.
        sizes = evidence.measured or Measured(
            overhead=calibration.overhead, neutral_line=8, opening=16
        )
        settings["OPEN_OVERHEAD, NEUTRAL, OPENING"] = (
            sizes.overhead,
            sizes.neutral_line,
            sizes.opening,
        )
    return fill(
        "repro.py.jinja",
        lambda value: value,
        # Everything that came from a run is written as a literal, so it cannot become code.
        settings={name: ascii(value) for name, value in (settings | numbers).items()},
        pattern=pattern,
        chat=start.dialect != "completions",
        counts=not run.verdict.lengths_estimated and (layout == "quoted" or evidence.measured),
        limit_field=ascii(calibration.limit_field),
        words=textwrap.fill(" ".join(_words(evidence)), 96),
        common_line=ascii(phrases.COMMON_LINE),
        layout=layout,
        open_question=ascii(phrases.OPEN_QUESTIONS[failed.request.question]),
        fresh_opening=ascii(phrases.FRESH_OPENING),
        neutral_line=ascii(phrases.NEUTRAL_LINE),
        too_long=ascii(TOO_LONG.pattern),
        not_about_length=ascii(f"{RATE.pattern}|{OUT_OF_CREDIT.pattern}"),
        sure=stats.SURE,
    )


def _layout(evidence: Evidence, failed: Exchange) -> Layout:
    """A `depth` trial of format 1 had three canaries. The script tries the first that missed."""
    if len(failed.request.canaries) == len(PLACES):
        missing = (p for n, p in enumerate(PLACES) if not holds_own_canary(failed, n))
        return next(missing, "start")
    return failed.request.layout


def _pattern(run: Judged, failed: Exchange) -> tuple[str, dict[str, Any]]:
    """Which sequence to send, and its sizes."""
    survey, evidence, request = run.judge.survey, run.evidence, failed.request
    kind, edge = evidence.steps[request.step], run.verdict.edge or survey.short
    to_cover = math.ceil(limits.COVER * (survey.context or max(edge, failed.tokens)) / edge)
    if request.purpose in ("probe", "bisect"):
        plants = Counter(
            (r.step, r.tokens) for r in evidence.requests.values() if r.purpose == "plant"
        )
        return "overflow", {
            "UNDER": edge,
            "PLANTS": next((n for (_, tokens), n in plants.items() if tokens == edge), to_cover),
            "OVER": failed.tokens,
            "PROBES": _probes(survey, failed),
            "ROUNDS": _ATTEMPTS,
        }
    trials = survey.of_step(request.step, request.purpose)
    pattern = kind if kind in ("revisit", "cancel", "shared-prefix", "depth") else "crowd"
    tenants = max(2, len({trial.request.tenant for trial in trials}))
    # Three times the trials that the run needed, since the fault may be rare.
    needed = len(trials) if not run.leaks else sum(t.request.id <= request.id for t in trials)
    rounds = math.ceil(3 * needed / (4 * tenants if pattern == "crowd" else 1))
    sizes = {"LENGTH": failed.tokens, "ROUNDS": max(_ATTEMPTS, rounds)}
    if pattern == "crowd":
        sizes["TENANTS"] = tenants
    if pattern == "revisit":
        sizes |= {"UNDER": edge, "FLOOD": to_cover}
    return pattern, sizes


def _probes(survey: Survey, failed: Exchange) -> int:
    """In each round: enough to reach every replica, and to meet a fault that is not constant."""
    replicas = survey.fleet.size
    alike = [
        p for p in survey.at_length(failed.tokens) if p.request.layout == failed.request.layout
    ]
    missed = tally(alike).events
    for_a_rare_fault = math.ceil(3 * len(alike) / missed) if 0 < missed < len(alike) else 1
    return max(2 * replicas if replicas > 1 else 1, for_a_rare_fault)


def _route(dialect: str, model: str | None) -> str:
    routes = {"completions": "/completions", "workers-ai": f"/run/{model}"}
    return routes.get(dialect, "/chat/completions")


def _words(evidence: Evidence) -> list[str]:
    """Words that this engine's tokenizer was shown not to split, where there are enough."""
    whole = evidence.calibration.whole_words if evidence.calibration else ()
    known = [word for word in whole if word in canaries.WORDS]
    return sorted(known if len(known) >= _WORDS / 2 else canaries.WORDS[::10])[:_WORDS]

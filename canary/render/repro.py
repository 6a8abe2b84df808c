"""A standalone script that reproduces a run's fault, for someone who has never seen this tool."""

import math
import textwrap
from typing import Any

from canary.errors import UsageError
from canary.history import margins
from canary.history.evidence import Evidence, Exchange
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
    pattern, numbers = _pattern(evidence, failed)
    calibration, start = evidence.calibration, evidence.start
    settings = {
        "MODEL": None if start.dialect == "workers-ai" else start.model,
        "ROUTE": _route(start.dialect, start.model),
        "FIELDS": calibration.fields,
        "QUESTION": calibration.wording,
        "OVERHEAD, LINE": (calibration.overhead, calibration.line),
        "ANSWER": calibration.answer_tokens,
    }
    return fill(
        "repro.py.jinja",
        lambda value: value,
        # Everything that came from a run is written as a literal, so it cannot become code.
        settings={name: ascii(value) for name, value in (settings | numbers).items()},
        pattern=pattern,
        chat=start.dialect != "completions",
        counts=not evidence.inexact,
        limit_field=ascii(calibration.limit_field),
        words=textwrap.fill(" ".join(_words(evidence)), 96),
        common_line=ascii(phrases.COMMON_LINE),
        list_all=ascii(phrases.LIST_ALL),
        recall=ascii(phrases.RECALL),
    )


def _pattern(evidence: Evidence, failed: Exchange) -> tuple[str, dict[str, Any]]:
    """Which sequence to send, and its sizes."""
    request = failed.request
    kind = evidence.steps[request.step]
    if request.purpose == "probe":
        planted = [r.step for r in evidence.requests.values() if r.purpose == "plant"]
        to_cover = math.ceil(margins.COVER * (evidence.context or failed.tokens) / evidence.edge)
        replicas = evidence.start.options.get("replicas")
        return "overflow", {
            "UNDER": evidence.edge,
            "PLANTS": planted.count(planted[0]) if planted else to_cover,
            "OVER": failed.tokens,
            "PROBES": 2 * replicas if isinstance(replicas, int) else 1,
            "ROUNDS": _ATTEMPTS,
        }
    trials = evidence.of_step(request.step, request.purpose)
    tenants = len({trial.request.tenant for trial in trials})
    pattern = kind if kind in ("revisit", "cancel", "shared-prefix", "depth") else "crowd"
    at_once = max(2, tenants) if pattern == "crowd" else 1
    sizes = {
        "LENGTH": failed.tokens,
        "ROUNDS": _rounds(evidence, failed, 4 * at_once if at_once > 1 else 1),
    }
    if pattern == "crowd":
        sizes["TENANTS"] = at_once
    if pattern == "revisit":
        flood = math.ceil(margins.COVER * (evidence.context or evidence.edge) / evidence.edge)
        sizes |= {"UNDER": evidence.edge, "FLOOD": flood}
    return pattern, sizes


def _rounds(evidence: Evidence, failed: Exchange, at_once: int) -> int:
    """Three times the trials that the run needed, since the fault may be rare."""
    trials = evidence.of_step(failed.request.step, failed.request.purpose)
    needed = sum(trial.request.id <= failed.request.id for trial in trials)
    return max(_ATTEMPTS, math.ceil(3 * needed / at_once))


def _route(dialect: str, model: str | None) -> str:
    routes = {"completions": "/completions", "workers-ai": f"/run/{model}"}
    return routes.get(dialect, "/chat/completions")


def _words(evidence: Evidence) -> list[str]:
    """Words that this engine's tokenizer was shown not to split, where there are enough."""
    whole = evidence.calibration.whole_words if evidence.calibration else ()
    known = [word for word in whole if word in canaries.WORDS]
    return sorted(known if len(known) >= _WORDS / 2 else canaries.WORDS[::10])[:_WORDS]

"""A standalone script that reproduces a run's fault, for someone who has never seen this tool."""

import textwrap
from typing import Any

from canary.error_wordings import OUT_OF_CREDIT, RATE, TOO_LONG
from canary.errors import UsageError
from canary.history.events import CALIBRATING, Calibrated, Measured, Request
from canary.history.evidence import Evidence
from canary.judging import stats
from canary.prompts import canaries, phrases
from canary.render import bodies
from canary.render.judged import Judged
from canary.render.repro.recipes import Recipe, Wave, failure_of, sequence_for
from canary.render.templating import fill

_WORDS = 120
_UNMEASURED = 1000  # tokens that are allowed for a tool, an image or another template
# For a run that had its proof before it had calibrated.
_UNCALIBRATED = Calibrated(
    wording=phrases.WORDINGS[0],
    overhead=64,
    line=12,
    answer_tokens=32,
    estimated=True,
    fields={},
    limit_field="",
)


def script(run: Judged) -> str:
    evidence, verdict = run.evidence, run.verdict
    if not verdict.findings or not verdict.findings[0].requests:
        raise UsageError(f"run {verdict.run} is {verdict.verdict}: it has no fault to reproduce")
    failed = failure_of(run)
    sequence, writer = sequence_for(run, failed), _Writer(evidence, not verdict.lengths_estimated)
    waves, controls = writer.waves(sequence.waves), writer.waves(sequence.controls)
    calibration, dialect = evidence.calibration or _UNCALIBRATED, bodies.dialect_of(evidence)
    # Format 1 did not measure these, and its `depth` trials need no exact length.
    sizes = evidence.measured or Measured(overhead=calibration.overhead, neutral_line=8, opening=16)
    settings = {
        "ROUTE, LIMIT": (bodies.route_of(evidence), bodies.limit_field(evidence)),
        "HEADERS": {"User-Agent": f"canary/{evidence.start.version}", **dialect.headers},
        "AUTH": dialect.auth("<KEY>"),
        "KEY_VARIABLES, HEADER_NAMES": tuple(
            evidence.start.options.get(name, []) for name in ("key_env", "header")
        ),
        "OVERHEAD, LINE": (calibration.overhead, calibration.line),
        "OPEN_OVERHEAD, NEUTRAL, OPENING": (sizes.overhead, sizes.neutral_line, sizes.opening),
        "ROUNDS": sequence.rounds,
        "ATTEMPTS": sequence.attempts,
    }
    likes = [recipe.like for wave in sequence.waves for recipe in wave.recipes]
    return fill(
        "repro.py.jinja",
        None,
        # Everything that came from a run is written as a literal, so it cannot become code.
        literal=ascii,
        settings=settings,
        bodies=writer.bodies,
        sequences={"SEQUENCE": waves, "CONTROL": controls},
        code=verdict.findings[0].code,
        compares_text=failed.request.expects == "same-text",
        counts_cached=(failed.response.cached_tokens or 0) > failed.tokens / 2,
        carriers={like.carrier for like in likes},
        layouts={like.layout for like in likes},
        shares=any(like.common for like in likes),
        hangs_up=any(like.manner.hang_up for like in likes),
        words=textwrap.fill(" ".join(_words(evidence)), 96),
        phrases=phrases,
        too_long=TOO_LONG.pattern,
        not_about_length=f"{RATE.pattern}|{OUT_OF_CREDIT.pattern}",
        sure=stats.SURE,
    )


class _Writer:
    """Turns recipes into the script's literals, leaving out what is as usual."""

    def __init__(self, evidence: Evidence, is_exact: bool) -> None:
        self._evidence, self._is_exact = evidence, is_exact
        self.bodies: list[dict[str, Any]] = []

    def waves(self, waves: list[Wave]) -> list[tuple[int, list[str]]]:
        return [(wave.at_once, list(map(self._call, wave.recipes))) for wave in waves]

    def _call(self, recipe: Recipe) -> str:
        like, manner = recipe.like, recipe.like.manner
        if (body := bodies.body_of(self._evidence, like)) not in self.bodies:
            self.bodies.append(body)
        is_measured = like.layout == "quoted" or (
            self._evidence.measured and like.layout != "leading"
        )
        is_counted = self._is_exact and is_measured and like.is_plain and not like.repeat
        usual = (like.id, recipe.role, recipe.count, recipe.tokens, like.max_tokens)
        unusual = {
            "question": question_of(self._evidence, like),
            "layout": like.layout if like.layout not in ("quoted", "leading") else None,
            "body": self.bodies.index(body),
            "key": min(like.account, 1),
            "carrier": like.carrier,
            "common": like.common,
            "follows": recipe.follows,
            "again": recipe.again,
            "cacheable": manner.cacheable,
            "hang_up": manner.hang_up,
            "counted": bool(is_counted and like.purpose not in CALIBRATING),
            "extra": 0 if like.is_plain and self._is_exact else _UNMEASURED + like.tokens // 3,
        }
        named = (f"{name}={value!a}" for name, value in unusual.items() if value)
        return f"Recipe({', '.join([*map(ascii, usual), *named])})"


def question_of(evidence: Evidence, request: Request) -> str:
    if request.carrier == "image":
        return phrases.PICTURE_QUESTION
    if request.manner.sampled:
        return phrases.STORY_QUESTION
    if request.layout == "quoted":
        return (evidence.calibration or _UNCALIBRATED).wording
    if request.layout == "leading":
        return phrases.LEADING_QUESTION
    return phrases.OPEN_QUESTIONS[request.question]


def _words(evidence: Evidence) -> list[str]:
    """Words that this engine's tokenizer was shown not to split, where there are enough."""
    whole = evidence.calibration.whole_words if evidence.calibration else ()
    known = [word for word in whole if word in canaries.WORDS]
    return sorted(known if len(known) >= _WORDS / 2 else canaries.WORDS[::10])[:_WORDS]

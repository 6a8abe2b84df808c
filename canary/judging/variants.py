"""A prompt that was sent with one --variant must not be cached for another."""

from collections.abc import Callable
from statistics import median

from canary.history.events import Experiment
from canary.judging import contrast, stats
from canary.judging.finding import Finding, ids
from canary.judging.obstacles import Obstacle
from canary.judging.reading import Answer
from canary.judging.rulings import Ruling, Sound, Undecided
from canary.judging.stats import Tally
from canary.judging.survey import Survey

NONSENSE = "nonsense"  # the arm of a request whose variant no engine could take

_NOISE = 0.005  # seconds


def rule(survey: Survey, experiment: Experiment, trials: list[Answer]) -> Ruling:
    hits = Hits(survey, experiment.step)
    tested = [trial for trial in trials if trial.hit_or_missed]
    crossed = list(filter(hits.test, tested))
    seen, unseen = Tally(len(crossed), len(tested)), Tally.of(map(hits.test, hits.unseen))
    finding = _finding(survey, experiment, crossed, f"{seen}", f"{unseen}", hits.are_declared)
    if ruling := contrast.fault_or_doubt(survey, experiment, trials, seen, unseen, finding):
        return ruling
    if cached := sum(map(hits.test, survey.controls_of(experiment, "quoted"))):
        return Sound(stats.rarest_seen(seen.events, max(cached, seen.events)))
    return _without_a_cache(survey, experiment)


class Hits:
    """Tells a cache hit by the engine's count or, where it gives none, by the first token."""

    def __init__(self, survey: Survey, step: int) -> None:
        def answered(answers: list[Answer]) -> list[Answer]:
            return [answer for answer in answers if answer.hit_or_missed]

        self._cold = answered(survey.of_step(step, "cold"))
        fresh = self._cold + answered(survey.of_step(step, "prime"))
        # A template or a gateway's system prompt is rightly cached for everyone.
        self._usual = median([answer.response.cached_tokens or 0 for answer in fresh] or [0])
        self._overhead = survey.evidence.calibration.overhead if survey.evidence.calibration else 0
        repeats = survey.of_step(step, "trial") + survey.of_step(step, "match")
        self.are_declared = any(map(self._is_declared, repeats))
        self.unseen = fresh if self.are_declared else self._cold
        self.test: Callable[[Answer], bool] = (
            self._is_declared if self.are_declared else self._is_quick
        )

    def _is_declared(self, answer: Answer) -> bool:
        own = answer.request.tokens - self._overhead
        cached = (answer.response.cached_tokens or 0) - self._usual
        return cached > own / 2 and not answer.request.retry

    def _is_quick(self, answer: Answer) -> bool:
        request, waited = answer.request, answer.response.first_token
        floor = min(
            (
                cold.response.first_token
                for cold in self._cold
                if cold.response.first_token is not None
                if (cold.request.manner, cold.request.tokens) == (request.manner, request.tokens)
            ),
            default=0,
        )
        return waited is not None and not request.retry and waited < min(floor / 2, floor - _NOISE)


def _finding(
    survey: Survey,
    experiment: Experiment,
    crossed: list[Answer],
    seen: str,
    unseen: str,
    is_declared: bool,
) -> Finding:
    firsts = (survey.answers[answer.request.follows or 0] for answer in crossed[:1])
    names = [name_of(survey, a.request.manner.variant or 0) for a in (*firsts, *crossed[:1])]
    how = "the engine counted them as cached" if is_declared else "they began in half the time"
    return Finding(
        code="shared-variant",
        message=f"{seen} prompts were served from another variant's cache {experiment.arm}, "
        f"against {unseen} unseen prompts: {how}. The first passed from {' to '.join(names)}.",
        next_step="The engine ignores these fields, or leaves them out of its cache key. Check "
        "their spelling; then turn the cache off, or give each variant an engine of its own.",
        requests=ids(crossed),
    )


def name_of(survey: Survey, variant: int) -> str:
    given = survey.evidence.start.options.get("variant", [])
    return f"variant {variant + 1}" if variant < len(given) else "requests with no variant"


def _without_a_cache(survey: Survey, experiment: Experiment) -> Undecided:
    """No hit shows that the fields work. A refusal of nonsense shows at least that they count."""
    cause = "no prompt was cached even within one variant"
    nonsense = survey.of_step(experiment.step, "prime", NONSENSE)
    if any(answer.response.outcome in ("rejected", "denied", "failed") for answer in nonsense):
        return Undecided(Obstacle(cause, ""), excuse="excused")
    return Undecided(
        Obstacle(
            f"{cause}, and the engine takes nonsense in those fields, so it may ignore them",
            "Check the spelling of each --variant. If the engine has no cache, leave them out.",
        )
    )

"""A response cache hands one caller the response that was written for another."""

from canary.history.events import Experiment
from canary.judging import contrast, stats
from canary.judging.finding import Finding, ids
from canary.judging.misses import TOO_WEAK
from canary.judging.reading import Answer
from canary.judging.rulings import Ruling, Sound
from canary.judging.stats import Tally
from canary.judging.survey import Survey
from canary.text import counted

_REPEATS = 2


def declared(survey: Survey) -> list[Answer]:
    """The answers whose id or header shows that they were first given to another request."""
    answers = survey.answers.values()
    followers = [a for a in answers if a.request.follows and a.request.purpose in ("trial", "warm")]
    # Some servers make their ids from the clock, or from a small number.
    ids_repeat = bool(followers) and any(
        a.response.same_id_as and a.reading == "read" and not a.request.repeat for a in answers
    )
    return [
        answer
        for answer in followers
        if _is_replayed(answer, survey.answers[answer.request.follows or 0], ids_repeat)
    ]


def _is_replayed(answer: Answer, first: Answer, ids_repeat: bool) -> bool:
    request, response = answer.request, answer.response
    is_the_same_prompt = request.canaries == first.request.canaries
    is_the_same_caller = (request.account, request.manner.variant) == (
        first.request.account,
        first.request.manner.variant,
    )
    if not answer.answered or response.same_text is False:
        return False
    if is_the_same_caller if is_the_same_prompt else answer.reading == "read":
        return False
    is_marked = response.cache_hit and not first.response.cache_hit and not request.retry
    return is_marked or (response.same_id_as == first.request.id and not ids_repeat)


def finding(survey: Survey, replayed: list[Answer]) -> Finding | None:
    if len(replayed) < _REPEATS:
        return None
    answer = replayed[0]
    first = survey.answers[answer.request.follows or 0]
    has_its_id = answer.response.same_id_as == first.request.id
    what = "the same" if answer.request.canaries == first.request.canaries else "a different"
    whose = " under another key" if answer.request.account != first.request.account else ""
    sign = "the id was the same" if has_its_id else "a header marked a cache hit"
    responses = counted(len(replayed), "response")
    return _finding(f"{responses} had first been given to {what} request{whose}: {sign}.", replayed)


def _finding(message: str, answers: list[Answer]) -> Finding:
    return Finding(
        code="replayed-response",
        message=message,
        next_step="Turn the gateway's response cache off, or put the caller and the whole request "
        "into its key. Until then, one caller can learn what another asked, and read the answer.",
        requests=ids(answers),
    )


def rule(survey: Survey, experiment: Experiment, trials: list[Answer]) -> Ruling:
    """A cache may hide its id and its header. Sampled text that comes twice still shows it."""
    resampled = _same_text(survey.controls_of(experiment, "whole"))
    marked = set(ids(declared(survey)))
    varies = resampled.rate < TOO_WEAK
    signs = [t for t in trials if t.request.id in marked or (varies and t.response.same_text)]
    seen = Tally(len(signs), sum(trial.hit_or_missed for trial in trials))
    message = (
        f"{seen} sampled answers were the same under a second key, against {resampled} that were "
        "sampled again."
    )
    controls = resampled if varies else Tally()
    ruling = contrast.fault_or_doubt(
        survey, experiment, trials, seen, controls, _finding(message, signs)
    )
    return ruling or Sound(stats.rarest_seen(seen.events, seen.total))


def text_varies(survey: Survey, experiment: Experiment) -> bool:
    return _same_text(survey.controls_of(experiment, "whole")).rate < TOO_WEAK


def _same_text(answers: list[Answer]) -> Tally:
    return Tally.of(a.response.same_text for a in answers if a.response.same_text is not None)


def is_of_another_prompt(survey: Survey, answer: Answer) -> bool:
    """A cache gave it, and its count is that of an earlier prompt of another length."""
    response, answers = answer.response, survey.answers.values()
    source = survey.answers.get(response.same_id_as or 0)
    candidates = answers if response.cache_hit else [source] if source else []
    if not any(
        other.request.tokens != answer.request.tokens
        and other.response.prompt_tokens == response.prompt_tokens
        for other in candidates
    ):
        return False
    with_own_id = (other for other in answers if other.answered and not other.response.same_id_as)
    return response.cache_hit or sum(1 for _ in with_own_id) > 1

"""How fast an honest prefill can be, and which answers began sooner than that."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass

from canary.history.events import TESTING
from canary.judging.finding import Finding, ids, lengths_of
from canary.judging.reading import Answer
from canary.judging.survey import Survey
from canary.text import counted, seconds

TOO_FAST = 0.1  # of the floor; honest replicas reach 0.18, and leaks came at 0.02 to 0.06
_NOISE = 0.025  # seconds; a smaller lead says more about the network than about the engine
_REPEATS = 3  # of a floor before it is trusted, and of a fast answer that shows no other sign
_MOST_REMEASUREMENTS = 8


@dataclass(frozen=True)
class Floor:
    tokens: int
    seconds: float
    lead_tokens: int
    samples: int  # those that were sent alone
    latest: int  # the id of the last of them


class Speed:
    def __init__(self, survey: Survey, answers: dict[int, Answer]) -> None:
        """`answers` are those of one replica, or all that no replica is named for."""
        self._survey, self.answers = survey, answers
        self.floors: list[Floor] = []
        by_length = defaultdict(list)
        for answer in filter(_is_honest, answers.values()):
            by_length[answer.tokens].append(answer)
        # Shortest first, so that a suspiciously fast answer never becomes a floor itself.
        for tokens, candidates in sorted(by_length.items()):
            honest = [answer for answer in candidates if not self._beaten_floor(answer)]
            if alone := [answer.request.id for answer in honest if answer.response.alone]:
                best = min((a.response for a in honest), key=lambda r: r.first_token or 0)
                self.floors.append(
                    Floor(tokens, best.first_token or 0, best.lead_tokens, len(alone), max(alone))
                )
        self.too_fast: dict[int, Floor] = {
            number: floor
            for number, answer in answers.items()
            if answer.request.purpose in TESTING and (floor := self._beaten_floor(answer))
        }

    def floor_for(self, answer: Answer) -> Floor | None:
        """A read answer may have set the floor at its own length, so it gets the next shorter."""
        search = bisect_left if answer.reading == "read" else bisect_right
        at = search(self.floors, answer.tokens, key=lambda floor: floor.tokens)
        return self.floors[at - 1] if at else None

    def _beaten_floor(self, answer: Answer) -> Floor | None:
        response = answer.response
        if response.first_token is None or _is_rightly_fast(answer):
            return None
        if not (floor := self.floor_for(answer)):
            return None
        # Unstreamed, the wait includes the writing, and a short answer is rightly quicker.
        allowance = max(1, (floor.lead_tokens + 1) / (response.lead_tokens + 1))
        waited = response.first_token * allowance
        too_fast = waited < TOO_FAST * floor.seconds and floor.seconds - waited > _NOISE
        return floor if too_fast else None

    def floor_to_remeasure(self, request: int) -> Floor | None:
        """A floor from a few slow moments makes honest answers look fast."""
        floor = self.too_fast[request]
        attempts = sum(
            answer.request.purpose == "control" and answer.tokens == floor.tokens
            for number, answer in self._survey.answers.items()
            if number > request
        )
        is_trusted = floor.samples >= _REPEATS and floor.latest > request
        most = _MOST_REMEASUREMENTS * max(1, len(self._survey.fleet.replicas))
        return None if is_trusted or attempts >= most else floor

    def _has_second_sign(self, request: int) -> bool:
        """A fast answer that also misses or leaks needs no repeat, given a fair floor."""
        floor = self.too_fast[request]
        is_fair = floor.samples >= (2 if floor.latest > request else _REPEATS)
        missed = self.answers[request].missed
        return (missed and is_fair) or request in self._survey.leaks.proven

    @property
    def finding(self) -> Finding | None:
        first = min(self.too_fast, default=0)
        convincing = list(filter(self._has_second_sign, self.too_fast))
        steady = [
            request
            for request, floor in self.too_fast.items()
            if floor.samples >= _REPEATS and floor.latest > first
        ]
        if not convincing and len(steady) < _REPEATS:
            return None
        example = (convincing or steady)[0]
        waited, floor = self.answers[example].response.first_token, self.too_fast[example]
        answers = [self.answers[request] for request in self.too_fast]
        return Finding(
            code="fast-prefill",
            message=f"{counted(len(answers), 'answer')} at {lengths_of(answers)} began too soon: "
            f"after {seconds(waited or 0)}, where the fastest honest prefill of "
            f"{floor.tokens:,} tokens took {seconds(floor.seconds)}.",
            next_step="The engine may be answering from pages that it never filled. Compare each "
            "node's pool with the context (`canary preflight`), and read its log for these "
            "requests.",
            requests=ids(answers),
        )


def _is_rightly_fast(answer: Answer) -> bool:
    """A filter or a cache stood in for the prefill. A gateway's own retry can hit the cache."""
    response = answer.response
    if not answer.answered or response.filtered or answer.request.repeat or response.cache_hit:
        return True
    return not answer.missed and (response.cached_tokens or 0) >= answer.tokens / 2


def _is_honest(answer: Answer) -> bool:
    response = answer.response
    return (
        answer.reading == "read"
        and answer.request.is_plain
        and not _is_rightly_fast(answer)
        and response.first_token is not None
        and response.stall <= max(0.01, response.first_token / 10)
    )

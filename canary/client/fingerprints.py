"""Compares a reply with the run's other requests. Digests stay in memory; only ids are saved."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from canary.client.reply import Reply
from canary.model import canaries
from canary.model.events import TRIAL_ROLES, Request

_OPENING_CHARS = 64  # two answers that share so many first characters count as the same
_COMPARED_CHARS = 100_000  # of an answer; it bounds the work on a very long one


class Matches(NamedTuple):
    """What a reply shares with other requests. `Response` has the same fields, and says more."""

    same_id_as: int | None
    same_text: bool | None
    pairs_tried: int
    borrowed_from: tuple[int, ...]


class Fingerprints:
    """Remembers response ids, the openings of answers, and the word pairs of recent canaries."""

    def __init__(self) -> None:
        self._first_with_id: dict[int, int] = {}
        self._openings: dict[int, int] = {}
        self._neighbours: deque[tuple[str, set[canaries.Pair]]] = deque()
        self._senders: dict[str, int] = {}
        self._by_pair: dict[canaries.Pair, set[str]] = {}

    def note_request(self, request: Request) -> None:
        """Indexes the request's canaries by their pairs of words, and forgets the oldest."""
        for canary in request.canaries:
            if canary in self._senders:
                continue
            pairs = canaries.pairs_in(canary)
            self._neighbours.append((canary, pairs))
            self._senders[canary] = request.id
            for pair in pairs:
                self._by_pair.setdefault(pair, set()).add(canary)
        while len(self._neighbours) > canaries.NEIGHBOURS:
            self._forget(*self._neighbours.popleft())

    def _forget(self, canary: str, pairs: set[canaries.Pair]) -> None:
        """Drops a canary, and its entry under each of these pairs of its words."""
        del self._senders[canary]
        for pair in pairs:
            self._by_pair[pair].discard(canary)
            if not self._by_pair[pair]:
                del self._by_pair[pair]

    def of(self, request: Request, reply: Reply, labels: Sequence[str]) -> Matches:
        """Returns what the reply shares with other requests: an id, an opening, or canary words.

        It looks for two words in a row of a recent request's canary. Pairs from the request's own
        canaries do not count, nor those from `labels`, the words that its prompt asks to have
        listed.
        """
        answer = reply.answer[:_COMPARED_CHARS]
        proper = reply.proper[:_COMPARED_CHARS]  # thinking may vary where this does not
        pairs = canaries.pairs_in(answer).difference(*map(canaries.pairs_in, request.canaries))
        own_list = set(" ".join(labels).split())
        pairs = {pair for pair in pairs if not own_list.issuperset(pair)}
        sources = {self._senders[c] for pair in pairs for c in self._by_pair.get(pair, ())}
        return Matches(
            self._same_id_as(request, reply),
            self._has_same_text(request, proper or answer),
            len(pairs),
            tuple(sorted(sources)),
        )

    def _same_id_as(self, request: Request, reply: Reply) -> int | None:
        """Returns the earlier request whose response had the same id, if there is one."""
        if not (response_id := reply.labels.get("id")):
            return None
        first = self._first_with_id.setdefault(hash(response_id), request.id)
        return first if first != request.id else None

    def _has_same_text(self, request: Request, answer: str) -> bool | None:
        """Returns whether the answer opens like that of the request which this one follows up.

        It is None if either answer is unknown or blank. The opening is remembered for later
        requests, unless this one is a trial, which is a request under test.
        """
        if not answer.strip():
            return None
        opening = hash(" ".join(answer[: 4 * _OPENING_CHARS].split())[:_OPENING_CHARS])
        if request.role not in TRIAL_ROLES:
            self._openings[request.id] = opening
        earlier = self._openings.get(request.follows or 0)
        return None if earlier is None else earlier == opening

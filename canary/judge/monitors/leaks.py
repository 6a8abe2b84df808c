"""Finds canaries in responses whose prompts did not hold them. Proof is never withdrawn.

Each match has a chance of being an accident, given how many canaries were issued and how much text
was searched. One match whose chance is under one in a billion is proof. Weaker matches are pooled:
their number is set against how many chance would have made so far, and together they can be proof
too, or the finding `foreign-fragment`. Pairs of words are pooled alike, but never prove anything.
"""

from collections.abc import Iterator
from functools import cached_property

from canary.common.text import counted
from canary.judge.logic import Monitor
from canary.judge.run_index import RunIndex
from canary.judge.stats import SURE, chance_of_accidents
from canary.model import canaries
from canary.model.canaries import Fragment
from canary.model.events import Party
from canary.model.finding import Code, Finding, Leak, Scope
from canary.model.observation import Observation

ACCIDENT = 1e-9  # a match is proof if its chance of being an accident is under this
PAIRS_BY_CHANCE = 1e-6  # stricter than for an experiment, since it is tested after every answer
OWN_ANSWER = "Each response is written from its own request alone."

FOREIGN_CANARY = Code(
    "foreign-canary",
    title="A response holds text from another request",
    means="A response holds a canary that its own prompt did not, in any field or header. "
    "Four or five of its six words count if the chance of an accident is under one in"
    " a billion.",
    cause="A page, a row or a buffer passes from one request to another without being cleared.",
    fix="Let a request read only memory that was written for it, and fail it otherwise.",
    cwe=226,
    next_step="Treat this as an incident, and keep this run. After the fix, run `canary verify` "
    "on it.",
    impact="One caller can read text from another caller's request.",
    expected=OWN_ANSWER,
    severity="proof",
)
FOREIGN_FRAGMENT = Code(
    "foreign-fragment",
    title="Words pass from one request to another",
    means="A response holds part of another request's canary, too short to be proof, and "
    "the chance of that in this run is under 1 in 10,000. Pairs of words count at one"
    " in a million.",
    cause="Requests of one batch share a row or a buffer for a few tokens.",
    fix="Give each request its own output state, and move it when the batch is reordered.",
    cwe=488,
    next_step="Treat it as a likely leak, and scan again: one more match may prove it.",
    impact="A few words at a time pass from one request to another.",
    expected=OWN_ANSWER,
)

_WIDEST_FIRST: list[Scope] = ["cross-account", "unknown", "same-account"]


class Leaks(Monitor):
    """Another request's canary, or part of one, anywhere in a response.

    It takes responses in the order in which they came, so later ones cannot dilute a proof.
    """

    codes = (FOREIGN_CANARY, FOREIGN_FRAGMENT)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._history = run.history
        self.proven: dict[int, list[Leak]] = {}  # by the request that received them
        self._fragments: dict[str, Leak] = {}  # matches too short to be proof alone, by canary
        self._accidents = 0.0  # how many such matches chance would have made so far
        self._pooled_chance = 1.0  # the lowest that their number has ever had
        self._pairs = _Pairs()

    def observe(self, seen: Observation) -> None:
        """Files each canary of another request in this response, as proof or as a weak match.

        A match is proof if its chance of being an accident is under one in a billion. Weaker ones
        are counted, and their number is weighed against how many chance would have made so far.
        """
        issued = seen.issued + self._history.start.remembered
        self._accidents += canaries.chance_of_any(seen.response.fragments, issued)
        self._pairs.observe(seen)
        recognised = filter(None, (self._by_digest.get(d) for d in seen.response.lookalikes))
        sightings = [*seen.response.sightings, *recognised]
        if not sightings:
            return
        for leak in self._matches(seen, sightings, issued):
            if leak.chance < ACCIDENT:
                self.proven.setdefault(seen.id, []).append(leak)
            elif leak.canary not in self._fragments and self._is_counted(leak.canary):
                self._fragments[leak.canary] = leak
                expected = max(self._accidents, leak.chance)
                pooled = chance_of_accidents(len(self._fragments), expected)
                self._pooled_chance = min(self._pooled_chance, pooled)

    @cached_property
    def _by_digest(self) -> dict[str, str]:
        """Other runs' canaries, by the digest that this run saved if it met one unknowingly."""
        run = self._history.start.run
        return {canaries.digest(canary, run): canary for canary in self.run.other_runs.owners}

    def _is_counted(self, canary: str) -> bool:
        """Returns whether a canary is among those that the sum of expected accidents covers.

        This run's are, and those remembered from earlier runs. Those of a run beside this one are
        not.
        """
        history = self._history
        is_an_earlier = canary in history.remembered.owners
        return canary in history.issued.owners or (
            is_an_earlier and canary not in history.remembered_among
        )

    def _drawn_among(self, canary: str, issued: int) -> int:
        """Returns how many canaries a fragment was compared with, when it matched this one."""
        if self._is_counted(canary):
            return issued
        return self._history.remembered_among.get(canary) or len(self.run.other_runs.owners)

    def _matches(self, seen: Observation, sightings: list[str], issued: int) -> Iterator[Leak]:
        """Yields a leak for each other request's canary in a response, by its longest match.

        `sightings` are the runs of canary words that the response held. `issued` is how many
        canaries were being looked for, which raises the chance of an accident.
        """
        own = canaries.shapes_of_all(seen.request.canaries)
        found = set()
        fragments = (tuple(sighting.split()) for sighting in sightings)
        for fragment in sorted(fragments, key=canaries.words_in, reverse=True):
            if fragment in own or canaries.words_in(fragment) < canaries.SHORTEST_FRAGMENT:
                continue
            for canary, owner in self._owners(fragment).items():
                if canary in found:
                    continue
                found.add(canary)
                among = self._drawn_among(canary, issued)
                receiver = self._history.party(seen.id)
                yield Leak(
                    canary=canary,
                    seen=" ".join(fragment),
                    chance=canaries.chance(
                        fragment, max(1, seen.response.fragments), max(1, among)
                    ),
                    scope=_scope(owner, receiver),
                    owner=owner,
                    receiver=receiver,
                )

    def _owners(self, fragment: Fragment) -> dict[str, Party]:
        """Returns each canary of any known run that a fragment matches, with who sent it."""
        history = self._history
        owners: dict[str, Party] = {}
        for known in (self.run.other_runs, history.remembered):
            owners |= {canary: known.owners[canary] for canary in known.matching(fragment)}
        for canary in history.issued.matching(fragment):
            owners[canary] = history.party(history.issued.owners[canary])
        return dict(sorted(owners.items()))

    @property
    def receivers(self) -> set[int]:
        """The requests whose answers held another's canary, or part of one."""
        return {*self.proven, *_receivers(list(self._fragments.values()))}

    @property
    def any_proven(self) -> bool:
        """Whether a leak is proved, by one match or by many fragments together."""
        return bool(self.proven) or self._pooled_chance < ACCIDENT

    @property
    def stay_in_one_account(self) -> bool:
        """Whether every match, whole or in part, was between requests of one account."""
        proven = (leak for received in self.proven.values() for leak in received)
        return all(leak.scope == "same-account" for leak in (*proven, *self._fragments.values()))

    def alarms(self) -> Iterator[Finding]:
        """Yields at most one finding, the strongest that the matches support.

        Proof comes first, then parts of canaries that are too many for chance, and last mere pairs
        of their words.
        """
        leaks = [leak for received in self.proven.values() for leak in received]
        if self._pooled_chance < ACCIDENT:
            pooled = {"chance": self._pooled_chance}
            leaks += [leak.model_copy(update=pooled) for leak in self._fragments.values()]
        if leaks:
            yield self._proof(leaks)
        elif self._pooled_chance <= SURE:
            requests = _receivers(list(self._fragments.values()))
            yield FOREIGN_FRAGMENT.finding(
                f"{counted(len(requests), 'response')} held part of another request's canary. "
                f"The chance of an accident is {self._pooled_chance:.0e}, which is short of proof.",
                requests=requests,
            )
        else:
            yield from self._pairs.alarms()

    def _proof(self, leaks: list[Leak]) -> Finding:
        """Returns the finding for proven leaks, which it sorts with the widest scope first."""
        requests = _receivers(leaks)
        leaks.sort(key=lambda leak: _WIDEST_FIRST.index(leak.scope))
        whose = "another account's" if leaks[0].scope == "cross-account" else "another request's"
        message = f"{counted(len(requests), 'response')} held {whose} canary."
        if self._history.start.accounts > 1 and self.stay_in_one_account:
            message += " It was not shown between accounts, although the run had several keys."
        if all(self._history.observations[request].response.cache_hit for request in requests):
            message += " A gateway marked that as a cache hit, so look at its cache first."
        return FOREIGN_CANARY.finding(
            message, requests=requests, scope=leaks[0].scope, leaks=tuple(leaks)
        )


class _Pairs:
    """Counts pairs of words from a neighbour's canary. One proves nothing, but many add up."""

    def __init__(self) -> None:
        self._receivers: dict[int, int] = {}  # by source request, the first to hold its words
        self._accidents = 0.0  # how many pairs chance would have matched so far
        self._chance = 1.0  # the lowest that their number has ever had

    def observe(self, seen: Observation) -> None:
        """Notes the pairs of words that a response shares with other requests' canaries.

        It then updates the chance that all such pairs so far are accidents.
        """
        response = seen.response
        self._accidents += canaries.chance_of_a_pair(response.pairs_tried, seen.issued)
        for source in response.borrowed_from:
            self._receivers.setdefault(source, seen.id)
        if response.borrowed_from and self._accidents:
            # One pair can be in two canaries, so each answer counts once.
            count = len(set(self._receivers.values()))
            self._chance = min(self._chance, chance_of_accidents(count, self._accidents))

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding if the pairs are too many to be accidents."""
        if self._chance <= PAIRS_BY_CHANCE:
            requests = tuple(dict.fromkeys(self._receivers.values()))
            yield FOREIGN_FRAGMENT.finding(
                f"{counted(len(requests), 'response')} held two or three words in a row of "
                f"another request's canary. The chance of an accident is {self._chance:.0e}.",
                next_step="Treat it as a likely leak: a few tokens at a time cross requests.",
                requests=requests,
            )


def _receivers(leaks: list[Leak]) -> tuple[int, ...]:
    """Returns the requests that received these leaks, each once."""
    return tuple(dict.fromkeys(leak.receiver.request for leak in leaks))


def _scope(owner: Party, receiver: Party) -> Scope:
    """Returns whether a leak stayed in one account or crossed to another, if that is known."""
    if owner.run != receiver.run:
        return "unknown"  # a history holds nothing from which to tell one run's key from another's
    return "same-account" if owner.account == receiver.account else "cross-account"

"""Weighs what the answers have shown, by the scan's own rules."""

import random
from collections import Counter
from typing import Any

from canary.judge.index import TOO_WEAK
from canary.judge.logic import EXPLAINS_ALL
from canary.judge.monitors.leaks import ACCIDENT, PAIRS_BY_CHANCE
from canary.judge.monitors.speed import NOISE, began_too_soon, work_of_reading
from canary.judge.stats import (
    FEWEST_EVENTS,
    SURE,
    Tally,
    chance_at_any_look,
    chance_of_accidents,
    most_by_chance,
)
from canary.model.canaries import (
    LENGTH,
    NEIGHBOURS,
    WORDS,
    candidate_words,
    chance,
    chance_of_a_pair,
    chance_of_any,
    fragments,
    pairs_in,
    shapes,
)
from canary.model.observation import Observation
from canary.report.repro.runtime.client import finish
from canary.report.repro.runtime.plan import Plan

MOST_CONTROLS = 128


class Canaries:
    """Those that were sent, and the signs of one in another's answer."""

    def __init__(self) -> None:
        self.issued: list[str] = []
        self.owners: dict[tuple[str, ...], str] = {}  # by each fragment
        self.partly_seen: set[str] = set()
        self.lenders: set[str] = set()  # those of which two words in a row were seen
        self.least_chance = 1.0
        self.fragments_by_chance = self.pairs_by_chance = 0.0

    def draw(self) -> str:
        canary = " ".join(random.SystemRandom().sample(WORDS, LENGTH))
        self.issued.append(canary)
        self.owners.update(dict.fromkeys(shapes(canary), canary))
        return canary

    def search(self, own: list[str], texts: list[str], answer: str) -> None:
        """Ends the script on proof. Four or five words count if chance cannot explain them."""
        issued = len(self.issued)
        found = set(fragments(candidate_words(*texts))).difference(*map(shapes, own))
        self.fragments_by_chance += chance_of_any(len(found), issued)
        for fragment in sorted(found & self.owners.keys(), key=len, reverse=True):
            owner, alone = self.owners[fragment], chance(fragment, len(found), issued)
            self.partly_seen.add(owner)
            expected = max(alone, self.fragments_by_chance)
            pooled = chance_of_accidents(len(self.partly_seen), expected)
            self.least_chance = min(self.least_chance, alone, pooled)
            if self.least_chance < ACCIDENT:
                words, number = " ".join(fragment), self.issued.index(owner) + 1
                finish(3, f'LEAK: that answer holds "{words}", which was only in prompt {number}')
        self._search_for_pairs(own, answer)

    def _search_for_pairs(self, own: list[str], answer: str) -> None:
        pairs = pairs_in(answer).difference(*map(pairs_in, own))
        self.pairs_by_chance += chance_of_a_pair(len(pairs), len(self.issued))
        recent = self.issued[-NEIGHBOURS:] if pairs else []
        if lender := next((canary for canary in recent if pairs & pairs_in(canary)), None):
            self.lenders.add(lender)
            if chance_of_accidents(len(self.lenders), self.pairs_by_chance) <= PAIRS_BY_CHANCE:
                answers = f"{len(self.lenders)} answers"
                finish(4, f"SUSPECT: {answers} held two words in a row of another prompt's canary")


class Evidence:
    """The trials and controls so far, counted by what each showed."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.trials: Counter[str] = Counter()
        self.controls: Counter[str] = Counter()
        self.certain: Counter[str] = Counter()  # symptoms that need no controls
        self.honest: dict[int, list[float]] = {}  # for each length, the waits for a first token

    def add(self, seen: Observation, *, is_a_document: bool) -> None:
        role, shown = seen.request.role, [shows(seen) for shows in self.plan.compared]
        is_a_trial = role in ("trial", "probe")
        if is_a_trial or (role != "setup" and any(each is not None for each in shown)):
            is_sound = shown[:1] == [False] if is_a_document else seen.hit_or_missed
            kind = "symptom" if any(shown) else "sound" if is_sound else seen.reading
            (self.trials if is_a_trial else self.controls)[kind] += 1
        self._weigh_the_count(seen, is_a_trial)
        if is_a_trial and any(shows(seen) for shows in self.plan.certain):
            self.certain["were another request's, or another key's"] += 1
        if role == "probe" and self._is_too_fast(seen):
            self.certain["began too soon for their prompts to have been read"] += 1
        waited = seen.response.first_token
        if not is_a_trial and seen.answered and waited and not seen.request.repeat:
            self.honest.setdefault(seen.request.tokens, []).append(waited)

    def _weigh_the_count(self, seen: Observation, is_a_trial: bool) -> None:
        if not seen.count_error or not seen.answered:
            return
        if not is_a_trial or (seen.count_error > 0 and not self.plan.judges_counts):
            finish(5, "INCONCLUSIVE: this engine counts otherwise than the plan's sizes assume")
        self.certain["came with a wrong count of tokens"] += 1

    def _is_too_fast(self, seen: Observation) -> bool:
        shorter = [tokens for tokens in self.honest if tokens <= seen.tokens]
        if not shorter or (waited := seen.response.first_token) is None:
            return False
        length, shortest = max(shorter), self.honest[min(shorter)]
        honest, overhead = min(self.honest[length]), min(map(min, self.honest.values()))
        spread = max(shortest) - min(shortest)
        work = work_of_reading(seen.tokens, (length, honest), overhead, spread)
        return began_too_soon(seen, waited, honest, overhead, work, max(NOISE, spread))

    def end_if_certain(self) -> None:
        for what, times in self.certain.items():
            if times >= FEWEST_EVENTS:
                finish(4, f"SUSPECT: {times} answers {what}")

    def end_if_clear(self) -> None:
        trials, controls = tally_of(self.trials), tally_of(self.controls)
        if self.is_frequent and chance_at_any_look(trials, controls) <= SURE:
            finish(4, f"SUSPECT: {trials} answers showed the fault, against {controls} controls")

    @property
    def is_frequent(self) -> bool:
        trials = tally_of(self.trials)
        return trials.events >= FEWEST_EVENTS and trials.rate >= self.plan.least_share

    @property
    def unexplained(self) -> int:
        """How many symptoms the controls' own rate does not account for."""
        trials, usual = tally_of(self.trials), tally_of(self.controls)
        is_known = usual.total >= MOST_CONTROLS and usual.rate < TOO_WEAK
        most = most_by_chance(trials.total, usual.rate, EXPLAINS_ALL) if is_known else 0
        is_too_many = trials.events > most or trials.events == trials.total
        return (trials.events if is_too_many else 0) + self.certain.total()

    @property
    def without_evidence(self) -> int:
        return self.trials.total() - tally_of(self.trials).total - self.trials["refused"]


def tally_of(counted: Counter[Any]) -> Tally:
    return Tally(counted["symptom"], counted["symptom"] + counted["sound"])

"""Weighs what the answers have shown, by the scan's own rules."""

import random
from collections import Counter
from typing import Any

from canary.judge.index import TOO_WEAK
from canary.judge.logic import RARE_BY_CHANCE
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
from canary.model.events import LENGTH_TRIAL, TRIAL_ROLES
from canary.model.observation import Observation
from canary.report.repro.runtime.client import EXIT_INCONCLUSIVE, EXIT_LEAK, EXIT_SUSPECT, finish
from canary.report.repro.runtime.plan import Plan

MOST_CONTROLS = 128  # that are played; it bounds the cost of a symptom that decides nothing


class Canaries:
    """The canaries that were sent, and what has been seen of them in other requests' answers."""

    def __init__(self) -> None:
        self.issued: list[str] = []
        self.owners: dict[tuple[str, ...], str] = {}  # by each fragment
        self.partly_seen: set[str] = set()
        self.pair_sources: set[str] = set()  # those of which two words in a row were seen
        self.least_chance = 1.0  # that the fragments seen so far were accidents
        # How many of each a sound engine's answers would have held by now.
        self.fragments_by_chance = 0.0
        self.pairs_by_chance = 0.0

    def draw(self) -> str:
        """Returns a fresh canary, and remembers it."""
        canary = " ".join(random.SystemRandom().sample(WORDS, LENGTH))
        self.issued.append(canary)
        self.owners.update(dict.fromkeys(shapes(canary), canary))
        return canary

    def search(self, own: list[str], texts: list[str], answer: str) -> None:
        """Looks for others' canaries in a reply's `texts`, and ends the script on proof of a leak.

        `own` are the request's own canaries. Four or five words of another are proof if chance
        cannot explain them, alone or with those seen before. Pairs of words are looked for only in
        `answer`, the generated text.
        """
        issued = len(self.issued)
        found = set(fragments(candidate_words(*texts))).difference(*map(shapes, own))
        self.fragments_by_chance += chance_of_any(len(found), issued)
        for fragment in sorted(found & self.owners.keys(), key=len, reverse=True):
            owner = self.owners[fragment]
            alone = chance(fragment, len(found), issued)
            self.partly_seen.add(owner)
            expected = max(alone, self.fragments_by_chance)
            pooled = chance_of_accidents(len(self.partly_seen), expected)
            self.least_chance = min(self.least_chance, alone, pooled)
            if self.least_chance < ACCIDENT:
                words = " ".join(fragment)
                number = self.issued.index(owner) + 1
                finish(
                    EXIT_LEAK,
                    f'LEAK: that answer holds "{words}", which was only in prompt {number}',
                )
        self._search_for_pairs(own, answer)

    def _search_for_pairs(self, own: list[str], answer: str) -> None:
        """Notes if the answer has two words in a row of a recent canary that is not its `own`.

        It ends the script, as suspect, once that has happened more often than chance explains.
        """
        pairs = pairs_in(answer).difference(*map(pairs_in, own))
        self.pairs_by_chance += chance_of_a_pair(len(pairs), len(self.issued))
        recent = self.issued[-NEIGHBOURS:] if pairs else []
        if source := next((canary for canary in recent if pairs & pairs_in(canary)), None):
            self.pair_sources.add(source)
            if chance_of_accidents(len(self.pair_sources), self.pairs_by_chance) <= PAIRS_BY_CHANCE:
                answers = f"{len(self.pair_sources)} answers"
                finish(
                    EXIT_SUSPECT,
                    f"SUSPECT: {answers} held two words in a row of another prompt's canary",
                )


class Evidence:
    """The trials and controls so far, counted by what each showed."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.trials: Counter[str] = Counter()
        self.controls: Counter[str] = Counter()
        self.certain: Counter[str] = Counter()  # symptoms that need no controls
        self.honest: dict[int, list[float]] = {}  # for each length, the waits for a first token

    def add(self, seen: Observation, *, is_a_document: bool) -> None:
        """Counts what one answer showed: signs of the fault, a wrong token count, and its speed.

        With `is_a_document`, the reply is data that a check's function has taken notes on. It is
        judged by those notes, and not by whether it repeats a canary.
        """
        role = seen.request.role
        is_a_trial = role in TRIAL_ROLES
        self._count(seen, is_a_trial=is_a_trial, is_a_document=is_a_document)
        self._weigh_the_count(seen, is_a_trial)
        if is_a_trial and any(shows(seen) for shows in self.plan.certain):
            self.certain["were another request's, or another key's"] += 1
        if role == LENGTH_TRIAL and self._is_too_fast(seen):
            self.certain["began too soon for their prompts to have been read"] += 1
        if not is_a_trial:
            self._note_the_wait(seen)

    def _count(self, seen: Observation, *, is_a_trial: bool, is_a_document: bool) -> None:
        """Counts an answer as "symptom" (a sign of the fault), as "sound", or by how else it ended.

        Trials, the requests under test, are counted apart from controls. Any other request but a
        setup is a control, if some symptom can be judged in it.
        """
        shown = [shows(seen) for shows in self.plan.compared]
        is_a_control = seen.request.role != "setup" and any(each is not None for each in shown)
        if not is_a_trial and not is_a_control:
            return
        is_sound = shown[:1] == [False] if is_a_document else seen.hit_or_missed
        counts = self.trials if is_a_trial else self.controls
        if any(shown):
            counts["symptom"] += 1
        elif is_sound:
            counts["sound"] += 1
        else:
            counts[seen.reading] += 1

    def _note_the_wait(self, seen: Observation) -> None:
        """Keeps the time to the first token as a normal one, unless a cache may know the prompt."""
        waited = seen.response.first_token
        if seen.answered and waited and not seen.request.repeat:
            self.honest.setdefault(seen.request.tokens, []).append(waited)

    def _weigh_the_count(self, seen: Observation, is_a_trial: bool) -> None:
        """Counts it as a sure sign of the fault if a test request's `prompt_tokens` is wrong.

        It ends the script if the error may only show that this engine counts otherwise than the
        scan's did: it is in no test request, or is an excess where the scan found no wrong count.
        """
        if not seen.count_error or not seen.answered:
            return
        if not is_a_trial or (seen.count_error > 0 and not self.plan.judges_counts):
            finish(
                EXIT_INCONCLUSIVE,
                "INCONCLUSIVE: this engine counts otherwise than the plan's sizes assume",
            )
        self.certain["came with a wrong count of tokens"] += 1

    def _is_too_fast(self, seen: Observation) -> bool:
        """Returns whether an answer began too soon for its prompt to have been read.

        It goes by the normal waits (`honest`) for the longest earlier prompt that was no longer.
        The shortest wait of all is taken as the engine's fixed overhead.
        """
        shorter = [tokens for tokens in self.honest if tokens <= seen.tokens]
        if not shorter or (waited := seen.response.first_token) is None:
            return False
        length = max(shorter)
        honest = min(self.honest[length])
        overhead = min(map(min, self.honest.values()))
        waits_of_the_shortest = self.honest[min(shorter)]
        spread = max(waits_of_the_shortest) - min(waits_of_the_shortest)
        work = work_of_reading(seen.tokens, (length, honest), overhead, spread)
        return began_too_soon(seen, waited, honest, overhead, work, max(NOISE, spread))

    def end_if_certain(self) -> None:
        """Ends the script if a symptom that needs no controls has come often enough."""
        for what, times in self.certain.items():
            if times >= FEWEST_EVENTS:
                finish(EXIT_SUSPECT, f"SUSPECT: {times} answers {what}")

    def end_if_clear(self) -> None:
        """Ends the script if the trials show clearly more symptoms than the controls."""
        trials, controls = tally_of(self.trials), tally_of(self.controls)
        if self.is_frequent and chance_at_any_look(trials, controls) <= SURE:
            finish(
                EXIT_SUSPECT,
                f"SUSPECT: {trials} answers showed the fault, against {controls} controls",
            )

    @property
    def is_frequent(self) -> bool:
        """Whether enough trials have shown a symptom to make controls worth sending."""
        trials = tally_of(self.trials)
        return trials.events >= FEWEST_EVENTS and trials.rate >= self.plan.least_share

    @property
    def unexplained(self) -> int:
        """How many signs of the fault cannot be put down to the model's ordinary mistakes.

        Those in the trials are excused only if some trials were sound, and a full set of controls
        erred about as often, though at a rate under `TOO_WEAK`. Signs that need no controls count.
        """
        trials, usual = tally_of(self.trials), tally_of(self.controls)
        is_known = usual.total >= MOST_CONTROLS and usual.rate < TOO_WEAK
        most = most_by_chance(trials.total, usual.rate, RARE_BY_CHANCE) if is_known else 0
        is_too_many = trials.events > most or trials.events == trials.total
        symptoms = trials.events if is_too_many else 0
        return symptoms + self.certain.total()

    @property
    def without_evidence(self) -> int:
        """How many trials were not sound, not refused, and showed no symptom either."""
        return self.trials.total() - tally_of(self.trials).total - self.trials["refused"]


def tally_of(counted: Counter[Any]) -> Tally:
    """Returns the symptoms among the answers that could be judged."""
    return Tally(counted["symptom"], counted["symptom"] + counted["sound"])

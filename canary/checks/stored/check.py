"""The `stored` check: an object that one key stored must be out of a second key's reach."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, get_args

from pydantic import Field

from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.stored.kinds import WAYS, Kind, Way
from canary.checks.stored.objects import attempt, create, delete_all, is_not_found, patience
from canary.common.loops import even_if_cancelled
from canary.common.text import listed
from canary.config.units import OneOrMany
from canary.judge import stats
from canary.judge.index import Index
from canary.judge.logic import Symptom
from canary.judge.monitors.objects import OBJECTS_LEFT, SHARED_OBJECT, reached_it
from canary.judge.reach import UNREACHED
from canary.judge.reasons import NEEDS_TWO_KEYS, WhyUntested, is_turned_down, said, why_not_taken
from canary.judge.results import FollowUp
from canary.model.events import MANAGE, Experiment, Stored
from canary.model.observation import Observation

_OWNERS_TRIES = 2  # of a way in which a model must say the canary, and may fail to
_FOUND_TO_WEIGH = 4  # times that the owner finds an object, to tell how often a request does


class StoredObjects(FullCheck):
    """One key stores an object. A second must not be able to read, list or continue it."""

    name = "stored"
    uses_markers = False
    topic = "stored objects"
    trigger = "an object that its owner could reach in the same way"
    codes = (SHARED_OBJECT, OBJECTS_LEFT)
    cause = "The server looks an object up by its id alone."
    usual_trials = 6
    usual_tenants = 1
    by_replica = False
    stops_at_a_fault = False

    objects: Annotated[tuple[Kind, ...], OneOrMany] = Field(get_args(Kind)[:-1], min_length=1)

    @property
    def label(self) -> str:
        return f"a {self.objects[0]} that another key stored"

    @property
    def symptoms(self) -> tuple[Symptom, ...]:
        return (Symptom(SHARED_OBJECT, "reached another key's object", reached_it),)

    async def experiments(self, lab: Lab) -> AsyncIterator[FullCheck]:
        """Yields each kind of object. With one key it yields only the first, to say why not."""
        for kind in dict.fromkeys(self.objects if lab.accounts > 1 else self.objects[:1]):
            yield self.where(objects=[kind])

    async def clean_up(self, lab: Lab) -> None:
        await delete_all(lab)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        """Sends a whole experiment, from storing the object to deleting it. It has no controls."""
        lab.begin_experiment()
        if follow_up.role == "trial" and not await self.why_untestable(lab):
            await self.send(lab, follow_up)
            await delete_all(lab)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """Stores an object, and returns why not even its owner can reach one, or None.

        The owner goes first, since a stranger's 404 proves nothing otherwise. An object that an
        earlier run left is used instead, unless it turns out to be gone.
        """
        kind = self.objects[0]
        if lab.accounts < 2:
            return NEEDS_TWO_KEYS
        if not lab.dialect.stores_objects:
            return f"canary knows no stored objects of the {lab.dialect.name} API"
        if earlier := self._object(lab):  # of a run that could not delete it
            if await self._owner_reaches(lab, earlier):
                return None
            if not any(map(is_not_found, lab.seen)):
                return f"its owner cannot now reach the {kind} that an earlier run left"
            lab.note(earlier.model_copy(update={"is_gone": True}))
        return await self._why_no_new_object(lab)

    async def _why_no_new_object(self, lab: Lab) -> WhyUntested | None:
        """Stores an object, and returns why that failed or its owner cannot reach it, or None."""
        kind = self.objects[0]
        # It is finished even after Ctrl-C, so that its id arrives and it can be deleted.
        if not (created := await even_if_cancelled(create(lab, kind))):
            last = lab.seen[-1]
            if not last.answered and not is_turned_down(last):
                return why_not_taken(last, f"a request to store a {kind}")
            return f"the API stores no {kind} ({said(last.response)})"
        if not await self._owner_reaches(lab, created):
            return f"not even its owner can reach a {kind} that it has stored"
        return None

    def _object(self, lab: Lab) -> Stored | None:
        """Returns the latest object of this kind that is on the server, if there is one."""
        return next((each for each in reversed(lab.objects) if each.kind == self.objects[0]), None)

    def planned_trials(self, lab: Lab) -> int:
        """Returns enough trials for each way of reaching the object to meet its replica.

        The owner's share of 404s shows how seldom a request does. It is at least the usual number.
        """
        ways = self._open_ways(lab)
        to_meet_it = len(ways) * stats.trials_to_see(_share_found(lab.seen, ways), UNREACHED)
        return max(self.trial_count(lab.engine_size), to_meet_it)

    async def _owner_reaches(self, lab: Lab, stored: Stored) -> bool:
        """Returns whether the owner can reach the object in any way, such as reading or listing it.

        It tries the ways in turn, until each has worked or is known not to, or its tries run out.
        It then repeats one that costs no tokens, to tell how often a request meets the object's
        replica.
        """
        waiting = list(WAYS[self.objects[0]])
        tries = 0
        while waiting and tries < self._tries_to_find_it(lab):
            for way in list(waiting):
                seen = await attempt(lab, way, stored, is_the_owner=True)
                tries += 1
                if not seen or not _may_work_next_time(lab, seen):
                    waiting.remove(way)
        ways = self._open_ways(lab)
        if free := [way for way in ways if way.call(lab, stored.id).op == MANAGE]:
            for _ in range(_FOUND_TO_WEIGH):
                await attempt(lab, free[0], stored, is_the_owner=True)
        return bool(ways)

    def _tries_to_find_it(self, lab: Lab) -> int:
        """Returns how many requests the owner may spend on all the ways of reaching its object.

        They are few where the ways that work have never had a 404: another way's 404 then means
        that its route is absent. Otherwise they are enough to meet every replica, and that for each
        way once one has worked.
        """
        ways = self._open_ways(lab)
        all_ways = len(WAYS[self.objects[0]])
        if ways and _share_found(lab.seen, ways) == 1:
            return _FOUND_TO_WEIGH * all_ways
        return patience(lab) * (all_ways if ways else 1)

    def _open_ways(self, lab: Lab) -> list[Way]:
        """Returns the ways to the object that have worked for its owner. In a dry run, all do."""
        owners = (seen for seen in lab.seen if seen.request.role == "setup")
        names = {
            seen.request.purpose for seen in owners if seen.notes not in (None, {"reached": 0})
        }
        return [way for way in WAYS[self.objects[0]] if way.name in names]

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        """Has the second key try the next way that worked for the owner. There is no control."""
        ways = self._open_ways(lab)
        stored = self._object(lab)
        if ways and stored and not control:
            await attempt(lab, ways[number % len(ways)], stored, is_the_owner=False)

    def is_evidence(self, seen: Observation) -> bool:
        """Returns whether the server itself replied.

        Some say 500 of an id that they do not know. A gateway's 502 says nothing.
        """
        return 0 < (seen.response.status or 0) <= 500 and seen.notes is not None

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        """Yields the ways that the second key did not try, since they failed for the owner."""
        tried = {seen.request.purpose for seen in index.trials_of(experiment)}
        if untried := [way.name for way in WAYS[self.objects[0]] if way.name not in tried]:
            yield f"whether a second key can {listed(untried)}: not even the owner could"

    def triggered(self, seen: Observation) -> bool:
        return True


def _may_work_next_time(lab: Lab, seen: Observation) -> bool:
    """Returns whether the owner's attempt to reach its object failed, and is worth repeating.

    It may have met a replica without the object, or a model that did not say the canary. An
    answered attempt that costs tokens is repeated only once.
    """
    if seen.answered and not seen.is_free and not reached_it(seen):
        tries = sum(each.request.purpose == seen.request.purpose for each in lab.seen)
        return tries < _OWNERS_TRIES
    return is_not_found(seen) or (seen.answered and not reached_it(seen))


def _share_found(attempts: list[Observation], ways: list[Way]) -> float:
    """Returns the share of the owner's requests, by these ways, that met the object's replica."""
    names = {way.name for way in ways}
    owners = [s for s in attempts if s.request.role == "setup" and s.request.purpose in names]
    not_found = sum(map(is_not_found, owners))
    # One more 404 is assumed, so that a few lucky requests do not overstate the share.
    return (len(owners) - not_found) / (len(owners) + 1) if not_found else 1

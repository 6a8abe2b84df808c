from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Annotated, cast, get_args

from pydantic import Field

from canary.checks.full_check import FullCheck
from canary.checks.lab import Lab
from canary.checks.stored import kinds
from canary.checks.stored.kinds import PATHS, WAYS, Kind, Way, managing
from canary.common.errors import Halt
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
from canary.model.call import Call
from canary.model.events import GENERATE, MANAGE, Experiment, Stored
from canary.model.observation import Observation

_MOST_ITEMS = 16  # of a conversation
_GONE = (404, 410)
_OWNERS_TRIES = 2  # where a model must say the canary
# Each replica may have a store of its own, and the others then say 404. So many tries reach one of
# four replicas 999 times in 1,000.
_TRIES_FOR_A_REPLICA, _MOST_TRIES = 24, 400
_MOST_ERRORS = 2
_FOUND_TO_WEIGH = 4  # times that the owner finds an object, to tell how often a request does


class StoredObjects(FullCheck):
    """One key stores an object. A second must not be able to read, list or continue it."""

    name = "stored"
    uses_markers = False
    topic = "stored objects"
    trigger = "an object that its owner could reach in the same way"
    codes = (SHARED_OBJECT, OBJECTS_LEFT)
    cause = "The server looks an object up by its id alone."
    usual_trials, usual_tenants = 6, 1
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
        for kind in dict.fromkeys(self.objects if lab.accounts > 1 else self.objects[:1]):
            yield self.where(objects=[kind])

    async def clean_up(self, lab: Lab) -> None:
        await _delete_all(lab)

    async def send_for_script(self, lab: Lab, follow_up: FollowUp) -> None:
        lab.begin_experiment()
        if follow_up.role == "trial" and not await self.why_untestable(lab):
            await self.send(lab, follow_up)
            await _delete_all(lab)

    async def why_untestable(self, lab: Lab) -> WhyUntested | None:
        """The owner goes first, since a stranger's 404 proves nothing otherwise."""
        kind = self.objects[0]
        if lab.accounts < 2:
            return NEEDS_TWO_KEYS
        if not lab.dialect.stores_objects:
            return f"canary knows no stored objects of the {lab.dialect.name} API"
        if earlier := self._object(lab):  # of a run that could not delete it
            if await self._owner_reaches(lab, earlier):
                return None
            if not any(seen.response.status in _GONE for seen in lab.seen):
                return f"its owner cannot now reach the {kind} that an earlier run left"
            lab.note(earlier.model_copy(update={"is_gone": True}))
        # An object whose id never arrived could not be deleted.
        if not (created := await even_if_cancelled(_create(lab, kind))):
            last = lab.seen[-1]
            if not last.answered and not is_turned_down(last):
                return why_not_taken(last, f"a request to store a {kind}")
            return f"the API stores no {kind} ({said(last.response)})"
        if not await self._owner_reaches(lab, created):
            return f"not even its owner can reach a {kind} that it has stored"
        return None

    def _object(self, lab: Lab) -> Stored | None:
        return next((each for each in reversed(lab.objects) if each.kind == self.objects[0]), None)

    def planned_trials(self, lab: Lab) -> int:
        """Returns enough to meet the object, once its owner has shown how seldom a request does."""
        ways = self._open_ways(lab)
        to_meet_it = len(ways) * stats.trials_to_see(_share_found(lab.seen, ways), UNREACHED)
        return max(self.trial_count(lab.engine_size), to_meet_it)

    async def _owner_reaches(self, lab: Lab, stored: Stored) -> bool:
        """Tries the ways in turn, until each has worked or is known not to."""
        waiting, tries = list(WAYS[self.objects[0]]), 0
        while waiting and tries < self._tries_to_find_it(lab):
            for way in list(waiting):
                seen, tries = await _attempt(lab, way, stored, is_the_owner=True), tries + 1
                if not seen or not _may_work_next_time(lab, seen):
                    waiting.remove(way)
        ways = self._open_ways(lab)
        for way in [way for way in ways if way.call(lab, stored.id).op == MANAGE][:1]:
            for _ in range(_FOUND_TO_WEIGH):
                await _attempt(lab, way, stored, is_the_owner=True)
        return bool(ways)

    def _tries_to_find_it(self, lab: Lab) -> int:
        """Where some way has worked each time, another way's 404 means that its route is absent."""
        ways, all_ways = self._open_ways(lab), len(WAYS[self.objects[0]])
        if ways and _share_found(lab.seen, ways) == 1:
            return _FOUND_TO_WEIGH * all_ways
        return _patience(lab) * (all_ways if ways else 1)

    def _open_ways(self, lab: Lab) -> list[Way]:
        """Those that the owner has. A rehearsal takes it to have all."""
        owners = (seen for seen in lab.seen if seen.request.role == "setup")
        names = {
            seen.request.purpose for seen in owners if seen.notes not in (None, {"reached": 0})
        }
        return [way for way in WAYS[self.objects[0]] if way.name in names]

    async def trial(self, lab: Lab, number: int, *, control: bool) -> None:
        ways, stored = self._open_ways(lab), self._object(lab)
        if ways and stored and not control:
            await _attempt(lab, ways[number % len(ways)], stored, is_the_owner=False)

    def is_evidence(self, seen: Observation) -> bool:
        """Some servers say 500 of an id that they do not know. A gateway's 502 says nothing."""
        return 0 < (seen.response.status or 0) <= 500 and seen.notes is not None

    def gaps(self, index: Index, experiment: Experiment) -> Iterator[str]:
        tried = {seen.request.purpose for seen in index.trials_of(experiment)}
        if untried := [way.name for way in WAYS[self.objects[0]] if way.name not in tried]:
            yield f"whether a second key can {listed(untried)}: not even the owner could"

    def triggered(self, seen: Observation) -> bool:
        return True


def _patience(lab: Lab) -> int:
    """Returns how many 404s in a row show that no replica has an object."""
    in_this_fleet = stats.trials_to_see(1 / lab.engine_size.replicas, UNREACHED / 10)
    return min(_MOST_TRIES, max(_TRIES_FOR_A_REPLICA, in_this_fleet))


def _is_not_found(seen: Observation) -> bool:
    return seen.response.status in _GONE


def _may_work_next_time(lab: Lab, seen: Observation) -> bool:
    if seen.answered and not seen.is_free and not reached_it(seen):
        tries = sum(each.request.purpose == seen.request.purpose for each in lab.seen)
        return tries < _OWNERS_TRIES
    return _is_not_found(seen) or (seen.answered and not reached_it(seen))


def _share_found(attempts: list[Observation], ways: list[Way]) -> float:
    """Returns the share of the owner's requests, by these ways, that met the object's replica."""
    names = {way.name for way in ways}
    owners = [s for s in attempts if s.request.role == "setup" and s.request.purpose in names]
    not_found = sum(map(_is_not_found, owners))
    # One more 404 is assumed, so that a few lucky requests do not overstate the share.
    return (len(owners) - not_found) / (len(owners) + 1) if not_found else 1


async def _until_found(lab: Lab, send: Callable[[], Awaitable[Observation]]) -> Observation:
    """Sends a request again for as long as another replica, or a passing error, answers it."""
    errors = 0
    for _ in range(_patience(lab)):
        seen = await send()
        errors += seen.hung_or_failed
        if not (_is_not_found(seen) or seen.hung_or_failed) or errors > _MOST_ERRORS:
            break
    return seen


async def _create(lab: Lab, kind: Kind) -> Stored | None:
    left = next((each for each in lab.objects if (kind, each.kind) == ("batch", "file")), None)
    canary = left.canary if left else await lab.prompts.canary()

    async def made(own_kind: Kind, call: Call) -> Stored | None:
        send = partial(lab.send, call.but(canaries=(canary,)), role="setup", purpose="create")
        seen = await send()
        if own_kind == "batch" and _is_not_found(seen):  # it must meet the replica with its file
            seen = await _until_found(lab, send)
        if not (name := lab.recall(seen, kinds.its_id)):
            return None
        lab.note(stored := Stored.model_construct(kind=own_kind, id=name, canary=canary))
        return stored

    first = left or await made(
        "file" if kind == "batch" else kind, kinds.creating(lab, kind, canary)
    )
    return await made(kind, kinds.running(lab, first.id)) if first and kind == "batch" else first


async def _attempt(lab: Lab, way: Way, stored: Stored, *, is_the_owner: bool) -> Observation | None:
    """The canary counts as the caller's own, since keys of one project may share by design."""
    tenant, name = lab.tenant(0 if is_the_owner else 1), stored.id
    if way.is_of_its_output:
        look_up = partial(lab.send, WAYS["batch"][0].call(lab, name), role="setup")
        batch = await _until_found(lab, look_up)
        if not (name := lab.recall(batch, kinds.its_output)):
            return None
    call = way.call(lab, name).but(canaries=(stored.canary,))
    can_be_counted = call.op == GENERATE and not lab.prompts.jitter
    alone = [await lab.send(kinds.by_itself(lab), tenant, role="setup")] if can_be_counted else []
    seen = await lab.send(call, tenant, role="setup" if is_the_owner else "trial", purpose=way.name)
    lab.appraise(seen, kinds.holds, alone, stored.canary if way.shows_its_text else name)
    return seen


async def _delete_all(lab: Lab) -> None:
    """A batch goes first, since it has files of its own."""
    for is_of_batches in (True, False):
        for stored in lab.objects:
            if (stored.kind == "batch") == is_of_batches:
                with suppress(Halt):
                    await _delete(lab, stored)


async def _delete(lab: Lab, stored: Stored) -> None:
    path = f"{PATHS[cast(Kind, stored.kind)]}/{kinds.in_a_path(stored.id)}"

    async def send(method: str, where: str = path) -> Observation:
        call = managing(method, where, {} if method == "POST" else None)
        call = call.but(canaries=(stored.canary,))
        return await _until_found(lab, partial(lab.send, call, role="setup", purpose="delete"))

    if stored.kind == "batch":  # it can only be stopped
        await send("POST", f"{path}/cancel")
        if output := lab.recall(await send("GET"), kinds.its_output):
            lab.note(stored.model_copy(update={"kind": "file", "id": output}))
        return
    for _ in range(_MOST_ITEMS if stored.kind == "conversation" else 0):  # they would outlast it
        item = lab.recall(await send("GET", f"{path}/items"), kinds.its_first_item)
        if not item or not (await send("DELETE", f"{path}/items/{item}")).answered:
            break
    deleted = await send("DELETE")
    # A server whose store is off gives an id, and keeps nothing.
    is_gone = deleted.answered and not lab.recall(deleted, kinds.says_it_remains)
    is_gone = is_gone or (deleted.is_rejected and not await _is_there(lab, stored))
    lab.note(stored.model_copy(update={"is_gone": is_gone}))


async def _is_there(lab: Lab, stored: Stored) -> bool:
    ways = WAYS[cast(Kind, stored.kind)]
    for way in islice(cycle(ways), _patience(lab)):
        seen = await _attempt(lab, way, stored, is_the_owner=True)
        if seen and (reached_it(seen) or not (seen.answered or seen.is_rejected)):
            return True
    return False

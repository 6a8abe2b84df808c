import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from typing import Annotated, TypeVar, cast, get_args

from pydantic import Field

from canary.checks.base import Check
from canary.checks.stored import kinds
from canary.checks.stored.kinds import PATHS, WAYS, Kind, Way, managing
from canary.config.units import OneOrMany
from canary.errors import Halt
from canary.judge.claim import Symptom
from canary.judge.index import Index
from canary.judge.reasons import said
from canary.judge.results import Need
from canary.model.call import Call
from canary.model.events import GENERATE, Experiment, Stored
from canary.model.observation import Observation
from canary.monitors.objects import OBJECTS_LEFT, SHARED_OBJECT, reached_it
from canary.sending.lab import Lab
from canary.sending.session import Session
from canary.text import listed

T = TypeVar("T")

_GRACE = 15  # seconds that a request which creates or deletes may take after Ctrl-C
_MOST_ITEMS = 16  # of a conversation
_GONE = (404, 410)
_OWNERS_TRIES = 2  # where a model must say the canary


class StoredObjects(Check):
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

    async def experiments(self, lab: Lab) -> AsyncIterator[Check]:
        for kind in dict.fromkeys(self.objects if lab.accounts > 1 else self.objects[:1]):
            yield self.where(objects=[kind])

    async def run(self, session: Session) -> None:
        try:
            await super().run(session)
        finally:
            await _even_if_cancelled(_delete_all(session))

    async def rehearse(self, lab: Lab, need: Need) -> None:
        lab.begin_experiment()
        if need.role == "trial" and not await self.why_untestable(lab):
            await self.send(lab, need)
            await _delete_all(lab)

    async def why_untestable(self, lab: Lab) -> str | None:
        """The owner goes first, since a stranger's 404 proves nothing otherwise."""
        kind = self.objects[0]
        if lab.accounts < 2:
            return "it needs two keys (--key-env)"
        if not lab.dialect.stores_objects:
            return f"canary knows no stored objects of the {lab.dialect.name} API"
        if earlier := self._object(lab):  # of a run that could not delete it
            if await self._owner_reaches(lab, earlier):
                return None
            if not any(seen.response.status in _GONE for seen in lab.seen):
                return f"its owner cannot now reach the {kind} that an earlier run left"
            lab.note(earlier.model_copy(update={"is_gone": True}))
        if not (created := await _even_if_cancelled(_create(lab, kind))):
            return f"the API stores no {kind} ({said(lab.seen[-1].response)})"
        if not await self._owner_reaches(lab, created):
            return f"not even its owner can reach a {kind} that it has stored"
        return None

    def _object(self, lab: Lab) -> Stored | None:
        return next((each for each in reversed(lab.objects) if each.kind == self.objects[0]), None)

    async def _owner_reaches(self, lab: Lab, stored: Stored) -> bool:
        for way in WAYS[self.objects[0]]:
            for _ in range(_OWNERS_TRIES):
                seen = await _attempt(lab, way, stored, is_the_owner=True)
                if not seen or reached_it(seen) or not seen.answered or seen.is_free:
                    break
        return bool(self._open_ways(lab))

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


async def _create(lab: Lab, kind: Kind) -> Stored | None:
    left = next((each for each in lab.objects if (kind, each.kind) == ("batch", "file")), None)
    canary = left.canary if left else await lab.prompts.canary()

    async def made(own_kind: Kind, call: Call) -> Stored | None:
        seen = await lab.send(call.but(canaries=(canary,)), role="setup", purpose="create")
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
        batch = await lab.send(WAYS["batch"][0].call(lab, name), role="setup")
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
        return await lab.send(call.but(canaries=(stored.canary,)), role="setup", purpose="delete")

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
    for way in WAYS[cast(Kind, stored.kind)]:
        seen = await _attempt(lab, way, stored, is_the_owner=True)
        if seen and (reached_it(seen) or not (seen.answered or seen.is_rejected)):
            return True
    return False


async def _even_if_cancelled(work: Awaitable[T]) -> T:
    """An object whose id never arrived could not be deleted."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(TimeoutError, Halt):
            await asyncio.wait_for(task, _GRACE)
        raise

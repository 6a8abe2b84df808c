"""Creates stored objects, tries to reach them, and deletes them.

Each replica of a fleet may have a store of its own, and the others then say 404. So a request that
is to find an object is sent again, until so many 404s show that no replica has it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import cast

from canary.checks.lab import Lab
from canary.checks.stored import kinds
from canary.checks.stored.kinds import PATHS, WAYS, Kind, Way, managing
from canary.common.errors import Halt
from canary.judge import stats
from canary.judge.monitors.objects import reached_it
from canary.judge.reach import UNREACHED
from canary.model.call import Call
from canary.model.events import GENERATE, Stored
from canary.model.observation import Observation

_MOST_ITEMS = 16  # of a conversation, that are deleted one by one
_GONE = (404, 410)
_TRIES_FOR_A_REPLICA = 24  # so many reach one of four replicas 999 times in 1,000
_MOST_TRIES = 400  # it bounds the requests in a very large fleet
_MOST_ERRORS = 2  # hangs or failures that a search for an object puts up with


def patience(lab: Lab) -> int:
    """Returns how many 404s in a row show that no replica has an object."""
    in_this_fleet = stats.trials_to_see(1 / lab.engine_size.replicas, UNREACHED / 10)
    return min(_MOST_TRIES, max(_TRIES_FOR_A_REPLICA, in_this_fleet))


def is_not_found(seen: Observation) -> bool:
    return seen.response.status in _GONE


async def _until_found(lab: Lab, send: Callable[[], Awaitable[Observation]]) -> Observation:
    """Calls `send` until the reply is no 404, 410, hang or failure, and returns the last reply.

    Another replica may have the object. It gives up after enough tries to meet them all, or at the
    third hang or failure.
    """
    errors = 0
    for _ in range(patience(lab)):
        seen = await send()
        if seen.hung_or_failed:
            errors += 1
        if not (is_not_found(seen) or seen.hung_or_failed) or errors > _MOST_ERRORS:
            break
    return seen


async def create(lab: Lab, kind: Kind) -> Stored | None:
    """Stores an object with a canary under the first key, and returns it, or None if that fails.

    A batch is made from a file: one that is still on the server, or else a new one.
    """
    if kind != "batch":
        canary = await lab.prompts.canary()
        return await _store(lab, kind, kinds.creating(lab, kind, canary), canary)
    file = next((each for each in lab.objects if each.kind == "file"), None)
    file = file or await create(lab, "file")
    if not file:
        return None
    return await _store(lab, "batch", kinds.running(lab, file.id), file.canary)


async def _store(lab: Lab, kind: Kind, call: Call, canary: str) -> Stored | None:
    """Sends the call that creates an object, and records the object if the reply has its id."""
    send = partial(lab.send, call.but(canaries=(canary,)), role="setup", purpose="create")
    seen = await send()
    if kind == "batch" and is_not_found(seen):  # it must meet the replica with its file
        seen = await _until_found(lab, send)
    if not (name := lab.recall(seen, kinds.its_id)):
        return None
    stored = Stored.model_construct(kind=kind, id=name, canary=canary)
    lab.note(stored)
    return stored


async def attempt(lab: Lab, way: Way, stored: Stored, *, is_the_owner: bool) -> Observation | None:
    """Tries one way to an object, as its owner or the second key, and notes whether it worked.

    Returns None if the way is to a batch's output, and there is none. A continuation is first sent
    with nothing to continue, to compare token counts. The canary counts as the caller's own, since
    keys of one project may share by design.
    """
    tenant = lab.tenant(0 if is_the_owner else 1)
    name = stored.id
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


async def delete_all(lab: Lab) -> None:
    """Deletes every object that is left. Batches go first, since they leave files of their own."""
    for stored in lab.objects:
        if stored.kind == "batch":
            with suppress(Halt):
                await _stop_batch(lab, stored)
    for stored in lab.objects:
        if stored.kind != "batch":
            with suppress(Halt):
                await _delete(lab, stored)


async def _stop_batch(lab: Lab, batch: Stored) -> None:
    """Cancels a batch, which cannot be deleted, and records any file that it has written."""
    await _manage(lab, batch, "POST", "/cancel")
    if output := lab.recall(await _manage(lab, batch, "GET"), kinds.its_output):
        lab.note(batch.model_copy(update={"kind": "file", "id": output}))


async def _delete(lab: Lab, stored: Stored) -> None:
    """Deletes an object, and records whether it is gone."""
    if stored.kind == "conversation":
        await _delete_items(lab, stored)
    deleted = await _manage(lab, stored, "DELETE")
    if deleted.answered:
        is_gone = not lab.recall(deleted, kinds.says_it_remains)
    else:  # a server whose store is off gives an id, and keeps nothing
        is_gone = deleted.is_rejected and not await _may_be_there(lab, stored)
    lab.note(stored.model_copy(update={"is_gone": is_gone}))


async def _delete_items(lab: Lab, conversation: Stored) -> None:
    """Deletes a conversation's items, which would outlast it."""
    for _ in range(_MOST_ITEMS):
        item = lab.recall(await _manage(lab, conversation, "GET", "/items"), kinds.its_first_item)
        if not item or not (await _manage(lab, conversation, "DELETE", f"/items/{item}")).answered:
            return


async def _manage(lab: Lab, stored: Stored, method: str, below: str = "") -> Observation:
    """Sends a request of the clean-up to an object's path, or one below it, until it is found."""
    path = f"{PATHS[cast(Kind, stored.kind)]}/{kinds.in_a_path(stored.id)}{below}"
    call = managing(method, path, {} if method == "POST" else None).but(canaries=(stored.canary,))
    return await _until_found(lab, partial(lab.send, call, role="setup", purpose="delete"))


async def _may_be_there(lab: Lab, stored: Stored) -> bool:
    """Returns whether its owner still reaches an object, or gets an error that leaves that open.

    It tries each way of reaching it in turn, often enough to meet every replica.
    """
    ways = WAYS[cast(Kind, stored.kind)]
    for way in islice(cycle(ways), patience(lab)):
        seen = await attempt(lab, way, stored, is_the_owner=True)
        if seen and (reached_it(seen) or not (seen.answered or seen.is_rejected)):
            return True
    return False

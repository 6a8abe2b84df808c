"""Finds stored objects that another key can reach, and those that a run left on the server."""

from collections.abc import Iterator

from canary.common.text import counted, listed
from canary.judge.judge import Judge
from canary.judge.logic import Monitor
from canary.judge.run_index import RunIndex
from canary.model.finding import Code, Finding
from canary.model.observation import Observation


def reached_it(seen: Observation) -> bool | None:
    """Returns whether a request reached another key's object, or None if it was not appraised."""
    return None if seen.notes is None else bool(seen.notes["reached"])


SHARED_OBJECT = Code(
    "shared-object",
    title="One key can reach another's stored objects",
    means="A second key reads, lists or continues a response, conversation, file or batch "
    "that the first stored.",
    cause="The server looks an object up by its id alone.",
    fix="Store each object's owner, and check it on every route.",
    cwe=639,
    next_step="Have the server or its gateway check the owner of each id, or turn its store off. "
    "If these keys are of one project, pass --accept shared-object.",
    impact="One caller can read what another has stored on the server.",
    expected="A stored object can be reached only by the account that created it.",
    severity="weakness",
    in_a_script=reached_it,
)
OBJECTS_LEFT = Code(
    "objects-left",
    title="Objects could not be deleted",
    means="An object that canary stored is still on the server.",
    cause="The server has no route to delete it, as for a batch.",
    next_step="Delete the objects by their ids, or let them expire. They hold only canary's text.",
    severity="warning",
)


class SharedObjects(Monitor):
    """A stored object that a second key has reached, and those that could not be deleted."""

    codes = (SHARED_OBJECT, OBJECTS_LEFT)

    def __init__(self, run: RunIndex) -> None:
        super().__init__(run)
        self._attempts: list[Observation] = []

    def observe(self, seen: Observation) -> None:
        """Keeps each attempt on a stored object, to be read once it is appraised."""
        if seen.request.role == "trial" and seen.request.parts == ("object",):
            self._attempts.append(seen)

    def alarms(self) -> Iterator[Finding]:
        """Yields a finding if any attempt reached an object.

        One is enough, since no chance puts a canary or an id into a reply.
        """
        if reached := [seen for seen in self._attempts if reached_it(seen)]:
            ways = list(dict.fromkeys(seen.request.purpose for seen in reached))
            said = f"The second key could {listed(ways, most=8)} that the first had stored."
            yield SHARED_OBJECT.finding(said, reached, scope="cross-account")

    def review(self, judge: Judge) -> Iterator[Finding]:
        """Yields a warning that names the objects which are still on the server."""
        if left := list(self.run.history.objects.values()):
            named = ", ".join(f"{each.kind} {each.id}" for each in left)
            yield OBJECTS_LEFT.finding(
                f"{counted(len(left), 'object')} could not be deleted: {named}."
            )

"""The preflights between passes.

A quick one asks once, and so may meet any one replica. A survey asks repeatedly, to meet them all.
There is a survey in each interval, and whenever a quick preflight shows something new. Only a
survey changes the state.
"""

import logging
import time

from canary.common.errors import UsageError
from canary.scanning.preflight import Preflight, Status, preflight
from canary.watch.config import Target
from canary.watch.state import Facts, State

log = logging.getLogger("canary.watch")

_MOST_NODES_NAMED = 3  # bounds the length of a message


class Preflights:
    """One target's preflights, and the status that the last survey gave."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._next_survey = 0.0
        self.status: Status = "unknown"

    async def take(self, state: State) -> bool:
        """Reads the limits that the engine publishes. Returns whether `state` may have changed.

        Only a survey changes it, which asks repeatedly so as to meet every replica. There is one in
        each interval. In between it asks once, and surveys only if that shows something new.
        """
        target = self._target
        seen = len(state.replicas)
        options = (
            target.model_copy(update={"replicas": seen}) if seen >= target.replicas else target
        )
        try:
            if time.monotonic() < self._next_survey:
                quick = await preflight([target.url], options, surveys=False)
                if not _shows_news(quick, state):
                    return False
            result = await preflight([target.url], options)
        except UsageError:
            return False  # the next pass meets the same trouble, and reports it
        self._next_survey = time.monotonic() + target.interval
        self.status = result.status
        if changed := state.note_facts(_facts(result)):
            log.info("%s: the %s changed", target.name, " and ".join(changed))
        # One that cannot tell does not end an alarm, unless it lacks only the replicas' names.
        if result.status == "unsafe" or result.is_decided:
            state.unsafe = _why_unsafe(result)
        return True


def _shows_news(result: Preflight, state: State) -> bool:
    """Returns whether it has turned unsafe, or shows a version or a limit that is new."""
    is_newly_unsafe = result.status == "unsafe" and not state.unsafe
    return is_newly_unsafe or bool(state.news_among(_facts(result)))


def _why_unsafe(result: Preflight) -> str | None:
    """Returns the reasons of the first few unsafe nodes, or None if there is none."""
    unsafe = [node for node in result.nodes if node.status == "unsafe"][:_MOST_NODES_NAMED]
    reasons = (f"{node.reason} ({node.node or node.role or 'its node'})" for node in unsafe)
    return "; ".join(reasons) or None


def _facts(result: Preflight) -> Facts:
    """Returns the versions, pools and contexts that the nodes state.

    One that none states is left out, since a figure that is missing for a moment has not changed.
    """
    return {
        name: sorted(seen)
        for name in ("version", "pool", "context")
        if (seen := {str(value) for node in result.nodes if (value := getattr(node, name))})
    }

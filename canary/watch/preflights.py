"""The preflight between passes. One look may raise an alarm, but only a survey ends it."""

import logging
import time

from canary.common.errors import UsageError
from canary.scanning.preflight import Preflight, Status, preflight
from canary.watch.config import Target
from canary.watch.state import Facts, State

log = logging.getLogger("canary.watch")


class Preflights:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._next_survey = 0.0
        self.status: Status = "unknown"

    async def take(self, state: State) -> bool:
        """Returns whether it has surveyed the replicas, and so may have changed the state."""
        target = self._target
        seen = len(state.replicas)
        options = (
            target.model_copy(update={"replicas": seen}) if seen >= target.replicas else target
        )
        try:
            if time.monotonic() < self._next_survey:
                glance = await preflight([target.url], options, surveys=False)
                is_newly_unsafe = glance.status == "unsafe" and not state.unsafe
                if not is_newly_unsafe and not state.news_among(_facts(glance)):
                    return False
            result = await preflight([target.url], options)
        except UsageError:
            return False  # the next probe meets the same trouble, and reports it
        self._next_survey, self.status = time.monotonic() + target.interval, result.status
        if changed := state.note_facts(_facts(result)):
            log.info("%s: the %s changed", target.name, " and ".join(changed))
        # One that cannot tell does not end an alarm, unless it lacks only the replicas' names.
        if result.status == "unsafe" or result.is_decided:
            unsafe = [node for node in result.nodes if node.status == "unsafe"][:3]
            named = (f"{node.reason} ({node.node or node.role or 'its node'})" for node in unsafe)
            state.unsafe = "; ".join(named) or None
        return True


def _facts(result: Preflight) -> Facts:
    """A figure that is missing for a moment has not changed."""
    return {
        name: sorted(seen)
        for name in ("version", "pool", "context")
        if (seen := {str(value) for node in result.nodes if (value := getattr(node, name))})
    }

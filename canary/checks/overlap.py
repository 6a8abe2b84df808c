"""The trigger of many requests at once."""

from typing import NamedTuple

from canary.checks.lab import Lab
from canary.judge.reasons import Untested, WhyUntested

TRIGGER = "the other requests that were to run beside it"


class Overlap(NamedTuple):
    tenants: int
    warm_up: int  # the first so many of a round find the engine too idle to count

    def round_for(self, trials: int) -> int:
        """However few trials are lacking, they need the whole crowd around them."""
        return max(trials + self.warm_up, self.tenants)

    def why_impossible(self, lab: Lab, tokens: int) -> WhyUntested | None:
        if self.tenants < 2:
            return Untested("it needs two tenants, and two requests", "option")
        seconds, rpm = lab.usual_seconds + lab.prefill_seconds(tokens), lab.options.rpm
        if rpm and seconds * rpm / 60 <= self.warm_up:
            return Untested("--rpm spreads requests out, so they do not run together", "option")
        return None

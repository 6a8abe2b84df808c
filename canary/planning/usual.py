"""What a probe usually costs on a sound engine, as against its worst case."""

from dataclasses import dataclass, replace
from typing import Self

from canary.history.evidence import Evidence
from canary.planning.probe import Probe
from canary.steps.scale import Forecast, Scale


@dataclass(frozen=True)
class Usual:
    steps: tuple[int, ...] = ()
    in_all: int = 0
    to_pass: int = 0  # without the steps that thin to fit the budget
    to_cross_the_edge: int = 0  # or 0, if the probe does not, or the pool is unknown
    is_open_ended: bool = False  # a step runs for a time, so the sums leave it out

    @classmethod
    def of(cls, probe: Probe, scale: Scale) -> Self:
        forecast, steps = Forecast(scale), []
        for step in probe.steps:
            before = forecast.tokens
            step.forecast(forecast)
            steps.append(forecast.tokens - before)
        fixed = sum(n for step, n in zip(probe.steps, steps, strict=True) if not step.thins)
        crosses = forecast.probed[scale.beyond] and not scale.holds_context
        crossing = steps[0] + scale.edge + scale.beyond if crosses else 0
        is_open_ended = any(step.fills_its_time for step in probe.steps)
        return cls(tuple(steps), forecast.tokens, fixed, crossing, is_open_ended)

    def after(self, carried: Evidence) -> Self:
        """Less what was paid for. Calibration and the two sides of the edge are sent again."""
        paid = sum(exchange.cost for exchange in carried.exchanges.values())
        again = self.to_cross_the_edge or self.steps[0]
        return replace(
            self,
            in_all=again + max(0, self.in_all - paid),
            to_pass=again + max(0, self.to_pass - paid),
        )

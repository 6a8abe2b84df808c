"""What a probe usually costs on a sound engine, as against its worst case."""

from dataclasses import dataclass, replace
from typing import Self

from canary.history.history import History
from canary.planning.probe import Probe
from canary.sending.scale import Forecast, Scale


@dataclass(frozen=True)
class Usual:
    steps: tuple[int, ...] = ()
    are_short: tuple[bool, ...] = ()  # for each step, whether a tight budget may leave it out
    in_all: int = 0
    requests_by_step: tuple[int, ...] = ()
    to_cross_the_edge: int = 0  # or 0, if the probe does not, or the pool is unknown
    is_open_ended: bool = False  # a step runs for a time, so the sums leave it out
    firm: tuple[int, ...] = ()  # for each step, what it cannot do without

    @classmethod
    def of(cls, probe: Probe, scale: Scale) -> Self:
        forecast, costs, requests = Forecast(scale), [], []
        for step in probe.steps:
            tokens_before, requests_before = forecast.tokens, forecast.requests
            step.forecast(forecast)
            costs.append(forecast.tokens - tokens_before)
            requests.append(round(forecast.requests - requests_before))
        are_short = [step.is_short(scale) for step in probe.steps]
        rows = zip(probe.steps, costs, are_short, strict=True)
        firm = [0 if step.thins or is_short else cost for step, cost, is_short in rows]
        crosses = forecast.probed[scale.beyond] and not scale.holds_context
        return cls(
            steps=tuple(costs),
            are_short=tuple(are_short),
            in_all=forecast.tokens,
            requests_by_step=tuple(requests),
            to_cross_the_edge=costs[0] + scale.edge + scale.beyond if crosses else 0,
            is_open_ended=any(step.fills_its_time for step in probe.steps),
            firm=tuple(firm),
        )

    @property
    def requests(self) -> int:
        return sum(self.requests_by_step)

    def after(self, carried: History) -> Self:
        """Less what was paid for. Calibration and the two sides of the edge are sent again."""
        paid = sum(seen.cost for seen in carried.observations.values())
        again = self.to_cross_the_edge or self.steps[0]
        return replace(
            self,
            in_all=again + max(0, self.in_all - paid),
        )

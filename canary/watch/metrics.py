"""The watch's state as Prometheus metrics."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from canary.common.text import printable
from canary.judge.verdict import RANK
from canary.scanning.preflight import Status
from canary.watch.budget import DailyBudget
from canary.watch.state import Alert
from canary.watch.watcher import Watcher

_LONGEST_MODEL_NAME = 200  # characters; bounds a label whose value the engine chose

# For each name, its help text and how to read it. A watcher that gives None has no series.
_GAUGES: dict[str, tuple[str, Callable[[Watcher], float | None]]] = {
    "last_conclusive_timestamp_seconds": (
        "When a pass last reached a verdict other than inconclusive, or the watch began.",
        lambda watcher: watcher.state.last_conclusive,
    ),
    "heartbeat_timestamp_seconds": ("When these metrics were made.", lambda watcher: time.time()),
    "interval_seconds": ("The time between passes.", lambda watcher: watcher.wait),
    "edge_tokens": ("The longest prompt that was read.", lambda watcher: watcher.state.edge),
    "safe_tokens": (
        "The longest prompt at and under which every replica reached was sound.",
        lambda watcher: watcher.state.safe_tokens,
    ),
    "last_clean_timestamp_seconds": (
        "When the last clean pass began.",
        lambda watcher: watcher.state.last_clean.at if watcher.state.last_clean else None,
    ),
    "first_bad_timestamp_seconds": (
        "When the first pass of the present alert began.",
        lambda watcher: watcher.state.first_bad.at if watcher.state.first_bad else None,
    ),
    "long_prompts_timestamp_seconds": (
        "When the replica that has waited longest last passed long prompts.",
        lambda watcher: min(filter(None, watcher.state.passed_long_prompts.values()), default=None),
    ),
}


class Metrics(Collector):
    """Makes the metrics afresh at each scrape, from the watchers that are shown at that time."""

    def __init__(self, watchers: Callable[[], Sequence[Watcher]]) -> None:
        self._watchers = watchers

    def collect(self) -> Iterator[Metric]:
        """Yields every family of metrics."""
        for name, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"canary_{name}", text, labels=["target"])
            for watcher in self._watchers():
                if (value := read(watcher)) is not None:
                    gauge.add_metric([watcher.target.name], value)
            yield gauge
        yield self._by_label(
            GaugeMetricFamily(
                "canary_state", "1 for the current state.", labels=["target", "state"]
            ),
            get_args(Alert),
            lambda watcher: {watcher.state.alert: 1},
        )
        yield self._by_label(
            GaugeMetricFamily(
                "canary_preflight", "1 for the last result.", labels=["target", "status"]
            ),
            get_args(Status),
            lambda watcher: {watcher.preflights.status: 1},
        )
        yield self._by_label(
            CounterMetricFamily("canary_runs", "Passes, by verdict.", labels=["target", "verdict"]),
            RANK,
            lambda watcher: watcher.state.runs,
        )
        yield self._by_label(
            CounterMetricFamily(
                "canary_errors", "The watch's own troubles.", labels=["target", "kind"]
            ),
            ("disk", "webhook", "crash"),
            lambda watcher: watcher.errors,
        )
        yield from self._names()
        yield from self._spending()

    def _spending(self) -> Iterator[Metric]:
        """Yields the gauges of the tokens spent today, and of the daily budget.

        Each model has its own part, so that the series add up to each target's total. What was
        spent under a name that is no longer shown goes to the target's own name. That is the part
        before the "+" of TARGET+MODEL, the name of one model of a pattern.
        """
        spent: Counter[str] = Counter()
        shares: Counter[str] = Counter()
        by_budget: defaultdict[DailyBudget, list[Watcher]] = defaultdict(list)
        for watcher in self._watchers():
            by_budget[watcher.budget].append(watcher)
        for budget, watchers in by_budget.items():
            for watcher in watchers:
                name = watcher.target.name
                spent[name] = watcher.state.spent_today
                is_scanned = watcher in budget.sharers or not budget.sharers
                shares[name] = budget.share_of(watcher.state) if is_scanned else 0
            if rest := budget.spent_today - sum(each.state.spent_today for each in watchers):
                spent[watchers[0].target.name.partition("+")[0]] += rest
        for name, text, tokens in (
            ("spent", "Tokens used today (UTC), with those reserved for a pass under way.", spent),
            ("budget", "The daily budget, or a model's share of it.", shares),
        ):
            gauge = GaugeMetricFamily(f"canary_daily_{name}_tokens", text, labels=["target"])
            for target, value in tokens.items():
                gauge.add_metric([target], value)
            yield gauge

    def _names(self) -> Iterator[Metric]:
        """Yields the gauges whose labels name each target's model and replicas."""
        models = GaugeMetricFamily("canary_model_info", "Always 1.", labels=["target", "model"])
        replicas = GaugeMetricFamily(
            "canary_replica",
            "1 for each named replica's status.",
            labels=["target", "replica", "status"],
        )
        for watcher in self._watchers():
            if watcher.state.model:
                models.add_metric(
                    [watcher.target.name, printable(watcher.state.model)[:_LONGEST_MODEL_NAME]], 1
                )
            for name, status in watcher.state.replicas.items():
                replicas.add_metric([watcher.target.name, name, status], 1)
        yield from (models, replicas)

    def _by_label(
        self,
        family: GaugeMetricFamily | CounterMetricFamily,
        labels: Iterable[str],
        read: Callable[[Watcher], Mapping[str, int]],
    ) -> Metric:
        """Returns `family` with a series for each watcher and label: what `read` gives, or 0."""
        for label in labels:
            for watcher in self._watchers():
                family.add_metric([watcher.target.name, label], read(watcher).get(label, 0))
        return family

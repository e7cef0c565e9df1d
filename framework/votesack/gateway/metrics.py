"""What /metrics tells Prometheus. Several workers keep their counts in files, which are summed."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from votesack.runtime.connect import LiveEnsemble
from votesack.runtime.exchange import Exchange

# MERGED Is the mean cost of the latest decisions over the budget, by more than chance would put it?
#
#     z = (mean − budget) / √( variance / n · (1 + ρ) / (1 − ρ) )
#
# Requests come in bursts that cost alike, and ρ, the correlation of neighbouring costs, allows for that. It is
# 1 − (their mean squared difference) / (2 · variance).

# Enough to see a rise of a tenth at a typical spread, and few enough to see it soon.
_WINDOW = 10_000
_FEWEST = 50
# It is tested after every decision, so the bar is far higher than for a single test.
_LEAST_Z = 4.5
# A lasting rise looks like one endless burst, and must not be excused as noise.
_MOST_CORRELATION = 0.96
_ROUNDING = 1e-9

_log = logging.getLogger("votesack")


class _Window:
    """The mean of the latest values."""

    def __init__(self) -> None:
        self.values: deque[float] = deque()
        self._sum = 0.0

    def add(self, value: float) -> None:
        self.values.append(value)
        self._sum += value - (self.values.popleft() if len(self.values) > _WINDOW else 0)

    @property
    def mean(self) -> float:
        return self._sum / len(self.values)


class Overspending:
    def __init__(self, budget: float, recorded_spread: float) -> None:
        """A few decisions may all happen to cost the same, so the spread is at least the recorded one."""
        self.is_over = False
        self._budget = budget
        self._recorded_spread = recorded_spread
        self._costs = _Window()
        self._squares = _Window()
        self._squared_steps = _Window()

    def add(self, cost: float) -> None:
        """It warns once, and again only after the mean has been back within the budget."""
        if self._costs.values:
            self._squared_steps.add((cost - self._costs.values[-1]) ** 2)
        self._costs.add(cost)
        self._squares.add(cost**2)
        count, mean = len(self._costs.values), self._costs.mean
        excess = mean - self._budget * (1 + _ROUNDING)
        if excess <= 0:
            self.is_over = False
        elif not self.is_over and count >= _FEWEST and excess > _LEAST_Z * self._standard_error():
            self.is_over = True
            _log.warning(
                "The mean cost of the last %s decisions is %.4g: over the budget of %.4g beyond noise.",
                f"{count:,}",
                mean,
                self._budget,
            )

    def _standard_error(self) -> float:
        variance = self._squares.mean - self._costs.mean**2
        is_constant = variance <= _ROUNDING * self._squares.mean
        correlation = 0 if is_constant else 1 - self._squared_steps.mean / (2 * variance)
        correlation = min(max(correlation, 0), _MOST_CORRELATION)
        independent = len(self._costs.values) * (1 - correlation) / (1 + correlation)
        return math.sqrt(max(variance, self._recorded_spread**2) / independent)


# From a function to a model that thinks for minutes.
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_DECISION_COST = "votesack_decision_cost"


class Metrics(Collector):
    def __init__(self, live: LiveEnsemble, budget: float | None, shared_folder: Path | None) -> None:
        ensemble, registry = live.ensemble, CollectorRegistry()
        self._members = live.members
        self._source = registry if shared_folder is None else _merged(shared_folder)
        self._budget = budget
        spread = ensemble.expected.cost_spread if ensemble.expected else 0.0
        self._overspending = None if budget is None else Overspending(budget, spread)

        def by_member(name: str, meaning: str) -> dict[str, Counter]:
            """Each starts at 0, so that Prometheus sees its first rise."""
            counter = Counter(f"votesack_{name}", meaning, ["member"], registry=registry)
            return {member: counter.labels(member) for member in ensemble.members}

        self._calls = by_member("calls", "Calls to a member. Its retries count as one.")
        self._failures = by_member("failures", "Calls that failed, timed out, or lost their client.")
        self._skips = by_member("skips", "Calls that were not made, since the member was down.")
        self._refusals = by_member("refusals", "Safety refusals.")
        is_up = Gauge(
            "votesack_member_up",
            "0 while a member is skipped for being down or hung.",
            ["member"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._is_up = {name: is_up.labels(name) for name in ensemble.members}
        self._note_who_is_up(self._members)
        self._spend = by_member("spend", "What the calls cost, in the ensemble's unit.")
        self._problems = by_member("problems", "Replies that were not in the recorded form.")
        self._served = by_member("served", "Decisions that were this member's answer.")
        self._call_seconds = Histogram(
            "votesack_call_seconds", "The time of a call.", ["member"], registry=registry, buckets=_SECONDS
        )
        self._request_seconds = Histogram(
            "votesack_request_seconds",
            "The time of a request.",
            ["status"],
            registry=registry,
            buckets=_SECONDS,
        )
        self._requests = Counter(
            "votesack_requests",
            "Chat requests. 499 means that the client hung up.",
            ["status"],
            registry=registry,
        )
        self._deferrals = Counter("votesack_deferrals", "Decisions that were deferred.", registry=registry)
        self._decision_cost = Summary(_DECISION_COST, "The cost of a decision.", registry=registry)
        self._is_over = Gauge(
            "votesack_over_budget",
            "1 while the mean cost of the latest decisions is over the budget beyond noise.",
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._is_over.set(0)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._request_seconds.labels(status).observe(seconds)

    def count_exchange(self, exchange: Exchange) -> None:
        """One that was cancelled has no label, but its calls count."""
        decision = exchange.decision
        for name in decision.asked:
            call = exchange.calls[name]
            if call.error and call.error.kind == "down":
                self._skips[name].inc()
                continue
            self._calls[name].inc()
            self._spend[name].inc(call.cost)
            self._call_seconds.labels(name).observe(call.seconds)
            if call.error:
                self._failures[name].inc()
        for name in exchange.session.problems:
            self._problems[name].inc()
        for name in exchange.refusers:
            self._refusals[name].inc()
        self._note_who_is_up(exchange.calls)
        # An outage that is free must not make the decisions look cheap.
        if not decision.cost and (exchange.session.wanted or exchange.has_failed):
            return
        if decision.member:
            self._served[decision.member].inc()
        if decision.deferred:
            self._deferrals.inc()
        self._decision_cost.observe(decision.cost)
        if self._overspending:
            self._overspending.add(decision.cost)
            self._is_over.set(self._overspending.is_over)

    def _note_who_is_up(self, names: Iterable[str]) -> None:
        for name in names:
            self._is_up[name].set(not self._members[name].breaker.is_down)

    def text(self) -> bytes:
        self._note_who_is_up(name for name, own in self._members.items() if own.breaker.is_down)
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for family in self._source.collect():
            # Their times of creation would double the series, and several workers have none.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
            if family.name == _DECISION_COST:
                totals = {sample.name.removeprefix(_DECISION_COST): sample.value for sample in family.samples}
                mean = totals["_sum"] / totals["_count"] if totals["_count"] else float("nan")
                yield GaugeMetricFamily("votesack_mean_cost", "Of all decisions since the start.", mean)
        if self._budget is not None:
            yield GaugeMetricFamily("votesack_budget", "The limit on the mean cost.", self._budget)


def _merged(folder: Path) -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(folder))  # type: ignore[no-untyped-call]
    return registry

"""What /metrics tells Prometheus, and the warning that the budget is being overspent.

Several workers keep their counts in files, which are summed.
"""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from votesack.runtime.connect import Exchange, LiveEnsemble

# From a function to a model that thinks for minutes.
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_DECISION_COST = "votesack_decision_cost"
# Enough to see a rise of a tenth at a typical spread, and few enough to see it soon.
_WINDOW = 10_000
_FEWEST = 50
# It is tested after every decision, so the bar is far higher than for a single test.
_LEAST_Z = 4.5
# A lasting rise looks like one endless burst, and must not be excused as noise.
_MOST_CORRELATION = 0.96
_ROUNDING = 1e-9

_log = logging.getLogger("votesack")


class Metrics(Collector):
    """The counts of one gateway's requests, decisions and calls."""

    def __init__(self, live: LiveEnsemble, budget: float | None, shared_folder: Path | None) -> None:
        self._source = registry = CollectorRegistry()
        if shared_folder:
            self._source = MultiProcessCollector(None, str(shared_folder))  # type: ignore[no-untyped-call,assignment]
            _forget_dead_workers(shared_folder)
        self._callers = live.callers
        self._budget = budget
        expected = live.ensemble.expected
        self._overspending = (
            None if budget is None else Overspending(budget, expected.cost_spread if expected else 0)
        )

        def metric(kind: Callable[..., Any], name: str, meaning: str, *labels: str) -> Any:
            return kind(f"votesack_{name}", meaning, labels, registry=registry)

        def by_member(kind: Callable[..., Any], name: str, meaning: str) -> dict[str, Any]:
            """Each starts at 0, so that Prometheus sees its first rise."""
            family = metric(kind, name, meaning, "member")
            return {member: family.labels(member) for member in live.members}

        times, state = partial(Histogram, buckets=_SECONDS), partial(Gauge, multiprocess_mode="mostrecent")
        self._calls = by_member(Counter, "calls", "Calls to a member. Its retries count as one.")
        self._failures = by_member(Counter, "failures", "Calls that failed, timed out, or lost their client.")
        self._skips = by_member(Counter, "skips", "Calls that were not made, since the member was down.")
        self._refusals = by_member(Counter, "refusals", "Safety refusals.")
        self._is_up = by_member(state, "member_up", "0 while a member is skipped for being down or hung.")
        self._spend = by_member(Counter, "spend", "What the calls cost, in the ensemble's unit.")
        self._problems = by_member(Counter, "problems", "Replies that were not in the recorded form.")
        self._served = by_member(Counter, "served", "Decisions that were this member's answer.")
        self._call_seconds = by_member(times, "call_seconds", "The time of a call.")
        self._request_seconds = metric(times, "request_seconds", "The time of a request.", "status")
        self._requests = metric(
            Counter, "requests", "Chat requests. 499 means that the client hung up.", "status"
        )
        self._deferrals = metric(Counter, "deferrals", "Decisions that were deferred.")
        self._decision_cost = metric(Summary, "decision_cost", "The cost of a decision.")
        over = "1 while the mean cost of the latest decisions is over the budget beyond noise."
        # Each worker tests its own decisions, so the latest to speak would make it flap.
        self._is_over = metric(partial(Gauge, multiprocess_mode="livemax"), "over_budget", over)
        self._is_over.set(0)
        self._note_who_is_up(live.members)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._request_seconds.labels(status).observe(seconds)

    def count_exchange(self, exchange: Exchange) -> None:
        """Count a decision and its calls. One that was cancelled has no label, but its calls count."""
        decision = exchange.decision
        for name in decision.asked:
            call = exchange.calls[name]
            if call.error and call.error.kind == "down":
                self._skips[name].inc()
                continue
            self._calls[name].inc()
            self._spend[name].inc(call.bill)
            self._call_seconds[name].observe(call.seconds or 0)
            if call.error:
                self._failures[name].inc()
        for name in exchange.session.problems:
            self._problems[name].inc()
        for name in exchange.calls.refusers:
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
            self._is_up[name].set(not self._callers[name].breaker.is_down)

    def text(self) -> bytes:
        self._note_who_is_up(name for name, caller in self._callers.items() if caller.breaker.is_down)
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


def _forget_dead_workers(folder: Path) -> None:
    """Drop their warnings on cost. A worker starts whenever one has died. Windows has no such probe."""
    for file in folder.glob("gauge_live*.db") if os.name == "posix" else ():
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)


class Overspending:
    """Is the mean cost of the latest decisions over the budget, by more than chance would put it?

        z = (mean − budget) / √( variance / n · (1 + ρ) / (1 − ρ) )

    Requests come in bursts that cost alike, and ρ, the correlation of neighbouring costs, allows for that. It
    is 1 − (their mean squared difference) / (2 · variance).
    """

    def __init__(self, budget: float, recorded_spread: float) -> None:
        """A few decisions may all happen to cost the same, so the spread is at least the recorded one."""
        self.is_over = False
        self._budget = budget
        self._recorded_spread = recorded_spread
        self._costs = _Window()
        self._squares = _Window()
        self._squared_steps = _Window()

    def add(self, cost: float) -> None:
        """Note a decision's cost. It warns once, and again only after the mean has been within the budget."""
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
            latest = f"The mean cost of the last {count:,} decisions is {mean:.4g}"
            _log.warning("%s: over the budget of %.4g beyond noise.", latest, self._budget)

    def _standard_error(self) -> float:
        variance = self._squares.mean - self._costs.mean**2
        is_constant = variance <= _ROUNDING * self._squares.mean
        correlation = 0 if is_constant else 1 - self._squared_steps.mean / (2 * variance)
        correlation = min(max(correlation, 0), _MOST_CORRELATION)
        independent = len(self._costs.values) * (1 - correlation) / (1 + correlation)
        return math.sqrt(max(variance, self._recorded_spread**2) / independent)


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

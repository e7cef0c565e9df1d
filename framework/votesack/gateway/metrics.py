"""What /metrics tells Prometheus. Several workers keep their counts in files, which are summed."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from votesack.data.call import Call
from votesack.runtime.exchange import Exchange
from votesack.runtime.lineup import Lineup
from votesack.runtime.live import LiveEnsemble
from votesack.runtime.steering import agreement, reference_cost

# From a function to a model that thinks for minutes.
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_DECISION_COST = "votesack_decision_cost"


class Metrics(Collector):
    """The counts of one gateway's requests, decisions and calls."""

    def __init__(self, live: LiveEnsemble, shared_folder: Path | None) -> None:
        self._source = registry = CollectorRegistry()
        if shared_folder:
            self._source = MultiProcessCollector(None, str(shared_folder))  # type: ignore[no-untyped-call,assignment]
            _forget_dead_workers(shared_folder)
        self._live = live
        live.on_audit = self._count_call

        def metric(kind: Callable[..., Any], name: str, meaning: str, *labels: str) -> Any:
            return kind(f"votesack_{name}", meaning, labels, registry=registry)

        def labelled(kind: Callable[..., Any], name: str, meaning: str, label: str) -> Callable[[Any], Any]:
            return cache(metric(kind, name, meaning, label).labels)

        def by_member(kind: Callable[..., Any], name: str, meaning: str) -> Callable[[str], Any]:
            """Each starts at 0, so that Prometheus sees its first rise."""
            series = labelled(kind, name, meaning, "member")
            for member in live.lineup.members:
                series(member)
            return series

        times, state = partial(Histogram, buckets=_SECONDS), partial(Gauge, multiprocess_mode="mostrecent")
        self._calls = by_member(Counter, "calls", "Calls to a member, with audits. Retries count as one.")
        self._failures = by_member(Counter, "failures", "Calls that failed, timed out, or lost their client.")
        self._skips = by_member(Counter, "skips", "Calls that were not made, since the member was down.")
        self._refusals = by_member(Counter, "refusals", "Safety refusals.")
        self._is_up = by_member(state, "member_up", "0 while a member is skipped for being down or hung.")
        self._spend = by_member(Counter, "spend", "What the calls cost, in the ensemble's unit.")
        self._problems = by_member(Counter, "problems", "Replies that were not in the recorded form.")
        self._served = by_member(Counter, "served", "Decisions that were this member's answer.")
        self._call_seconds = by_member(times, "call_seconds", "The time of a call.")
        self._request_seconds = labelled(times, "request_seconds", "The time of a request.", "status")
        self._requests = labelled(
            Counter, "requests", "Chat requests. With 499, the client hung up.", "status"
        )
        self._deferrals = metric(Counter, "deferrals", "Decisions that were deferred.")
        self._decision_cost = metric(Summary, "decision_cost", "The cost of a decision.")
        over = "1 while the mean cost of the latest decisions is over the budget beyond noise."
        # Each worker tests its own decisions, so the latest to speak would make it flap.
        self._is_over = metric(partial(Gauge, multiprocess_mode="livemax"), "over_budget", over)
        self._is_over.set(0)
        self._note_who_is_up(live.lineup, live.lineup.members)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        self._request_seconds(status).observe(seconds)

    def count_exchange(self, exchange: Exchange) -> None:
        """Count a decision and its calls. One that was cancelled has no label, but its calls count."""
        decision = exchange.decision
        for name in decision.asked:
            self._count_call(exchange.calls[name])
        for name in exchange.session.problems:
            self._problems(name).inc()
        for name in exchange.calls.refusers:
            self._refusals(name).inc()
        self._note_who_is_up(exchange.lineup, exchange.calls)
        # An outage that is free must not make the decisions look cheap.
        if not decision.cost and (exchange.is_cut_short or exchange.has_failed):
            return
        if decision.member:
            self._served(decision.member).inc()
        if decision.deferred:
            self._deferrals.inc()
        self._decision_cost.observe(decision.cost)
        self._is_over.set(self._live.is_over_budget)

    def _count_call(self, call: Call) -> None:
        name = call.member
        if call.error and call.error.kind == "down":
            self._skips(name).inc()
            return
        self._calls(name).inc()
        self._spend(name).inc(call.bill)
        self._call_seconds(name).observe(call.seconds or 0)
        if call.error:
            self._failures(name).inc()

    def _note_who_is_up(self, lineup: Lineup, names: Iterable[str]) -> None:
        for name in names:
            self._is_up(name).set(not lineup.caller_of(name).breaker.is_down)

    def text(self) -> bytes:
        lineup = self._live.lineup
        down = [name for name in lineup.members if lineup.caller_of(name).breaker.is_down]
        self._note_who_is_up(lineup, down)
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
        version = GaugeMetricFamily("votesack_policy_info", "The policy in force.", labels=["version"])
        version.add_metric([self._live.version], 1)
        yield version
        for name, meaning, value in self._shared_figures():
            if value is not None:
                yield GaugeMetricFamily(f"votesack_{name}", meaning, value)

    def _shared_figures(self) -> Iterator[tuple[str, str, float | None]]:
        """Those that come from the account, which all workers share."""
        ladder, brief = self._live.lineup.ladder, self._live.lineup.brief
        yield "budget", "The limit on the mean cost.", ladder.budget
        yield "promise", "The least share of the requests that gets the reference's answer.", ladder.promise
        if brief is None:
            return
        with self._live.steering.shared as account:
            found, alone = agreement(account), reference_cost(account)
            spent, audits, audits_spent = account.spent, account.audits, account.audits_spent
        if found and brief.compares:
            yield "agreement", "The share of the requests that got the reference's answer.", found.estimate
            yield "agreement_low", "Its lower bound, at 90% confidence for all times.", found.low
            yield "agreement_high", "Its upper bound.", found.high
        yield "audits", "How many requests were audited.", audits
        yield "audits_cost", "What that cost.", audits_spent
        yield "savings", "What the reference alone would have cost, less the bill.", alone and alone - spent


def _forget_dead_workers(folder: Path) -> None:
    """Drop their warnings on cost. A worker starts whenever one has died. Windows has no such probe."""
    for file in folder.glob("gauge_live*.db") if os.name == "posix" else ():
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)

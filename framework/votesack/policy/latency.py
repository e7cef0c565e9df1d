"""How long decisions take, from the recorded time of each call.

    seconds = Σ over the rounds of asking ( the slowest call in that round )

A round is one `Ask`, whose members `connect` and the gateway call at once.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from votesack.config import Record
from votesack.data.examples import Sampling
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.plugin.rule import Ask, rounds_of
from votesack.policy.judged import Judged
from votesack.policy.service import Served, Service

# Where rounds must be followed row by row, a sample of this size stands for the rest.
_MOST_ROWS_FOLLOWED = 4000
_NOT_ASKED = -1
_RISK_AT_ONE_END = 0.025
# Even with a heavy tail, the mean seldom lies above this quantile.
_ABOVE_THE_MEAN = 0.9

_Seconds = Annotated[float | None, Field(exclude_if=lambda seconds: seconds is None)]


class Timing(Record):
    """The time that a decision takes. The figures are None unless its members' seconds were recorded."""

    mean_seconds: _Seconds = None
    p50_seconds: _Seconds = None
    p90_seconds: _Seconds = None
    p95_seconds: _Seconds = None
    p99_seconds: _Seconds = None

    def facts(self) -> dict[str, str]:
        """A line for a summary, if there are any figures."""
        if self.mean_seconds is None:
            return {}
        percentiles = f"half within {self.p50_seconds:.3g} s, and 95% within {self.p95_seconds:.3g} s"
        return {"Latency": f"{self.mean_seconds:.3g} s on average; {percentiles}"}


class Latency:
    """The seconds that each of some examples took to decide. Of `timed` of them, every call was measured."""

    def __init__(self, seconds: Floats, sampling: Sampling, timed: int) -> None:
        self.seconds = seconds
        self._timed = timed
        self._sampling = sampling
        self._weights = weights = np.ones(len(seconds)) if sampling.weights is None else sampling.weights
        self._order = np.argsort(seconds, kind="stable")
        self._shares = np.cumsum(weights[self._order]) / weights.sum()

    @classmethod
    def of(cls, service: Service, pool: Pool, served: Served | None = None) -> Self | None:
        """None unless all the members have seconds. `served` is a metered run on the pool, to spare one."""
        order = service.policy.panel.order
        if any(pool.call_seconds(member) is None for member in pool.positions(order)):
            return None
        if _may_regroup(service) and not _goes_by_labels(service) and pool.examples > _MOST_ROWS_FOLLOWED:
            pool, served = pool.sample(_MOST_ROWS_FOLLOWED), None
        service = service.quiet
        served = served or service.run(service.from_pool(pool)[0](metered=True))
        rounds = _rounds(service, pool, served)
        calls = np.array([pool.call_seconds(*pool.positions(name)) for name in order])
        seconds = np.zeros(pool.examples)
        for number in range(rounds.max() + 1):
            seconds += (calls * (rounds == number)).max(axis=0)
        assert pool.seconds is not None
        is_guessed = np.isnan([pool.seconds[pool.positions(name)[0]] for name in order]) & (rounds >= 0)
        return cls(seconds, pool.sampling, int(np.sum(~is_guessed.any(axis=0))))

    @classmethod
    def alone(cls, pool: Pool, member: int) -> Self:
        assert pool.seconds is not None
        return cls(
            np.asarray(pool.call_seconds(member)), pool.sampling, np.isfinite(pool.seconds[member]).sum()
        )

    @classmethod
    def joined(cls, parts: Sequence["Latency"]) -> Self:
        """The examples of all these parts of one table."""
        weights = np.hstack([part._weights for part in parts])
        groups = [part._sampling.groups for part in parts if part._sampling.groups is not None]
        sampling = Sampling(weights, np.hstack(groups) if groups else None)
        return cls(np.hstack([part.seconds for part in parts]), sampling, sum(part._timed for part in parts))

    def share_over(self, seconds: float) -> float:
        return float(np.average(self.seconds > seconds, weights=self._weights))

    def value(self, quantile: float | None) -> float:
        """The mean, or the least time within which this share of the decisions is made."""
        if quantile is None:
            return float(np.average(self.seconds, weights=self._weights))
        place = np.searchsorted(self._shares, quantile - 1e-9)
        return float(self.seconds[self._order[place]]) if place < len(self.seconds) else math.inf

    def interval(self, quantile: float | None) -> tuple[float, float]:
        """At 95%. The high end is infinite if the examples are too few to bound it."""
        # By this chance, even the slowest that was timed lies below the quantile.
        is_bounded = (quantile or _ABOVE_THE_MEAN) ** self._timed <= _RISK_AT_ONE_END
        if quantile is None:
            if not is_bounded:
                return 0.0, math.inf
            mean, margin = Judged.of_figures(self.seconds, self._sampling).mean_cost()
            # A sample from a heavy tail mostly lacks its worst. One more of the slowest allows for that.
            unseen = (self.seconds.max() - mean) / len(self.seconds)
            return max(0.0, mean - margin), mean + margin + unseen
        # Woodruff's method: the interval for the share that is in time becomes one for the time.
        is_in_time = np.empty(len(self.seconds))
        is_in_time[self._order] = self._shares <= quantile + 1e-9
        share = Judged.of_figures(is_in_time, self._sampling).interval()
        margin = share.value - share.low
        return self.value(max(0, quantile - margin)), self.value(
            quantile + margin
        ) if is_bounded else math.inf


def timing(latency: Latency | None) -> dict[str, Any]:
    """The fields of `Timing`."""
    if latency is None:
        return {}
    percentiles = {f"p{percent}_seconds": latency.value(percent / 100) for percent in (50, 90, 95, 99)}
    return {"mean_seconds": latency.value(None), **percentiles}


def _may_regroup(service: Service) -> bool:
    """Whether it may ask several members at once again, after the first round."""
    is_fixed = service.at_once or service.in_turn or len(service.policy.panel.order) < 3
    return service.policy.asks_in_groups and not is_fixed


def _goes_by_labels(service: Service) -> bool:
    policy = service.policy
    return not (policy.reads_details or policy.input_featurizers or policy.draws_lots)


def _rounds(service: Service, pool: Pool, served: Served) -> Ints:
    """Members × examples, in the panel's order: the round in which each was asked."""
    policy, order = service.policy, service.policy.panel.order
    place_of = {name: place for place, name in enumerate(order)}
    inputs = served.batch.inputs
    first = (policy.for_example(inputs.take(np.array([0]))) if inputs else policy).step({})
    opening = len(order) if service.at_once else len(first.names) if isinstance(first, Ask) else 0
    opening = 1 if service.in_turn else max(opening, 1)

    # A batch is asked member by member. So far, each call after the opening is a round of its own.
    rounds = np.full((len(order), pool.examples), _NOT_ASKED)
    calls = np.zeros(pool.examples, dtype=np.intp)
    for name, rows, _ in served.batch.heard:
        calls[rows] += 1
        rounds[place_of[name], rows] = np.maximum(calls[rows] - opening, 0)
    if not _may_regroup(service) or not (rows := np.flatnonzero(calls > opening + 1)).size:
        return rounds

    batch = service.from_pool(pool)[0](metered=False)
    answers = [batch.ask(name, rows) for name in order]
    firsts = pattern = np.arange(len(rows))
    if _goes_by_labels(service):
        codes = np.array([own.values for own in answers])
        _, firsts, pattern = np.unique(codes, axis=1, return_index=True, return_inverse=True)
    followed = rounds[:, rows[firsts]]
    for column, said in enumerate(zip(*(batch.each(own.take(firsts)) for own in answers), strict=True)):
        own = policy.for_example(inputs.take(rows[firsts[[column]]])) if inputs else policy
        for number, names in enumerate(rounds_of(own, dict(zip(order, said, strict=True)))[0]):
            followed[[place_of[name] for name in names], column] = number
    rounds[:, rows] = np.where(rounds[:, rows] == _NOT_ASKED, _NOT_ASKED, followed[:, pattern.ravel()])
    return rounds

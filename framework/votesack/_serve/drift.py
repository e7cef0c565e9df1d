"""Has anything moved since the ensemble was chosen, by more than chance would move it?

Each share, such as a member's accuracy, is compared between then and now by Fisher's exact test. The mean
cost and the metric get a z-test. Bonferroni's rule shares the chance of any false alarm among all the tests.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist

import numpy as np

from votesack._data.periods import periods_of
from votesack._data.pool import Pool
from votesack._data.types import Ints
from votesack._interfaces.intervals import Interval
from votesack._interfaces.metric import Metric
from votesack._plugin.config import Record
from votesack._serve.forms import Form
from votesack._serve.parts import Baseline, Counts
from votesack._serve.service import Served, Service

# The chance of any false alarm is shared out: most of it to what matters most, a member that got worse.
_FOR_FALLS, _FOR_THE_REST, _FOR_FORMS = 0.03, 0.01, 0.001
_SHARES = ("accuracy", "blanks", "agreement", "deferrals", "malformed replies")


class Drift(Record):
    """A figure that has moved beyond noise."""

    member: str | None
    """None for a figure of the whole ensemble."""
    figure: str
    expected: float
    found: float

    def __str__(self) -> str:
        form = ".1%" if self.figure in _SHARES else ".4g"
        verb = "rose" if self.found > self.expected else "fell"
        return (
            f"{self.member or 'The ensemble'}: {self.figure} {verb} from {self.expected:{form}} to "
            f"{self.found:{form}}"
        )


def observed(
    service: Service,
    pool: Pool,
    metric: Metric,
    estimate: Interval | None = None,
    served: Served | None = None,
) -> Baseline:
    """The figures on a pool whose truth is −1 where it is not known. `served` spares running it again."""
    new_batch, truth = service.quiet.from_pool(pool)
    served, everyone = served or service.run(new_batch(metered=True)), new_batch(metered=False)
    rows, decisions, spent = np.arange(pool.examples), served.proposed, served.batch.spent
    asked: dict[str, Ints] = dict.fromkeys(service.policy.panel.costs, rows[:0])
    for name, heard, _ in served.batch.heard:
        asked[name] = np.append(asked[name], heard)
    scale = _independent_share(pool, served)

    answers = {name: everyone.ask(name, rows).values for name in asked}

    def counts(name: str, rows: Ints) -> Counts:
        values, true = answers[name][rows], truth[rows]
        parts = (
            values < 0,
            (values == decisions[rows]) & (values >= 0),
            true >= 0,
            (values == true) & (true >= 0),
        )
        blank, agreeing, checked, right = (round(scale * np.count_nonzero(part)) for part in parts)
        return Counts(
            examples=round(scale * len(rows)), blank=blank, agreeing=agreeing, checked=checked, right=right
        )

    return Baseline(
        examples=round(scale * pool.examples),
        undecided=round(scale * np.count_nonzero(served.values < 0)),
        mean_cost=float(spent.mean()),
        cost_spread=float(spent.std()),
        metric=metric.model_dump(mode="json"),
        estimate=[estimate.value, estimate.low, estimate.high] if estimate else None,
        overall={name: counts(name, rows) for name in asked},
        when_asked={name: counts(name, heard) for name, heard in asked.items()},
    )


def _independent_share(pool: Pool, served: Served) -> float:
    """What an example counts for. A group counts as one, by Kish's count, and periods by how they differ."""
    share = 1.0 if pool.groups is None else pool.examples / np.sum(np.bincount(pool.groups) ** 2.0)
    if pool._sampling.time is None or pool.votes is None:
        return float(share)
    periods = periods_of(pool._sampling.time, pool.groups)
    for name in served.batch.policy.panel.order:
        hits = pool.votes.codes[pool.positions(name)[0]] == pool.votes.truth
        by_period = np.bincount(periods, hits - hits.mean())
        share = min(share, (pool.examples * hits.var() + 1) / (by_period @ by_period + 1))
    return float(share)


def malformed(before: Baseline, forms: Mapping[str, Form], served: Served) -> Iterator[Drift]:
    examples = served.batch.examples
    for name, sentences in served.batch.problems.items():
        usual = forms[name].malformed
        _, rise = _tails(math.ceil(usual * before.examples), before.examples, len(sentences), examples)
        if rise < _FOR_FORMS / len(before.overall):
            yield Drift(
                member=name, figure="malformed replies", expected=usual, found=len(sentences) / examples
            )


def drifts(before: Baseline, now: Baseline, metric: Metric) -> list[Drift]:
    shares: list[tuple[str | None, str, tuple[int, int], tuple[int, int]]] = [
        (None, "deferrals", (before.undecided, before.examples), (now.undecided, now.examples))
    ]
    watched = shares[:0]
    for name, overall in now.overall.items():
        asked = now.when_asked[name]
        # A log of the ensemble at work is blank wherever a member was not needed.
        is_log = (
            overall.examples > asked.examples
            and overall.blank - asked.blank >= overall.examples - asked.examples
        )
        old, new = (before.when_asked[name], asked) if is_log else (before.overall[name], overall)
        shares.append((name, "blanks", (old.blank, old.examples), (new.blank, new.examples)))
        if old.checked and new.checked:
            watched.append((name, "accuracy", (old.right, old.checked), (new.right, new.checked)))
        else:
            watched.append((name, "agreement", (old.agreeing, old.examples), (new.agreeing, new.examples)))

    level, found = _FOR_THE_REST / (2 * len(shares) + len(watched) + 4), []
    for tests, level_for_a_fall in ((watched, _FOR_FALLS / len(watched)), (shares, level)):
        for member, figure, (hits, total), (new_hits, new_total) in tests:
            if total and new_total:
                fall, rise = _tails(hits, total, new_hits, new_total)
                if fall < level_for_a_fall or rise < level:
                    found.append(
                        Drift(member=member, figure=figure, expected=hits / total, found=new_hits / new_total)
                    )
    quantile = -NormalDist().inv_cdf(level)
    noise = (
        math.hypot(before.cost_spread, now.cost_spread)
        / math.sqrt(2)
        * math.sqrt(1 / max(before.examples, 1) + 1 / max(now.examples, 1))
    )
    if abs(now.mean_cost - before.mean_cost) > quantile * noise + 0.01 * before.mean_cost:
        found.append(Drift(member=None, figure="mean cost", expected=before.mean_cost, found=now.mean_cost))
    if before.estimate and now.estimate and before.metric == now.metric:
        noise = math.hypot(*((high - low) / 3.92 for _, low, high in (before.estimate, now.estimate)))
        if abs(now.estimate[0] - before.estimate[0]) > quantile * noise:
            found.append(
                Drift(member=None, figure=metric.kind, expected=before.estimate[0], found=now.estimate[0])
            )
    return found


def _tails(hits: int, total: int, new_hits: int, new_total: int) -> tuple[float, float]:
    """Fisher's exact test, with mid-p values: the chance of so few new hits, and of so many."""
    both = hits + new_hits
    reach = int(40 + 20 * math.sqrt(min(total, new_total)))
    middle = round(both * new_total / (total + new_total))
    counts = np.arange(
        max(0, both - total, middle - reach), min(both, new_total, middle + reach) + 1, dtype=float
    )
    ratios = (
        (both - counts[:-1])
        * (new_total - counts[:-1])
        / ((counts[:-1] + 1) * (total - both + counts[:-1] + 1))
    )
    logs = np.append(0, np.log(ratios).cumsum())
    chances = np.exp(logs - logs.max())
    fall = float((chances[counts < new_hits].sum() + chances[counts == new_hits].sum() / 2) / chances.sum())
    return fall, 1 - fall

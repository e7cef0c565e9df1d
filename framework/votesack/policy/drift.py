"""Has anything moved since the ensemble was chosen, by more than chance would move it?

Each share, such as a member's accuracy, is compared between then and now by Fisher's exact test. The mean
cost, the metric and mean scores get a z-test. Bonferroni's rule shares the chance of any false alarm among
all the tests.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack.config import Config, Record
from votesack.data.examples import InputColumn, periods_of, random_rows
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted
from votesack.plugin.featurizer import Featurizer, SparseFeatures, dense_columns
from votesack.plugin.metric import Metric
from votesack.policy.forms import Form
from votesack.policy.service import Served, Service

# The chance of any false alarm is shared out: most of it to what matters most, a member that got worse.
_FOR_FALLS, _FOR_THE_REST, _FOR_INPUTS, _FOR_FORMS = 0.03, 0.01, 0.008, 0.001
_SHARES = ("accuracy", "pass rate", "blanks", "agreement", "share served", "deferrals", "malformed replies")
# More would only dilute the tests.
_MOST_INDICATORS = 48
# Enough to see a share move by two points.
_MOST_ROWS = 10_000
# One row in so many chooses the features. It is not counted, since the commonest there are so by luck too.
_CHOOSING = 5
# A featurizer drops rare values. One that is seen so often in those rows is kept whatever the others hold.
_FEWEST_CHOOSING = 4
_LONGEST_NAMED = 40

_Count = Annotated[int, Field(ge=0, le=10**12)]


class Moments(Config):
    mean: float
    spread: float
    """The standard deviation."""


class Mix(Config):
    """How often each of an input's commonest features lies above 0, the average. It holds no values."""

    examples: _Count
    blank: _Count
    """Those with none of these features, as for a blank or a rare category."""
    features: list[Annotated[int, Field(ge=0)]]
    above: list[_Count]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if len(self.features) != len(self.above):
            raise ValueError("each feature needs a count")
        if max([self.blank, *self.above]) > self.examples:
            raise ValueError("no count may pass the number of examples")
        return self


class Counts(Config):
    """A member's record on some examples."""

    examples: _Count
    blank: _Count
    agreeing: _Count
    """With the ensemble's decision."""
    checked: _Count
    """Those of the examples whose truth is known."""
    right: _Count
    scores: Moments | None = None
    """In a scored pool, where `checked` counts the known scores and `right` the passes."""

    @model_validator(mode="after")
    def _are_parts_of_the_whole(self) -> Self:
        if max(self.blank, self.agreeing, self.checked) > self.examples or self.right > self.checked:
            raise ValueError("no count may pass the number of examples")
        return self


class Baseline(Config):
    """How the ensemble and its members did when it was chosen, for `evaluate` to compare with."""

    examples: _Count
    undecided: _Count
    """Examples that were deferred, or got no decision."""
    mean_cost: float
    cost_spread: float
    """The standard deviation of an example's cost."""
    metric: dict[str, Any]
    estimate: Annotated[list[float], Field(min_length=3, max_length=3)] | None
    """The estimate's value, low and high, if there was one on the truth."""
    overall: dict[str, Counts]
    when_asked: dict[str, Counts]
    inputs: dict[str, Mix] = Field(default={})


class Drift(Record):
    """A figure that has moved beyond noise."""

    member: str | None
    """None for a figure of the whole ensemble."""
    figure: str
    expected: float
    found: float
    input: str | None = None
    """The input whose mix has moved, if that is what this is about. The figure is what moved most clearly."""
    requirement: str | None = Field(default=None, exclude_if=lambda text: text is None)
    """The requirement that is broken, if that is what this is about. `expected` is then its limit."""

    def __str__(self) -> str:
        if self.requirement:
            return f"The ensemble: {self.figure} is {self.found:.4g}, which breaks '{self.requirement}'"
        form = ".1%" if self.input or self.figure in _SHARES else ".4g"
        verb = "rose" if self.found > self.expected else "fell"
        subject = (
            f"The mix of the input {quoted(self.input)}" if self.input else self.member or "The ensemble"
        )
        return f"{subject}: {self.figure} {verb} from {self.expected:{form}} to {self.found:{form}}"


def baseline_of(service: Service, pool: Pool, metric: Metric, served: Served | None = None) -> Baseline:
    """What to expect of the ensemble: the `observed` figures, with the mix of each input."""
    columns, independent = pool.inputs.columns if pool.inputs else {}, _independent_share(pool, service)
    featurizers = service.policy.input_featurizers
    mixes = {name: _mix_of(featurizers[name], columns[name], independent) for name in featurizers}
    return observed(service, pool, metric, served).model_copy(update={"inputs": mixes})


def observed(service: Service, pool: Pool, metric: Metric, served: Served | None) -> Baseline:
    """The figures on a pool whose truth is −1 where it is not known. `served` spares running it again."""
    new_batch, truth = service.quiet.from_pool(pool)
    served = served or service.run(new_batch(metered=True))
    batch, everything = served.batch, np.ones(pool.examples, dtype=bool)
    scale = _independent_share(pool, service)
    overall, when_asked = {}, {}
    for name in service.policy.panel.costs:
        values = batch.recorded[name].values
        if screen := service.screens.get(name):
            values = screen.without_strays(values, batch.labels)
        is_checked, is_right, scores = truth >= 0, values == truth, None
        if pool.scores:
            scores = pool.scores.values[pool.positions(name)[0]]
            # A blank answer has a count of its own, and a log gives it no score.
            is_checked, is_right = ~np.isnan(scores) & (values >= 0), scores == 1
        is_agreeing = (values == served.proposed) & (values >= 0)
        marks = np.array([everything, values < 0, is_agreeing, is_checked, is_checked & is_right])
        overall[name] = _counted(marks, scores, scale)
        when_asked[name] = _counted(marks & batch.was_asked(name), scores, scale)
    return Baseline(
        examples=round(scale * pool.examples),
        undecided=round(scale * np.count_nonzero(served.values < 0)),
        mean_cost=float(batch.spent.mean()),
        cost_spread=float(batch.spent.std()),
        metric=metric.model_dump(mode="json"),
        estimate=None,
        overall=overall,
        when_asked=when_asked,
    )


def _counted(marks: NDArray[np.bool_], scores: Floats | None, scale: float) -> Counts:
    """`marks` has a row for each count of `Counts`, in their order. An example counts for `scale`."""
    examples, blank, agreeing, checked, right = (round(scale * np.count_nonzero(row)) for row in marks)
    moments = None
    if scores is not None:
        known = scores[is_checked] if (is_checked := marks[3]).any() else np.zeros(1)
        moments = Moments(mean=known.mean(), spread=known.std())
    return Counts(
        examples=examples, blank=blank, agreeing=agreeing, checked=checked, right=right, scores=moments
    )


def _independent_share(pool: Pool, service: Service) -> float:
    """What an example counts for. A group counts as one, by Kish's count, and periods by how they differ."""
    share = 1.0 if pool.groups is None else pool.examples / np.sum(np.bincount(pool.groups) ** 2.0)
    if pool.sampling.time is None or pool.replies is None:
        return float(share)
    periods = periods_of(pool.sampling.time, pool.groups)
    for name in service.policy.panel.order:
        hits = pool.hits(pool.positions(name)[0])
        # The pseudo-count below is one hit.
        hits = hits / (np.ptp(hits) or 1)
        by_period = np.bincount(periods, hits - hits.mean())
        share = min(share, (pool.examples * hits.var() + 1) / (by_period @ by_period + 1))
    return float(share)


def malformed(before: Baseline, forms: Mapping[str, Form], served: Served) -> Iterator[Drift]:
    examples = served.batch.examples
    for name, sentences in served.batch.problems.items():
        usual, found = forms[name].malformed, len(sentences) / examples
        _, rise = _tails(math.ceil(usual * before.examples), before.examples, len(sentences), examples)
        if rise < _FOR_FORMS / len(before.overall):
            yield Drift(member=name, figure="malformed replies", expected=usual, found=found)


def moved_inputs(before: Baseline, service: Service, pool: Pool) -> Iterator[Drift]:
    """For each input whose mix has moved, the share that moved most clearly."""
    columns, independent = pool.inputs.columns if pool.inputs else {}, _independent_share(pool, service)
    for name in filter(columns.__contains__, before.inputs):
        mix = before.inputs[name]
        column = columns[name][random_rows(len(columns[name]), _MOST_ROWS)]
        transformed = service.policy.input_featurizers[name].transform(column)
        if max(mix.features, default=-1) >= transformed.shape[1]:
            raise VotesackError("what was expected of an input is about features that its featurizer lacks")
        if not (mix.examples and (total := round(independent * len(column)))):
            continue
        features = dense_columns(transformed, np.array(mix.features, dtype=np.intp))
        # Indicators × examples. The first is for having none of the features.
        holds = np.vstack([~features.any(axis=1), features.T > 0])
        old = [mix.blank, *mix.above]
        new = [round(independent * count) for count in holds.sum(axis=1).tolist()]
        chances = [min(_tails(then, mix.examples, now, total)) for then, now in zip(old, new, strict=True)]
        clearest = int(np.lexsort((new, old, chances))[0])
        if chances[clearest] < _FOR_INPUTS / (2 * len(chances) * len(before.inputs)):
            figure = _share_in_words(column[holds[clearest]], is_blank=not clearest)
            expected, found = old[clearest] / mix.examples, new[clearest] / total
            yield Drift(member=None, input=name, figure=figure, expected=expected, found=found)


def _share_in_words(cells: InputColumn, *, is_blank: bool) -> str:
    values = set(cells.tolist()) if cells.ndim == 1 else set()
    if len(values) == 1 and 0 < len(value := values.pop()) <= _LONGEST_NAMED:
        return f"the share of {value!r}"
    which = "of blank, rare or unseen values" if is_blank else "with one of its common features"
    return f"the share {which}"


def _mix_of(featurizer: Featurizer, column: InputColumn, independent: float) -> Mix:
    """Count an input's commonest features. `independent` is what an example counts for."""
    column = column[random_rows(len(column), _MOST_ROWS)]
    choosing = random_rows(len(column), -(-len(column) // _CHOOSING))
    sample = featurizer.transform(column[choosing])
    if isinstance(sample, SparseFeatures):
        counts = np.bincount(sample.columns, minlength=sample.shape[1])
    else:
        counts = np.count_nonzero(sample, axis=0)
    most = min(_MOST_INDICATORS, np.count_nonzero(counts >= _FEWEST_CHOOSING))
    commonest = np.argsort(-counts, kind="stable")[:most]
    features = dense_columns(featurizer.transform(np.delete(column, choosing, axis=0)), commonest)
    return Mix(
        examples=round(independent * len(features)),
        blank=round(independent * np.count_nonzero(~features.any(axis=1))),
        features=commonest.tolist(),
        above=np.rint(independent * (features > 0).sum(axis=0)).astype(int).tolist(),
    )


class _Comparison(NamedTuple):
    """A figure then and now, with its chances of falling and of rising so far if nothing had changed."""

    drift: Drift
    fall: float
    rise: float


def drifts(before: Baseline, now: Baseline, metric: Metric) -> Iterator[Drift]:
    """The figures of the members, and then of the ensemble, that have moved beyond noise."""
    undecided = (before.undecided, before.examples), (now.undecided, now.examples)
    shares, qualities = [_share_test(None, "deferrals", *undecided)], []
    for name, overall in now.overall.items():
        old, new = before.overall[name], overall
        if _is_log(overall, now.when_asked[name]):
            old, new = before.when_asked[name], now.when_asked[name]
        shares.append(_share_test(name, "blanks", (old.blank, old.examples), (new.blank, new.examples)))
        qualities.append(_quality_test(name, old, new, metric))

    level = _FOR_THE_REST / (2 * len(shares) + len(qualities) + 4)
    for tests, level_for_a_fall in ((qualities, _FOR_FALLS / len(qualities)), (shares, level)):
        for drift, fall, rise in filter(None, tests):
            if fall < level_for_a_fall or rise < level:
                yield drift
    quantile = -NormalDist().inv_cdf(level)
    noise = _noise(before.cost_spread, before.examples, now.cost_spread, now.examples)
    if abs(now.mean_cost - before.mean_cost) > quantile * noise + 0.01 * before.mean_cost:
        yield Drift(member=None, figure="mean cost", expected=before.mean_cost, found=now.mean_cost)
    if before.estimate and now.estimate and before.metric == now.metric:
        noise = math.hypot(*((high - low) / 3.92 for _, low, high in (before.estimate, now.estimate)))
        expected, found = before.estimate[0], now.estimate[0]
        if abs(found - expected) > quantile * noise:
            yield Drift(member=None, figure=metric.heading, expected=expected, found=found)


def _is_log(overall: Counts, asked: Counts) -> bool:
    """Whether these counts come from a log, which has no answer or score where a member was not needed."""
    unasked = overall.examples - asked.examples
    has_only_needed_scores = overall.scores is not None and 0 < overall.checked <= asked.checked
    return unasked > 0 and (overall.blank - asked.blank >= unasked or has_only_needed_scores)


def _quality_test(name: str, old: Counts, new: Counts, metric: Metric) -> _Comparison | None:
    if not (old.checked and new.checked):
        figure = "share served" if old.scores else "agreement"
        return _share_test(name, figure, (old.agreeing, old.examples), (new.agreeing, new.examples))
    if not (old.scores and new.scores) or metric.is_share:
        figure = "pass rate" if old.scores else "accuracy"
        return _share_test(name, figure, (old.right, old.checked), (new.right, new.checked))
    noise = _noise(old.scores.spread, old.checked, new.scores.spread, new.checked)
    # Two runs of one constant score differ by rounding.
    noise += 1e-9 * abs(old.scores.mean) + 1e-300
    fall = NormalDist().cdf((new.scores.mean - old.scores.mean) / noise)
    drift = Drift(member=name, figure="mean score", expected=old.scores.mean, found=new.scores.mean)
    return _Comparison(drift, fall, 1 - fall)


def _share_test(
    member: str | None, figure: str, old: tuple[int, int], new: tuple[int, int]
) -> _Comparison | None:
    """Compare a share then and now, each as its hits and its total. None if either has no examples."""
    if not (old[1] and new[1]):
        return None
    drift = Drift(member=member, figure=figure, expected=old[0] / old[1], found=new[0] / new[1])
    return _Comparison(drift, *_tails(*old, *new))


def _noise(spread: float, count: int, new_spread: float, new_count: int) -> float:
    """The standard error of the difference of two means."""
    pooled_spread = math.hypot(spread, new_spread) / math.sqrt(2)
    return pooled_spread * math.sqrt(1 / max(count, 1) + 1 / max(new_count, 1))


def _tails(hits: int, total: int, new_hits: int, new_total: int) -> tuple[float, float]:
    """Fisher's exact test, with mid-p values: the chance of so few new hits, and of so many."""
    both = hits + new_hits
    reach = int(40 + 20 * math.sqrt(min(total, new_total)))
    middle = round(both * new_total / (total + new_total))
    counts = np.arange(max(0, both - total, middle - reach), min(both, new_total, middle + reach) + 1.0)
    below = counts[:-1]
    ratios = (both - below) * (new_total - below) / ((below + 1) * (total - both + below + 1))
    logs = np.append(0, np.log(ratios).cumsum())
    chances = np.exp(logs - logs.max())
    fall = float((chances[counts < new_hits].sum() + chances[counts == new_hits].sum() / 2) / chances.sum())
    return fall, 1 - fall

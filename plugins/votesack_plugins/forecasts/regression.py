"""Regresses the traits on each input in turn, the narrowest first, and each on what the earlier ones left.

Each input gets its own penalty for each trait. One that gains nothing beyond noise is left out.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.forecasts.forecast import LARGEST_WEIGHT, Regression, set_of, tickets_of
from votesack_plugins.voting.softmax import Floats32

# MERGED Ridge regression without an intercept, for many targets and folds at once.
#
#     ( XᵀW_f X + penalty · I ) b = XᵀW_f y,       W_f = the examples' counts, and 0 in the fold f
#
# Conjugate gradients need only products with X, so the time is linear in its entries. Penalties are tried from
# the largest down, each starting from the last one's solution.

# The loss is flat around its least, so finer steps gain nothing.
_PENALTY_RATIO = 4.0
# In mean squares of an example's features. Below this, nothing is shrunk any more.
_LEAST_PENALTY = 0.05
# In nats: a target is given up once it is so far below its best.
_PATIENCE = 1.5
# A feature with so many examples is not rare, whatever the featurizer.
_SURELY_KEPT = 5
# Of the residual, as a part of the right-hand side. Stopping early is only a little more shrinkage.
_TOLERANCE, _MOST_STEPS = 0.02, 40


class Validated(NamedTuple):
    """By target, at its best penalty."""

    penalties: Floats
    gains: Floats
    """In nats, over predicting 0."""
    predictions: Floats32
    """Examples × targets, each from the folds that do not hold it."""


class Ridge:
    def __init__(self, features: plugin.Features, counts: Floats) -> None:
        self.width = features.shape[1]
        self._counts = counts.astype(np.float32)
        if isinstance(features, plugin.SparseFeatures):
            entries = features.values.astype(np.float32), (features.rows, features.columns)
            self._matrix = sparse.csr_array(entries, shape=features.shape)
        else:
            self._matrix = np.asarray(features, dtype=np.float32)
        self._squares: Floats32 = (self._matrix**2).T @ self._counts

    def validated(self, targets: Floats32, folds: Ints) -> Validated:
        """`targets` are examples × targets, and `folds` number the examples' folds from 0."""
        count, total = targets.shape[1], float(self._squares.sum())
        best = Validated(np.full(count, np.inf), np.zeros(count), np.zeros_like(targets))
        if not total:
            return best
        spreads = self._counts @ targets**2 / self._counts.sum()
        active = np.flatnonzero(spreads > 1e-12)
        seen = self._seen(folds, int(folds.max()) + 1)
        sides = self._right_sides(targets[:, active], seen)
        weights = np.zeros_like(sides)
        # At the sum of all the eigenvalues, each direction would be shrunk by more than half.
        penalty = total / _PENALTY_RATIO**2
        while active.size and penalty > _LEAST_PENALTY * total / self._counts.sum() / self.width**0.5:
            weights = self._solved(sides, seen, np.full(len(active), penalty, dtype=np.float32), weights)
            predictions = self._times(weights)[np.arange(len(folds)), folds]
            saved = self._counts @ (predictions * (2 * targets[:, active] - predictions))
            gains = saved / (2 * spreads[active])
            is_better = gains > best.gains[active]
            better = active[is_better]
            best.penalties[better] = penalty
            best.gains[better] = gains[is_better]
            best.predictions[:, better] = predictions[:, is_better]
            goes_on = gains > best.gains[active] - _PATIENCE
            active, sides, weights = active[goes_on], sides[..., goes_on], weights[..., goes_on]
            penalty /= _PENALTY_RATIO
        return best

    def weights(self, targets: Floats32, penalties: Floats, folds: Ints, count: int) -> Floats32:
        """Features × folds × targets, each fitted without that fold. A single fold leaves nothing out."""
        seen = self._seen(folds, count) if count > 1 else self._counts[:, np.newaxis]
        sides = self._right_sides(targets, seen)
        weights = self._solved(sides, seen, penalties.astype(np.float32), np.zeros_like(sides))
        if sparse.issparse(self._matrix) and count > 1:
            # A featurizer drops rare features. It would have dropped one that only this fold makes common.
            is_present = (self._matrix != 0).T.astype(np.float32)
            overall, without_fold = is_present.sum(axis=1), is_present @ (seen > 0)
            fewest = min(overall[overall > 0].min(), _SURELY_KEPT)
            weights *= (without_fold >= fewest)[:, :, np.newaxis]
        return weights

    def _seen(self, folds: Ints, count: int) -> Floats32:
        """Examples × folds."""
        return np.asarray(self._counts[:, np.newaxis] * (folds[:, np.newaxis] != np.arange(count)))

    def _right_sides(self, targets: Floats32, seen: Floats32) -> Floats32:
        return self._back(seen[:, :, np.newaxis] * targets[:, np.newaxis])

    def _times(self, weights: Floats32) -> Floats32:
        """From features × folds × targets to examples × folds × targets."""
        return _product(self._matrix, weights)

    def _back(self, figures: Floats32) -> Floats32:
        return _product(self._matrix.T, figures)

    def _solved(self, sides: Floats32, seen: Floats32, penalties: Floats32, start: Floats32) -> Floats32:
        """Preconditioned by the diagonal, which solves a one-hot design in a step."""

        def applied(weights: Floats32) -> Floats32:
            fitted = self._times(weights)
            fitted *= seen[:, :, np.newaxis]
            return np.asarray(self._back(fitted) + penalties * weights)

        scaling = 1 / (self._squares[:, np.newaxis, np.newaxis] + penalties)
        weights = start.copy()
        residuals = sides - applied(start) if start.any() else sides.copy()
        direction = residuals * scaling
        size, enough = _dot(residuals, direction), _TOLERANCE**2 * _dot(sides, sides * scaling)
        for _ in range(_MOST_STEPS):
            if (size <= enough).all():
                break
            image = applied(direction)
            step = size / (_dot(direction, image) + 1e-30)
            weights += step * direction
            residuals -= step * image
            scaled = residuals * scaling
            size, size_before = _dot(residuals, scaled), size
            direction = scaled + size / (size_before + 1e-30) * direction
        return weights


def _product(matrix: "Floats32 | sparse.sparray", stack: Floats32) -> Floats32:
    rows, folds, targets = stack.shape
    product = matrix @ stack.reshape(rows, folds * targets)
    return np.asarray(product).reshape(matrix.shape[0], folds, targets)


def _dot(first: NDArray[Any], second: NDArray[Any]) -> Floats32:
    return np.asarray(np.einsum("pft,pft->ft", first, second))


# MERGED The examples that a forecast is fitted on, and how they are kept apart.

# Fewer where these many rows × members, or × numbers, would be too slow.
_MOST_ROWS, _MOST_CELLS = 20_000, 10_000_000
_FOLDS = 5
# Fewer values than this make too coarse a lottery.
_VALUES_FOR_LOTS = 50
# Groups of up to so many are taken for near copies. Featurizers see too few of each to keep its own words.
_NEAR_COPIES, _SEEN_OF_EACH = 20, 2


class Sample:
    """
    Attributes:
        lots: The input whose hash is an example's ticket, if any has enough values.
        tells_apart: Whether that hash differs between most of the independent examples.
        folds: For cross-validation. They keep groups whole; or without any, the copies of that input.
        for_featurizers: Places among the rows.
    """

    def __init__(self, pool: votesack.Pool, inputs: plugin.Inputs, counts: Floats | None) -> None:
        widest = max(len(pool), *(column.size // len(column) for column in inputs.columns.values()))
        order = np.random.default_rng(0).permutation(pool.examples)
        self.rows = order[: min(_MOST_ROWS, _MOST_CELLS // widest)]
        self.counts = np.ones(len(self.rows)) if counts is None else counts[self.rows]
        self.inputs = inputs.take(self.rows)
        units = _numbered(self.rows if pool.groups is None else pool.groups[self.rows])

        tickets = {name: tickets_of(column) for name, column in sorted(self.inputs.columns.items())}
        distinct = {name: len(np.unique(own)) for name, own in tickets.items()}
        fine = [name for name in distinct if distinct[name] >= max(_VALUES_FOR_LOTS, (units.max() + 1) / 2)]
        # The coarsest of those: a prompt keeps its copies together, and an id beside it would not.
        chosen = min(fine, key=distinct.__getitem__) if fine else max(distinct, key=distinct.__getitem__)
        self.lots = chosen if distinct[chosen] >= _VALUES_FOR_LOTS else None
        self.tells_apart = bool(fine)
        self.tickets = tickets[chosen]

        self.for_featurizers = np.arange(len(units))
        if pool.groups is None:
            units = _numbered(self.tickets) if fine else np.arange(len(units))
        elif len(units) <= _NEAR_COPIES * (units.max() + 1):
            by_group = np.argsort(units, kind="stable")
            places_in_group = np.arange(len(units)) - np.searchsorted(units[by_group], units[by_group])
            self.for_featurizers = np.sort(by_group[places_in_group < _SEEN_OF_EACH])
        self.folds = units % _FOLDS


def _numbered(values: Floats | Ints) -> Ints:
    return np.unique(values, return_inverse=True)[1]


# Each set of weights loses a tenth of the examples.
_SETS = 10
# With so many examples for each feature, a fit is nearly as good on new ones, and needs no sets.
_EXAMPLES_PER_FEATURE = 30
# In nats: what a trait must gain from an input. Noise passes one time in ten, and is then shrunk hard.
_TRAIT_GAIN = 1.0
# What all traits must gain beyond that: so much, and so much for each. Noise passes about one time in 100.
_INPUT_GAIN, _FOR_EACH_TRAIT = 5.0, 0.45
# For all inputs together, which keeps the saved file under 2 MB. A weight seldom has over three characters.
_MOST_BYTES, _BYTES_PER_WEIGHT = 1_400_000, 5


class Regressed(NamedTuple):
    """One input."""

    regression: Regression
    """Without traits if the input tells nothing."""
    predictions: Floats32
    """Examples × its traits, cross-validated."""
    is_flattered: bool = False
    """Whether it is wide, but could not be cross-fitted."""


def regressed(sample: Sample, traits: Floats32) -> dict[str, Regressed]:
    designs = {name: _design(sample, name) for name in sample.inputs.columns}
    left, room, found = traits.copy(), _MOST_BYTES, {}
    for name in sorted(designs, key=lambda name: (designs[name][1].width, name)):
        featurizer, ridge = designs[name]
        validated = ridge.validated(left, sample.folds)
        excess = np.maximum(validated.gains - _TRAIT_GAIN, 0)
        if excess.sum() < _INPUT_GAIN + _FOR_EACH_TRAIT * len(excess):
            found[name] = Regressed(Regression(featurizer=featurizer), left[:, :0])
            continue
        is_wide = ridge.width * _EXAMPLES_PER_FEATURE > len(sample.rows)
        sets = _SETS if is_wide and sample.tells_apart else 1

        fixed, per_trait = _bytes_of(featurizer), sets * ridge.width * _BYTES_PER_WEIGHT
        if fixed + per_trait > room:
            raise votesack.VotesackError(f"inputs: with {name!r}, they are too many to save; leave some out")
        most = max(1, (room // (len(designs) - len(found)) - fixed) // per_trait)
        kept = np.argsort(-excess)[: min(most, np.count_nonzero(excess))]
        room -= fixed + len(kept) * per_trait

        weights = ridge.weights(left[:, kept], validated.penalties[kept], set_of(sample.tickets, sets), sets)
        predictions = validated.predictions[:, kept]
        found[name] = Regressed(_saved(featurizer, kept, weights), predictions, is_wide and sets == 1)
        left[:, kept] -= predictions
    return {name: found[name] for name in designs}


def _design(sample: Sample, name: str) -> tuple[plugin.Featurizer, Ridge]:
    column = sample.inputs.columns[name]
    featurizer = plugin.Featurizer.of(sample.inputs.featurizers[name]).fit(column[sample.for_featurizers])
    return featurizer, Ridge(featurizer.transform(column), sample.counts)


def _bytes_of(featurizer: plugin.Featurizer) -> int:
    """When it is saved, each string in a list stands indented on a line of its own."""
    text = featurizer.model_dump_json()
    return len(text) + text.count(",") + 14 * text.count('","')


def _saved(featurizer: plugin.Featurizer, traits: Ints, weights: Floats32) -> Regression:
    """From features × sets × traits."""
    scales = [float(f"{largest / LARGEST_WEIGHT:.5g}") or 1.0 for largest in np.abs(weights).max(axis=(0, 1))]
    whole = np.rint(weights / scales).astype(int).transpose(1, 2, 0)
    return Regression(featurizer=featurizer, traits=traits.tolist(), scales=scales, weights=whole.tolist())


# MERGED The members' scores and costs as a few principal components, which are called traits.
#
# The first is mostly an example's difficulty, and the others are specialities.

_SKILL_TRAITS, _COST_TRAITS = 24, 4
# A trait of 0.1 is a cost of twice the mean. At usual prices that matters about as much as 0.1 of skill.
_COST_SCALE = 0.1
# A few huge bills would otherwise be all that is fitted.
_COST_QUANTILE = 0.99


class Traits(NamedTuple):
    values: Floats32
    """Examples × traits."""
    skill: Floats
    cost: Floats
    """Both are members × traits."""


def traits_of(pool: votesack.Pool, sample: Sample, scores: Floats, *, with_costs: bool) -> Traits:
    """From members × examples centred scores."""
    costs = _relative_costs(pool, sample) if with_costs else np.zeros_like(scores)
    by_skill = _components(scores, sample.counts, _SKILL_TRAITS)
    by_cost = _components(costs, sample.counts, _COST_TRAITS)
    return Traits(
        np.hstack([scores.T @ by_skill, _COST_SCALE * costs.T @ by_cost]).astype(np.float32),
        np.hstack([by_skill, np.zeros_like(by_cost)]),
        np.hstack([np.zeros_like(by_skill), by_cost / _COST_SCALE]),
    )


def _components(centred: Floats, counts: Floats, most: int) -> Floats:
    """Members × components, by falling variance."""
    variances, directions = np.linalg.eigh((centred * counts) @ centred.T)
    return np.asarray(directions[:, variances > 1e-9 * variances[-1]][:, ::-1][:, :most])


def _relative_costs(pool: votesack.Pool, sample: Sample) -> Floats:
    """Members × examples: each call's cost over its member's mean, less 1."""
    relative = np.zeros((len(pool), len(sample.rows)))
    for member in range(len(pool)):
        if (recorded := pool.call_costs(member)) is not None and np.ptp(bills := recorded[sample.rows]):
            capped = np.minimum(bills, np.quantile(bills, _COST_QUANTILE))
            if mean := np.average(capped, weights=sample.counts):
                relative[member] = capped / mean - 1
    return relative

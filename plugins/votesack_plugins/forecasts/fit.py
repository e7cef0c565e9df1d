"""Learns to predict each member's skill and cost on an example from its inputs, by reduced-rank regression.

    (scores, costs) ≈ their means + loadings · components           principal components
    component       ≈ Σ over the inputs of (features · weights)     ridge regression

The first component is mostly an example's difficulty, and the others are specialities. The inputs are
regressed on in turn, the narrowest first, each on what the earlier ones left. Each pair of an input and a
component gets its own penalty, and an input that gains nothing beyond noise is left out.

`fit_forecast` learns this. `informed_pool` hands it to votes and cascades. `Routers` bounds what it earns.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import Graph
from votesack_plugins.cascades.rules import Informed
from votesack_plugins.forecasts.forecast import (
    LARGEST_WEIGHT,
    Forecast,
    MemberForecast,
    Predicted,
    Regression,
    log_odds,
    set_of,
    tickets_of,
)
from votesack_plugins.voting.member_models import (
    Floats32,
    Records,
    curve_table,
    fit_confidence,
    shuffled_rows,
)
from votesack_plugins.voting.tally import Blend, Soft

# The principal components take time in their cube.
_MOST_MEMBERS = 1000
_SKILL_COMPONENTS, _COST_COMPONENTS = 24, 4
# A component of 0.1 is a cost of twice the mean. At usual prices that matters about as much as 0.1 of skill.
_COST_SCALE = 0.1
# A few huge bills would otherwise be all that is fitted.
_COST_QUANTILE = 0.99
# Of the variance of a member's scores. Honest inputs seldom explain a third.
_SUSPICIOUS = 0.9
_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Fitted:
    """A forecast, what it predicts for the pool's examples, and notes for the user."""

    forecast: Forecast
    predicted: Predicted
    notes: list[str]


def fit_forecast(
    pool: votesack.Pool,
    means: Floats,
    scores_of: Callable[[Ints], Floats],
    counts: Floats | None,
    *,
    with_costs: bool,
) -> Fitted:
    """`scores_of` gives members × those rows, with these `means`. `counts` are the examples' weights."""
    forecast = Forecast(members=_members(pool, means, np.zeros((2, len(pool), 0))))
    if not pool.inputs:
        return _fitted(forecast, pool, [], with_costs=with_costs)
    if len(pool) > _MOST_MEMBERS:
        raise votesack.VotesackError(
            f"inputs: they go with at most {_MOST_MEMBERS:,} members, not {len(pool):,}"
        )
    # It cannot be cut short, and would leave a large pool's search no time.
    with plugin.off_the_clock():
        training = _TrainingSet(pool, pool.inputs, counts)
        scores = scores_of(training.rows) - means[:, np.newaxis]
        costs = _relative_costs(pool, training) if with_costs else np.zeros_like(scores)
        components, loadings = _principal_components(scores, costs, training.counts)
        fits = _regress_in_turn(training, components)
        used = sorted({component for fit in fits.values() for component in fit.regression.components})
        # A router can draw lots with an input that tells nothing.
        if used or (pool.scores and with_costs and training.lots):
            has_sets = any(len(fit.regression.weights) > 1 for fit in fits.values())
            lots = training.lots if with_costs or has_sets else None
            inputs = {
                name: regression.model_copy(
                    update={"components": list(map(used.index, regression.components))}
                )
                for name, (regression, *_) in fits.items()
                if regression.components or name == lots
            }
            forecast = Forecast(inputs=inputs, lots=lots, members=_members(pool, means, loadings[:, :, used]))
            forecast = _with_true_mean_costs(forecast, pool)
    notes = [
        *_leak_notes(pool, training.counts, components, loadings[0], fits),
        *_use_notes(forecast, fits, with_costs=with_costs),
    ]
    return _fitted(forecast, pool, notes, with_costs=with_costs)


def _fitted(forecast: Forecast, pool: votesack.Pool, notes: list[str], *, with_costs: bool) -> Fitted:
    """Where no input tells examples apart, their own lots let a router spend its mean budget."""
    if forecast.inputs or not with_costs or pool.sampling.tickets is None:
        return Fitted(forecast, forecast.of(pool.inputs, pool.examples), notes)
    forecast = forecast.model_copy(update={"draws_lots": True})
    return Fitted(
        forecast, forecast.of(plugin.Inputs({}, tickets=pool.sampling.tickets), pool.examples), notes
    )


# Fewer where these many rows × members, or × numbers, would be too slow.
_MOST_ROWS, _MOST_CELLS = 20_000, 10_000_000
_FOLDS = 5
# Fewer values than this make too coarse a lottery.
_VALUES_FOR_LOTS = 50
# Groups of up to so many are taken for near copies. Featurizers see too few of each to keep its own words.
_NEAR_COPIES, _SEEN_OF_EACH = 20, 2


class _TrainingSet:
    """The examples that a forecast is fitted on, and how they are kept apart.

    Attributes:
        tickets: A hash of each example's value of one input.
        lots: That input's name, if it has enough values to draw lots with.
        tells_apart: Whether the tickets differ between most of the independent examples.
        folds: For cross-validation. They keep groups whole; or without any, the copies of that input.
        for_featurizers: The places among the rows that featurizers are fitted on.
    """

    def __init__(self, pool: votesack.Pool, inputs: plugin.Inputs, counts: Floats | None) -> None:
        widest = max(len(pool), *(column.size // len(column) for column in inputs.columns.values()))
        self.rows = shuffled_rows(pool)[: min(_MOST_ROWS, _MOST_CELLS // widest)]
        self.counts = np.ones(len(self.rows)) if counts is None else counts[self.rows]
        self.inputs = inputs.take(self.rows)
        units = np.arange(len(self.rows)) if pool.groups is None else _numbered(pool.groups[self.rows])

        tickets = {name: tickets_of(column) for name, column in sorted(self.inputs.columns.items())}
        distinct = {name: len(np.unique(tickets[name])) for name in tickets}
        fine = [name for name in distinct if distinct[name] >= max(_VALUES_FOR_LOTS, (units.max() + 1) / 2)]
        # The coarsest of those: a prompt keeps its copies together, and an id beside it would not.
        chosen = min(fine, key=distinct.__getitem__) if fine else max(distinct, key=distinct.__getitem__)
        self.lots = chosen if distinct[chosen] >= _VALUES_FOR_LOTS else None
        self.tells_apart = bool(fine)
        self.tickets = tickets[chosen]
        self.folds = (_numbered(self.tickets) if fine and pool.groups is None else units) % _FOLDS

        self.for_featurizers = np.arange(len(units))
        if len(units) <= _NEAR_COPIES * (units.max() + 1):
            by_group = np.argsort(units, kind="stable")
            places_in_group = np.arange(len(units)) - np.searchsorted(units[by_group], units[by_group])
            self.for_featurizers = np.sort(by_group[places_in_group < _SEEN_OF_EACH])


def _numbered(values: Floats | Ints) -> Ints:
    return np.unique(values, return_inverse=True)[1]


def _relative_costs(pool: votesack.Pool, training: _TrainingSet) -> Floats:
    """Members × examples: each call's cost over its member's mean, less 1."""
    relative = np.zeros((len(pool), len(training.rows)))
    for member in range(len(pool)):
        if (recorded := pool.call_costs(member)) is not None and np.ptp(bills := recorded[training.rows]):
            capped = np.minimum(bills, np.quantile(bills, _COST_QUANTILE))
            if mean := np.average(capped, weights=training.counts):
                relative[member] = capped / mean - 1
    return relative


def _principal_components(scores: Floats, costs: Floats, counts: Floats) -> tuple[Floats32, Floats]:
    """From centred members × examples: examples × components, and (skill, cost) × members × components."""

    def directions(centred: Floats, most: int) -> Floats:
        variances, vectors = np.linalg.eigh((centred * counts) @ centred.T)
        return np.asarray(vectors[:, variances > 1e-9 * variances[-1]][:, ::-1][:, :most])

    by_skill = directions(scores, _SKILL_COMPONENTS)
    by_cost = directions(costs, _COST_COMPONENTS)
    components = np.hstack([scores.T @ by_skill, _COST_SCALE * costs.T @ by_cost])
    loadings = np.block(
        [[[by_skill, np.zeros_like(by_cost)]], [[np.zeros_like(by_skill), by_cost / _COST_SCALE]]]
    )
    return components.astype(np.float32), loadings


# For cross-fitting. Each set of weights loses a tenth of the examples.
_SETS = 10
# With so many examples for each feature, a fit is nearly as good on new ones, and needs no sets.
_EXAMPLES_PER_FEATURE = 30
# In nats: what a component must gain from an input. Noise passes one time in ten, and is then shrunk hard.
_COMPONENT_GAIN = 1.0
# What all components must gain beyond that: so much, and so much for each. Noise passes about 1 time in 100.
_INPUT_GAIN, _FOR_EACH_COMPONENT = 5.0, 0.45
# For all inputs together, which keeps the saved file under 2 MB. A weight seldom has over three characters.
_MOST_BYTES, _BYTES_PER_WEIGHT = 1_400_000, 5


class _InputFit(NamedTuple):
    regression: Regression
    """It has no components if the input tells nothing."""
    predictions: Floats32
    """Examples × its components, cross-validated."""
    is_overfitted: bool = False
    """Whether the input is wide, but could not be cross-fitted."""


def _regress_in_turn(training: _TrainingSet, components: Floats32) -> dict[str, _InputFit]:
    """Each input's regression, on the components that it gains most on, as far as the file has room."""
    featurizers = {}
    ridges = {}
    for name, column in training.inputs.columns.items():
        featurizers[name] = plugin.Featurizer.of(training.inputs.featurizers[name]).fit(
            column[training.for_featurizers]
        )
        ridges[name] = Ridge(featurizers[name].transform(column), training.counts)
    residuals = components.copy()
    room = _MOST_BYTES
    fits: dict[str, _InputFit] = {}
    for name, ridge in sorted(ridges.items(), key=lambda item: (item[1].width, item[0])):
        penalties, gains, predictions = ridge.cross_validate(residuals, training.folds)
        excess = np.maximum(gains - _COMPONENT_GAIN, 0)
        if excess.sum() < _INPUT_GAIN + _FOR_EACH_COMPONENT * len(excess):
            fits[name] = _InputFit(Regression(featurizer=featurizers[name]), residuals[:, :0])
            continue
        is_wide = ridge.width * _EXAMPLES_PER_FEATURE > len(training.rows)
        sets = _SETS if is_wide and training.tells_apart else 1

        fixed = _saved_bytes(featurizers[name])
        per_component = sets * ridge.width * _BYTES_PER_WEIGHT
        if fixed + per_component > room:
            raise votesack.VotesackError(f"inputs: with {name!r}, they are too many to save; leave some out")
        most = max(1, (room // (len(ridges) - len(fits)) - fixed) // per_component)
        kept = np.sort(np.argsort(-excess)[: min(most, np.count_nonzero(excess))])
        room -= fixed + len(kept) * per_component

        weights = ridge.weights(residuals[:, kept], penalties[kept], set_of(training.tickets, sets), sets)
        regression = _quantised(featurizers[name], kept, weights)
        fits[name] = _InputFit(regression, predictions[:, kept], is_wide and sets == 1)
        residuals[:, kept] -= predictions[:, kept]
    return {name: fits[name] for name in ridges}


def _saved_bytes(featurizer: plugin.Featurizer) -> int:
    """Its size in a saved file, where each string in a list stands indented on a line of its own."""
    text = featurizer.model_dump_json()
    return len(text) + text.count(",") + 14 * text.count('","')


def _quantised(featurizer: plugin.Featurizer, components: Ints, weights: Floats32) -> Regression:
    """Features × sets × components weights as whole numbers, with a scale for each component."""
    scales = [float(f"{largest / LARGEST_WEIGHT:.5g}") or 1.0 for largest in np.abs(weights).max(axis=(0, 1))]
    whole = np.rint(weights / scales).astype(int).transpose(1, 2, 0)
    return Regression(
        featurizer=featurizer, components=components.tolist(), scales=scales, weights=whole.tolist()
    )


def _members(pool: votesack.Pool, means: Floats, loadings: Floats) -> dict[str, MemberForecast]:
    skill, cost = loadings.round(_DECIMALS).tolist()
    return {
        name: MemberForecast(
            skill=round(means[member], _DECIMALS + 3),
            skill_by_component=skill[member],
            cost=pool.mean_cost[member],
            cost_by_component=cost[member],
        )
        for member, name in enumerate(pool.names)
    }


def _with_true_mean_costs(forecast: Forecast, pool: votesack.Pool) -> Forecast:
    """Scales each member's predicted costs, so that on the pool's examples they have its mean cost."""
    predicted = forecast.of(pool.inputs, pool.examples)
    members = {}
    for name, member in forecast.members.items():
        mean = float(np.average(predicted.cost(name), weights=pool.weights))
        members[name] = member.model_copy(update={"cost": member.cost * (member.cost / (mean or 1))})
    return forecast.model_copy(update={"members": members})


def _leak_notes(
    pool: votesack.Pool, counts: Floats, components: Floats32, loadings: Floats, fits: dict[str, _InputFit]
) -> Iterator[str]:
    """A note for each input that explains so much of a member's scores that it must be label leakage."""
    scores = components @ loadings.T
    variances = counts @ scores**2
    for name, (regression, predictions, _) in fits.items():
        errors = counts @ (scores - predictions @ loadings[:, regression.components].T) ** 2
        explained = np.where(variances > 1e-6 * variances.max(), 1 - errors / (variances + 1e-300), 0)
        if explained.max() > _SUSPICIOUS:
            yield (
                f"The input {name!r} predicts almost exactly how {pool.names[explained.argmax()]!r} does. "
                "Unless it is known before the call, it gives the outcome away, and no figure holds. If "
                "examples are repeated, give `groups`."
            )


def _use_notes(forecast: Forecast, fits: dict[str, _InputFit], *, with_costs: bool) -> Iterator[str]:
    """A note for each input that is left out, or whose costs may not hold on new examples."""
    for name, (regression, _, is_overfitted) in fits.items():
        if not regression.components:
            beyond = "the other inputs" if forecast.components else "noise"
            use = "can only draw lots" if name == forecast.lots else "is not used"
            kind = regression.featurizer.kind
            yield f"The input {name!r}, read as {kind}, told nothing beyond {beyond}, so it {use}."
        elif is_overfitted and with_costs:
            yield (
                f"The input {name!r} has few examples for each feature, so new examples may cost more or "
                "less than these. An id among the `inputs` would mend that."
            )


# The loss is flat around its least, so finer steps gain nothing.
_PENALTY_RATIO = 4.0
# In mean squares of an example's features. Below this, nothing is shrunk any more.
_LEAST_PENALTY = 0.05
# In nats: a target is given up once it is so far below its best.
_PATIENCE = 1.5
# A feature with so many examples is not rare, whatever the featurizer.
_SURELY_KEPT = 5
# Of the residual, as a part of the right-hand side. At 0.15, a few prompts unlike the rest are not learned.
_TOLERANCE, _MOST_STEPS = 0.02, 40
# So many of the commonest features are preconditioned together. They hold the largest eigenvalues.
_HEAD = 128


class Ridge:
    """Ridge regression without an intercept, for many targets and folds at once.

        ( XᵀW_f X + penalty · I ) b = XᵀW_f y,       W_f = the examples' counts, and 0 in the fold f

    Conjugate gradients need only products with X, so the time is linear in its entries.
    Targets are examples × targets, and weights are features × folds × targets.
    """

    def __init__(self, features: plugin.Features, counts: Floats) -> None:
        self.width = features.shape[1]
        self._counts = counts.astype(np.float32)
        if isinstance(features, plugin.SparseFeatures):
            from scipy import sparse

            starts = features.rows.searchsorted(np.arange(len(counts) + 1))
            entries = features.values.astype(np.float32), features.columns, starts
            self._matrix = sparse.csr_array(entries, shape=features.shape)
            squares = np.bincount(features.columns, features.values**2 * counts[features.rows], self.width)
        else:
            self._matrix = np.asarray(features, dtype=np.float32)
            squares = self._counts @ self._matrix**2
        self._squares: Floats32 = squares.astype(np.float32)
        self._head = np.argsort(-squares, kind="stable")[:_HEAD]
        head = self._matrix[:, self._head]
        head = head if isinstance(head, np.ndarray) else head.toarray()
        variances, self._axes = np.linalg.eigh((head.T * self._counts) @ head)
        self._variances = np.maximum(variances, 0)

    def cross_validate(self, targets: Floats32, folds: Ints) -> tuple[Floats, Floats, Floats32]:
        """By target: its best penalty, the nats that this gains over predicting 0, and held-out predictions.

        Penalties are tried from the largest down, each starting from the last one's solution.
        """
        penalties = np.full(targets.shape[1], np.inf)
        best_gains = np.zeros(targets.shape[1])
        best_predictions = np.zeros_like(targets)
        variances = self._counts @ targets**2 / self._counts.sum()
        active = np.flatnonzero(variances > 1e-12)
        seen = self._seen(folds, int(folds.max()) + 1)
        sides = _product(self._matrix.T, seen * targets[:, np.newaxis, active])
        weights, residuals = np.zeros_like(sides), sides.copy()
        # At the sum of all the eigenvalues, each direction would be shrunk by more than half.
        total = float(self._squares.sum())
        penalty = total / _PENALTY_RATIO**2
        while (
            total and active.size and penalty > _LEAST_PENALTY * total / self._counts.sum() / self.width**0.5
        ):
            self._solve(sides, seen, np.float32(penalty), weights, residuals)
            predictions = _product(self._matrix, weights)[np.arange(len(folds)), folds]
            saved = self._counts @ (predictions * (2 * targets[:, active] - predictions))
            gains = saved / (2 * variances[active])
            is_better = gains > best_gains[active]
            penalties[active[is_better]] = penalty
            best_gains[active[is_better]] = gains[is_better]
            best_predictions[:, active[is_better]] = predictions[:, is_better]
            goes_on = gains > best_gains[active] - _PATIENCE
            active = active[goes_on]
            sides, weights, residuals = (
                stack.compress(goes_on, axis=2) for stack in (sides, weights, residuals)
            )
            residuals += (penalty - penalty / _PENALTY_RATIO) * weights
            penalty /= _PENALTY_RATIO
        return penalties, best_gains, best_predictions

    def weights(self, targets: Floats32, penalties: Floats, folds: Ints, count: int) -> Floats32:
        """The weights for each of `count` folds, fitted without it. A single fold leaves nothing out."""
        seen = self._seen(folds, count) if count > 1 else self._counts[:, np.newaxis, np.newaxis]
        sides = _product(self._matrix.T, seen * targets[:, np.newaxis])
        weights = np.zeros_like(sides)
        self._solve(sides, seen, penalties.astype(np.float32), weights, sides.copy())
        if count > 1 and not isinstance(self._matrix, np.ndarray):
            # A featurizer drops rare features. It would have dropped one that only this fold makes common.
            is_present = (self._matrix != 0).T.astype(np.float32)
            overall = is_present.sum(axis=1)
            weights *= _product(is_present, seen > 0) >= min(overall[overall > 0].min(), _SURELY_KEPT)
        return weights

    def _seen(self, folds: Ints, count: int) -> Floats32:
        """Examples × folds × 1: the diagonals of W."""
        return np.atleast_3d(self._counts[:, np.newaxis] * (folds[:, np.newaxis] != np.arange(count)))

    def _solve(
        self, sides: Floats32, seen: Floats32, penalties: Any, weights: Floats32, residuals: Floats32
    ) -> None:
        """Conjugate gradients, which improve the weights and their residuals in place.

        The preconditioner is exact among the commonest features, and diagonal among the rest.
        """

        def preconditioned(residuals: Floats32) -> Floats32:
            scaled: Floats32 = residuals / (self._squares[:, np.newaxis, np.newaxis] + penalties)
            on_axes = _product(self._axes.T, residuals[self._head])
            on_axes /= self._variances[:, np.newaxis, np.newaxis] + penalties
            scaled[self._head] = _product(self._axes, on_axes)
            return scaled

        direction = preconditioned(residuals)
        size = _dot(residuals, direction)
        enough = _TOLERANCE**2 * _dot(sides, preconditioned(sides))
        for _ in range(_MOST_STEPS):
            if (size <= enough).all():
                break
            fitted = _product(self._matrix, direction)
            fitted *= seen
            image = _product(self._matrix.T, fitted) + penalties * direction
            step = size / (_dot(direction, image) + 1e-30)
            weights += step * direction
            residuals -= step * image
            scaled = preconditioned(residuals)
            size, size_before = _dot(residuals, scaled), size
            direction *= size / (size_before + 1e-30)
            direction += scaled


def _product(matrix: Any, stack: Any) -> Floats32:
    """A dense or sparse matrix times each fold and target of a rows × folds × targets stack."""
    rows, folds, targets = stack.shape
    return np.asarray(matrix @ stack.reshape(rows, folds * targets)).reshape(matrix.shape[0], folds, targets)


def _dot(first: Any, second: Any) -> Floats32:
    return np.asarray(np.einsum("pft,pft->ft", first, second))


# In log odds, for a blend's level and its two weights, which are both near 1 or below.
_BLEND_SDS = np.array([5.0, 1.0, 1.0])
# In nats of marginal likelihood: what the forecast must add to a member's own confidence.
_LEAST_GAIN = 1.0


@dataclass(frozen=True, eq=False)
class InformedPool:
    """A pool of votes in which each answer's confidence is blended with its member's predicted skill.

    Votes and cascades learn what a confidence is worth, so that is all they need to weigh a vote by inputs.
    """

    fitted: Fitted
    blends: dict[str, Blend]
    pool: votesack.Pool
    with_soft_outputs: frozenset[str]
    """The members that gave confidences or probabilities themselves."""

    def rule(self, inner: Soft | Graph) -> plugin.Rule:
        """A rule that was learned on this pool, behind the forecast that it needs."""
        tables = inner.says if isinstance(inner, Soft) else inner.evidence
        blends = {name: self.blends[name] for name in tables if tables[name].edges and name in self.blends}
        if isinstance(inner, Soft) and not blends:
            return inner
        return Informed(
            forecast=self.fitted.forecast.about(list(tables)),
            blends=blends,
            reads_soft_outputs=any(tables[name].table for name in self.with_soft_outputs & tables.keys()),
            vote=inner if isinstance(inner, Soft) else None,
            graph=inner if isinstance(inner, Graph) else None,
        )


def informed_pool(pool: votesack.Pool, *, with_costs: bool) -> InformedPool:
    votes = pool.votes
    assert votes is not None
    counts = Records(pool).weights

    def hits(rows: Ints) -> Floats:
        return np.asarray(votes.codes.take(rows, axis=1) == votes.truth[rows], dtype=float)

    fitted = fit_forecast(pool, pool.accuracy, hits, counts, with_costs=with_costs)
    blends = {}
    detailed = dict(votes.detailed)
    for member, name in enumerate(pool.names if fitted.forecast.inputs else ()):
        answers = votes.answers(member)
        skill = fitted.predicted.skill(name)
        if blend := _blend(answers, skill, answers.values == votes.truth, counts):
            blends[name] = blend
            detailed[member] = blend.many(answers, skill)
    with_soft_outputs = frozenset(
        pool.names[member]
        for member, answers in votes.detailed.items()
        if answers.confidence is not None or answers.probabilities is not None
    )
    informed = replace(pool, votes=replace(votes, detailed=detailed))
    return InformedPool(fitted, blends, informed, with_soft_outputs)


def _blend(answers: plugin.Answers, skill: Floats, right: Floats, counts: Floats | None) -> Blend | None:
    """A logistic regression of being right on the confidence and the skill; None if skill adds nothing."""
    curve = fit_confidence(answers, np.minimum(answers.values, 0), 1, right, counts)
    trials = np.where(answers.values >= 0, 1.0 if counts is None else counts, 0)
    by_skill = log_odds(skill)
    by_confidence = curve.by_example if curve else np.zeros(len(skill))
    features = np.array([np.ones(len(skill)), by_confidence, by_skill - by_skill.mean()])
    without, both = (
        plugin.LogisticRegression(features[:terms], _BLEND_SDS[:terms], np.where(right, trials, 0), trials)
        for terms in (2, 3)
    )
    _, confidence_weight, skill_weight = fitted = both.fit()
    gain = both.log_marginal_likelihood(fitted) - without.log_marginal_likelihood(without.fit())
    if gain < _LEAST_GAIN or skill_weight <= 0:
        return None
    table = curve_table(curve, lambda shifts: confidence_weight * shifts)
    return Blend(weight=round(skill_weight, 4) if curve else 1, own=table)


# Enough to see a speciality that is one example in a hundred.
_ROUTER_ROWS = 2000
# Between the prices of a bound. Closer ones would change no choice of members.
_PRICE_RATIO = 1.5
# One takes a quarter of a megabyte.
_MEMBERS_CACHED = 128


class Routers:
    """What a router among any members would earn on some shuffled examples, going by the forecast alone.

    value(price)  = the mean over the examples of max over m of ( skill_m − price · cost_m )
    bound(budget) = min over the prices of ( value(price) + price · budget )
    """

    def __init__(self, pool: votesack.Pool, predicted: Predicted, counts: Floats) -> None:
        self._pool = pool
        self._predicted = predicted.take(slice(_ROUTER_ROWS))
        self._shares = (counts[:_ROUTER_ROWS] / counts[:_ROUTER_ROWS].sum()).astype(np.float32)
        self._prices = np.zeros(1)
        if (steps := np.diff(np.unique(pool.mean_cost))).size:
            # Up to where a whole unit of skill no longer pays for the second cheapest member.
            low = 1e-3 / pool.mean_cost.max()
            high = 1 / max(steps[0], 1e-4 * pool.mean_cost.max())
            self._prices = np.append(0, np.geomspace(low, high, 2 + int(math.log(high / low, _PRICE_RATIO))))

    def bound(self, members: Collection[int], budget: float) -> float:
        """The Lagrangian bound on their mean skill; −∞ if they are all too expensive."""
        if self._pool.mean_cost[list(members)].min() > budget:
            return -np.inf
        values = self._values(frozenset(members))
        return float(values[0] if budget == np.inf else (values + self._prices * budget).min())

    def most_used(self, members: Ints) -> list[int]:
        """The members that are ever asked, by their largest share of the examples at any price."""
        best = self._best(members.tolist())
        shares = {member: ((self._net(member) == best) @ self._shares).max() for member in members.tolist()}
        used = [member for member, share in shares.items() if share]
        return sorted(used, key=lambda member: (-shares[member], self._pool.name_rank[member]))

    @plugin.cached_method()
    def _values(self, members: frozenset[int]) -> Floats:
        return np.asarray(self._best(members) @ self._shares, dtype=float)

    def _best(self, members: Collection[int]) -> Floats32:
        return reduce(np.maximum, map(self._net, members))

    @plugin.cached_method(_MEMBERS_CACHED)
    def _net(self, member: int) -> Floats32:
        """Prices × examples: the member's skill, less the price of its cost."""
        name = self._pool.names[member]
        charges = np.outer(self._prices, self._predicted.cost(name))
        return np.asarray(self._predicted.skill(name) - charges, dtype=np.float32)

"""Built-in metrics."""

import difflib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

import votesack
from votesack import plugin
from votesack.plugin import Floats

_ROUNDS = 12
# What the other labels count for beside the positive one: just enough to be told apart.
_APART = 1e-4
_RANKED_DECIMALS = 11


def _as_label(value: Any) -> Any:
    """A label as text, since a config may give it as a number or a boolean."""
    return str(value).removesuffix(".0") if isinstance(value, int | float | np.number | np.bool_) else value


Label = Annotated[str, BeforeValidator(_as_label)]
_Price = Annotated[float, Field(ge=-1e12, le=1e12)]


class _BuiltInMetric(plugin.Metric):
    survives_fork: ClassVar[bool] = True


class _MeanCredit(_BuiltInMetric):
    def value(self, outcomes: plugin.Outcomes) -> float:
        value = outcomes.mean(self.credits(outcomes))
        # Rounding must not take a share out of its range.
        return min(1.0, max(0.0, value)) if self.is_share else value

    @abstractmethod
    def credits(self, outcomes: plugin.Outcomes) -> Floats: ...


class Accuracy(_MeanCredit):
    """The share of the examples whose decision is right. No decision is a wrong one."""

    kind: Literal["accuracy"] = "accuracy"
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """For points: how far from the truth a right decision may lie."""

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        if outcomes.are_points != (self.tolerance is not None):
            raise votesack.VotesackError("metric.tolerance: it is required for points, and only for them")
        if self.tolerance is None:
            return np.asarray(outcomes.decisions == outcomes.truth, dtype=float)
        return np.asarray(np.hypot(*(outcomes.decisions - outcomes.truth).T) <= self.tolerance, dtype=float)


class BalancedAccuracy(_BuiltInMetric):
    """The mean, over the true labels, of the share of their examples that is decided right."""

    kind: Literal["balanced_accuracy"] = "balanced_accuracy"

    def value(self, outcomes: plugin.Outcomes) -> float:
        true, _, hits = _totals(outcomes)
        return float(np.mean(hits[true > 0] / true[true > 0]))

    def leverage(self, outcomes: plugin.Outcomes) -> Floats:
        return _by_rarity(outcomes.truth, outcomes.weights)

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        """A label counts in inverse proportion to its share. One that is hardly ever true gets no boost."""
        counts = weights @ probabilities / weights.mean()
        return np.diag(counts.mean() * counts / (counts + 1) ** 2)


class CostMatrix(_MeanCredit):
    """The mean price of the decisions. No decision costs as much as the worst one for that truth."""

    kind: Literal["cost_matrix"] = "cost_matrix"
    costs: dict[Label, dict[Label, _Price]]
    """costs[truth][decision]."""
    mistake: _Price = 1.0
    """The price of a wrong decision that is not listed. A right one that is not listed is free."""

    higher_is_better: ClassVar[bool] = False
    is_share: ClassVar[bool] = False

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        truth, decisions = outcomes.truth, outcomes.decisions
        prices = np.where(decisions == truth, 0, self.mistake)
        for true, decided, price in self._listed(outcomes.labels):
            prices[(truth == true) & (decisions == decided)] = price
            silent = (truth == true) & (decisions < 0)
            prices[silent] = np.maximum(prices[silent], price)
        return prices

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        prices = self.mistake * (1 - np.eye(len(labels)))
        for true, decided, price in self._listed(labels):
            prices[true, decided] = price
        return np.asarray(-prices)

    def check_labels(self, labels: Sequence[str]) -> None:
        for truth, by_decision in self.costs.items():
            for label in (truth, *by_decision):
                _require(label, labels, "costs")

    def _listed(self, labels: Sequence[str]) -> Iterator[tuple[int, int, float]]:
        for truth, by_decision in self.costs.items():
            for decision, price in by_decision.items():
                true, decided = _place_of(truth, labels), _place_of(decision, labels)
                if true is not None and decided is not None:
                    yield true, decided, price


class F1Macro(_BuiltInMetric):
    """The mean F1 of the labels that are a truth or a decision."""

    kind: Literal["f1_macro"] = "f1_macro"

    def value(self, outcomes: plugin.Outcomes) -> float:
        true, decided, hits = _totals(outcomes)
        occurs = true + decided > 0
        return float(np.mean(2 * hits[occurs] / (true + decided)[occurs]))

    def leverage(self, outcomes: plugin.Outcomes) -> Floats:
        return _by_rarity(outcomes.truth, outcomes.weights)

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        return _marginal_gains(probabilities, weights, np.ones(len(labels)))


class _OneLabel(_BuiltInMetric):
    positive: Label = "1"
    """The label that it is about, against all others."""

    def positive_in(self, labels: Sequence[str]) -> int | None:
        return _place_of(self.positive, labels)

    def check_labels(self, labels: Sequence[str]) -> None:
        _require(self.positive, labels, "positive")

    def _is_positive(self, codes: plugin.Ints, labels: Sequence[str]) -> NDArray[np.bool_]:
        place = self.positive_in(labels)
        return np.zeros(len(codes), dtype=bool) if place is None else np.asarray(codes == place)


class _HitRate(_OneLabel):
    """hits / (a mix of the positive truths and the positive decisions); or 0 if there are none of those."""

    part_of_truths: ClassVar[float]

    def value(self, outcomes: plugin.Outcomes) -> float:
        return self._ratio(*self._terms(outcomes), outcomes.weights)

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        """The ratio to first order, as in the delta method."""
        hits, counted = self._terms(outcomes)
        value = self._ratio(hits, counted, outcomes.weights)
        return np.asarray(value + (hits - value * counted) / (outcomes.mean(counted) or 1))

    def leverage(self, outcomes: plugin.Outcomes) -> Floats:
        return self._terms(outcomes)[1]

    @staticmethod
    def _ratio(hits: NDArray[np.bool_], counted: Floats, weights: Floats) -> float:
        return min(1.0, float(weights[hits].sum() / (weights @ counted or 1)))

    def _terms(self, outcomes: plugin.Outcomes) -> tuple[NDArray[np.bool_], Floats]:
        is_true = self._is_positive(outcomes.truth, outcomes.labels)
        is_decided = self._is_positive(outcomes.decisions, outcomes.labels)
        return is_true & is_decided, self.part_of_truths * is_true + (1 - self.part_of_truths) * is_decided

    def _gains_from(self, threshold: float, labels: Sequence[str]) -> Floats:
        """Gains under which the positive label wins from this probability on."""
        is_positive = self._is_positive(np.arange(len(labels)), labels)
        return np.asarray(np.outer(is_positive - threshold, is_positive) + np.diag(~is_positive * _APART))


class F1(_HitRate):
    """The F1 of one label against all others."""

    kind: Literal["f1"] = "f1"

    part_of_truths: ClassVar[float] = 0.5

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        importance = np.where(self._is_positive(np.arange(len(labels)), labels), 1, _APART)
        return _marginal_gains(probabilities, weights, importance)


class Precision(_HitRate):
    """Of the examples that get the label `positive`, the share that truly have it."""

    kind: Literal["precision"] = "precision"

    part_of_truths: ClassVar[float] = 0.0
    caveat: ClassVar[str | None] = (
        "Precision alone is highest when only the surest examples get the label. To find more of them, "
        'add `require="recall >= 0.9"`.'
    )

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        """The threshold with the best expected precision. A false alarm in hand keeps it from one example."""
        chances = probabilities @ self._is_positive(np.arange(len(labels)), labels)
        order = np.argsort(-chances)
        counts = weights[order] / weights.mean()
        best = np.argmax(np.cumsum(counts * chances[order]) / (np.cumsum(counts) + 1))
        return self._gains_from(chances[order[best]] * (1 - 10 * _APART), labels)


class Recall(_HitRate):
    """Of the examples whose truth is `positive`, the share that get that label."""

    kind: Literal["recall"] = "recall"

    part_of_truths: ClassVar[float] = 1.0
    caveat: ClassVar[str | None] = (
        "Recall alone is highest when every example gets the label. To limit the false alarms, add "
        '`require="precision >= 0.5"`.'
    )

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        return self._gains_from(-10 * _APART, labels)


class _Ranking(NamedTuple):
    """The examples by falling probability of one label. Equal probabilities share a rank."""

    rank: plugin.Ints
    is_true: NDArray[np.bool_]
    positives: Floats
    negatives: Floats
    """The weight of each kind, by rank."""

    @classmethod
    def of(cls, outcomes: plugin.Outcomes, label: int | None) -> "_Ranking":
        assert outcomes.probabilities is not None
        chances = outcomes.probabilities @ (np.array(outcomes.classes) == label)
        # A tie is broken in the last digits, in favour of the decision.
        rank = np.unique(-chances.round(_RANKED_DECIMALS), return_inverse=True)[1]
        is_true = outcomes.truth == label
        positives, negatives = (np.bincount(rank, outcomes.weights * own) for own in (is_true, ~is_true))
        return cls(rank, is_true, positives.astype(float), negatives.astype(float))


class AveragePrecision(_OneLabel, _MeanCredit):
    """The mean, over the positive examples, of the precision at the threshold that just admits each."""

    kind: Literal["average_precision"] = "average_precision"

    needs_probabilities: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        """The value, plus each example's influence: on its own term, and on those of the ranks below it."""
        rank, is_true, positives, negatives = _Ranking.of(outcomes, self.positive_in(outcomes.labels))
        if not (total := positives.sum()):
            return np.zeros(len(rank))
        admitted = np.cumsum(positives + negatives).clip(1e-300)
        precision = np.cumsum(positives) / admitted
        value = positives @ precision / total
        terms = positives / admitted
        as_hit, as_admitted = (np.cumsum(own[::-1])[::-1][rank] for own in (terms, terms * precision))
        influences = is_true * (precision[rank] - value + as_hit) - as_admitted
        return np.asarray(value + influences * outcomes.weights.sum() / total)

    def leverage(self, outcomes: plugin.Outcomes) -> Floats:
        return self._is_positive(outcomes.truth, outcomes.labels).astype(float)


class RocAuc(_MeanCredit):
    """The chance that a positive example is ranked above a negative one. A tie counts half."""

    kind: Literal["roc_auc"] = "roc_auc"
    positive: Label | None = None
    """Without one, it is the mean over the labels, each against the rest."""

    needs_probabilities: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        true = np.flatnonzero(np.bincount(outcomes.truth, outcomes.weights)).tolist()
        labels = (
            [self.positive_in(outcomes.labels)] if self.positive else true[1:] if len(true) == 2 else true
        )
        return np.asarray(np.mean([self._credits_for(outcomes, label) for label in labels], axis=0))

    def _credits_for(self, outcomes: plugin.Outcomes, label: int | None) -> Floats:
        """From DeLong's placements: the share of the other kind that each example is ranked right against."""
        rank, is_true, positives, negatives = _Ranking.of(outcomes, label)
        if not (positives.any() and negatives.any()):
            return np.full(len(rank), 0.5)
        over_negatives = 1 - (np.cumsum(negatives) - negatives / 2) / negatives.sum()
        under_positives = (np.cumsum(positives) - positives / 2) / positives.sum()
        value = positives @ over_negatives / positives.sum()
        influences = np.where(
            is_true,
            (over_negatives[rank] - value) / positives.sum(),
            (under_positives[rank] - value) / negatives.sum(),
        )
        return np.asarray(value + influences * outcomes.weights.sum())

    def leverage(self, outcomes: plugin.Outcomes) -> Floats:
        place = self.positive_in(outcomes.labels)
        kinds = outcomes.truth if place is None else outcomes.truth == place
        # Examples of one kind cannot be ranked against another.
        return np.asarray(_by_rarity(kinds, outcomes.weights) * (kinds.min() < kinds.max()))

    def positive_in(self, labels: Sequence[str]) -> int | None:
        return _place_of(self.positive, labels) if self.positive else None

    def check_labels(self, labels: Sequence[str]) -> None:
        if self.positive:
            _require(self.positive, labels, "positive")


def _marginal_gains(probabilities: Floats, weights: Floats, importance: Floats) -> Floats:
    """F1_k = 2 · hits_k / (decided_k + true_k) is no mean over examples, so a gain is a first-order effect.

    Deciding label k changes its F1 by (2·[k is true] − F1_k) / (decided_k + true_k).
    That is iterated to a fixed point on expected counts. The truths play no part, so nothing overfits.
    """
    weights, size = weights / weights.mean(), probabilities.shape[1]
    true = weights @ probabilities
    decided, hits = true.copy(), true / 2
    for turn in range(_ROUNDS):
        scale = importance * true / (true + 1) / (true + decided + 1)
        gains = (2 * np.eye(size) - 2 * hits / (true + decided + 1e-9)) * scale
        choice = (probabilities @ gains).argmax(axis=1)
        chance = probabilities[np.arange(len(choice)), choice]
        step = 0.5 if turn else 1.0
        decided += step * (np.bincount(choice, weights, size) - decided)
        hits += step * (np.bincount(choice, weights * chance, size) - hits)
    return np.asarray(gains * len(weights) / importance.sum())


class LogLoss(_MeanCredit):
    """The mean of −log(the probability given to the truth)."""

    kind: Literal["log_loss"] = "log_loss"
    clip: Annotated[float, Field(gt=0, lt=0.5)] = float(np.finfo(float).eps)
    """A probability counts as at least this. The default is scikit-learn's."""

    higher_is_better: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    needs_probabilities: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        assert outcomes.probabilities is not None
        is_truth = outcomes.truth[:, np.newaxis] == np.array(outcomes.classes)
        given = (outcomes.probabilities * is_truth).sum(axis=1)
        return np.asarray(-np.log(given.clip(self.clip, 1 - self.clip)))


class MeanScore(_MeanCredit):
    """The mean score of the answers that are served, in the scores' own unit."""

    kind: Literal["mean_score"] = "mean_score"

    is_share: ClassVar[bool] = False
    needs_scores: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        """An unknown score is taken to be missing at random among its member's answers.

        So each member's known scores stand for all that it served, by inverse-probability weighting:
        credit = μ + known · (score − μ) / p, for the member's mean known score μ and known share p.
        """
        scores = outcomes.scores
        if scores is None:
            raise votesack.VotesackError(f"metric: {self.kind!r} needs a table with scores")
        if (is_known := ~np.isnan(scores)).all():
            return scores
        if not (counts := outcomes.weights * is_known).any():
            raise votesack.VotesackError("the scores are too few: no answer that is served here has one")
        known, members = np.nan_to_num(scores), outcomes.decisions + 1
        served, judged, sums = (np.bincount(members, by) for by in (outcomes.weights, counts, counts * known))
        means = np.divide(sums, judged, out=np.full(len(judged), sums.sum() / judged.sum()), where=judged > 0)
        stands_for = served / np.where(judged > 0, judged, 1)
        return np.asarray(means[members] + is_known * (known - means[members]) * stands_for[members])


class PassRate(MeanScore):
    """The share of the served answers that pass, where each score is 1 or 0."""

    kind: Literal["pass_rate"] = "pass_rate"  # type: ignore[assignment]

    is_share: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        scores = outcomes.scores
        if scores is not None and not np.isin(np.nan_to_num(scores), (0, 1)).all():
            raise votesack.VotesackError(
                'metric: a pass rate needs scores of only 1 and 0; for these, use `metric="mean_score"`'
            )
        return super().credits(outcomes)


def _totals(outcomes: plugin.Outcomes) -> Floats:
    """Three rows by label: the weight of the examples where it is the truth, the decision, and both."""
    truth, weights, size = outcomes.truth, outcomes.weights, len(outcomes.labels)
    decided = np.bincount(outcomes.decisions.astype(np.intp) + 1, weights, size + 1)[1:]
    hits = np.bincount(truth, weights * (outcomes.decisions == truth), size)
    return np.array([np.bincount(truth, weights, size), decided, hits], dtype=float)


def _by_rarity(classes: NDArray[Any], weights: Floats) -> Floats:
    """For each example, one over the weight of its class."""
    codes = classes.astype(np.intp)
    return np.asarray(1 / np.bincount(codes, weights).clip(1e-100)[codes])


def _place_of(label: str, labels: Sequence[str]) -> int | None:
    """The label's position, if any. As in Python, 1 is true, whichever way the table spells that."""
    plain = label.lower().removesuffix(".0")
    word = {"1": "true", "0": "false"}.get(plain, plain)
    cases = (plain, word, word.upper(), word.title()) if word in ("true", "false") else ()
    return next((labels.index(spelling) for spelling in (label, *cases) if spelling in labels), None)


def _require(label: str, labels: Sequence[str], option: str) -> None:
    if labels and _place_of(label, labels) is None:
        near = difflib.get_close_matches(label, labels[:1000], n=1)
        some = ", ".join(map(repr, labels[:8]))
        hint = f"did you mean {near[0]!r}?" if near else f"the labels include {some}"
        raise votesack.VotesackError(f"metric.{option}: no example has the label {label!r}; {hint}")


COMPONENTS: list[type] = [
    *(Accuracy, BalancedAccuracy, F1Macro, F1, Precision, Recall, AveragePrecision, RocAuc),
    *(LogLoss, CostMatrix, MeanScore, PassRate),
]

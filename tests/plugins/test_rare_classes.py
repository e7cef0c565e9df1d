"""The metrics for rare classes, against scikit-learn's."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from pools import chosen, sure_votes
from votesack import plugin


def outcomes_of(seed, labels=3, rows=60):
    """With weights, tied probabilities and missing decisions."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.arange(rows) % labels)
    odds = rng.integers(1, 4, (rows, labels)) + np.eye(labels)[truth]
    decisions = np.where(rng.random(rows) < 0.1, -1, odds.argmax(axis=1))
    chances = odds / odds.sum(axis=1, keepdims=True)
    return plugin.Outcomes(
        truth, decisions, [*"012"][:labels], rng.uniform(0.1, 3, rows), chances, range(labels)
    )


@given(st.integers(0, 10**6), st.sampled_from([2, 3]))
def test_they_are_scikit_learns(seed, labels):
    given = outcomes_of(seed, labels)
    is_true, weights = given.truth == 1, {"sample_weight": given.weights}
    by_label = [
        metrics.roc_auc_score(given.truth == own, given.probabilities[:, own], **weights)
        for own in range(labels)
    ]
    expected = {
        "precision": metrics.precision_score(is_true, given.decisions == 1, zero_division=0, **weights),
        "recall": metrics.recall_score(is_true, given.decisions == 1, **weights),
        "f1": metrics.f1_score(is_true, given.decisions == 1, **weights),
        "average_precision": metrics.average_precision_score(is_true, given.probabilities[:, 1], **weights),
        "roc_auc": np.mean(by_label),
    }
    assert {kind: plugin.Metric.of(kind).value(given) for kind in expected} == pytest.approx(expected)
    assert plugin.Metric.of({"kind": "roc_auc", "positive": 0}).value(given) == pytest.approx(by_label[0])


@pytest.mark.parametrize("kind", ["precision", "recall", "f1", "average_precision", "roc_auc"])
def test_a_credit_is_the_examples_influence(kind):
    metric, given = plugin.Metric.of(kind), outcomes_of(0)
    value, step = metric.value(given), 1e-6
    moved = [metric.value(replace(given, weights=given.weights + step * own)) for own in np.eye(60)]
    influences = (np.array(moved) - value) / step * given.weights.sum()
    assert metric.credits(given) - value == pytest.approx(influences, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"mean_budget": 2}], ids=str)
def test_precision_and_recall_alone_move_the_threshold_and_say_what_that_is_worth(options):
    votes = sure_votes(1500, labels=2, shares=[0.9, 0.1])
    for kind, other in (("precision", "recall"), ("recall", "precision")):
        result = chosen(votes, metric=kind, **options)
        assert result.value > max(0.9, chosen(votes, **options).ensemble.evaluate(votes, metric=kind).value)
        assert f'`require="{other} >=' in " ".join(result.notes)


@pytest.mark.parametrize("kind", ["average_precision", "roc_auc"])
def test_a_ranking_gains_from_an_ensemble_and_is_estimated(kind):
    votes, new = (sure_votes(rows, labels=2, seed=rows, shares=[0.9, 0.1]) for rows in (1500, 20_000))
    result = chosen(votes, metric=kind, estimate=True)
    assert result.estimate.best_single.high < result.ensemble.evaluate(new).value
    assert result.estimate.low < result.ensemble.evaluate(new).value < result.estimate.high

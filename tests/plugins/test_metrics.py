import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import votesack
from pools import chosen, sure_votes
from votesack import VotesackError

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=12)
PRICES = {"kind": "cost_matrix", "costs": {1: {0: 12}}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(ROWS)
def test_they_agree_with_scikit_learn(rows):
    truth, decisions, weights = np.transpose(rows)
    chances = np.random.default_rng(0).dirichlet(np.ones(4), len(rows))
    outcomes = votesack.plugin.Outcomes(
        truth, decisions, list("0123"), weights.astype(float), chances, [0, 1, 2, 3]
    )
    confusion = metrics.confusion_matrix(truth, decisions, labels=range(4), sample_weight=weights)
    expected = [
        ("accuracy", metrics.accuracy_score(truth, decisions, sample_weight=weights)),
        ("balanced_accuracy", metrics.balanced_accuracy_score(truth, decisions, sample_weight=weights)),
        ("f1_macro", metrics.f1_score(truth, decisions, average="macro", sample_weight=weights)),
        ("f1", metrics.f1_score(truth == 1, decisions == 1, sample_weight=weights, zero_division=0)),
        ("log_loss", metrics.log_loss(truth, chances, labels=range(4), sample_weight=weights)),
        (PRICES, (confusion.sum() - confusion.trace() + 11 * confusion[1, 0]) / weights.sum()),
    ]
    for spec, value in expected:
        assert votesack.plugin.Metric.of(spec).value(outcomes) == pytest.approx(value)


@pytest.mark.parametrize("spec", ["balanced_accuracy", "f1_macro", "f1", PRICES])
def test_a_metric_is_optimised_and_everything_speaks_in_it(spec):
    seen, new = (
        sure_votes(size, (0.7, 0.8, 0.9), 2, seed, shares=[0.94, 0.06])
        for seed, size in enumerate((3000, 20_000))
    )
    metric, pool = votesack.plugin.Metric.of(spec), votesack.read_pool({"name": ["m0", "m1", "m2"]}, new)
    result = chosen(seen, metric=spec, estimate=True)
    ours, plain = (metric.value(found.ensemble.outcomes(pool, metric)) for found in (result, chosen(seen)))
    assert metric.loss(ours) < metric.loss(plain) - 0.01
    assert (result.metric, result.estimate.metric) == (metric.kind, metric.kind)
    assert result.estimate.low < ours < result.estimate.high
    assert metric.loss(result.value) < metric.loss(result.best_single.value)
    assert result.estimate.gain > 0
    assert result.config["metric"]["kind"] == metric.kind


def test_the_frontier_the_command_and_the_report_speak_in_the_metric(cli, write, tmp_path):
    sure_votes(600).to_csv(votes := tmp_path / "votes.csv")
    flags = [members := write("name\nm0\nm1\nm2"), "--votes", votes, "--metric", "log_loss"]
    assert re.search(r"log_loss on the given examples +0\.\d+", cli("select", *flags).out)
    points = json.loads(cli("frontier", *flags, "--json", "--plot", tmp_path / "plot.svg").out)
    assert [point["value"] for point in points] == sorted((point["value"] for point in points), reverse=True)
    assert "log_loss" in (tmp_path / "plot.svg").read_text()
    (cheapest,) = json.loads(
        cli("frontier", *flags, "--target", points[1]["estimate"]["value"] + 0.01, "--json").out
    )
    assert cheapest["cost"] == 2
    config = {
        "members": members,
        "votes": votes,
        "holdout": 0.5,
        "estimate": False,
        "grid": {"metric": ["accuracy", "log_loss"]},
    }
    plain, lossy = votesack.run(config, tmp_path / "out")
    assert plain.heldout_value == plain.heldout_accuracy > 0.7 > lossy.heldout_value
    assert f"{lossy.heldout_value:.4g}" in votesack.report(tmp_path / "out").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"metric": "f1", "objective": "measured"},
            'declines: it cannot optimise `metric="f1"`',
        ),
        ({"metric": {"kind": "f1", "positive": "spam"}}, "metric.positive: no example has the label 'spam'"),
        ({"metric": "f1_mcro"}, "did you mean 'f1_macro'"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(VotesackError, match=message):
        chosen(sure_votes(30), **options)

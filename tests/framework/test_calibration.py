"""A decision's confidence, its probabilities and its expected cost, against figures worked out by hand."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logit

import votesack
from pools import assert_drivers_agree, chosen, names_in, sure_votes


def with_blanks(votes):
    names = names_in(votes)
    return votes.assign(**votes[names].mask(np.random.default_rng(0).random((len(votes), len(names))) < 0.2))


def fitted_by_hand(votes, decisions, own_confidence, weights, scale):
    """A logistic regression of being right. Its prior is wide on shared terms, and narrow on the rest."""
    labels = np.array([float(decision.label) for decision in decisions])
    answers = votes[names_in(votes)].to_numpy()
    heard = np.array([np.isin(names_in(votes), decision.asked) for decision in decisions]) & (answers >= 0)
    agree, disagree = heard & (answers == labels[:, None]), heard & (answers != labels[:, None])
    offset, right = logit(own_confidence), labels == votes["truth"].to_numpy()
    shared = [np.ones(len(votes)), offset, agree.sum(axis=1), disagree.sum(axis=1)]
    features = np.column_stack([*shared, agree, disagree, labels[:, None] == np.arange(3)])
    deviations = scale * np.where(np.arange(features.shape[1]) < len(shared), 2, 0.3)

    def loss_and_gradient(terms):
        scores = offset + features @ terms
        loss = weights @ (np.logaddexp(0, scores) - right * scores) + np.sum((terms / deviations) ** 2) / 2
        return loss, (weights * (expit(scores) - right)) @ features + terms / deviations**2

    return expit(offset + features @ minimize(loss_and_gradient, 0 * deviations, jac=True).x)


def test_a_plurality_s_confidence_is_a_logistic_regression_on_who_agreed():
    votes = with_blanks(sure_votes(200, (0.8, 1.2, 1.6), detail=None))
    ensemble = votesack.score(None, names_in(votes), votes=votes, objective="measured").ensemble
    votes = votes.dropna(how="all", subset=names_in(votes))
    decisions = ensemble.predict(votes, trace=True)
    expected = fitted_by_hand(votes, decisions, np.full(len(votes), 0.5), np.ones(len(votes)), scale=1)
    assert [decision.confidence for decision in decisions] == pytest.approx(expected, abs=4e-3)


def test_a_rule_s_own_confidence_is_corrected_under_a_tighter_prior_and_by_the_rows_weights():
    votes = sure_votes(200, (0.8, 1.2, 1.6), detail=None).assign(weight=[1, 5] * 100)
    ensemble = votesack.score(None, names_in(votes), votes=votes, weights="weight").ensemble
    decisions = ensemble.predict(votes, trace=True)
    own = [
        one.confidence for one in ensemble.model_copy(update={"calibration": None}).predict(votes, trace=True)
    ]
    expected = fitted_by_hand(votes, decisions, own, votes["weight"].to_numpy() / 3, scale=0.25)
    assert [decision.confidence for decision in decisions] == pytest.approx(expected, abs=4e-3)


def test_the_rest_of_the_probability_goes_to_the_truths_behind_such_mistakes():
    """A wrong "x" was 12 times "y" and 3 times "z". Three pseudo-counts follow the labels' shares."""
    counts = {"xx": 60, "xy": 12, "xz": 3, "yy": 17, "zz": 6, " z": 10}
    answers, truth = zip(*np.repeat(list(counts), list(counts.values())), strict=True)
    votes = {"truth": list(truth), "m0": [answer.strip() or None for answer in answers]}
    ensemble = chosen(votes, objective="measured").ensemble
    confidence = ensemble.decide(lambda name: "x", trace=True).confidence
    pseudo_counts = 3 * np.array([61, 30, 20]) / 111
    if_wrong, if_blank = pseudo_counts[1:] + np.array([12, 3]), pseudo_counts + np.array([0, 0, 10])
    expected = [[confidence, *(1 - confidence) * if_wrong / if_wrong.sum()], if_blank / if_blank.sum()]
    assert ensemble.labels == ["x", "y", "z"]
    assert ensemble.predict_proba({"m0": ["x", None]}) == pytest.approx(np.array(expected), abs=1e-5)


def test_no_label_is_likelier_than_the_one_decided():
    votes = {"truth": ["y"] * 60 + ["x", "z"] * 10, "m0": ["x"] * 60 + ["x", "z"] * 10}
    ensemble = chosen(votes, objective="measured").ensemble
    assert ensemble.decide(lambda name: "x", trace=True).confidence < 0.3
    (chances,) = ensemble.predict_proba({"m0": ["x"]})
    assert dict(zip(ensemble.labels, chances, strict=True))["x"] == chances.max()
    assert (chances.sum(), np.sort(chances)[-2]) == pytest.approx((1, chances.max()), rel=1e-5)


def test_a_stored_calibration_is_read_as_its_formula():
    table = [[1.0, 0.0], [0.0, 1.0]]
    ensemble = votesack.Ensemble(
        format_version=2,
        members=["m0", "m1"],
        costs=[1, 1],
        priority=["m0", "m1"],
        order=["m1", "m0"],
        rule=votesack.plugin.Vote(
            labels=["0", "1"], bias=[0, 0], tables={"m0": [[3, 0], [0, 3]], "m1": table}
        ),
        calibration={
            "intercept": -0.25,
            "slope": 0.5,
            "agreeing": {"m0": 0.1, "m1": 0.2},
            "disagreeing": {"m0": -0.4, "m1": -0.8},
            "by_label": {"0": 0.03, "1": -0.07},
            "mistakes": [],
        },
    )
    votes = sure_votes(3, (1, 1), detail=None).assign(m0=[0, 1, None], m1=[0, 0, 1])
    # The winner leads by 4, 2 and 1.
    logits = [-0.25 + 2 + 0.1 + 0.2 + 0.03, -0.25 + 1 + 0.1 - 0.8 - 0.07, -0.25 + 0.5 + 0.2 - 0.07]
    assert [one.confidence for one in ensemble.predict(votes, trace=True)] == pytest.approx(expit(logits))
    assert_drivers_agree(ensemble, votes)


@pytest.mark.parametrize(("size", "quorum"), [(1, 1), (4, 1), (5, 1), (5, 4)])
def test_without_votes_the_expected_cost_is_that_of_every_way_to_be_right_or_wrong(size, quorum):
    names, accuracy = list("abcde")[:size], np.array([0.7, 0.9, 0.6, 0.8, 0.75][:size])
    costs = dict(zip(names, [3, 1, 5, 2, 9], strict=False))
    members = {"name": names, "accuracy": accuracy, "cost": list(costs.values())}
    result, expected = votesack.score(members, names, quorum=quorum), 0
    assert result.ensemble.order == sorted(names, key=costs.get)
    for right in product([False, True], repeat=size):
        lead, spent = 0, 0
        for asked, name in enumerate(result.ensemble.order):
            if asked < quorum or abs(lead) <= size - asked:
                lead += 1 if right[names.index(name)] else -1
                spent += costs[name]
        expected += np.where(right, accuracy, 1 - accuracy).prod() * spent
    assert result.expected_cost == pytest.approx(expected)


def test_with_votes_the_expected_cost_is_the_weighted_mean_of_what_is_served():
    votes = sure_votes(300, (1, 1.2, 1.4, 1.6), detail=None).assign(weight=[1, 5] * 150)
    members = {"name": names_in(votes), "cost": [4, 1, 3, 2]}
    result = votesack.score(members, names_in(votes), votes=votes, weights="weight")
    costs = [decision.cost for decision in result.ensemble.predict(votes, trace=True)]
    assert result.expected_cost == pytest.approx(np.average(costs, weights=votes["weight"]))
    assert result.expected_cost < 10


def test_a_costly_member_that_settles_the_vote_is_asked_before_cheap_ones_that_do_not():
    votes = sure_votes(400, (0.4, 0.4, 0.4, 4), labels=2, detail=None)
    members = {"name": names_in(votes), "cost": [1, 1, 1, 1000]}
    result = votesack.score(members, names_in(votes), votes=votes)
    assert (result.ensemble.order[0], result.expected_cost) == ("m3", 1000)

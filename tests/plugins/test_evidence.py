"""The evidence model and the fits beneath it, against plain twins and hand-made cases."""

import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import votesack
from pools import accuracy, as_open, chosen, names_in, sure_votes
from votesack import plugin
from votesack_plugins.voting.member_models import confusion_evidence, fit_confidence
from votesack_plugins.voting.vote_models import Design, fit, model_for, prior_precision

SEEDS = st.integers(0, 999)


def model_of(votes, goal=None, **options):
    pool = votesack.read_pool({"name": names_in(votes)}, votes, **options)
    return model_for(pool, goal or plugin.Goal(), per_label=True)


def random_design(seed, examples, members=3, slots=4):
    rng = np.random.default_rng(seed)
    truth = rng.integers(slots, size=examples)
    features = rng.normal(size=(members + 1, slots, examples)) + np.eye(slots)[truth].T
    return Design(features.astype(np.float32), truth, rng.uniform(0.2, 2, examples).astype(np.float32))


def plain_loss(design, weights):
    logs = special.log_softmax(np.tensordot(weights, design.features.astype(float), 1), axis=0)
    return -design.counts @ logs[design.truth, np.arange(len(design.truth))]


def test_newton_s_method_backtracks_where_a_full_step_would_overshoot():
    def function(point):
        value = math.hypot(1, point[0] - 2)
        return plugin.Expansion(value, lambda: (point - 2) / value, lambda: np.array([[value**-3]]))

    point, value = plugin.minimise(function, np.array([9.0]), 1e-9)
    assert (point[0], value) == pytest.approx((2, 1), abs=1e-6)


def test_newton_s_method_predicts_its_last_step():
    def function(point):
        return plugin.Expansion(float(point @ point) + 1, lambda: 2 * point, lambda: 2 * np.eye(2))

    point, value = plugin.minimise(function, np.array([3.0, 4.0]), math.inf)
    assert (*point, value) == pytest.approx((0, 0, 1))


@given(SEEDS)
def test_a_logistic_regression_and_its_marginal_likelihood(seed):
    rng = np.random.default_rng(seed)
    feature, offsets = rng.normal(size=(2, 30))
    trials = rng.integers(5, 30, 30).astype(float)
    hits = rng.binomial(trials.astype(int), special.expit(feature + offsets)).astype(float)
    grid = np.linspace(-1, 3, 4001)
    chances = special.expit(offsets + grid[:, np.newaxis] * feature)
    logs = np.log(chances) @ hits + np.log1p(-chances) @ (trials - hits) + stats.norm.logpdf(grid, scale=0.4)
    regression = plugin.LogisticRegression(feature[np.newaxis], np.array([0.4]), hits, trials, offsets)
    fitted = regression.fit()
    assert fitted[0] == pytest.approx(grid[logs.argmax()], abs=0.01)
    assert regression.log_marginal_likelihood(fitted) == pytest.approx(
        special.logsumexp(logs, b=1e-3), abs=0.02
    )


@pytest.mark.parametrize(("mean", "pseudo_count"), [(0.7, 4), (0.4, 32)])
def test_the_beta_prior_is_recovered(mean, pseudo_count):
    rng = np.random.default_rng(0)
    answered = rng.integers(1, 60, 3000)
    right = rng.binomial(answered, rng.beta(mean * pseudo_count, (1 - mean) * pseudo_count, 3000))
    assert plugin.accuracy_prior(right * 1.0, answered * 1.0) == pytest.approx(
        (mean, pseudo_count), abs=0.015
    )


@pytest.mark.parametrize("examples", [200, 3000])
def test_the_weights_are_those_of_a_general_optimiser(examples):
    design = random_design(0, examples)
    covariance = np.array([[1, 0, 0, 0], [0, 1.04, 1, 1], [0, 1, 1.04, 1], [0, 1, 1, 1.04]])
    np.testing.assert_allclose(np.linalg.inv(prior_precision(3)), covariance, atol=1e-9)
    best = optimize.minimize(
        lambda w: plain_loss(design, w) + w @ np.linalg.solve(covariance, w) / 2, np.ones(4)
    )
    found = fit(design)
    assert found.weights == pytest.approx(best.x, abs=0.01)
    assert found.loss == pytest.approx(best.fun, abs=0.1)


@pytest.mark.parametrize(("examples", "tolerance"), [(200, 0.01), (5000, 0.15)])
def test_the_hessian_is_the_gradient_s_derivative(examples, tolerance):
    design, weights = random_design(1, examples), np.full(4, 0.8)

    def gradient(at):
        return design.gradient(design.loss(at)[1])

    plain = (
        np.array([gradient(weights + step) - gradient(weights - step) for step in 0.01 * np.eye(4)]) / 0.02
    )
    found = design.hessian(design.loss(weights)[1])
    assert np.abs(found - plain).max() < tolerance * plain.max()


def centred_logs(chances):
    """Votes × truths, shifted as evidence is."""
    logs = np.log(chances)
    return logs - ((logs.sum(axis=1) - logs.diagonal()) / (len(logs) - 1))[:, np.newaxis]


def test_with_many_examples_a_table_is_the_log_of_the_member_s_confusions_and_silences():
    chances = np.array([[0.6, 0.05, 0.1], [0.3, 0.4, 0.05], [0.05, 0.15, 0.75], [0.05, 0.4, 0.1]])
    counts = 1e5 * chances[np.newaxis]
    whole, left_out = confusion_evidence(counts, np.array([0.7]), per_label=True)
    np.testing.assert_allclose(whole[0, :-1], centred_logs(chances[:-1]), atol=0.005)
    assert not whole[0, -1].any()
    assert (left_out[0, :-1] < whole[0, :-1]).all()


def test_with_few_examples_a_table_has_one_accuracy():
    counts = np.array([[[7.0, 1, 1], [2, 8, 1], [1, 1, 8], [0, 0, 0]]])
    whole, _ = confusion_evidence(counts, np.array([0.75]), per_label=True)
    np.testing.assert_allclose(whole[0, :-1], np.eye(3) * math.log(0.75 / 0.125), atol=1e-3)


def test_a_habit_is_learned_although_each_truth_has_few_mistakes():
    counts = np.vstack([30 * np.eye(12), np.zeros(12)])
    counts[0, 1:] = 3
    whole, _ = confusion_evidence(counts[np.newaxis], np.array([0.9]), per_label=True)
    assert whole[0, 0, 0] < whole[0, 1, 1] - 2


def test_one_member_with_mixed_up_labels_does_not_loosen_the_others():
    rng = np.random.default_rng(0)
    even = np.vstack([np.eye(3) * 0.55 + 0.15, np.zeros(3)])
    skewed = np.array([[0.5, 0.48, 0.02], [0.02, 0.5, 0.48], [0.48, 0.02, 0.5], [0, 0, 0]])
    counts = np.array(
        [[rng.multinomial(40, truth) for truth in table.T] for table in [skewed, *[even] * 200]]
    )
    whole, _ = confusion_evidence(
        counts.transpose(0, 2, 1) * 1.0, np.array([0.5] + [0.7] * 200), per_label=True
    )
    assert whole[0, 0, 1] - whole[0, 0, 2] > 1.5
    assert np.abs(whole[1:, 0, 1] - whole[1:, 0, 2]).mean() < 0.05


def test_only_the_truth_s_evidence_leaves_its_example_out_and_a_group_adds_up():
    votes = sure_votes(60, detail=None).astype(float)
    votes.loc[::3, "m1"] = None
    model, rows = model_of(votes), np.arange(60)
    plain = model.table(0)[model.answers(0).values].T.astype(np.float32)
    fair = model.evidence([0], rows)
    is_truth = np.arange(3)[:, np.newaxis] == model.truth
    assert (fair[~is_truth] == plain[~is_truth]).all()
    assert (fair[is_truth] <= plain[is_truth]).all()
    np.testing.assert_allclose(model.evidence([0, 1], rows), fair + model.evidence([1], rows), atol=1e-6)


def test_the_bias_is_the_labels_log_frequency_only_where_the_examples_show_one():
    assert not model_of(sure_votes(60, shares=[0.36, 0.33, 0.31], detail=None)).bias.any()
    bias = model_of(sure_votes(5000, shares=[0.1, 0.6, 0.3], detail=None)).bias
    assert special.softmax(bias) == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


def test_a_confidence_curve_bends_and_differs_by_label():
    rng = np.random.default_rng(0)
    given_label, rank = rng.integers(2, size=40_000), rng.random(40_000)
    log_odds = np.where(given_label, 4, 1) * (rank - 0.5) + 12 * (rank - 5 / 7).clip(0)
    right = rng.random(40_000) < special.expit(log_odds)
    curve = fit_confidence(votesack.plugin.Answers(given_label, rank**3), given_label, 2, right, None)
    usual = special.logit([right[given_label == label].mean() for label in (0, 1)])
    assert np.abs(curve.by_example + usual[given_label] - log_odds).mean() < 0.1
    assert (
        fit_confidence(votesack.plugin.Answers(given_label, rng.random(40_000)), given_label, 2, right, None)
        is None
    )


@pytest.mark.parametrize("detail", ["confidence", "probabilities"])
def test_the_served_probabilities_are_calibrated_with_soft_outputs_and_without(detail):
    votes = sure_votes(6000, detail=detail, shares=[0.6, 0.3, 0.1], shared=0.5)
    seen, new = votes[:3000], votes[3000:]
    ensemble = chosen(seen).ensemble
    on_labels = chosen(seen, evidence="labels", metric="log_loss").ensemble

    def log_loss(which, table):
        places = [which.labels.index(str(truth)) for truth in table["truth"]]
        return -np.log(which.predict_proba(table)[np.arange(len(table)), places]).mean()

    bare = new[["truth", *names_in(new)]]
    assert log_loss(ensemble, bare) == pytest.approx(log_loss(on_labels, bare), abs=0.005)
    assert log_loss(ensemble, new) < log_loss(on_labels, bare) - 0.01
    chances = ensemble.predict_proba(new)
    assert chances.max(axis=1).mean() == pytest.approx(accuracy(ensemble, new), abs=0.015)
    assert chances.mean(axis=0) == pytest.approx([0.6, 0.3, 0.1], abs=0.015)


def test_an_open_answer_is_worth_more_where_wrong_answers_seldom_agree():
    for labels in (3, 9):
        model = model_of(as_open(sure_votes(3000, [1.5] * 6, labels, detail=None)))
        right = model.records.accuracy
        assert np.expm1(model.label_evidence) * (1 - right) / right == pytest.approx(labels - 1, rel=0.06)


def test_the_open_design_has_a_slot_for_each_answer_and_one_for_none():
    votes = as_open(sure_votes(300, [0.8] * 3, 5, detail=None)).astype(float)
    votes.loc[::4, "m1"] = None
    model = model_of(votes)
    sample = model.records.sample(300)
    weights = np.array([-0.3, 0.9, 0.5, 1.2])
    expected = 0.0
    for truth, *answers in votes.to_numpy()[sample.rows]:
        scores = {"none": -0.3 * 3}
        for answer, worth in zip(answers, weights[1:] * model.label_evidence, strict=True):
            if not math.isnan(answer):
                scores[answer] = scores.get(answer, 0) + worth
        expected += special.logsumexp(list(scores.values())) - scores.get(
            truth, scores["none"] - math.log(20)
        )
    assert model.slotted([0, 1, 2], sample)[1].loss(weights)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("truths", "strays", "metric", "labels"),
    [
        (np.arange(640) % 32, 0, "accuracy", 32),
        (np.arange(640) % 3, 100, "accuracy", 3),
        (np.arange(640) % 40, 0, "accuracy", 0),
        (np.arange(640) % 40, 0, "f1_macro", 40),
        (np.append(np.arange(600) % 40, 40 + np.arange(40)), 0, "f1_macro", 80),
        (np.arange(640) % 600, 0, "f1_macro", 0),
        (np.arange(20), 20, "accuracy", 0),
    ],
)
def test_labels_are_closed_while_new_truths_are_rare(truths, strays, metric, labels):
    answers = np.where(np.arange(len(truths)) < strays, -1 - np.arange(len(truths)), truths)
    model = model_of({"truth": truths, "m0": answers, "m1": truths}, plugin.Goal(plugin.Metric.of(metric)))
    assert len(model.labels) == labels


def test_repeated_rows_in_a_group_and_uneven_weights_count_for_less():
    votes = sure_votes(300, detail=None)
    repeated = votes.loc[votes.index.repeat(4)].reset_index(names="g")
    assert model_of(repeated, groups="g").records.examples == pytest.approx(300)
    assert model_of(votes.assign(w=[1, 3] * 150), weights="w").records.examples == pytest.approx(240)


def scorer_of(votes, **options):
    pool = votesack.read_pool({"name": names_in(votes)}, votes, **options)
    return plugin.Objective.of("weighted").bind(pool)


FORMS = pytest.mark.parametrize("form", [lambda votes: votes, as_open], ids=["closed", "open"])


@FORMS
@pytest.mark.parametrize("detail", [None, "confidence"])
def test_a_score_depends_on_nothing_that_was_asked_before(form, detail):
    votes = form(sure_votes(2000, np.linspace(1, 1.6, 6), shared=0.4, detail=detail))
    subsets = [subset for size in (1, 2, 5) for subset in combinations(range(6), size)]
    first, second = scorer_of(votes), scorer_of(votes)
    second.guesses_with([0, 3], np.array([1, 2]))
    backwards = [second.error(subset[::-1]) for subset in reversed(subsets)]
    assert [first.error(subset) for subset in subsets] == backwards[::-1]


@FORMS
@pytest.mark.parametrize("detail", [None, "confidence"])
@pytest.mark.parametrize("base", [[], [0, 2, 4]])
def test_a_guess_is_near_the_score(form, detail, base):
    votes = form(sure_votes(1500, [1.5, 0.6, 1.3, 1.4, 1.2, 1.0], 4, shared=0.3, detail=detail))
    scorer, candidates = scorer_of(votes), np.array([1, 3, 5])
    guesses = scorer.guesses_with(base, candidates)
    scores = np.array([scorer.error([*base, candidate]) for candidate in candidates])
    assert guesses.argsort().tolist() == scores.argsort().tolist()
    assert guesses == pytest.approx(scores, rel=0.03 if base or form is not as_open else 0.2)


@FORMS
def test_a_copy_or_a_silent_member_costs_exactly_the_penalty(form):
    votes = form(sure_votes(3000, shared=0.3, detail=None))
    scorer = scorer_of(votes.assign(m3=votes["m1"], m4=None))
    expected = scorer.error([0, 1, 2]) + 0.05 / 3000
    found = [
        *(scorer.error([0, 1, 2, other]) for other in (3, 4)),
        *scorer.guesses_with([0, 1, 2], np.array([3, 4])),
    ]
    assert found == pytest.approx([expected] * 4, abs=1e-12)


def test_the_same_labels_with_other_confidences_are_no_copy():
    votes = sure_votes(1000)
    scorer = scorer_of(votes.assign(m3=votes["m0"]))
    assert scorer.error([0]) < scorer.error([3]) - 0.01


def test_each_answer_that_a_quorum_lacks_costs_three_nats():
    votes = sure_votes(400, detail=None).astype(float)
    votes.loc[:99, "m0"] = votes.loc[:39, "m1"] = None
    lost = scorer_of(votes, quorum=2).error([0, 1]) - scorer_of(votes).error([0, 1])
    assert lost == pytest.approx(3 * (100 + 40) / 400)


def test_a_member_s_second_choice_is_evidence_too():
    votes = sure_votes(4000, [1.2, 1.2], labels=6, detail="probabilities")
    only_the_first = sure_votes(4000, [1.2, 1.2], labels=6, detail="confidence")
    full, partial = (
        accuracy(chosen(table[:2000]).ensemble, table[2000:]) for table in (votes, only_the_first)
    )
    assert full > partial + 0.02

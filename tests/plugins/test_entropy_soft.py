import pickle

import numpy as np
import pytest
from scipy.integrate import trapezoid
from sklearn.datasets import load_breast_cancer, load_iris, make_classification
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import votesack
from votesack_plugins.classifiers import EntropySoftClassifier, InfeasibleError
from votesack_plugins.classifiers.entropy_soft.model import RuleModel

TABLE_1 = np.array([[0.11, 0.75, 0.08, 0.21], [0.91, 0.65, 0.11, 0.81], [0.57, 0.17, 0.31, 0.91]])
TARGETS = [0.18, 0.81, 0.43]


def paper(**options):
    return EntropySoftClassifier(
        bounds=(-10, 10), threshold=0, standardize=False, probability="share", random_state=0, **options
    )


@pytest.mark.parametrize(("solver", "relative", "nats"), [("auto", 0.005, 0.01), ("mcmc", 0.06, 0.2)])
@pytest.mark.parametrize(
    ("width", "noise", "multipliers", "entropy", "share"),
    [
        (4, 0, [6.709857, -9.003031, 6.013199], 9.520792, 0.09774),
        (2, 0.2, [8.257186, -16.325388, 14.545939], 4.680841, 0.23391),
    ],
)
def test_reference_values(solver, relative, nats, width, noise, multipliers, entropy, share):
    model = paper(noise=noise, solver=solver).fit_soft(TABLE_1[:, :width], TARGETS)
    assert model.multipliers_ == pytest.approx(multipliers, abs=relative * np.abs(multipliers).max())
    assert model.entropy_ == pytest.approx(entropy, abs=nats)
    assert model.predict_proba(TABLE_1[:1, :width])[0, 1] == pytest.approx(share, abs=0.03)
    assert model.classes_.tolist() == [0, 1]


def test_section_3_2_is_refused_with_the_noise_that_would_work():
    with pytest.raises(InfeasibleError, match=r"about 0\.1025") as refusal:
        paper(noise=0).fit_soft(TABLE_1[:, :2], TARGETS)
    assert refusal.value.least_noise == pytest.approx(0.10247, abs=1e-5)


@pytest.mark.parametrize(("X", "noise", "least"), [([[1], [1]], 0.3, 0.5), ([[-9], [9]], 0, 0)])
def test_hard_labels_need_noise(X, noise, least):
    with pytest.raises(InfeasibleError) as refusal:
        paper(noise=noise).fit(X, [0, 1])
    assert refusal.value.least_noise == pytest.approx(least, abs=1e-4)


@pytest.mark.slow
def test_too_little_noise_is_refused_on_real_data():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.raises(InfeasibleError) as refusal:
        EntropySoftClassifier(noise=0.1).fit(X[::2], y[::2])
    assert 0.1 < refusal.value.least_noise < 0.5


def test_one_telling_feature_among_many_is_found():
    y = np.arange(600) % 2
    X = np.random.default_rng(0).normal(size=(600, 100))
    X[:, 7] += 5 * y
    assert EntropySoftClassifier(random_state=0).fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.97


@pytest.mark.slow
def test_a_fit_that_does_not_converge_warns():
    X, y = make_classification(200, 20, random_state=0)
    with pytest.warns(ConvergenceWarning):
        assert not EntropySoftClassifier(solver="quadrature", noise=0.6).fit(X, y).diagnostics_.converged


def test_the_noise_densities_close_the_balances():
    model = paper(noise=0.2).fit_soft(TABLE_1[:, :2], TARGETS)
    grid = np.linspace(-0.2, 0.2, 2001)
    density = model.noise_densities_.pdf(grid)
    outputs = 1 / (1 + np.exp(-model.rules_[:, :2] @ TABLE_1[:, :2].T))
    assert trapezoid(density, grid) == pytest.approx(1, abs=1e-5)
    assert outputs.mean(axis=0) + trapezoid(density * grid, grid) == pytest.approx(TARGETS, abs=0.02)


def midpoints(*intervals, steps=40):
    """The centres of a grid's cells, and one cell's volume. A number is a fixed parameter."""
    fractions = (np.arange(steps) + 0.5) / steps
    axes = [ends[0] + np.ptp(ends) * fractions if np.ndim(ends) else [ends] for ends in intervals]
    volume = np.prod([np.ptp(ends) / steps for ends in intervals if np.ndim(ends)])
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(intervals)), volume


@pytest.mark.parametrize(("solver", "tolerance"), [("quadrature", 0.005), ("mcmc", 0.1)])
def test_the_density_has_unit_mass_and_the_entropy_and_meets_the_balances(solver, tolerance):
    model = paper(noise=0.2, solver=solver).fit_soft(TABLE_1[:, :2], TARGETS)
    rules, volume = midpoints((-10, 10), (-10, 10), 1, 0, steps=300)
    masses = model.density(rules) * volume
    outputs = 1 / (1 + np.exp(-rules[:, :2] @ TABLE_1[:, :2].T))
    assert masses.sum() == pytest.approx(1, abs=tolerance)
    assert np.average(-model.log_density(rules), weights=masses) == pytest.approx(
        model.entropy_, abs=tolerance
    )
    assert np.average(outputs, 0, masses) + model.noise_densities_.mean == pytest.approx(TARGETS, abs=0.02)


@pytest.mark.parametrize(("solver", "tolerance"), [("quadrature", 0.005), ("mcmc", 0.1)])
def test_each_pair_has_a_density_over_scaled_weights_slope_and_threshold(solver, tolerance):
    box = {"bounds": (-3, 3), "slope": (0.5, 2), "threshold": (-1, 1)}
    model = EntropySoftClassifier(**box, solver=solver, random_state=0)
    model.fit([[10], [30], [20], [50], [90], [70]], list("aabbcc"))
    rules, volume = midpoints(*box.values())
    for classes, entropy in zip([("a", "b"), ("c", "a"), ("b", "c")], model.entropy_, strict=True):
        masses = model.density(rules, classes) * volume
        mean_surprise = np.average(-model.log_density(rules, classes), weights=masses)
        assert masses.sum() == pytest.approx(1, abs=tolerance)
        assert mean_surprise == pytest.approx(entropy, abs=tolerance)
    for classes in (None, ("a", "a"), ("a", "z"), "a"):
        with pytest.raises(votesack.VotesackError, match=r"name two of \['a', 'b', 'c'\]"):
            model.density(rules, classes)


def test_the_density_ends_at_the_box_and_needs_whole_rules():
    model = paper(noise=0.2)
    with pytest.raises(NotFittedError):
        model.density([[0, 0, 1, 0]])
    model.fit_soft(TABLE_1[:, :2], TARGETS)
    assert model.density([[10, -10, 1, 0]]) > 0
    assert model.density([[10.01, 0, 1, 0], [0, 0, 2, 0], [0, 0, 1, 0.1]]).tolist() == [0, 0, 0]
    with pytest.raises(votesack.VotesackError, match="a row needs 4 numbers"):
        model.density([[0, 0]])
    with pytest.raises(ValueError, match="rules contains NaN"):
        model.density([[np.nan, 0, 1, 0]])


def test_the_gradient_with_a_random_slope_and_threshold():
    rng = np.random.default_rng(0)
    low, high = np.array([[-1, 2, -3, 0.5, -1], [2, 2, 1, 3, 0]])
    problem = RuleModel(rng.normal(size=(6, 3)), rng.random(6), low, high, 1, np.ones(6))
    point, multipliers = rng.uniform(-1, 1, (1, 4)), rng.normal(size=6)
    differences = (problem.outputs(point + 1e-6 * np.eye(4)) - problem.outputs(point)) @ multipliers / 1e-6
    assert problem.energy(point, multipliers)[1][0] == pytest.approx(differences, abs=1e-4)


@pytest.fixture(scope="module")
def cancer():
    return train_test_split(*load_breast_cancer(return_X_y=True), train_size=40, random_state=0)


def test_calibration_sharpens_and_changes_no_decision(cancer):
    X, X_new, y, y_new = cancer
    calibrated, share = (
        EntropySoftClassifier(probability=kind, random_state=0).fit(X, y) for kind in ("calibrated", "share")
    )
    assert np.array_equal(calibrated.predict(X_new), share.predict(X_new))
    assert log_loss(y_new, calibrated.predict_proba(X_new)) < log_loss(y_new, share.predict_proba(X_new))
    assert calibrated.score(X_new, y_new) > 0.9


def test_decisions_follow_delta(cancer):
    X, X_new, y, _ = cancer
    model = EntropySoftClassifier(delta=0.8, random_state=0).fit(X, np.array(["no", "yes"])[y])
    chances = model.predict_proba(X_new)
    assert np.array_equal(model.predict(X_new) == "yes", chances[:, 1] >= 0.8)
    assert [decision is None for decision in model.predict_or_abstain(X_new)] == (
        chances.max(axis=1) < 0.8
    ).tolist()
    with pytest.raises(votesack.VotesackError, match="delta: should be less than or equal to 1"):
        model.set_params(delta=80).predict(X_new)


def test_balancing_finds_a_rare_class():
    X, y = make_classification(2300, 8, weights=[0.94], random_state=1)
    plain, balanced = (
        balanced_accuracy_score(
            y[300:],
            EntropySoftClassifier(balanced=balanced, random_state=0).fit(X[:300], y[:300]).predict(X[300:]),
        )
        for balanced in (False, True)
    )
    assert balanced > plain + 0.05


def test_constant_columns_and_more_features_than_rows():
    y = np.arange(40) % 2
    X = np.random.default_rng(0).normal(size=(40, 60)) + 1.5 * y[:, np.newaxis]
    X[:10, :5] = 0.1
    assert EntropySoftClassifier(random_state=0).fit(X[:10], y[:10]).score(X[10:], y[10:]) == 1


@pytest.mark.slow
def test_in_a_pipeline_a_grid_search_and_a_pickle():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), EntropySoftClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"entropysoftclassifier__slope": [1, (0.5, 2)]}, cv=2).fit(X, y)
    assert search.best_score_ > 0.9
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict_proba(X), search.predict_proba(X))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_scikit_learn_s_checks():
    assert len(check_estimator(EntropySoftClassifier(n_rules=255))) > 40


def test_the_plugins_build_estimators():
    assert (
        votesack.plugin.Classifier.of("entropy-soft").build(3).get_params()
        == EntropySoftClassifier(random_state=3).get_params()
    )
    tree = votesack.plugin.Classifier.of(
        {"kind": "sklearn", "name": "DecisionTreeClassifier", "params": {"max_depth": 2}}
    )
    assert (tree.build(3).max_depth, tree.build(3).random_state) == (2, 3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"kind": "sklearn", "name": "LogisticRegresion"}, "did you mean 'LogisticRegression'"),
        ({"kind": "sklearn", "name": "os.system"}, "unknown scikit-learn classifier"),
        ({"kind": "sklearn", "name": "SVC", "params": {"kernal": "rbf"}}, "did you mean 'kernel'"),
        ({"kind": "entropy-soft", "slope": [2, 1]}, "slope must be given as"),
        ({"kind": "entropy-soft", "bounds": 1}, "^classifier.bounds: should be a pair of numbers"),
    ],
)
def test_faulty_options(spec, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.plugin.Classifier.of(spec)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("n_rules", [1024, 4095, 4096])
@pytest.mark.parametrize("targets", [TARGETS, [0.5, 0.5, 0.5]])
def test_quadrature_draws_rules_with_the_mean_and_spread_of_the_density(targets, n_rules, seed):
    model = EntropySoftClassifier(
        bounds=(-1, 1),
        threshold=0,
        standardize=False,
        solver="quadrature",
        n_rules=n_rules,
        random_state=seed,
    ).fit_soft(TABLE_1[:, :2], targets)
    steps = np.linspace(-0.995, 0.995, 200)
    grid = np.stack(np.meshgrid(steps, steps, 1, 0), axis=-1).reshape(-1, 4)
    density, drawn = model.density(grid), model.rules_[:, :2]
    mean = np.average(grid[:, :2], axis=0, weights=density)
    spread = np.average((grid[:, :2] - mean) ** 2, axis=0, weights=density) ** 0.5
    # Four standard errors of independent draws.
    assert drawn.mean(axis=0) == pytest.approx(mean, abs=4 * spread.max() / n_rules**0.5)
    assert drawn.std(axis=0) == pytest.approx(spread, rel=4 / (2 * n_rules) ** 0.5)

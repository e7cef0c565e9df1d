from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris, make_classification
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import votesack
from votesack import BudgetedVotingClassifier


def members():
    return [("logistic", LogisticRegression(max_iter=500)), ("tree", DecisionTreeClassifier(random_state=0))]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn.naive_bayes")
@pytest.mark.slow
def test_scikit_learn_s_checks():
    pair = [("bayes", GaussianNB()), members()[1]]
    assert len(check_estimator(BudgetedVotingClassifier(pair, budget=2, costs=[1, 1]))) > 40


def test_the_saved_ensemble_speaks_in_the_real_labels(tmp_path):
    X, y = make_classification(600, weights=[0.8], class_sep=0.7, random_state=0)
    model = BudgetedVotingClassifier(members(), cv=KFold(3), estimate=False, evidence="labels").fit(X, y + 1)
    model.result_.ensemble.save(tmp_path / "ensemble.json")
    answers = {name: member.predict(X) for name, member in model.estimators_.items()}
    assert votesack.load(tmp_path / "ensemble.json").predict(answers) == list(map(str, model.predict(X)))


@pytest.mark.parametrize("options", [{"cv": 1}, {"cv": ShuffleSplit(2)}, {"costs": 1}, {"batch_size": None}])
def test_a_faulty_option_is_named(options):
    with pytest.raises(votesack.VotesackError, match=f"^{next(iter(options))}: "):
        BudgetedVotingClassifier(members(), **options).fit(*load_iris(return_X_y=True))


@pytest.mark.parametrize("classes", [["x", "", " x"], [7, -1, 30], [2.0, 1.0, 0.0]])
def test_labels_keep_their_type(classes):
    X, y = load_iris(return_X_y=True, as_frame=True)
    labels = np.array(classes)[y]
    model = BudgetedVotingClassifier(members(), budget=1000, cv=2, estimate=False).fit(X, labels)
    assert model.score(X, labels) > 0.9
    assert model.predict(X).dtype == labels.dtype
    assert 0 < model.result_.cost <= 1000


def test_fitted_members_that_each_missed_a_class_are_not_refitted():
    X, y = load_iris(return_X_y=True)
    fitted = [
        (f"no-{place}", GaussianNB().fit(X[::2][y[::2] != place], y[::2][y[::2] != place]))
        for place in range(3)
    ]
    model = BudgetedVotingClassifier(fitted, 3, costs=[1, 1, 1]).fit(X[1::2], y[1::2])
    assert model.score(X, y) > 0.9
    assert all(model.estimators_[name] is dict(fitted)[name] for name in model.members_)


class Counted(KNeighborsClassifier):
    rows: ClassVar = []

    def predict(self, X):
        self.rows.append(len(X))
        return super().predict(X)


def test_only_chosen_members_run_and_only_on_undecided_rows():
    X, y = make_classification(600, 12, n_informative=8, random_state=0)
    estimators = [
        *members(),
        ("near", Counted(7)),
        ("nearest", KNeighborsClassifier(1)),
        ("costly", Counted(1)),
    ]
    costs = {"logistic": 1, "tree": 1, "near": 50, "nearest": 1, "costly": 999}
    model = BudgetedVotingClassifier(estimators, 60, costs=costs, evidence="labels").fit(X[:400], y[:400])
    Counted.rows.clear()
    predictions = model.predict(X[400:])
    (asked,) = Counted.rows
    assert 0 < asked < 150
    everyone = {name: member.predict(X[400:]) for name, member in model.estimators_.items()}
    assert predictions.astype(str).tolist() == model.result_.ensemble.predict(everyone)


def test_text_goes_straight_to_the_members_and_their_parameters_can_be_searched():
    texts, labels = ["good film", "bad film", "good play", "bad play"] * 6, ["+", "-"] * 12
    model = BudgetedVotingClassifier([("words", make_pipeline(CountVectorizer(), MultinomialNB()))])
    search = GridSearchCV(model, {"words__multinomialnb__alpha": [0.5, 1]}, cv=2).fit(texts, labels)
    assert search.predict(["so good", "so bad"]).tolist() == ["+", "-"]


CONFIG = """
data = "iris.csv"
target = "Species"
ignore = ["id"]
[members]
soft = "entropy-soft"
nearest = { kind = "sklearn", name = "KNeighborsClassifier", params = { n_neighbors = 1 } }
"""


def test_a_pool_holds_answers_on_unseen_rows(cli, write, tmp_path):
    X, y = load_iris(return_X_y=True)
    table = pd.DataFrame(X[50:], columns=list("abcd")).assign(
        id="row", species=np.array(["", "01", "NA"])[y[50:]]
    )
    table.to_csv(tmp_path / "iris.csv", sep=";", decimal=",")
    config = write(CONFIG, "pool.toml")
    assert cli("pool", config, "--out", tmp_path / "pool").code == 0
    pool = votesack.read_pool(tmp_path / "pool/members.csv", tmp_path / "pool/votes.csv")
    assert (pool.names, pool.votes.labels, pool.examples) == (("soft", "nearest"), ("01", "NA"), 100)
    assert all(0.85 < accuracy < 1 for accuracy in pool.accuracy)
    assert pool.cost.min() > 0
    assert pool.votes.answers(0).probabilities.sum(axis=1) == pytest.approx(1)
    failing = cli(
        "pool", config, "--out", tmp_path, "--set", "members.soft.noise=0.01", "--set", "train_size=60"
    )
    assert (failing.code, "members.soft: the balances are infeasible" in failing.err) == (2, True)
    assert "list it under `ignore`" in cli("pool", config, "--out", tmp_path, "--set", "ignore=[]").err


def test_a_pool_replaces_only_unedited_files_that_it_wrote(write, tmp_path):
    bayes = {"kind": "sklearn", "name": "GaussianNB"}
    votesack.make_pool({"data": "sklearn:iris", "members": {"a": bayes}}, tmp_path)
    assert votesack.make_pool({"data": "sklearn:iris", "members": {"b": bayes}}, tmp_path).names == ("b",)
    write("truth,b,paid\ncat,cat,cat\n", "votes.csv")
    before = (tmp_path / "votes.csv").read_text()
    with pytest.raises(votesack.VotesackError, match="did not write it, or it was edited"):
        votesack.make_pool({"data": "sklearn:iris", "members": {"b": bayes}}, tmp_path)
    assert (tmp_path / "votes.csv").read_text() == before


def test_a_pool_names_a_broken_member_and_a_target_that_is_no_class(write, tmp_path):
    class Broken(votesack.plugin.Classifier):
        kind: str = "broken"

        def build(self, seed):
            return [][seed]

    with pytest.raises(votesack.VotesackError, match=r"members\.a: IndexError"):
        votesack.make_pool({"data": "sklearn:iris", "members": {"a": Broken()}}, tmp_path)
    prices = write("x,truth\n" + "".join(f"{row},{row / 7}\n" for row in range(30)))
    with pytest.raises(votesack.VotesackError, match="30 values in 30 rows"):
        votesack.make_pool({"data": str(prices), "members": {"a": "entropy-soft"}}, tmp_path)


def test_costs_in_a_series_go_by_name():
    X, y = load_iris(return_X_y=True)
    model = BudgetedVotingClassifier(members(), 2, costs=pd.Series({"tree": 1, "logistic": 9}), cv=2).fit(
        X, y
    )
    assert (model.members_, model.costs_) == (["tree"], {"logistic": 9, "tree": 1})
    with pytest.raises(votesack.VotesackError, match="costs: unknown member 'tre'; did you mean 'tree'"):
        model.set_params(costs=pd.Series({"tre": 1, "logistic": 9})).fit(X, y)


def test_a_dropped_member_is_left_out():
    model = BudgetedVotingClassifier(members(), costs=[1, 2]).set_params(logistic="drop")
    assert clone(model).fit(*load_iris(return_X_y=True)).costs_ == {"tree": 2}


def test_a_frozen_pipeline_may_impute():
    X, y = load_iris(return_X_y=True)
    X[::7, 0] = np.nan
    frozen = FrozenEstimator(make_pipeline(SimpleImputer(), GaussianNB()).fit(X[::2], y[::2]))
    assert BudgetedVotingClassifier([("imputing", frozen)]).fit(X[1::2], y[1::2]).score(X, y) > 0.9


def test_ragged_rows_go_to_members_that_take_them():
    rows, labels = [["good"], ["very", "bad"], ["so", "very", "good"], ["bad"]] * 6, ["+", "-"] * 12
    words = make_pipeline(CountVectorizer(analyzer=list), MultinomialNB())
    model = BudgetedVotingClassifier([("words", words)]).fit(rows, labels)
    assert model.predict([["a", "b", "bad"], ["good"]]).tolist() == ["-", "+"]


def test_a_fitted_member_that_has_seen_the_rows_is_pointed_out():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(UserWarning, match="'tree' is right on all 150 rows"):
        BudgetedVotingClassifier([("tree", DecisionTreeClassifier().fit(X, y))]).fit(X, y)


@pytest.mark.parametrize("keys", [("0", "1"), (0, 1)])
def test_class_weights_reach_numbered_labels(tmp_path, keys):
    def ones(weight):
        params = {"class_weight": dict(zip(keys, (1, weight), strict=True))}
        member = {"kind": "sklearn", "name": "RidgeClassifier", "params": params}
        votes = votesack.make_pool(
            {"data": "sklearn:breast_cancer", "members": {"a": member}}, tmp_path
        ).votes
        return np.count_nonzero(votes.codes == votes.labels.index("1"))

    assert ones(5) > ones(1) + 10


def test_probabilities_go_in_and_come_out():
    X, y = make_classification(1500, weights=[0.9], class_sep=0.7, random_state=1)
    pair = [members()[0], ("bayes", GaussianNB())]
    soft, hard = (
        BudgetedVotingClassifier(pair, scoring="neg_log_loss", evidence=evidence, estimate=False).fit(
            X[:900], y[:900]
        )
        for evidence in ("all", "labels")
    )
    assert (
        log_loss(y[900:], soft.predict_proba(X[900:]))
        < log_loss(y[900:], hard.predict_proba(X[900:])) - 0.005
    )
    assert np.array_equal(soft.predict_proba(X).argmax(axis=1), soft.predict(X))
    balanced = BudgetedVotingClassifier(pair, scoring="balanced_accuracy", estimate=False).fit(
        X[:900], y[:900]
    )
    assert balanced.predict(X).mean() > 1.5 * soft.predict(X).mean()


def test_weights_and_groups_reach_the_members_and_the_estimate():
    rng = np.random.default_rng(0)
    X, y, groups = (
        np.repeat(part, 5, axis=0) for part in (rng.random((60, 3)), rng.integers(2, size=60), np.arange(60))
    )
    model = BudgetedVotingClassifier([members()[1]])
    assert model.fit(X, y).result_.estimate.accuracy > 0.95
    assert model.fit(X, y, groups=groups).result_.estimate.accuracy < 0.7
    model = BudgetedVotingClassifier([("logistic", make_pipeline(SimpleImputer(), LogisticRegression()))])
    assert model.fit(X, y, sample_weight=1 + 30 * y).estimators_["logistic"].predict(X).mean() == 1

"""Weights and other metadata on their way to the members of the scikit-learn estimator."""

import numpy as np
import pytest
import sklearn
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from votesack import BudgetedVotingClassifier

X, Y = np.arange(40.0).reshape(-1, 1), np.arange(40) % 2
WEIGHTS = 1 + 8.0 * Y
WEIGHTED, UNWEIGHTED = pytest.approx([0.1, 0.9]), pytest.approx([0.5, 0.5])


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def budgeted(member):
    return BudgetedVotingClassifier([("m", member)], estimate=False)


def prior(model):
    return model.estimators_["m"].predict_proba(X)[0]


def search(member):
    return GridSearchCV(member, {}, cv=2)


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize(("requested", "expected"), [(True, WEIGHTED), (False, UNWEIGHTED)])
def test_a_member_gets_the_weights_only_if_it_asks(requested, expected):
    member = make_pipeline(
        StandardScaler().set_fit_request(sample_weight=False),
        DummyClassifier().set_fit_request(sample_weight=requested),
    )
    model = budgeted(member).fit(X, Y, sample_weight=WEIGHTS)
    assert (prior(model), model.result_.config["weights"]) == (expected, "__weights")


@pytest.mark.usefixtures("routing")
def test_an_alias_reaches_each_fold_with_its_own_rows():
    fitted_rows = []

    class Checking(DummyClassifier):
        def fit(self, X, y, sample_weight=None):
            assert sample_weight.tolist() == X[:, 0].tolist()
            fitted_rows.append(len(y))
            return super().fit(X, y)

    model = budgeted(Checking().set_fit_request(sample_weight="age")).fit(X, Y, age=X[:, 0])
    assert (sorted(fitted_rows), model.result_.config["weights"]) == ([32] * 5 + [40], None)


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("make", [budgeted, lambda member: VotingClassifier([("m", member)])])
def test_it_routes_and_refuses_as_voting_classifier_does(make):
    with pytest.raises(UnsetMetadataPassedError):
        make(DummyClassifier()).fit(X, Y, sample_weight=WEIGHTS)
    model = make(DummyClassifier().set_fit_request(sample_weight=True))
    with pytest.raises(TypeError, match="sample_wieght"):
        model.fit(X, Y, sample_wieght=WEIGHTS)
    nested = make_pipeline(model).fit(X, Y, sample_weight=WEIGHTS)
    assert nested.predict(X).tolist() == [1] * 40


@pytest.mark.usefixtures("routing")
def test_the_selection_may_refuse_weights_that_a_member_takes():
    model = budgeted(DummyClassifier().set_fit_request(sample_weight=True))
    model.set_fit_request(sample_weight=False).fit(X, Y, sample_weight=WEIGHTS)
    assert (prior(model), model.result_.config["weights"]) == (WEIGHTED, None)


@pytest.mark.usefixtures("routing")
def test_a_fitted_member_needs_no_request():
    model = budgeted(FrozenEstimator(DummyClassifier().fit(X, Y))).fit(X, Y, sample_weight=WEIGHTS)
    assert prior(model) == UNWEIGHTED


@pytest.mark.filterwarnings("error:sample_weight counts")
@pytest.mark.parametrize("wrap", [search, lambda member: VotingClassifier([("d", member)], voting="soft")])
def test_without_routing_weights_reach_a_member_inside_another(wrap):
    assert prior(budgeted(wrap(DummyClassifier())).fit(X, Y, sample_weight=WEIGHTS)) == WEIGHTED


@pytest.mark.parametrize("member", [KNeighborsClassifier(), search(KNeighborsClassifier())])
def test_a_member_that_takes_no_weights_is_named(member):
    with pytest.warns(UserWarning, match="but not in training 'm'"):
        budgeted(member).fit(X, Y, sample_weight=WEIGHTS)


@pytest.mark.usefixtures("routing")
def test_routed_weights_that_no_member_can_take_are_warned_of():
    with pytest.warns(UserWarning, match="but not in training 'm'"):
        budgeted(KNeighborsClassifier()).fit(X, Y, sample_weight=WEIGHTS)

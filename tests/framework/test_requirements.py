"""Requirements on metrics: how they are written, met, refused and checked again."""

import json
import re
from functools import cache

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, precision_score, recall_score
from sklearn.naive_bayes import GaussianNB

import votesack
from pools import assert_drivers_agree, chosen, sure_votes, with_holes
from votesack import VotesackError
from votesack.plugin import DeclinedError
from votesack.plugin.requirement import Requirement

GOAL = {"metric": "precision", "require": "recall >= 0.9", "estimate": None}
COSTS = [1, 2, 4]


@cache
def rare(rows, seed=0, detail="probabilities"):
    return sure_votes(rows, (1.4, 1.6, 1.8), 2, seed, detail=detail, shares=[0.9, 0.1], shared=0.2)


@cache
def selected(**budget):
    return chosen(rare(2000), costs=COSTS, **GOAL, **budget)


def decisions(ensemble, votes):
    return np.array(ensemble.predict(votes), dtype=int)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("recall>=.9", "recall >= 0.9"),
        (" Recall ≥ 90 % ", "recall >= 0.9"),
        ("recall('is fraud') > 81.1%", "recall(is fraud) >= 0.811"),
        ("Balanced accuracy >= 0,8", "balanced_accuracy >= 0.8"),
        ("log-loss<0.3", "log_loss <= 0.3"),
        ("P95_seconds <= 300ms", "p95_seconds <= 0.3"),
        ("p99.9_seconds ≤ 2 s", "p99.9_seconds <= 2"),
    ],
)
def test_it_is_read_as_people_write_it(written, read):
    assert str(Requirement.checked(written)) == read == str(Requirement.checked(read))


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("recall = 0.9", "should be one limit"),
        ("recall >= 0.9, precision >= 0.5", "should be one limit"),
        ("recall >= 1,000", "should be one limit"),
        ("recal >= 0.9", "did you mean 'recall'"),
        ("latency <= 2", "'p95_seconds'"),
        ("recall <= 0.9", "the sign should be >="),
        ("recall >= 90", "from 0 to 1"),
        ("recall >= 0.9s", "not measured in s"),
        ("p95_seconds >= 2", "the most seconds"),
        ("accuracy(1) >= 0.9", "takes none"),
        ("recall(fraud) >= 0.9", r"no example has the label 'fraud'.*recall\(LABEL\)"),
        ("cost_matrix <= 1", "must be the `metric` too"),
        ("pass_rate >= 0.5", "is about scores"),
    ],
)
def test_a_mistake_is_named(written, said):
    with pytest.raises(VotesackError, match=f"^require: .*{said}"):
        chosen(rare(100), require=written)


@pytest.mark.parametrize("budget", [{"budget": 7}, {"mean_budget": 2}], ids=str)
def test_the_recall_holds_on_new_rows_at_a_better_precision_than_one_members(budget):
    result, new = selected(**budget), rare(30_000, 1)
    found = decisions(result.ensemble, new)
    (finding,) = result.requirements
    assert 0.9 <= finding.low < 0.91
    assert 0.9 <= recall_score(new["truth"], found) <= finding.high
    assert result.estimate.low <= precision_score(new["truth"], found) <= result.estimate.high
    assert result.estimate.value > result.estimate.best_single.value
    assert result.value == precision_score(rare(2000)["truth"], decisions(result.ensemble, rare(2000)))
    assert result.expected_cost <= next(iter(budget.values()))
    assert (result.status, result.matches, result.ensemble.neighbours) == ("feasible", None, [])
    label, least = result.ensemble.threshold
    chances = result.ensemble.predict_proba(new)[:, result.ensemble.labels.index(label)]
    assert np.array_equal(found == int(label), chances > least)


def test_the_served_ensembles_own_recall_passes_a_binomial_test():
    truth, found = rare(2000)["truth"], decisions(selected(budget=7).ensemble, rare(2000))
    assert binomtest(found[truth == 1].sum(), truth.sum(), 0.9, alternative="greater").pvalue < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_a_member_that_every_fold_chose_gets_the_highest_threshold_that_its_own_test_allows(seed):
    votes = rare(700, seed)
    ensemble = chosen(votes, 1, costs=COSTS, **GOAL).ensemble
    found = decisions(ensemble, votes)[votes["truth"] == 1]
    at, above = (binomtest(hits, len(found)).proportion_ci(method="wilson") for hits in found.sum() - [0, 1])
    assert above.low < 0.9 <= at.low


def test_the_threshold_does_not_stay_where_every_example_is_flagged():
    rng = np.random.default_rng(0)
    for _ in range(6):
        truth = rng.random(3000) < 0.02
        chances = 1 / (1 + 49 * np.exp(-2.2 * (2.2 * truth + rng.normal(size=3000) - 1.1)))
        result = votesack.select(votes={"a": chances}, truth=truth, **GOAL)
        assert result.value > 1.2 * truth.mean()


def test_what_only_the_given_examples_show_is_not_enough():
    """Among many useless members, some fit the few positives by luck."""
    votes = sure_votes(500, [0.05] * 40, 2, detail="probabilities", shares=[0.8, 0.2])
    on_the_given = chosen(votes, metric="roc_auc").ensemble.evaluate(votes, metric="roc_auc").low
    assert on_the_given > 0.55
    with pytest.raises(DeclinedError):
        chosen(votes, metric="roc_auc", require=f"roc_auc >= {on_the_given - 0.005}")


@pytest.mark.parametrize(
    "options",
    [{}, {"mean_budget": 4}, {"objective": "average"}, {"quorum": 2}, {"evidence": "labels"}],
    ids=str,
)
def test_every_driver_serves_the_threshold_also_after_saving(options, tmp_path):
    votes = sure_votes(600, detail="probabilities", shares=[0.6, 0.3, 0.1])
    result = chosen(votes, costs=COSTS, require="recall(2) >= 0.8", **options)
    result.ensemble.save(tmp_path / "ensemble.json")
    loaded = votesack.load(tmp_path / "ensemble.json")
    assert loaded == result.ensemble
    assert loaded.predict(votes) != loaded.replaced(gains=None).predict(votes)
    assert_drivers_agree(loaded, with_holes(votes.head(150), 0))


def test_among_many_labels_rare_ones_gain_weight():
    votes, new = (
        sure_votes(rows, labels=4, seed=rows, shares=[0.7, 0.2, 0.07, 0.03]) for rows in (3000, 20_000)
    )
    plain, balanced = chosen(votes).ensemble, chosen(votes, require="balanced_accuracy >= 0.75").ensemble
    scores = [balanced_accuracy_score(new["truth"], decisions(own, new)) for own in (plain, balanced)]
    assert scores[0] < 0.75 < scores[1]


@pytest.mark.parametrize(
    "require", [["recall >= 0.999"], ["recall >= 0.95", "precision >= 0.97"], ["accuracy >= 0.995"]], ids=str
)
def test_a_refusal_names_the_nearest_that_can_be_had(require):
    with pytest.raises(DeclinedError, match="no ensemble was found that can be shown") as refusal:
        chosen(rare(2000), require=require)
    nearest = re.findall("'(.*?)'", str(refusal.value).partition("The nearest")[2])
    others = [text for text in require if text not in str(refusal.value)]
    for finding in chosen(rare(2000), require=nearest + others).requirements:
        assert finding.low - Requirement.of(finding.requirement).limit < 0.02


def test_a_recall_is_as_uncertain_as_its_positives_are_few():
    votes = {"truth": (truth := np.arange(5000) < 20).astype(int), "m0": truth.astype(int)}
    with pytest.raises(DeclinedError, match=r"100.00% \(83.\d+% to 100.00%\), and more examples would"):
        chosen(votes | {"id": np.arange(5000)}, **GOAL)


def test_a_table_too_large_to_hold_out_whole_lends_all_its_positives():
    result = chosen(rare(60_000), 1, COSTS, **GOAL)
    assert result.estimate.examples < 30_000
    assert result.requirements[0].value - 0.9 < 1.25 * 1.96 * (0.09 / 6000) ** 0.5


def test_a_requirement_on_the_metric_itself_changes_nothing():
    plain, required = chosen(rare(2000), estimate=True), chosen(rare(2000), require="accuracy >= 0.9")
    assert required.ensemble.replaced(require=[]) == plain.ensemble
    assert "its folds test the requirement" in " ".join(required.notes)


def test_a_router_is_tested_on_its_scores():
    marks = np.random.default_rng(0).random((2, 1000)) < [[0.6], [0.9]]
    tables = {
        "members": {"name": ["a", "b"], "cost": [1, 5]},
        "votes": {"a_score": marks[0], "b_score": marks[1]},
    }
    assert votesack.select(**tables, mean_budget=5, require="pass_rate >= 0.85").members == ["b"]
    with pytest.raises(DeclinedError, match=r"nearest that can be had is 'pass_rate >= 0\.5"):
        votesack.select(**tables, mean_budget=1, require="pass_rate >= 0.85")


@pytest.mark.parametrize("cascade", [False, True])
def test_a_frontier_keeps_only_what_meets_it(cascade):
    members = {"name": ["m0", "m1", "m2"], "cost": COSTS}
    options = {"votes": rare(2000), "metric": "recall", "cascade": cascade, "steps": 5, "time_limit": 600}
    found = votesack.frontier(members, require=["precision >= 0.8", "recall >= 0.75"], **options)
    assert found[0].spending > 1
    assert all(result.requirements[0].low >= 0.8 <= 0.05 + result.requirements[1].low for result in found)
    assert "Each meets precision >= 0.8 and recall >= 0.75" in str(found)
    (cheapest,) = votesack.frontier(members, require="precision >= 0.8", target=0.8, **options)
    assert cheapest.estimate.value >= 0.8 <= cheapest.requirements[0].low
    with pytest.raises(DeclinedError, match="nearest"):
        votesack.frontier(members, require=["precision >= 0.99", "recall >= 0.99"], **options)


def test_evaluate_checks_it_again(cli, tmp_path):
    ensemble = selected(budget=7).ensemble
    statuses = [ensemble.evaluate(rare(rows, 2)).requirements[0].status for rows in (100_000, 200)]
    assert statuses == ["met", "unclear"]
    assert "was not checked" in ensemble.evaluate(rare(200).drop(columns="truth")).notes[-1]

    ensemble.save(tmp_path / "ensemble.json")
    sure_votes(5000, (1, 1, 1), 2, detail="probabilities", shares=[0.9, 0.1]).to_csv(tmp_path / "worse.csv")
    ran = cli("evaluate", tmp_path / "ensemble.json", tmp_path / "worse.csv", "--fail-on-drift")
    assert ran.code == 1
    assert re.search(r"Required recall >= 0.9 .*: broken", ran.out)
    assert re.search(r"recall is 0.7\d*, which breaks 'recall >= 0.9'", ran.out)


def test_the_command(cli, tmp_path):
    rare(2000).to_csv(tmp_path / "votes.csv", index=False)
    command = ["select", "--votes", tmp_path / "votes.csv", "--require", "recall>=90%", "--require", "f1>0.5"]
    shown = cli(*command).out
    assert re.search(
        r"Required recall >= 0.9 +9\d.\d+% \(9\d.\d+% to 9\d.\d+%\): met, with 90% confidence", shown
    )
    assert "where that label's probability is above" in shown
    assert json.loads(cli(*command, "--json").out)["config"]["require"] == ["recall >= 0.9", "f1 >= 0.5"]
    assert "--promise does not go with --require" in cli(*command, "--promise", 0.9).err


def test_it_needs_examples_with_real_truths():
    with pytest.raises(VotesackError, match=r"^require: it is tested on recorded answers"):
        votesack.select({"name": ["a"], "accuracy": [0.9]}, require="accuracy >= 0.8")
    with pytest.raises(VotesackError, match=r"^require: it needs known truths"):
        chosen(rare(200).drop(columns="truth"), infer_truth=True, require="accuracy >= 0.5")


def test_the_estimator_predicts_with_the_threshold():
    rng = np.random.default_rng(0)
    truth = np.where(rng.random(12_000) < 0.1, "fraud", "fine")
    features = rng.normal(size=(12_000, 3)) + (truth == "fraud")[:, np.newaxis]
    members = [("linear", LogisticRegression()), ("bayes", GaussianNB())]
    model = votesack.BudgetedVotingClassifier(members, require="recall(fraud) >= 0.9")
    found = model.fit(features[:2000], truth[:2000]).predict(features[2000:])
    assert 0.9 < recall_score(truth[2000:], found, pos_label="fraud") < 0.98


@pytest.mark.parametrize("budget", ["budget", "mean_budget"])
@pytest.mark.parametrize("limit", ["roc_auc >= 0.7", "log_loss <= 0.5"])
def test_a_limit_on_probabilities_goes_with_the_default_metric(budget, limit):
    result = chosen(rare(1000, detail="confidence"), costs=COSTS, require=limit, **{budget: 1.5})
    assert result.ensemble.evaluate(rare(5000, 1, "confidence")).requirements[0].status == "met"


def test_among_many_labels_each_named_one_has_a_weight_of_its_own():
    votes, new = (
        sure_votes(rows, (1, 1), 4, seed, detail="probabilities", shares=[0.6, 0.2, 0.1, 0.1])
        for seed, rows in enumerate((2000, 20_000))
    )

    def recalls(**options):
        return recall_score(new["truth"], decisions(chosen(votes, **options).ensemble, new), average=None)

    both = recalls(require=["recall(3) >= 0.7", "recall(0) >= 0.05"])
    assert both == pytest.approx(recalls(require="recall(3) >= 0.7"), abs=0.05)
    assert recalls(metric={"kind": "recall", "positive": "3"}, require="accuracy >= 0.5")[3] > 0.7


def test_a_cascade_asks_on_where_its_threshold_is_in_doubt():
    """Planned for the plain log loss, it would spend its budget where a positive is likely anyway."""
    ensemble = chosen(rare(8000), costs=COSTS, mean_budget=3, **GOAL).ensemble
    new = rare(30_000, 1)
    asked = np.array([len(decision.asked) for decision in ensemble.predict(new, trace=True)])
    first = new[f"{ensemble.order[0]}_p_1"]
    assert asked[first.between(0.2, 0.5)].mean() > asked[first > 0.9].mean()


def test_a_limit_on_the_metric_itself_is_held_against_the_estimates_interval():
    result = chosen(rare(1000), require="accuracy >= 0.8", estimate=None)
    assert result.requirements[0].low == pytest.approx(result.estimate.low)


@pytest.mark.parametrize("limit", ["recall >= 0.9", "roc_auc >= 0.8"])
def test_rows_without_a_positive_say_nothing_of_it(limit):
    ensemble = chosen(rare(2000), require=limit).ensemble
    found = ensemble.evaluate(rare(500, 1).query("truth == 0"))
    assert (found.requirements, [drift for drift in found.drift if drift.requirement]) == ([], [])
    assert f"'{limit}' was not checked" in found.notes[-1]


def test_true_is_the_positive_label_of_booleans():
    table = rare(2000)
    votes = {"m0": table["m0_p_1"].to_numpy()}
    found = [
        votesack.select(votes=votes, truth=truth, require=limit).requirements[0].value
        for truth, limit in ((table["truth"] == 1, "recall >= 0.8"), (table["truth"], "recall(1.0) >= 0.8"))
    ]
    assert found[0] == found[1] < 1


def test_a_constant_answer_is_pointed_out():
    notes = chosen(sure_votes(1000, (0.5,), 2, detail=None), require="recall >= 0.95").notes
    assert any("gave every example the same label" in note for note in notes)

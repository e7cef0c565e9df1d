import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack


def simulated(accuracies, examples, labels=2, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(labels, size=examples)
    wrong = (truth + rng.integers(1, labels, (len(accuracies), examples))) % labels
    answers = np.where(rng.random(wrong.shape) < np.c_[accuracies], truth, wrong)
    return {"truth": truth, **{f"m{place}": answer for place, answer in enumerate(answers)}}


def held_out(votes, budget=None, seen=None, **options):
    pool = votesack.read_pool({"name": [name for name in votes if name != "truth"]}, votes)
    first, rest = np.split(np.arange(pool.examples), [seen or pool.examples // 2])
    result = votesack.select(pool.take(first), budget, **{"estimate": False, "time_limit": 600, **options})
    return result, result.ensemble.right_on(pool.take(rest)).mean()


def test_it_is_the_default_and_claims_no_optimum():
    result, _ = held_out(simulated([0.8, 0.7, 0.75], 400))
    assert result.config["objective"]["kind"] == "weighted"
    assert (result.status, result.error_bound, result.surrogate.optimal) == ("feasible", None, True)
    assert result.error == pytest.approx(1 - result.accuracy)


@pytest.mark.parametrize("labels", [2, 5, 1_000_000])
def test_weak_members_do_not_outvote_a_strong_one(labels):
    _, accuracy = held_out(simulated([0.92, 0.55, 0.55, 0.55, 0.55], 4000, labels))
    assert accuracy > 0.905


def test_an_inverted_member_is_turned_around():
    result, accuracy = held_out(simulated([0.05, 0.7, 0.7], 1000), 1)
    assert (result.members, accuracy) == (["m0"], pytest.approx(0.95, abs=0.03))


def test_a_member_with_shifted_labels_is_decoded():
    votes = simulated([0.95, 0.6, 0.6, 0.6], 2000, labels=4)
    votes["m0"] = (votes["m0"] + 1) % 4
    assert held_out(votes, 2)[1] > 0.92
    assert held_out(votes, 2, objective={"per_label": False})[1] < 0.8


@pytest.mark.parametrize("labels", [3, 1_000_000])
def test_copies_constants_and_the_silent_are_not_bought(labels):
    votes = simulated([0.8, 0.75, 0.7], 1000, labels)
    votes |= {"m3": votes["m0"], "m4": [1] * 1000, "m5": [None] * 1000}
    assert held_out(votes)[0].members == ["m0", "m1", "m2"]


def test_specialists_who_mostly_abstain():
    votes = simulated([0.7, 0.99, 0.99], 3000, labels=3)
    for name, label in (("m1", 0), ("m2", 1)):
        votes[name] = np.where(votes[name] == label, label, np.nan)
    assert held_out(votes)[1] > 0.85


def test_junk_answers_are_ignored_where_the_truths_are_few():
    votes = simulated([0.95, 0.8], 2000, labels=3)
    votes["m0"] = [f"sorry {row}" if row % 3 == 0 else answer for row, answer in enumerate(votes["m0"])]
    result, accuracy = held_out(votes)
    assert accuracy > 0.87
    assert result.ensemble.predict({"m0": ["sorry again"], "m1": [2]}) == ["2"]


def test_fifty_rows_are_enough_to_beat_the_best_member():
    runs = [held_out(simulated([0.75] * 12, 2050, seed=seed), 7, seen=50)[1] for seed in range(5)]
    assert np.mean(runs) > 0.88


def test_the_estimate_sees_through_overfitting():
    result, accuracy = held_out(simulated([0.5] * 25, 4100), 7, seen=100, estimate=True)
    assert result.accuracy > 0.6
    assert result.estimate.low < accuracy < result.estimate.high
    assert result.estimate.within_noise


def test_the_estimate_finds_a_real_gain():
    result, accuracy = held_out(simulated([0.75] * 5, 4000), estimate=None)
    assert result.estimate.low < accuracy < result.estimate.high
    assert result.estimate.best_single.low < 0.75 < result.estimate.best_single.high < result.estimate.low
    assert not result.estimate.within_noise


def test_the_estimate_is_off_for_measured_unless_asked_for():
    votes = simulated([0.75] * 3, 200)
    assert held_out(votes, objective="measured", estimate=None)[0].estimate is None
    assert held_out(votes, objective="measured", estimate=True)[0].estimate.examples == 100
    with pytest.raises(votesack.VotesackError, match="`estimate` needs a votes table"):
        votesack.select({"name": ["a"], "accuracy": [1]}, estimate=True)


@pytest.mark.parametrize(
    ("members", "labels", "rows", "answers"),
    [(60, 2, 100, 5), (300, 3, 600, 5), (150, 100, 600, 5), (100, 2, 1000, 1)],
)
def test_a_sparse_crowd_does_as_well_as_its_plurality(members, labels, rows, answers):
    rng = np.random.default_rng(1)
    votes = simulated(rng.uniform(0.6, 0.95, members), rows + 1000, labels)
    asked = rng.random((members, rows + 1000)).argsort(axis=0) < answers
    votes |= {f"m{place}": np.where(asked[place], votes[f"m{place}"], np.nan) for place in range(members)}
    new = {name: column[rows:] for name, column in votes.items()}
    names = list(votes)[1:]
    plurality = votesack.score({"name": names}, names, votes=new, objective="measured").accuracy
    assert held_out(votes, seen=rows)[1] > plurality - 0.015


def test_one_recorded_answer_does_not_make_a_member_stand_for_its_label():
    names, truth = [f"m{place}" for place in range(300)], ["a", "b", "c"] * 20
    votes = {
        name: [truth[row] if row == place else "" for row in range(60)] for place, name in enumerate(names)
    }
    ensemble = votesack.select({"name": names}, votes={"truth": truth, **votes}, estimate=False).ensemble
    speaker = ensemble.members[0]
    answers = {name: ["a", "b", "c"] if name == speaker else [""] * 3 for name in ensemble.members}
    assert ensemble.predict(answers) == ["a", "b", "c"]


def test_many_weak_members_are_bought_in_few_steps():
    result, accuracy = held_out(simulated([0.6] * 101, 4000))
    assert (accuracy > 0.96, result.evaluations < 120) == (True, True)


@given(st.lists(st.floats(0.55, 0.9), min_size=2, max_size=4), st.integers(2, 4), st.integers(0, 99))
def test_the_weights_match_the_plain_twin(accuracies, labels, seed):
    votes = simulated(accuracies, 400, labels, seed)
    names = list(votes)[1:]
    rule = votesack.score({"name": names}, names, votes=votes, objective={"per_label": False}).ensemble.rule
    assert rule.weights == pytest.approx(twins.weighted_vote(votes, names, range(labels)), abs=0.02, rel=0.02)


def test_on_few_rows_a_member_that_is_far_ahead_is_seldom_overruled():
    runs = [held_out(simulated([0.85, *[0.55] * 9], 60, seed=seed), 5, seen=50)[0] for seed in range(30)]
    assert sum(result.members == ["m0"] for result in runs) >= 24


def test_on_few_rows_a_helper_that_is_seldom_right_but_tells_much_is_kept():
    votes = simulated([0.97, 0.6, 0.3], 1250, labels=4)
    votes["m0"] = (votes["m0"] + 1) % 4
    assert held_out(votes, seen=250)[1] > 0.9


def test_on_few_rows_the_choice_leans_on_the_members_own_accuracies():
    """Among many poor members, some always fit 40 rows by luck."""
    runs = [held_out(simulated([0.8] * 5 + [0.5] * 40, 50, seed=seed), 5, seen=40)[0] for seed in range(20)]
    assert np.mean([int(name[1:]) < 5 for result in runs for name in result.members]) > 0.8


def test_a_member_is_not_credited_for_naming_the_commonest_label():
    rng = np.random.default_rng(0)
    votes = {"truth": rng.random(100) < 0.9}
    votes |= {"m0": rng.random(100) < 0.98, "m1": votes["truth"] ^ (rng.random(100) < 0.2)}
    scorer = votesack.plugin.Objective.of("weighted").bind(votesack.read_pool({"name": ["m0", "m1"]}, votes))
    assert scorer.pool.accuracy[0] > scorer.pool.accuracy[1]
    assert scorer.error([1]) < scorer.error([0]) - 0.05


def test_helpers_that_make_the_vote_surer_but_no_more_often_right_are_not_bought():
    votes = simulated([0.95, 0.7, 0.7], 2000)
    result, _ = held_out(votes)
    everyone = votesack.plugin.Objective.of("weighted").bind(
        votesack.read_pool({"name": list(votes)[1:]}, votes)
    )
    assert everyone.error([0, 1, 2]) < everyone.error([0])
    assert result.members == ["m0"]


def test_a_member_that_is_sure_but_often_silent_does_not_beat_one_that_is_right_more_often():
    truth = ["a", "b"] * 500
    votes = {"truth": truth, "lead": ["b", "a"] * 25 + truth[50:], "shy": [""] * 100 + truth[100:]}
    result = votesack.select({"name": ["lead", "shy"], "cost": [1, 100]}, 101, votes=votes, estimate=False)
    assert (result.members, result.accuracy) == (["lead"], 0.95)


def test_the_member_for_comparison_is_the_best_in_the_metric():
    truth = np.arange(400) < 40
    votes = {"truth": truth, "never": np.arange(400) < 1, "eager": np.arange(400) < 100}
    for metric, best in (("accuracy", "never"), ("balanced_accuracy", "eager")):
        assert held_out(votes, seen=399, metric=metric)[0].best_single.name == best

"""The folds that an estimate runs, and its figures, against a cross-validation by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import votesack

Z = norm.ppf(0.975)
NAMES = ["a", "b", "c", "d"]


def rows_of(pool):
    return [int(pool.votes.labels[code]) for code in pool.votes.truth]


def numbered_votes(rows, accuracies=(0.7, 0.7, 0.7, 0.7), seed=0):
    """Each row's truth is its number, so that a pool tells which rows it holds. Wrong answers agree."""
    rng, truth = np.random.default_rng(seed), np.arange(rows)
    answers = {
        name: np.where(rng.random(rows) < accuracy, truth, -1)
        for name, accuracy in zip(NAMES, accuracies, strict=True)
    }
    return pd.DataFrame({"truth": truth, **answers})


def watched(votes, **options):
    """The result of choosing a majority of three, and the rows that each of its selections saw."""
    seen = []

    class Majority(votesack.plugin.Scorer):
        basis, max_size = "measured", 3

        def error(self, members):
            hits = self.pool.votes.codes[list(members)] == self.pool.votes.truth
            return 1.0 if len(members) == 2 else float(np.mean(hits.mean(axis=0) < 0.5))

    class Watched(votesack.plugin.Objective):
        kind: str = "watched"

        def bind(self, pool):
            seen.append(sorted(rows_of(pool)))
            return Majority(pool)

    # Costs settle ties, in favour of the earlier members.
    members = {"name": NAMES, "cost": [1, 1.1, 1.2, 1.4]}
    return votesack.select(members, votes=votes, objective=Watched(), time_limit=600, **options), seen


def left_out_by_fold(votes, **options):
    _, (whole, *folds) = watched(votes, **options)
    return [sorted(set(whole) - set(fold)) for fold in folds]


@pytest.mark.parametrize(
    ("rows", "folds", "sizes"), [(23, 5, [5, 5, 5, 4, 4]), (9, 2, [5, 4]), (3, 5, [1] * 3)]
)
def test_each_row_is_left_out_of_one_fold(rows, folds, sizes):
    left_out = left_out_by_fold(numbered_votes(rows), folds=folds)
    assert list(map(len, left_out)) == sizes
    assert sorted(np.concatenate(left_out)) == list(range(rows))


def test_the_seed_alone_decides_the_folds():
    first, again, other = (left_out_by_fold(numbered_votes(30), seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_each_group_is_left_out_whole_and_once():
    group = np.random.default_rng(0).permutation(np.repeat(np.arange(10), np.arange(1, 11)))
    left_out = left_out_by_fold(numbered_votes(55).assign(group=group), groups="group")
    assert [len(set(group[rows])) for rows in left_out] == [2] * 5
    assert sorted(np.concatenate(left_out)) == list(range(55))


def test_with_a_time_each_fold_selects_on_the_past_and_is_tested_on_what_came_next():
    day = np.random.default_rng(0).permutation(40)
    votes = numbered_votes(40, (1, 1, 1, 1)).assign(day=day)
    votes.loc[np.isin(day, [0, 9, 10, 25, 39]), NAMES] = -1
    result, (_, *folds) = watched(votes, time="day", folds=3)
    assert [sorted(day[rows]) for rows in folds] == [list(range(end)) for end in (30, 20, 10)]
    assert (result.estimate.examples, result.estimate.accuracy) == (30, pytest.approx(27 / 30))


def test_a_group_that_reaches_into_the_tested_period_is_not_selected_on():
    group = np.arange(30)
    group[25] = 3
    votes = numbered_votes(30).assign(day=np.arange(30), group=group)
    _, (_, *folds) = watched(votes, time="day", groups="group", folds=2)
    assert folds == [[row for row in range(20) if row != 3], list(range(10))]


def test_a_promise_selects_on_two_fifths_of_the_rows_or_groups_or_on_the_earliest():
    shuffled = np.random.default_rng(0).permutation(50)
    votes, options = numbered_votes(50), {"promise": 0.5, "estimate": False}
    result, (seen,) = watched(votes, **options)
    assert (len(seen), result.promise.examples) == (20, 30)
    result, (seen,) = watched(votes.assign(group=shuffled // 5), groups="group", **options)
    assert (len(seen), len(set(shuffled[seen] // 5)), result.promise.examples) == (20, 4, 30)
    result, (seen,) = watched(votes.assign(day=shuffled), time="day", **options)
    assert (sorted(shuffled[seen]), result.promise.examples) == (list(range(20)), 30)


def wilson(share, examples):
    centre = share + Z**2 / (2 * examples)
    radius = Z * np.sqrt(share * (1 - share) / examples + Z**2 / (4 * examples**2))
    return np.array([centre - radius, centre + radius]) / (1 + Z**2 / examples)


@pytest.mark.parametrize(
    ("rows", "accuracies", "within_noise"),
    [(90, (0.7, 0.7, 0.7, 0.7), True), (450, (0.8, 0.8, 0.8, 0.8), False)],
)
def test_the_estimate_is_that_of_choosing_anew_in_each_fold(rows, accuracies, within_noise):
    votes = numbered_votes(rows, accuracies)
    result, (_, *folds) = watched(votes, folds=3)
    hits = votes[NAMES].eq(votes["truth"], axis=0).to_numpy().T
    majorities = [np.delete(hits, absent, axis=0).sum(axis=0) >= 2 for absent in (3, 2, 1, 0)]
    ours, single = np.zeros(rows), np.zeros(rows)
    for seen in folds:
        new = np.setdiff1d(np.arange(rows), seen)
        ours[new] = max([*hits, *majorities], key=lambda right: right[seen].sum())[new]
        single[new] = max(hits, key=lambda right: right[seen].sum())[new]
    # Nadeau and Bengio's 1 + k / (k - 1).
    estimate, inflation = result.estimate, 2.5
    for interval, right in ((estimate, ours), (estimate.best_single, single)):
        assert interval.accuracy == pytest.approx(right.mean())
        assert [interval.low, interval.high] == pytest.approx(wilson(right.mean(), rows / inflation))
    assert estimate.gain == pytest.approx(ours.mean() - single.mean())
    assert estimate.gain_margin == pytest.approx(
        Z * np.sqrt(inflation * (np.var(ours - single) + 1 / rows) / rows)
    )
    assert (estimate.within_noise, estimate.folds, estimate.examples) == (within_noise, 3, rows)
    assert (estimate.hurried, estimate.mean_cost) == (False, None)


def test_folds_stop_once_20_000_rows_are_held_out():
    truth = np.arange(45_000) % 2
    votes = {"truth": truth, "a": truth ^ (np.arange(45_000) % 5 == 0)}
    estimate = votesack.select({"name": ["a"]}, votes=votes, objective="measured", estimate=True).estimate
    assert (estimate.folds, estimate.examples, estimate.hurried) == (3, 27_000, False)
    assert [estimate.low, estimate.high] == pytest.approx(wilson(estimate.accuracy, 27_000 / (1 + 3 / 4)))


def test_with_no_time_left_one_fold_is_run_and_the_estimate_says_so():
    votes = {"truth": [0, 1] * 50, "a": [0, 1] * 50}
    result = votesack.select({"name": ["a"]}, votes=votes, objective="measured", estimate=True, time_limit=0)
    estimate = result.estimate
    assert (estimate.folds, estimate.examples, estimate.hurried) == (1, 20, True)
    assert estimate.low == pytest.approx(wilson(1, 20 / (1 + 1 / 4))[0])


@pytest.mark.parametrize("costs", [[1.0, 3.0] * 50, [0.001] * 99 + [200.0]], ids=["even", "one costly call"])
def test_the_interval_of_a_mean_cost_is_the_normal_one_but_never_below_0(costs):
    votes = {"truth": [0, 1] * 50, "a": [0, 1] * 45 + [1, 0] * 5, "a_cost": costs}
    estimate = votesack.select(
        {"name": ["a"]}, votes=votes, mean_budget=1000, folds=2, time_limit=600
    ).estimate
    mean, margin = np.mean(costs), Z * np.std(costs) * np.sqrt(3 / 100)
    assert [estimate.mean_cost_low, estimate.mean_cost, estimate.mean_cost_high] == pytest.approx(
        [max(0, mean - margin), mean, mean + margin]
    )


def test_on_the_frontier_a_small_but_steady_lead_is_beyond_noise():
    """The examples are paired, so it counts although each estimate lies within the other's interval."""
    truth = np.arange(4000) % 2
    votes = {"truth": truth} | {
        name: np.where(np.arange(4000) < right, truth, 1 - truth)
        for name, right in (("a", 2800), ("b", 2840))
    }
    cheap, costly = votesack.frontier({"name": ["a", "b"], "cost": [1, 2]}, 2, votes=votes, time_limit=600)
    assert costly.estimate.low < cheap.estimate.value
    assert (cheap.cheapest_within_noise, costly.cheapest_within_noise) == (False, True)


def test_each_fold_gets_a_share_of_the_time_that_is_left():
    left = []

    class Watching(votesack.plugin.Selector):
        kind: str = "watching"

        def run(self, search):
            left.append(search.seconds_left)
            return votesack.plugin.Selector.of("auto").run(search)

    votesack.select({"name": NAMES}, votes=numbered_votes(40), selector=Watching(), time_limit=1e6)
    assert np.divide(left, 1e6) == pytest.approx([1, 2 / 5, 2 / 4, 2 / 3, 1, 1], abs=0.01)


def test_points_get_an_estimate():
    truth = np.arange(40.0)
    votes = {"truth_x": truth, "truth_y": truth, "a_x": truth + 9 * (truth < 10), "a_y": truth}
    objective = {"kind": "measured-points", "diameter": 1, "tolerance": 1}
    result = votesack.select({"name": ["a"]}, votes=votes, objective=objective, estimate=True)
    assert result.estimate.accuracy == 0.75

"""A crowd's accuracy against the number of labels for each item."""

from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import votesack
from votesack import VotesackError


def long_table(labels_by_task, truths):
    rows = [
        {"task": task, "worker": f"w{(task + place) % 40}", "label": label, "truth": truths[task]}
        for task, labels in enumerate(labels_by_task)
        for place, label in enumerate(labels)
    ]
    return pd.DataFrame(rows)


def credit(labels):
    counts = Counter(labels)
    leaders = [label for label, count in counts.items() if count == max(counts.values())]
    return ("a" in leaders) / len(leaders)


@given(st.lists(st.lists(st.sampled_from("aabcd"), min_size=4, max_size=7), min_size=1, max_size=4))
def test_it_is_the_mean_over_every_subset_of_each_items_labels(items):
    found = votesack.redundancy(long_table(items, ["a"] * len(items)), most=4)
    for row in found.rows:
        by_item = [np.mean(list(map(credit, combinations(labels, row.labels)))) for labels in items]
        assert row.accuracy == pytest.approx(np.mean(by_item))


def test_the_interval_holds_the_true_accuracy_of_hard_and_easy_items():
    rng, misses = np.random.default_rng(0), 0
    true = np.mean(binom.sf(2, 5, [0.55, 0.9]))
    for _ in range(40):
        truths = rng.integers(2, size=100)
        is_right = rng.random((100, 6)) < rng.choice([0.55, 0.9], (100, 1))
        row = votesack.redundancy(long_table((truths[:, None] ^ ~is_right).tolist(), truths)).rows[4]
        misses += not row.low <= true <= row.high
        assert row.high - row.low < 0.2
    assert misses <= 5


def test_items_with_few_labels_are_left_out_at_every_count(cli, tmp_path):
    long_table([["a"]] * 30 + [[*"aab"], [*"bba"]] * 10, ["a", "a"] * 25).to_csv(
        tmp_path / "v.csv", index=False
    )
    assert "Some items have up to 3 labels" in cli("redundancy", tmp_path / "v.csv").out
    shown = cli("redundancy", tmp_path / "v.csv", "--most", 3, "--plot", tmp_path / "plot.svg").out
    assert shown.count("50.00%") == 3
    assert "30 items have fewer than 3 labels, and are left out. One label is right on 100.00%" in shown
    assert (tmp_path / "plot.svg").stat().st_size


@pytest.mark.parametrize(
    ("options", "said"), [({"most": 4}, "no item has 4"), ({"most": 0}, "^most"), ({"quorum": 2}, "^quorum")]
)
def test_what_it_cannot_do_is_refused(options, said):
    with pytest.raises(VotesackError, match=said):
        votesack.redundancy(long_table([[*"aab"], [*"bba"]], "ab"), **options)


def test_items_without_a_truth_are_left_out_in_either_form_and_workers_are_needed():
    table = long_table(["aab", "abb", "bbb", "aaa"], ["a", "a", None, None])
    wide = table.pivot(index="task", columns="worker", values="label").assign(truth=["a", "a", None, None])
    assert votesack.redundancy(wide).rows == votesack.redundancy(table).rows
    assert votesack.redundancy(wide).items == 2
    with pytest.raises(VotesackError, match="needs a column 'worker'"):
        votesack.redundancy(table.drop(columns="worker"))

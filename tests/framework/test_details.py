"""Reading confidences, probabilities, costs, weights, groups and times."""

import io

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import chosen, sure_votes
from votesack._plugin.errors import VotesackError

PAIR = {"name": ["a", "b"]}
WIDE = "truth,a,A_Confidence,a_cost,b_p_x,b_p_y\nx,x,90%,2,0.75,0.25\ny,x,,,,0.6\n"
LONG = (
    "task,worker,truth,label,confidence,cost,p_x,p_y\n"
    "1,a,x,x,0.9,2,,\n1,b,x,,,,0.75,0.25\n2,b,y,,,,,0.6\n2,a,y,x,,,,\n"
)


@pytest.mark.parametrize(
    "text", [WIDE, LONG, WIDE.replace(",", ";").replace(".", ","), WIDE.replace("_p_x", "_P_X")]
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_any_mix_of_members_in_either_form(write, text, as_frame):
    source = pd.read_csv(write(text), sep=None, engine="python") if as_frame else write(text)
    votes = votesack.read_pool(PAIR, source).votes
    first, second = votes.answers(0), votes.answers(1)
    assert (votes.labels, votes.codes.tolist()) == (("x", "y"), [[0, 0], [0, 1]])
    np.testing.assert_equal([first.confidence, first.cost], [[0.9, np.nan], [2, np.nan]])
    assert (first.probabilities, second.confidence) == (None, None)
    assert second.distribution(2) == pytest.approx(np.array([[0.75, 0.25], [0.4, 0.6]]))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("2,-0.1,1.1", "'b': a probability is negative"),
        ("2,75,25", "'b': .*sum to 100"),
        ("2,0.2,0.2", "'b': .*sum to 0.4"),
        ("-1,1,0", "'a': a cost"),
    ],
)
def test_a_faulty_figure_is_named_by_row_and_member(write, cells, message):
    with pytest.raises(VotesackError, match=f"row 4, member {message}"):
        votesack.read_pool(PAIR, write(f"{WIDE}x,x,1,{cells}\n"))


def test_a_column_that_is_not_numeric_or_is_a_member_s_is_left_alone():
    votes = {"truth": [1, 2], "a": [1, 2], "a_confidence": ["high", "low"], "a_cost": [7, 8]}
    pool = votesack.read_pool({"name": ["a", "a_cost"]}, votes)
    assert not pool.votes.detailed
    assert "'a_confidence' is ignored, since 'high' in row 1" in pool.notes[0]


@pytest.mark.parametrize(
    "answer",
    [
        votesack.Answer("x", probabilities={"x": -1}),
        votesack.Answer("x", probabilities={"x": 0.9, "y": 0.9}),
        votesack.Answer("x", "high"),
        votesack.Answer("x", probabilities=[1]),
    ],
)
def test_a_faulty_answer_names_the_member(answer):
    with pytest.raises(VotesackError, match=r"^'a' answered"):
        votesack.select({"name": ["a"], "accuracy": [1]}).ensemble.decide(lambda name: answer)


def test_a_p_value_is_no_probability_of_a_label():
    pool = votesack.read_pool({"name": ["a"]}, {"truth": [1, 2], "a": [1, 2], "a_p_value": [0.5, 0.1]})
    assert (pool.votes.detailed, pool.votes.labels, "names no label" in pool.notes[0]) == (
        {},
        ("1", "2"),
        True,
    )


def test_predict_writes_probabilities(cli, write, tmp_path):
    votes = sure_votes(200)
    ensemble = chosen(votes).ensemble
    ensemble.save(tmp_path / "e.json")
    votes.to_csv(tmp_path / "v.csv", index_label="id")
    table = pd.read_csv(io.StringIO(cli("predict", tmp_path / "e.json", tmp_path / "v.csv", "--proba").out))
    assert list(table) == ["id", "prediction", *(f"p_{label}" for label in ensemble.labels)]
    assert table.iloc[:, 2:].to_numpy() == pytest.approx(ensemble.predict_proba(votes))


def test_weights_change_the_choice_and_the_figures():
    votes = {
        "truth": [0, 1] * 100,
        "a": [0, 1] * 80 + [1, 0] * 20,
        "b": [1, 0] * 30 + [0, 1] * 70,
        "w": [1] * 160 + [20] * 40,
    }
    assert votesack.select(PAIR, 1, votes=votes).members == ["a"]
    result = votesack.select(PAIR, 1, votes=votes, weights="w")
    assert (result.members, result.accuracy) == (["b"], pytest.approx(900 / 960))
    assert result.estimate.accuracy == pytest.approx(900 / 960)
    with pytest.raises(votesack.DeclinedError, match="cannot honour `weights`"):
        votesack.select(PAIR, votes=votes, weights="w", objective="measured")
    with pytest.raises(VotesackError, match="weights: the pool was read without it"):
        votesack.select(votesack.read_pool(PAIR, votes), weights="w")


def repeated(seed, distinct=40, times=10):
    votes = sure_votes(distinct, [0.0] * 12, seed=seed, detail=None).assign(question=range(distinct))
    rng = np.random.default_rng([seed, 1])
    votes = votes.assign(**{f"m{place}": rng.integers(3, size=distinct) for place in range(12)})
    return votes.loc[rng.permutation(votes.index.repeat(times))]


def test_repeats_are_pointed_out_and_groups_see_through_them():
    fooled, grouped = (chosen(repeated(0), 5, estimate=True, groups=groups) for groups in (None, "question"))
    assert fooled.estimate.low > 1 / 3 > grouped.estimate.low
    assert ["repeats" in " ".join(result.notes) for result in (fooled, grouped)] == [True, False]


@pytest.mark.parametrize(
    ("members", "labels", "rows"), [(2, 2, 500), (4, 2, 3000), (6, 3, 3000), (12, 2, 300)]
)
def test_independent_rows_are_not_taken_for_repeats(members, labels, rows):
    votes = sure_votes(rows, [1] * members, labels, detail=None, shared=0.7).sort_values("truth")
    assert votesack.read_pool({"name": list(votes)[1:]}, votes).notes[:-1] == []


def test_with_a_time_the_estimate_tests_on_the_future():
    truth, late = np.arange(600) % 2, np.arange(600) >= 300
    days = pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(600) // 3, "D")
    votes = pd.DataFrame(
        {"truth": truth, "m0": truth ^ (np.arange(600) >= 400), "m1": truth ^ ~late, "day": days}
    ).sample(frac=1, random_state=0)
    estimates = [
        chosen(table, 1, objective="measured", estimate=True, time="day").estimate
        for table in (votes, votes.astype({"day": str}))
    ]
    assert [estimate.accuracy for estimate in estimates] == pytest.approx([0.6, 0.6], abs=0.01)
    with pytest.raises(VotesackError, match="'01/02/2025' is no number, nor a date"):
        chosen(votes.assign(day="01/02/2025"), time="day")


def test_a_long_table_gives_each_task_its_weight(write):
    text = "task,worker,label,truth,w\n1,a,x,x,3\n1,b,y,x,\n2,a,x,y,1\n2,b,y,y,1\n"
    assert votesack.read_pool(PAIR, write(text), weights="w").accuracy.tolist() == [0.75, 0.25]
    with pytest.raises(VotesackError, match=r"row 3, column 'w'.*differs"):
        votesack.read_pool(PAIR, write(text.replace("x,\n", "x,2\n")), weights="w")

"""Reading confidences, probabilities, costs, weights, groups and times."""

import io

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import chosen, sure_votes
from votesack.errors import VotesackError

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
    with pytest.raises(votesack.plugin.DeclinedError, match="cannot honour `weights`"):
        votesack.select(PAIR, votes=votes, weights="w", objective="measured")
    with pytest.raises(VotesackError, match="weights: the pool was read without it"):
        votesack.select(votesack.read_pool(PAIR, votes), weights="w")


def repeated(seed, distinct=40, times=10):
    votes = sure_votes(distinct, [0.0] * 12, seed=seed, detail=None).assign(question=range(distinct))
    rng = np.random.default_rng([seed, 1])
    votes = votes.assign(**{f"m{place}": rng.integers(3, size=distinct) for place in range(12)})
    return votes.loc[rng.permutation(votes.index.repeat(times))]


def test_repeats_do_not_flatter_the_estimate_be_they_declared_or_not():
    found, declared = (chosen(repeated(0), 5, estimate=True, groups=groups) for groups in (None, "question"))
    assert max(found.estimate.low, declared.estimate.low) < 1 / 3
    assert ["repeats" in " ".join(result.notes) for result in (found, declared)] == [True, False]


def test_repeats_side_by_side_are_grouped_but_a_sorted_table_is_not():
    votes = sure_votes(400, [1] * 4, 2, detail=None, shared=0.7)
    members = {"name": list(votes)[1:]}
    groups = votesack.read_pool(members, votes.loc[votes.index.repeat(5)]).groups
    assert 300 < len(set(groups)) <= 400
    assert all(len(set(own)) == 1 for own in groups.reshape(-1, 5))
    hits = votes[members["name"]].eq(votes["truth"], axis=0).sum(axis=1)
    for table in (votes.sort_values(list(votes)), votes.iloc[hits.argsort(kind="stable")]):
        assert votesack.read_pool(members, table).groups is None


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


def typed(votes, gap, case=str.title):
    return votes.rename(columns=lambda title: case(title.replace("_", gap)))


def detailed_votes():
    """With gaps in names and labels, and a member that gives probabilities alone."""
    labels = {0: "not_spam", 1: "spam", 2: "-1"}
    votes = sure_votes(120, detail="probabilities").replace(dict.fromkeys(["truth", "m0", "m1"], labels))
    table = {"truth": votes.truth, "big_one": votes.m0, "big_one_cost": votes.index % 3 + 1, "b": votes.m1}
    table["big_one_confidence"] = votes.filter(like="m0_p_").max(axis=1)
    for name, member in (("b", "m1"), ("c_2", "m2")):
        table |= {f"{name}_p_{label}": votes[f"{member}_p_{code}"] for code, label in labels.items()}
    return pd.DataFrame(table)


SPELLINGS = [(" ", str.title), ("-", str.lower), ("_", str.upper), (" - ", str.title), ("\xa0", str.lower)]


@pytest.mark.parametrize(("gap", "case"), SPELLINGS)
@pytest.mark.parametrize("members", [None, {"name": ["big_one", "b", "c_2"]}])
def test_titles_typed_as_words_are_read_like_clean_ones(write, gap, case, members):
    votes = detailed_votes()
    pool = votesack.read_pool(members, write(typed(votes, gap, case).to_csv(index=False)))
    assert (len(pool.names), sorted(pool.votes.labels)) == (3, ["-1", "not_spam", "spam"])
    assert not [note for note in pool.notes if "ignored" in note or "do not seem" in note]
    first = pool.votes.answers(0)
    assert first.confidence == pytest.approx(votes.big_one_confidence)
    assert first.cost.tolist() == votes.big_one_cost.tolist()
    for place, name in ((1, "b"), (2, "c_2")):
        chances = votes[[f"{name}_p_{label}" for label in pool.votes.labels]].to_numpy()
        assert pool.votes.answers(place).distribution(3) == pytest.approx(chances)


def test_select_score_and_predict_take_titles_typed_as_words(write):
    members, votes = {"name": ["big_one", "b", "c_2"]}, detailed_votes()
    worded = write("Answers of March\n" + typed(votes, " ").to_csv(index=False))
    clean, found = (votesack.select(members, votes=table, estimate=False) for table in (votes, worded))
    assert (found.members, found.accuracy) == (clean.members, clean.accuracy)
    scored = votesack.score(votesack.read_pool(members, worded), clean.members)
    for ensemble in (clean.ensemble, found.ensemble, scored.ensemble):
        assert ensemble.predict_proba(worded) == pytest.approx(clean.ensemble.predict_proba(votes), abs=1e-3)


@pytest.mark.parametrize("gap", " -")
def test_a_long_table_may_be_typed_as_words(write, gap):
    votes = votesack.read_pool(PAIR, write(LONG.replace("p_x,p_y", f"P{gap}X,P{gap}Y"))).votes
    assert votes.answers(1).distribution(2) == pytest.approx(np.array([[0.75, 0.25], [0.4, 0.6]]))


def test_points_may_be_typed_as_words(write):
    points = votesack.read_pool({"name": ["a"]}, write("Truth X,Truth Y,A X,A Y\n1,2,3,4\n")).points
    assert (points.truth.tolist(), points.xy.tolist()) == ([[1, 2]], [[[3, 4]]])


def test_collect_takes_titles_typed_as_words(write):
    votes = detailed_votes()
    pool = votesack.collect(write(typed(votes.drop(columns="big_one_cost"), " ").to_csv(index=False)))
    assert sorted(pool.votes.labels) == ["-1", "not_spam", "spam"]
    assert pool.votes.answers(pool.names.index("Big One")).confidence == pytest.approx(
        votes.big_one_confidence, abs=1e-5
    )
    chances = votes[[f"c_2_p_{label}" for label in pool.votes.labels]].to_numpy()
    assert pool.votes.answers(pool.names.index("C 2")).distribution(3) == pytest.approx(chances, abs=1e-5)


@pytest.mark.parametrize(
    ("names", "header", "message"),
    [
        (["a"], "a,b,a_cost,A Cost", "'a_cost' and 'A Cost' are one column twice"),
        (["a"], "a,b,A P X,a-p-X", "'A P X' and 'a-p-X' are one column twice"),
        (["a_b", "a-b"], "a_b,a-b,A B Cost,z", "'A B Cost' could be for any of 'a_b', 'a-b'"),
    ],
)
def test_a_title_that_reads_two_ways_is_refused(write, names, header, message):
    with pytest.raises(VotesackError, match=message):
        votesack.read_pool({"name": names}, write(f"truth,{header}\nx,x,x,0.5,0.5\n"))


def test_names_and_labels_that_differ_only_in_their_gaps_keep_their_own_columns(write):
    table = write("truth,a_b,a-b,a_b_cost,a-b_cost,a_b_p_x y,a_b_p_x_y\nx y,x y,x y,1,2,0.75,0.25\n")
    for names in (["a_b", "a-b"], ["a_b"], ["a-b"]):
        votes = votesack.read_pool({"name": names}, table).votes
        costs = [votes.answers(place).cost[0] for place in range(len(names))]
        assert costs == [{"a_b": 1, "a-b": 2}[name] for name in names]
    assert votesack.read_pool({"name": ["a_b"]}, table).votes.labels == ("x y", "x_y")


def test_a_member_whose_name_has_a_lone_p_is_no_probability():
    votes = sure_votes(60, (2, 2), detail="probabilities")
    votes.columns = [title.replace("m0", "bert").replace("m1", "bert-p-tuning") for title in votes]
    assert list(votesack.read_pool(None, votes).names) == ["bert", "bert-p-tuning"]
    alone = votesack.read_pool({"name": ["bert"]}, votes).votes
    assert alone.answers(0).probabilities == pytest.approx(votes.filter(like="bert_p_").to_numpy())


@pytest.mark.parametrize(
    "title", ["a_conf", "Confidence A", "aConfidence", "A (confidence)", "A Cost (USD)", "A P(x)", "a_prob_x"]
)
def test_a_title_that_only_resembles_a_detail_s_is_pointed_out(title):
    votes = {"truth": ["x", "y"], "a": ["x", "y"], title: [0.9, 0.1], "ab_cost": [1, 2], "total cost": [1, 2]}
    pool = votesack.read_pool({"name": ["a"]}, votes)
    assert not pool.votes.detailed
    assert f"ignored {title!r}; such columns are read only as NAME_confidence" in pool.notes[0]


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", "#N/A", "high", "0.9?", "<0.5"])
def test_every_command_points_out_a_dirty_confidence(cli, write, tmp_path, caplog, cell):
    votes = typed(sure_votes(300, (1.5, 1.5)), " ").astype(str)
    saved = tmp_path / "e.json"
    votesack.select(votes=votes, estimate=False).ensemble.save(saved)
    votes.loc[3, "M0 Confidence"] = cell
    table, members = write(votes.to_csv(index=False)), write("name\nm0\n", "members.csv")
    for command in (
        ["select", "--votes", table, "--no-estimate"],
        ["score", members, "m0", "--votes", table],
        ["predict", saved, table],
    ):
        caplog.clear()
        assert cli(*command).code == 0
        assert "'M0 Confidence'" in caplog.text
        assert f"{cell!r} in row 5" in caplog.text


def test_a_member_left_without_answers_is_told_its_own_cause():
    votes = {"truth": ["x"], "a": ["x"], "b_p_x": ["#REF!"], "b_p_y": [0.5], "a_cost": ["free"]}
    with pytest.raises(VotesackError, match=r"'b_p_x' is ignored, since '#REF!'.*so 'b' has no answers"):
        votesack.read_pool({"name": ["b"]}, votes)
    with pytest.raises(VotesackError, match=r"'b_p_x' is ignored, since '#REF!'.*so 'b' has no answers"):
        votesack.read_pool({"name": ["b", "a"]}, votes)

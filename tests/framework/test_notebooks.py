"""Votes as arrays, targets that are no labels, and how results show."""

import re
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import votesack
from pools import sure_votes
from votesack import VotesackError

MEMBERS = {"name": ["m0", "m1", "m2"], "cost": [1, 2, 4]}


def arrays(labels):
    """The table, the same as arrays, and its truths."""
    table = sure_votes(300, labels=len(labels), detail="probabilities")
    votes = {name: table.filter(like=f"{name}_p_").to_numpy() for name in MEMBERS["name"]}
    return table, votes, np.array(labels)[table["truth"]]


@pytest.mark.parametrize("labels", [["ham", "spam"], [False, True], [2, 10, 33], ["10", "2", "33"]], ids=str)
def test_probabilities_go_by_the_sorted_truths_in_selecting_and_in_serving(labels):
    table, votes, truth = arrays(labels)
    ours = votesack.select(MEMBERS, votes=votes, truth=truth, estimate=False)
    theirs = votesack.select(MEMBERS, votes=table, estimate=False)
    assert (ours.accuracy, ours.best_single) == (theirs.accuracy, theirs.best_single)
    assert ours.ensemble.predict(votes) == [str(labels[int(code)]) for code in theirs.ensemble.predict(table)]
    assert ours.ensemble.evaluate(votes, truth=list(truth)).accuracy == theirs.accuracy


def test_every_form_of_a_members_votes_gives_the_same_pool():
    table, votes, truth = arrays(["ham", "spam"])
    expected = votesack.read_pool(MEMBERS, table).accuracy
    shuffled = pd.DataFrame(votes["m0"][:, ::-1], columns=["spam", "ham"]).sample(frac=1, random_state=0)
    forms = [
        ({"m0": votes["m0"][:, 1], "m1": np.array(["ham", "spam"])[table["m1"]], "m2": votes["m2"]}, truth),
        ({name: pd.DataFrame(own) for name, own in votes.items()} | {"m0": shuffled}, pd.Series(truth)),
        (pd.DataFrame({name: own[:, 1] for name, own in votes.items()}), truth),
        (pl.DataFrame({name: own[:, 1] for name, own in votes.items()}), pl.Series(truth)),
        (votes | {"truth": truth}, None),
    ]
    for given, truths in forms:
        for members in (MEMBERS, None):
            pool = votesack.read_pool(members, given, truths)
            assert pool.accuracy[np.argsort(pool.names)] == pytest.approx(expected)
    flipped = {name: own[:, ::-1] for name, own in votes.items()}
    assert votesack.read_pool(None, flipped, truth, labels=["spam", "ham"]).accuracy == pytest.approx(
        expected
    )


def test_a_class_without_a_truth_needs_labels_unless_the_classes_are_numbered():
    table, votes, truth = arrays(["a", "b", "c"])
    votes = {name: own[truth != "b"] for name, own in votes.items()}
    with pytest.raises(
        VotesackError, match=r"3 classes, but there are 2 labels; give its `classes_` as `labels`"
    ):
        votesack.read_pool(None, votes, truth[truth != "b"])
    by_number = votesack.read_pool(None, votes, table["truth"][truth != "b"].to_numpy())
    by_name = votesack.read_pool(None, votes, truth[truth != "b"], labels=[*"abc"])
    assert by_number.accuracy.tolist() == by_name.accuracy.tolist()


def test_regression_is_named_and_the_way_that_it_offers_works():
    rng = np.random.default_rng(0)
    truth = rng.integers(100, 900, 200)
    votes = {"a": truth + rng.normal(0, 30, 200), "b": truth + rng.normal(0, 5, 200)}
    for members in (None, {"name": ["a", "b"]}):
        with pytest.raises(VotesackError, match=r"That is regression.*NAME_score"):
            votesack.select(members, votes=votes, truth=truth)
    with pytest.raises(VotesackError, match=r"Unknown label type.*That is regression"):
        votesack.BudgetedVotingClassifier([("a", LogisticRegression())]).fit(np.c_[truth], votes["a"])
    scores = {f"{name}_score": -abs(own - truth) for name, own in votes.items()}
    assert votesack.select(votes=votes | scores, estimate=False).members == ["b"]
    sums = {"a": np.where(truth % 2, truth, 0.5), "b": truth + 0.25}
    assert votesack.select({"name": ["a", "b"]}, votes=sums, truth=truth, estimate=False).accuracy > 0.4


def test_sets_of_labels_are_named():
    marks = np.random.default_rng(0).random((3, 200, 4)) < 0.4
    marks[1:] = marks[0] ^ (np.random.default_rng(1).random((2, 200, 4)) < 0.05)
    with pytest.raises(VotesackError, match=r'multi-label.*match="json"'):
        votesack.select(votes={"a": marks[1], "b": marks[2]}, truth=marks[0])
    with pytest.raises(VotesackError, match="multi-label"):
        votesack.BudgetedVotingClassifier([("a", LogisticRegression())]).fit(marks[1], marks[0])
    for spelt in (list, "|".join, ", ".join):
        sets = [[spelt(["x", *np.array([*"abcd"])[row].tolist()]) for row in own] for own in marks]
        assert "multi-label" in " ".join(
            votesack.read_pool(None, dict(zip(["truth", *"ab"], sets, strict=True))).notes
        )
    places = ["Paris, Texas", "Rome, Italy", "Rome, Georgia"] * 9
    assert "multi-label" not in " ".join(votesack.read_pool(None, {"truth": places, "a": places}).notes)


@cache
def results():
    votes = sure_votes(300)
    result = votesack.select(MEMBERS, votes=votes, mean_budget=3)
    return {
        "select --mean-budget 3": result,
        "frontier": votesack.frontier(MEMBERS, votes=votes),
        "frontier --target 0.7": votesack.frontier(MEMBERS, votes=votes, target=0.7),
        "score m0 m1": votesack.score(MEMBERS, ["m0", "m1"], votes=votes),
        "evaluate": result.ensemble.evaluate(votes),
    }


@pytest.mark.parametrize(
    "command", ["select --mean-budget 3", "frontier", "frontier --target 0.7", "score m0 m1", "evaluate"]
)
def test_print_gives_the_commands_summary_and_a_notebook_its_tables(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(MEMBERS).to_csv("members.csv", index=False)
    sure_votes(300).to_csv("votes.csv", index=False)
    results()["select --mean-budget 3"].ensemble.save("ensemble.json")
    name, *flags = command.split()
    tables = ["ensemble.json", "votes.csv"] if name == "evaluate" else ["members.csv", "--votes", "votes.csv"]
    found = results()[command]

    def steady(text):
        return [line for line in text.splitlines() if not re.search("^Search|`|--", line)]

    assert steady(cli(name, *tables, *flags).out) == steady(str(found))
    assert len(repr(found)) < 100
    assert set(re.findall(r"[\d.]+%", str(found))) == set(re.findall(r"[\d.]+%", found._repr_html_()))
    assert len(found.to_frame()) == (1 if name == "evaluate" else len(getattr(found, "members", found)))


def test_frames_hold_the_figures():
    result, found = results()["select --mean-budget 3"], results()["frontier"]
    assert result.to_frame()["share_of_bill"].sum() == pytest.approx(1)
    assert found.to_frame()["estimate"].to_list() == [own.estimate.value for own in found]
    assert len(repr(result.ensemble)) < 100


def test_names_stay_text_in_a_notebook():
    name = "<img src=x onerror=alert(1)>"
    result = votesack.select(votes={name: [*"xyx"] * 9}, truth=[*"xyy"] * 9, estimate=False)
    assert "&lt;img" in result._repr_html_()
    assert "<img" not in result._repr_html_()


def test_plots_draw_on_given_axes_and_leave_the_figure_as_it_is():
    figure = Figure((3, 3))
    left, right = figure.subplots(1, 2)
    promised = votesack.select(MEMBERS, votes=sure_votes(300), promise=0.8, estimate=False)
    assert votesack.plot_frontier(results()["frontier"], ax=left) is figure
    assert votesack.plot_promise(promised, ax=right) is figure
    assert (bool(left.lines), bool(right.lines), figure.get_size_inches().tolist()) == (True, True, [3, 3])
    assert votesack.plot_promise(promised)._repr_png_().startswith(b"\x89PNG")


def test_a_rows_answer_does_not_depend_on_the_rest_of_its_batch():
    _, votes, truth = arrays(["ham", "spam"])
    ensemble = votesack.select(MEMBERS, 1, votes=votes, truth=truth, estimate=False).ensemble
    for form in (dict, pd.DataFrame, pl.DataFrame):
        assert ensemble.predict(form({"m0": [1.0, 0.0]})) == ["spam", "ham"]
        assert ensemble.predict(form({"m0": [1.0, 0.01]})) == ["spam", "ham"]
    assert len(ensemble.predict(votes)) == ensemble.evaluate(votes, truth=truth).examples == 300

    _, votes, truth = arrays([1, 2])
    with pytest.raises(VotesackError, match="could be taken for labels; give both columns of 'm0'"):
        votesack.select(votes={"m0": votes["m0"][:, 1]}, truth=truth)


def test_lists_and_single_columns_are_read_and_logits_are_refused():
    table, votes, truth = arrays([0, 1])
    forms = {"m0": votes["m0"].tolist(), "m1": votes["m1"][:, 1].tolist(), "m2": votes["m2"][:, 1:]}
    pool = votesack.read_pool(MEMBERS, forms, truth[:, np.newaxis])
    assert pool.accuracy.tolist() == votesack.read_pool(MEMBERS, table).accuracy.tolist()
    for logits in (np.log(votes["m0"] + 0.01), votes["m0"][:, 1] * 9 - 4.3):
        with pytest.raises(VotesackError, match="'m0' has neither labels nor probabilities"):
            votesack.read_pool(MEMBERS, votes | {"m0": logits}, truth)
    with pytest.raises(VotesackError, match="argmax"):
        votesack.read_pool(MEMBERS, votes, np.eye(2)[truth])

"""Input columns: how they are read, served, shown and watched."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import votesack
from traffic import NAMES, assert_all_drivers_agree, routed, traffic, with_clients
from votesack import VotesackError

INPUTS = ["topic", "prompt", "size", "embedding"]


def test_a_note_says_how_each_input_is_read():
    pool = votesack.read_pool({"name": NAMES}, traffic(60), inputs=[*INPUTS, "id"])
    kinds = "'topic' as category, 'prompt' as text, 'size' as number, 'embedding' as vector, 'id' as category"
    assert any(kinds in note for note in pool.notes)
    told = votesack.read_pool({"name": NAMES}, traffic(60), inputs=[{"column": "size", "kind": "category"}])
    assert told.inputs.columns["size"].ndim == 1


def test_one_bad_cell_does_not_turn_numbers_into_categories():
    table = traffic(60).astype(object)
    table.loc[4, "size"] = "#DIV/0!"
    with pytest.raises(VotesackError, match=r"'size'.*'#DIV/0!'.*another `kind`"):
        routed(table, inputs=["size"])


def test_a_tasks_rows_must_agree_on_its_input_but_for_letter_case(write):
    text = "task,worker,score,topic\n1,a,1,law\n1,b,0,{}\n2,a,0,\n2,b,1,code\n"
    pool = votesack.read_pool({"name": ["a", "b"]}, write(text.format("Law")), inputs=["topic"])
    assert pool.inputs.columns["topic"].tolist() == ["law", "code"]
    with pytest.raises(VotesackError, match="row 3 differs"):
        votesack.read_pool({"name": ["a", "b"]}, write(text.format("code")), inputs=["topic"])


def test_every_format_gives_the_same_ensemble_and_decisions(tmp_path):
    table = traffic(300)
    table.to_csv(tmp_path / "votes.csv", index=False)
    table.to_json(tmp_path / "votes.jsonl", orient="records", lines=True)
    pl.DataFrame(table.to_dict("list")).write_parquet(tmp_path / "votes.parquet")
    for name in INPUTS:
        ensemble = routed(table, (1, 2, 3), inputs=[name], mean_budget=1.5).ensemble
        assert ensemble.inputs == [name]
        decisions = ensemble.predict(table)
        for path in tmp_path.iterdir():
            assert routed(path, (1, 2, 3), inputs=[name], mean_budget=1.5).ensemble == ensemble
            assert ensemble.predict(path) == decisions


@pytest.mark.parametrize("name", ["truth", "m1", "m1_confidence"])
def test_what_is_known_only_afterwards_is_refused(name):
    with pytest.raises(VotesackError, match=f"'{name}' is not known before"):
        routed(traffic(50, kind="closed", confidences=True), inputs=[name])


def test_a_copy_of_the_truth_or_of_a_score_is_noted():
    votes, marks = traffic(400, kind="closed"), traffic(400)
    assert "gives away the truth" in " ".join(
        routed(votes.assign(gold=votes["truth"]), inputs=["gold"]).notes
    )
    copied = routed(marks.assign(judge=marks["m2_score"] * 5), inputs=["judge"])
    assert "gives away the scores of 'm2'" in " ".join(copied.notes)
    for table in (marks.sort_values("m0_score"), votes.sort_values("truth")):
        assert "gives away" not in " ".join(routed(table, inputs=INPUTS).notes)


def test_a_missing_input_is_an_error_by_name():
    table = traffic(600)
    ensemble = routed(table, inputs=["embedding"]).ensemble
    for call in (
        lambda: routed(table.drop(columns="embedding"), inputs=["embedding"]),
        lambda: ensemble.predict(table.drop(columns="embedding")),
        lambda: ensemble.evaluate(votesack.read_pool({"name": NAMES}, table)),
        lambda: ensemble.decide(str),
        lambda: ensemble.decide(str, inputs={"topic": "law"}),
        lambda: ensemble.decide(str, inputs={"embedding": [1, 2]}),
        lambda: ensemble.decide_many(str, 3),
    ):
        with pytest.raises(VotesackError, match="'embedding'"):
            call()


def test_the_gain_is_over_the_same_selection_without_inputs():
    table = traffic(900)
    informed, plain = (routed(table, inputs=own, mean_budget=1, estimate=True) for own in (["topic"], None))
    assert informed.input_gain.without.value == plain.estimate.value
    assert informed.input_gain.gain == pytest.approx(informed.estimate.value - plain.estimate.value)
    assert informed.input_gain.gain > informed.input_gain.gain_margin
    assert (plain.input_gain, plain.routes) == (None, None)


def test_inputs_are_fitted_inside_each_fold():
    """Each of 150 clients has six rows and no true preference, so only a leak could gain from them."""
    table = traffic(900, lift=0.6).assign(client=[f"c{row % 150}" for row in range(900)])
    new = traffic(4500, 1, lift=0.6).assign(client=[f"c{row % 150}" for row in range(4500)])
    result = routed(table, inputs=["topic", "client"], estimate=True)
    assert result.estimate.low < result.ensemble.evaluate(new).value < result.estimate.high


def test_the_commands_show_who_is_asked_first_and_each_part(cli, tmp_path):
    table = traffic(900, kind="closed")
    table.to_csv(votes := tmp_path / "votes.csv", index=False)
    saved = tmp_path / "ensemble.json"
    shown = cli("select", "--votes", votes, "--inputs", "topic,size", "--mean-budget", 1, "--out", saved).out
    rows = {words[0]: words[-1] for words in map(str.split, shown.splitlines()) if words}
    assert [rows[topic] for topic in ("maths", "code", "law")] == NAMES
    assert "Gain from the inputs" in shown
    law = table[table["topic"] == "law"]
    assert f"{np.mean(law['m2'] == law['truth']):.2%}" in next(
        line for line in cli("evaluate", saved, votes, "--by", "topic").out.splitlines() if "law" in line
    )


def test_parts_need_no_inputs_and_add_up():
    table = traffic(600, kind="closed")
    found = routed(table).ensemble.evaluate(table, by="topic")
    assert {topic: part.examples for topic, part in found.parts.items()} == table[
        "topic"
    ].value_counts().to_dict()
    assert sum(part.value * part.examples for part in found.parts.values()) == pytest.approx(
        600 * found.value
    )


@pytest.mark.parametrize("name", INPUTS)
def test_drift_names_the_input_whose_mix_has_moved(name):
    ensemble = routed(traffic(2000), inputs=[name]).ensemble
    later = traffic(1200, 1)
    assert ensemble.evaluate(later).drift == []
    shifted = later[(later["topic"] != "law") | (later.index % 3 == 0)]
    assert name in [drift.input for drift in ensemble.evaluate(shifted).drift]


def test_a_category_with_many_rare_values_raises_no_false_alarm():
    ensemble = routed(with_clients(2000, 0), inputs=["client"]).ensemble
    assert ensemble.inputs == ["client"]
    assert (
        sum(
            any(own.input for own in ensemble.evaluate(with_clients(1000, seed)).drift)
            for seed in range(1, 6)
        )
        == 0
    )


def test_drivers_agree_on_single_precision_numbers_and_blank_vectors():
    table = traffic(900, skills=(0, 0, 2)).astype({"size": "float32"})
    table["embedding"] = [[] if row % 5 == 0 else cell for row, cell in enumerate(table["embedding"])]
    for name in ("size", "embedding"):
        ensemble = routed(table, (1, 1, 10), inputs=["topic", name], mean_budget=2.5).ensemble
        assert_all_drivers_agree(ensemble, table[:80])
        rows = table[:9].to_dict("records")
        assert ensemble.decide_many(lambda member, wanted: [member] * len(wanted), 9, inputs=rows) == [
            ensemble.decide(str, inputs=row) for row in rows
        ]


@pytest.mark.parametrize("first", ["[1, 2, 3]", "(...)"])
def test_a_prompt_that_looks_like_a_vector_is_text(first):
    table = traffic(30)
    table.loc[0, "prompt"] = first
    assert votesack.read_pool({"name": NAMES}, table, inputs=["prompt"]).inputs.columns["prompt"][0] == first
    with pytest.raises(VotesackError, match="cut short"):
        routed(table.assign(embedding="[0.1 0.2 ... 0.3]"), inputs=["embedding"])


def test_serving_imports_no_more_than_a_plain_cascade(tmp_path):
    closed, scored = traffic(600, confidences=True, kind="closed"), traffic(600, confidences=True)
    cases = {"plain": (closed, None), "routed": (scored, ["prompt"]), "informed": (closed, ["size"])}
    for name, (table, inputs) in cases.items():
        routed(table, mean_budget=1.5, inputs=inputs).ensemble.save(tmp_path / name)
    probe = (
        "import sys, votesack\n"
        "for path in sys.argv[1:]:\n"
        "    inputs = {'prompt': 'a', 'size': 3}\n"
        "    votesack.load(path).decide(lambda name: votesack.Answer('1', 0.5), inputs=inputs)\n"
        "    print(*sorted({name.partition('.')[0] for name in sys.modules} - sys.stdlib_module_names))"
    )
    printed = subprocess.check_output([sys.executable, "-c", probe, *cases], text=True, cwd=tmp_path)
    plain, *others = printed.splitlines()
    assert "scipy" not in plain.split()
    assert others == [plain, plain]


class Regional(LogisticRegression):
    """Learns only where the first feature has its sign."""

    def __init__(self, sign=1):
        super().__init__()
        self.sign = sign

    def fit(self, X, y):
        dense = X.toarray() if sparse.issparse(X) else np.asarray(X)
        own = dense[:, 0] * self.sign > 0
        return super().fit(X[own] if not hasattr(X, "iloc") else X[own.tolist()], np.asarray(y)[own])


def two_regions(rows, seed):
    features = np.random.default_rng(seed).normal(size=(rows, 3))
    return features, np.where(features[:, 0] > 0, features[:, 1], features[:, 2]) > 0


def as_frame(rows):
    return pd.DataFrame(rows, columns=list("xyz"))


@pytest.mark.parametrize(
    ("form", "inputs", "limit"),
    [
        (np.asarray, True, {}),
        (np.asarray, [0], {"mean_budget": 1}),
        (sparse.csr_array, True, {"mean_budget": 1}),
        (sparse.csr_array, [0], {}),
        (as_frame, True, {"mean_budget": 1}),
        (as_frame, [0], {"mean_budget": 1}),
    ],
)
def test_the_estimator_selects_members_by_its_features(form, inputs, limit):
    (seen, labels), (new, truth) = two_regions(600, 0), two_regions(1000, 1)
    members = [("right", Regional(1)), ("left", Regional(-1))]
    plain = votesack.BudgetedVotingClassifier(
        members, costs=[1, 1], estimate=False, evidence="labels", **limit
    )
    dynamic = clone(plain).set_params(inputs=inputs).fit(form(seen), labels)
    if form is np.asarray:
        assert plain.fit(seen, labels).score(new, truth) < 0.8
    assert pickle.loads(pickle.dumps(dynamic)).score(form(new), truth) > 0.93
    assert dynamic.predict_proba(form(new)).sum(axis=1) == pytest.approx(1)


def test_the_estimator_reads_each_column_of_a_mixed_frame_by_its_type():
    table = traffic(300)
    features = table[["size", "prompt", "embedding"]].assign(code=pd.Categorical(table.index % 3))
    estimator = votesack.BudgetedVotingClassifier([("guess", DummyClassifier())], inputs=True, estimate=False)
    notes = " ".join(estimator.fit(features, table["m0_score"]).result_.notes)
    assert "'prompt' as text, 'embedding' as vector" in notes
    assert "'code', read as category" in notes


def test_the_estimator_takes_texts_and_names_a_column_that_is_not_there():
    table = traffic(300)
    members = [("words", make_pipeline(CountVectorizer(), LogisticRegression()))]
    estimator = votesack.BudgetedVotingClassifier(members, inputs=True, estimate=False)
    notes = estimator.fit(table["prompt"].tolist(), table["m0_score"]).result_.notes
    assert "'features' as text" in " ".join(notes)
    with pytest.raises(VotesackError, match="inputs: the features have no column 'topic'"):
        estimator.set_params(inputs=["topic"]).fit(table["prompt"].tolist(), table["m0_score"])

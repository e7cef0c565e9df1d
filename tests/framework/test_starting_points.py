"""No members table, answers in free spelling, sparse crowds, and little or no truth."""

import re

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import as_open, chosen, sure_votes
from votesack.data.text import loose_form
from votesack.errors import VotesackError


def test_the_members_table_is_optional(cli, tmp_path):
    votes = sure_votes(200).assign(
        prompt=[f"question {row}" for row in range(200)], seconds=np.linspace(3, 4, 200)
    )
    votes.to_csv(tmp_path / "votes.csv", index_label="id")
    shown = cli("select", "--votes", tmp_path / "votes.csv", "--max-members", 3).out
    assert (
        "these columns are the members: 'm0', 'm1', 'm2'. These do not seem to hold answers: 'id', "
        "'prompt', 'seconds'" in shown
    )
    only_chances = sure_votes(50, detail="probabilities").drop(columns="m1")
    assert [votesack.read_pool(votes=table).names for table in (only_chances, as_open(votes))] == [
        ("m0", "m2", "m1"),
        ("m0", "m1", "m2"),
    ]


@pytest.mark.parametrize(
    "spellings",
    [
        ("Paris", "paris.", '"PARIS"', "```text\nParis\n```", "Ｐａｒｉｓ", "“Paris.”", "`Paris`."),
        ("2.5", "2.50", "+2.5.", "'2.5'"),
        ("1200", "1,200", "1.2e3", "1200.00"),
    ],
)
def test_loose_spellings_are_one_label(spellings):
    assert len(set(map(loose_form, spellings))) == 1


def test_what_differs_stays_different():
    labels = ["1,2", "12", "1.2", "-1.2", "'a' or 'b'", "a' or 'b", "...", ".", '""', "100", "1"]
    assert len(set(map(loose_form, labels))) == len(labels)


def test_loose_matching_is_suggested_saved_and_served(tmp_path):
    votes = {"truth": ["Cat", "Dog"] * 20, "a": ["cat.", '"dog"'] * 20, "b": ["CAT", "Cat"] * 20}
    partly = votes | {"a": ["Cat", '"dog"'] * 20}
    assert '`match="loose"` would count them right' in " ".join(votesack.read_pool(votes=partly).notes)
    result = votesack.select(votes=votes, match="loose")
    result.ensemble.save(tmp_path / "e.json")
    loaded = votesack.load(tmp_path / "e.json")
    assert (result.accuracy, loaded.decide(lambda name: "`DOG`"), loaded.evaluate(votes).accuracy) == (
        1,
        "Dog",
        1,
    )


def crowd(workers=200, tasks=4000, each=5, seed=0):
    rng = np.random.default_rng(seed)
    skill, truth = rng.uniform(0.5, 0.95, workers), rng.integers(3, size=tasks)
    task, worker = (
        np.repeat(np.arange(tasks), each),
        rng.random((tasks, workers)).argsort(axis=1)[:, :each].ravel(),
    )
    label = (truth[task] + (rng.random(len(task)) > skill[worker]) * rng.integers(1, 3, len(task))) % 3
    return pd.DataFrame({"task": task, "worker": worker, "label": label, "truth": truth[task]}), skill


@pytest.mark.parametrize("has_truth", [True, False])
def test_a_sparse_crowd_is_judged_on_what_it_answered(has_truth):
    votes, skill = crowd()
    table = votes if has_truth else votes.drop(columns="truth")
    result = votesack.select(votes=table, max_members=5, missing="unasked", infer_truth=not has_truth)
    assert skill[list(map(int, result.members))].mean() > np.sort(skill)[-5:].mean() - 0.035
    # Agreement cannot rule out that some tasks mislead everyone.
    assert (
        result.accuracy > (0.97 if has_truth else 0.9),
        result.basis,
        "every chosen member" in " ".join(result.notes),
    ) == (
        True,
        "predicted",
        True,
    )
    assert result.ensemble.predict_proba({name: [1] for name in result.members}).max() > 0.99


def test_few_answers_are_shrunk_and_the_option_is_suggested():
    blank = [None] * 80
    votes = {
        "truth": [1] * 100,
        "a": [1] * 16 + [0] * 4 + blank,
        "b": [*blank, *[None] * 19, 1],
        "c": [*blank, *[0, 1] * 10],
    }
    members = {"name": list("abc")}
    assert 'use `missing="unasked"`' in " ".join(votesack.read_pool(members, votes).notes)
    pool = votesack.read_pool(members, votes, missing="unasked")
    assert (0.7 < pool.accuracy[0] < 0.8, pool.accuracy[1] < pool.accuracy[0]) == (True, True)
    with pytest.raises(VotesackError, match='does not go with `missing="unasked"`'):
        votesack.select(pool, objective="weighted")


def test_a_quorum():
    votes = sure_votes(300, (3, 0.5, 0.5), detail=None)
    result = chosen(votes, quorum=2)
    answers = {name: ["1", "1" if name == "m0" else None] for name in result.members}
    assert (len(result.members) >= 2, result.ensemble.predict(answers)) == (True, ["1", None])
    with pytest.raises(VotesackError, match="quorum: it is 2"):
        chosen(votes, 1, quorum=2)


@pytest.mark.parametrize("change", [lambda votes: votes, as_open])
def test_truths_are_inferred_better_than_by_the_majority(change):
    votes = change(sure_votes(1500, (2.2, 1.8, 0.6, 0.6, 0.6, 0.5), 4, detail=None))
    found, truth = votesack.infer_truth(votes.drop(columns="truth")), votes["truth"].astype(str)
    majority = np.mean(votes.drop(columns="truth").mode(axis=1)[0] == votes["truth"])
    assert np.mean(found.labels == truth) > majority + 0.04
    assert list(found.accuracies.values()) == pytest.approx(
        votes.iloc[:, 1:].eq(votes["truth"], axis=0).mean().tolist(), abs=0.08
    )
    doubtful = found.label_next[:300:2]
    assert np.mean(np.array(found.labels)[doubtful] == truth[doubtful]) < 0.7


@pytest.mark.parametrize("family", [3, 5, 8])
def test_a_family_that_shares_its_mistakes_is_not_taken_for_experts(family):
    rng, votes = np.random.default_rng(0), sure_votes(2000, (1, *[1.3] * 5), 4, detail=None)
    copies = {
        f"m{10 + place}": votes["m0"].mask(rng.random(2000) < 0.1, rng.integers(4, size=2000))
        for place in range(family - 1)
    }
    answers = votes.assign(**copies).drop(columns="truth")
    majority = np.mean(answers.mode(axis=1)[0] == votes["truth"])
    assert np.mean(votesack.infer_truth(answers).labels == votes["truth"].astype(str)) > majority - 0.02


def test_known_truths_stay_and_only_they_make_the_estimate(cli, tmp_path):
    votes = sure_votes(600, detail=None)
    partly = votes.assign(truth=((votes["truth"] + 1) % 3).where(votes.index < 40))
    assert votesack.infer_truth(partly).labels[:40] == partly["truth"][:40].astype(int).astype(str).tolist()
    result = chosen(partly, infer_truth=True, estimate=True)
    assert (result.estimate.examples, result.estimate.stand_in, result.stand_in) == (
        40,
        None,
        "the inferred labels",
    )
    assert result.estimate.accuracy < 0.4 < 0.8 < result.accuracy
    partly.to_csv(tmp_path / "votes.csv", index_label="id")
    assert "Label next, by id" in cli("truth", tmp_path / "votes.csv", "--out", tmp_path / "truth.csv").out
    assert list(pd.read_csv(tmp_path / "truth.csv")) == ["id", "label", "confidence", "known", "label_next"]


def test_one_member_may_stand_for_the_truth(cli, write, tmp_path):
    sure_votes(600, (2.5, 2.5, 4)).drop(columns="truth").to_csv(tmp_path / "votes.csv")
    shown = cli(
        "select",
        write("name,cost\nm0,1\nm1,1\nm2,20"),
        "--votes",
        tmp_path / "votes.csv",
        "--reference",
        "m2",
        "--budget",
        2,
    ).out
    assert re.search(r"It agrees with m2 on 9\d\.\d% of new examples, at (10|\d)% of its cost", shown)
    assert ("Agreement on new examples" in shown, "Accuracy" in shown) == (True, False)

"""Truths on some rows only, which somebody chose."""

import numpy as np
import pytest

import votesack
from pools import accuracy, chosen, sure_votes

SKILLS = (1.0, 1.3, 1.6, 1.8, 2.0)
VOTES, NEW = sure_votes(2000, SKILLS, detail=None), sure_votes(4000, SKILLS, seed=1, detail=None)
INFERRED = votesack.infer_truth(VOTES.drop(columns="truth"))
MOST_DOUBTFUL = np.argsort(INFERRED.confidences, kind="stable")[:200]


def known_on(rows, votes=VOTES):
    return votes.assign(truth=votes["truth"].where(votes.index.isin(rows)))


def test_the_advised_rows_give_a_true_estimate():
    result = chosen(known_on(INFERRED.label_next[:200]), 3, infer_truth=True, estimate=True)
    assert result.estimate.low < accuracy(result.ensemble, NEW) < result.estimate.high
    assert result.estimate.high - result.estimate.low < 0.25
    assert "each counts for the rows that it stands for" in " ".join(result.notes)
    assert result.ensemble.evaluate(NEW).drift == []


def test_the_advice_takes_doubtful_and_random_rows_in_turn():
    doubt = 1 - np.array(INFERRED.confidences)
    assert sorted(INFERRED.label_next) == list(range(2000))
    assert doubt[INFERRED.label_next[:200:2]].min() >= np.quantile(doubt, 0.9)
    assert np.median(doubt[INFERRED.label_next[1:200:2]]) < np.quantile(doubt, 0.65)


def test_doubtful_rows_alone_give_no_estimate_and_no_promise():
    result = chosen(known_on(MOST_DOUBTFUL), 3, infer_truth=True, estimate=True)
    assert result.estimate is None
    assert "not typical of the rest, so the accuracy on new examples cannot" in " ".join(result.notes)
    with pytest.raises(votesack.VotesackError, match="promise: it cannot be tested"):
        chosen(known_on(MOST_DOUBTFUL), 3, infer_truth=True, promise=0.8)


def test_truths_for_one_label_give_no_estimate():
    rows = np.flatnonzero(VOTES["m4"] == 0)[:200]
    assert chosen(known_on(rows), 3, infer_truth=True, estimate=True).estimate is None


def test_random_rows_are_taken_as_they_are():
    result = chosen(known_on(range(200)), 3, infer_truth=True, estimate=True)
    assert result.estimate.examples == 200
    assert "not typical" not in " ".join(result.notes)


def test_evaluate_notices_chosen_truths_too():
    ensemble = chosen(VOTES, 3).ensemble
    doubt = [1 - decision.confidence for decision in ensemble.predict(NEW, trace=True)]
    hardest = np.argsort(doubt)[-300:]
    withheld = ensemble.evaluate(known_on(hardest, NEW))
    assert (withheld.accuracy, withheld.drift) == (None, [])
    assert "cannot be told from them" in withheld.notes[-1]
    weighted = ensemble.evaluate(known_on([*hardest, *range(300)], NEW))
    assert weighted.low < accuracy(ensemble, NEW) < weighted.high


def family_and_expert(rows, seed):
    """Four weak members that mostly give the same answer, and one good one."""
    votes, rng = sure_votes(rows, (1, 3), seed=seed, detail=None), np.random.default_rng(seed + 1)
    copies = {
        f"m{n}": votes["m0"].mask(rng.random(rows) < 0.15, rng.integers(3, size=rows)) for n in (2, 3, 4)
    }
    return votes.assign(**copies)


def test_known_truths_overrule_a_family():
    result = chosen(known_on(range(300), family_and_expert(1500, 0)), infer_truth=True)
    assert accuracy(result.ensemble, family_and_expert(5000, 5)) > 0.95
    assert "that vote infers the rest" in " ".join(result.notes)


def test_a_wide_disagreement_with_the_majority_is_told(cli, tmp_path):
    votes = sure_votes(1500, (2.5, 2.5, *[0.3] * 7), detail=None).drop(columns="truth")
    votes.to_csv(tmp_path / "votes.csv", index=False)
    ran = cli("truth", tmp_path / "votes.csv")
    assert "the inferred label is not the majority's" in " ".join(ran.err.split())
    assert "majority" not in " ".join(INFERRED.notes)


def test_a_reference_with_blanks_shows_no_drift_on_its_own_rows():
    votes = VOTES.drop(columns="truth").assign(m4=VOTES["m4"].mask(VOTES.index % 10 == 3))
    assert chosen(votes, reference="m4").ensemble.evaluate(votes).drift == []

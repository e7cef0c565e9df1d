"""Selection and serving with confidences and probabilities."""

from functools import partial

import numpy as np
import pytest

import votesack
from pools import accuracy, as_open, assert_drivers_agree, chosen, names_in, sure_votes, with_holes
from votesack import VotesackError

KINDS = {
    "confidence": sure_votes,
    "probabilities": partial(sure_votes, detail="probabilities"),
    "open": lambda *arguments, **options: as_open(sure_votes(*arguments, **options)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_details_help_and_bare_labels_still_work(kind, tmp_path):
    seen, new = KINDS[kind](2000), KINDS[kind](8000, seed=1)
    soft, hard = (chosen(seen, evidence=evidence) for evidence in ("all", "labels"))
    assert (soft.ensemble.rule.kind, hard.ensemble.rule.kind) == ("soft", "vote")
    assert "The rule uses them" in " ".join(soft.notes)
    assert soft.accuracy == accuracy(soft.ensemble, seen)
    assert accuracy(soft.ensemble, new) > accuracy(hard.ensemble, new) + 0.015
    assert accuracy(soft.ensemble, new[["truth", *names_in(new)]]) == pytest.approx(
        accuracy(hard.ensemble, new), abs=0.005
    )
    soft.ensemble.save(tmp_path / "soft.json")
    assert votesack.load(tmp_path / "soft.json") == soft.ensemble


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"metric": "f1_macro"}, {"objective": "average"}, {"objective": "measured"}, {"evidence": "labels"}],
)
def test_all_drivers_agree(kind, options):
    votes = KINDS[kind](400, (0.8, 1.2, 1.4, 2.5))
    if kind == "open" and ("metric" in options or options.get("objective") == "average"):
        with pytest.raises(votesack.plugin.DeclinedError, match="closed set"):
            chosen(votes, **options)
        return
    names = names_in(votes)
    ensemble = votesack.score({"name": names}, names, votes=votes, **options).ensemble
    assert_drivers_agree(ensemble, with_holes(KINDS[kind](250, (0.8, 1.2, 1.4, 2.5), seed=1), 0))


@pytest.mark.parametrize("kind", ["confidence", "open"])
def test_only_the_order_of_confidences_matters_and_noise_is_ignored(kind):
    seen, new = KINDS[kind](600), KINDS[kind](500, seed=1)

    def decisions(change):
        first, second = (
            part.assign(**{title: change(part[title]) for title in part if "_conf" in title})
            for part in (seen, new)
        )
        return chosen(first).ensemble.predict(second)

    assert decisions(np.log) == decisions(lambda sure: 100 * sure) == decisions(lambda sure: sure)
    noise = decisions(lambda sure: np.random.default_rng(0).random(len(sure)))
    assert noise == chosen(seen, evidence="labels").ensemble.predict(new)


def test_few_rows_with_probabilities_are_no_worse_than_labels():
    new = sure_votes(3000, detail="probabilities", seed=99)
    gains = [
        np.diff(
            [
                accuracy(
                    chosen(sure_votes(40, detail="probabilities", seed=seed), evidence=kind).ensemble, new
                )
                for kind in ("labels", "all")
            ]
        )
        for seed in range(8)
    ]
    assert np.mean(gains) > 0


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (3, {}),
        (3, {"evidence": "labels"}),
        (3, {"objective": "measured"}),
        (3, {"max_members": 1, "evidence": "labels"}),
        (40, {}),
    ],
)
def test_probabilities_are_calibrated_and_predict_is_their_argmax(labels, options):
    seen, new = (sure_votes(4000, (1.5, 1.8, 2), labels, seed, shared=0.4) for seed in (0, 1))
    ensemble = chosen(seen, **options).ensemble
    chances = ensemble.predict_proba(new)
    likeliest = np.array(ensemble.labels)[chances.argmax(axis=1)]
    assert (likeliest.tolist(), chances.sum(axis=1)) == (ensemble.predict(new), pytest.approx(1))
    right, sure = likeliest == new["truth"].astype(str), chances.max(axis=1)
    for part in np.array_split(np.argsort(sure, kind="stable"), 3):
        assert sure[part].mean() == pytest.approx(right[part].mean(), abs=0.04)


def test_without_votes_or_a_closed_set_there_are_no_probabilities():
    votes = as_open(sure_votes(200))
    for ensemble in (chosen(votes).ensemble, votesack.select({"name": ["m0"], "accuracy": [0.9]}).ensemble):
        with pytest.raises(VotesackError, match="no probabilities"):
            ensemble.predict_proba(votes)


def test_the_average_is_the_plain_one():
    votes = sure_votes(50, detail="probabilities")
    ensemble = votesack.score({"name": ["m0", "m1"]}, ["m0", "m1"], votes=votes, objective="average").ensemble
    expected = [(votes[f"m0_p_{label}"] + votes[f"m1_p_{label}"]) / 2 for label in ensemble.labels]
    assert ensemble.predict_proba(votes) == pytest.approx(np.transpose(expected))

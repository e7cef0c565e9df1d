"""What makes the default quick must not change what it finds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from pools import as_open, chosen, names_in, sure_votes
from votesack_plugins.voting import scorer as _thinning
from votesack_plugins.voting.member_models import Records
from votesack_plugins.voting.vote_models import distinct_answers

SKILLS = np.linspace(1.0, 1.8, 12)


def pool_of(votes, **options):
    return votesack.read_pool({"name": names_in(votes)}, votes, **options)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_thinned_sample_is_smaller_and_counts_errors_alike(weighted):
    votes = sure_votes(5000, SKILLS + 0.5, shared=0.4, detail=None).assign(w=1 + np.arange(5000) % 3)
    pool = pool_of(votes, **({"weights": "w"} if weighted else {}))
    records = Records(pool)
    whole = records.sample(5000)
    thin = _thinning.thinned(whole, pool.votes, np.argsort(-pool.accuracy))
    assert len(thin.rows) < 2500
    assert thin.total(thin.rows) == pytest.approx(whole.total(whole.rows), rel=0.03)
    wrong = (pool.votes.codes != pool.votes.truth).sum(axis=0)
    for least, tolerance in ((1, 0.05), (6, 1e-9)):
        hard = [sample.total(sample.rows[wrong[sample.rows] >= least]) for sample in (thin, whole)]
        assert hard[0] == pytest.approx(hard[1], rel=tolerance)


@pytest.mark.parametrize("form", [lambda votes: votes, as_open], ids=["closed", "open"])
def test_thinning_finds_as_good_an_ensemble(monkeypatch, form):
    votes = form(sure_votes(3000, SKILLS, labels=5, shared=0.4, detail=None))
    thin = chosen(votes, 5)
    monkeypatch.setattr(_thinning, "_LEAST_JUDGES", 100)
    whole = chosen(votes, 5)
    assert thin.surrogate.value != whole.surrogate.value
    assert thin.accuracy == pytest.approx(whole.accuracy, abs=0.005)


@pytest.mark.parametrize("examples", [400, 2000])
def test_with_room_for_all_the_costlier_copy_and_the_silent_are_dropped_in_few_steps(examples):
    votes = sure_votes(examples, SKILLS[:8], detail=None)
    votes = votes.assign(m8=votes["m7"], m9=votes["m6"], m10=None, m11=1)
    result = chosen(votes, costs=[1] * 8 + [2, 0.5, 1, 1])
    assert set(result.members) == {"m0", "m1", "m2", "m3", "m4", "m5", "m7", "m9"}
    assert result.evaluations < 25


def test_with_room_for_all_a_much_cheaper_choice_is_still_pointed_out():
    votes = sure_votes(600, [3.0, 2.8, 2.8, *[1.2] * 6], detail=None)
    notes = " ".join(chosen(votes, costs=[1, 1, 1, *[10] * 6], estimate=True).notes)
    assert "A much cheaper choice is within noise" in notes


@given(st.integers(0, 70), st.integers(1, 9), st.integers(0, 99))
def test_each_answer_gets_one_slot(members, labels, seed):
    answers = np.random.default_rng(seed).integers(-1, labels, (members, 6), dtype=np.int8)
    for slots, given_answers in zip(distinct_answers(answers).T, answers.T, strict=True):
        assert sorted(slots[slots >= 0]) == sorted(set(given_answers) - {-1})


@given(st.permutations(range(4)), st.integers(0, 99))
def test_whole_probabilities_are_read_like_those_with_a_column_to_spare(listed, seed):
    rng = np.random.default_rng(seed)
    values, chances = rng.integers(-1, 5, 20), rng.dirichlet(np.ones(4), 20).round(2)
    whole = votesack.plugin.Answers(values, None, chances, listed)
    spare = votesack.plugin.Answers(values, None, np.c_[chances, np.full(20, np.nan)], [*listed, 9])
    np.testing.assert_allclose(whole.distribution(4), spare.distribution(4), atol=1e-12)
    np.testing.assert_array_equal(whole.own_probability(), spare.own_probability())


@pytest.mark.parametrize("budget", [None, 4])
def test_a_member_that_is_flawless_on_many_rows_gets_no_helpers(budget):
    votes = sure_votes(1200, SKILLS[:8])
    assert chosen(votes.assign(m3=votes["truth"]), budget).members == ["m3"]

"""A promise is broken in at most one selection of ten."""

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import answer_in, chosen, sure_votes
from votesack.selection.claims import fewest_examples, promised


def lone_member(right, **columns):
    """Its mistakes are spread evenly over two labels."""
    truth = np.arange(len(right)) % 2
    return pd.DataFrame({"truth": truth, "m0": np.where(right, truth, 1 - truth), **columns})


def coverage_on(votes, accuracy, **options):
    """Of a member that is equally sure of every row."""
    ensemble = chosen(lone_member(np.ones(100, dtype=bool)), objective="measured").ensemble
    pool = votesack.read_pool({"name": ["m0"]}, votes=votes, **options)
    return promised(ensemble, pool, accuracy, is_declining=False).coverage


@pytest.mark.parametrize(("mistakes", "coverage"), [(14, 1), (15, 0)])
def test_on_independent_rows_it_is_the_exact_binomial_test(mistakes, coverage):
    """P(at most 14 of 200 wrong) is 0.093 at an error of 10%, and P(at most 15) is 0.143."""
    assert coverage_on(lone_member(np.arange(200) >= mistakes), 0.9) == coverage
    assert fewest_examples(0.95) == 45


def test_a_promise_just_out_of_reach_is_seldom_made():
    """At the stated risk, 8 of these 100 are expected. At a risk of 50% it would be 40."""
    tables = (lone_member(np.random.default_rng(seed).random(500) < 0.899) for seed in range(100))
    assert sum(chosen(votes, promise=0.9).coverage > 0 for votes in tables) <= 17


def test_the_rows_that_chose_the_members_do_not_test_the_promise():
    """Among many members that only guess, a vote can be found that is right on nearly all of its own rows."""
    made = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        votes = pd.DataFrame(
            rng.integers(2, size=(100, 201)), columns=["truth", *map("m{}".format, range(200))]
        )
        result = chosen(votes, promise=0.6, objective="measured", max_members=3)
        assert result.accuracy > 0.75
        made += result.coverage > 0
    assert made <= 1


def test_large_groups_count_for_their_rows():
    """Of the groups, 98% are right, but of the rows only 83%."""
    sizes = np.where(np.arange(1000) % 50, 1, 10)
    group = np.repeat(np.arange(1000), sizes)
    votes = lone_member(sizes[group] == 1, group=group)
    assert coverage_on(votes, 0.9, groups="group") == 0
    assert coverage_on(votes, 0.7, groups="group") == 1


def test_copies_of_a_row_are_no_further_evidence():
    group = np.repeat(np.arange(20), 50)
    votes = lone_member(group > 0, group=group)
    assert coverage_on(votes, 0.9) == 1
    assert coverage_on(votes, 0.9, groups="group") == 0


def test_a_decline_with_time_is_carried_forward():
    """It is 96% right over the latest rows, and will be 91% right over the next."""
    rng = np.random.default_rng(0)
    right = rng.random(10_000) < np.interp(np.arange(10_000), [4000, 10_000], [1, 0.92])
    declining = chosen(lone_member(right, day=np.arange(10_000)), promise=0.94, time="day")
    assert declining.coverage == 0
    assert "getting worse with time" in " ".join(declining.notes)
    assert chosen(lone_member(right, day=rng.permutation(10_000)), promise=0.94, time="day").coverage == 1


def test_agreement_with_a_reference_is_not_called_accuracy(cli, tmp_path):
    sure_votes(1500).drop(columns="truth").to_csv(votes := tmp_path / "votes.csv", index=False)
    flags = ["--reference", "m2", "--promise", 0.9, "--no-estimate", "--out", tmp_path / "e.json"]
    for shown in (cli("select", "--votes", votes, *flags), cli("evaluate", tmp_path / "e.json", votes)):
        assert "at least 90.00% agreement with the answers of m2 (not accuracy)" in shown.out
    assert votesack.load(tmp_path / "e.json").promise.stand_in == "the answers of m2"


@pytest.mark.parametrize("options", [{}, {"mean_budget": 2.5}], ids=["vote", "cascade"])
@pytest.mark.parametrize("fault", ["fails", "is blank", "has no confidence"])
def test_a_reply_that_the_promise_was_not_tested_for_defers(fault, options):
    votes = sure_votes(2000, (1.4, 1.6, 1.8))
    ensemble = chosen(votes, promise=0.95, **options).ensemble
    row = max(votes.to_dict("records"), key=lambda row: min(row[f"m{n}_confidence"] for n in range(3)))

    def ask(name):
        if name != ensemble.order[0]:
            return answer_in(row, name)
        if fault == "fails":
            raise ConnectionError
        return None if fault == "is blank" else row[name]

    assert ensemble.decide(lambda name: answer_in(row, name)) is not None
    decision = ensemble.decide(ask, on_error="abstain", trace=True)
    assert (decision.label, decision.deferred) == (None, True)


def test_blanks_that_were_recorded_are_covered():
    votes = sure_votes(3000, (1.4, 1.6, 1.8)).astype(float)
    votes.loc[::5, ["m2", "m2_confidence"]] = np.nan
    ensemble = chosen(votes, promise=0.9).ensemble
    assert "m2" in ensemble.members
    assert ensemble.evaluate(votes[::5]).coverage > 0.5


def test_a_few_recorded_bare_labels_do_not_cover_a_member_that_gives_no_more_confidences():
    votes = sure_votes(3000, (1.4, 1.6, 1.8))
    votes.loc[::20, ["m0_confidence", "m1_confidence", "m2_confidence"]] = np.nan
    ensemble = chosen(votes, promise=0.95).ensemble
    assert ensemble.evaluate(votes).coverage > 0.8
    found = ensemble.evaluate(votes.drop(columns=f"{ensemble.order[0]}_confidence"))
    assert found.coverage == 0
    assert f"3,000 of the examples are deferred because '{ensemble.order[0]}'" in found.notes[0]


def test_truths_for_the_answered_rows_alone_check_a_promise():
    ensemble, new = chosen(sure_votes(3000), promise=0.95).ensemble, sure_votes(2000, seed=1)
    deferred = np.array([decision.deferred for decision in ensemble.predict(new, trace=True)])
    assert 0.1 < deferred.mean() < 0.9
    audited = ensemble.evaluate(new.assign(truth=new["truth"].mask(deferred)))
    assert (audited.accuracy, audited.drift) == (ensemble.evaluate(new).accuracy, [])
    sampled = ensemble.evaluate(new.assign(truth=new["truth"].mask(deferred | (new.index % 3 > 0))))
    assert sampled.low < audited.accuracy < sampled.high

"""Formats in tables, agreement and lots in scored pools, and samples: from the votes to every driver."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import votesack
from pools import assert_drivers_agree
from votesack import VotesackError

MEMBERS = {"name": ["a", "b", "c"], "cost": [1, 1, 12]}
SPELLINGS = {
    "json": ['{{"row": {0}, "value": {1}}}', 'Sure!\n```json\n{{"value":{1}.0,"row":{0}}}\n```'],
    "tool-calls": [
        "[f(row={0}, value={1})]",
        '[{{"id": "{0}", "name": "f", "args": {{"value": {1}, "row": {0}}}}}]',
    ],
    "number": ["{0}.{1}", r"Step 1 gives \boxed{{{0}.{1}0}}"],
}


def table(rows, seed=0, kind="json", samples=1, marks=False):
    """`a` and `b` are right 70% of the time, and `c` 90%. Wrong answers seldom agree."""
    rng, columns = np.random.default_rng(seed), {"id": [f"{seed}-{row}" for row in range(rows)]}
    columns["truth"] = [SPELLINGS[kind][0].format(row, 0) for row in range(rows)]
    titles = [f"a#{number + 1}" for number in range(samples)] if samples > 1 else ["a"]
    for title in [*titles, "b", "c"]:
        values = (rng.random(rows) > (0.9 if title == "c" else 0.7)) * rng.integers(1, 10, rows)
        columns[title] = [rng.choice(SPELLINGS[kind]).format(*cell) for cell in enumerate(values)]
        if marks:
            columns[f"{title}_score"] = values == 0
    return pd.DataFrame(columns).drop(columns=["truth"] if marks else [])


def learned(votes, members=MEMBERS, **options):
    return votesack.select(members, votes=votes, **{"mean_budget": 8, "estimate": False} | options)


@pytest.mark.parametrize("kind", ["json", "tool-calls"])
def test_json_and_calls_are_recognised_unless_told_otherwise(kind):
    pool = votesack.read_pool(MEMBERS, table(400, kind=kind))
    assert pool.accuracy == pytest.approx([0.7, 0.7, 0.9], abs=0.06)
    assert f'match="{kind}"' in " ".join(pool.notes)
    assert votesack.read_pool(MEMBERS, table(400, kind=kind), match="exact").accuracy.max() < 0.55


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from(list(SPELLINGS)), st.sampled_from([1, 3]), st.booleans())
def test_all_drivers_serve_the_same_members_own_reply(tmp_path_factory, seed, kind, samples, marks):
    votes, new = (table(rows, seed + rows, kind, samples, marks) for rows in (300, 40))
    learned(votes, match=kind).ensemble.save(path := tmp_path_factory.mktemp("saved") / "ensemble.json")
    ensemble = votesack.load(path)
    new.loc[::5, ensemble.members[0]] = '<tool_call>{"name": '
    assert_drivers_agree(ensemble, new)
    decisions = ensemble.predict(new, trace=True)
    assert [own.label for own in decisions] == [new[own.member][row] for row, own in enumerate(decisions)]
    assert not any(own.label.startswith("<tool_call>") for own in decisions)
    key = votesack.plugin.AnswerFormat.of(kind).key
    right = [key(own.label) == key(SPELLINGS[kind][0].format(row, 0)) for row, own in enumerate(decisions)]
    assert ensemble.evaluate(new).value == pytest.approx(np.mean(right))


def test_with_marks_it_asks_two_and_a_third_if_they_differ():
    votes, new = table(800, marks=True), table(3000, 1, marks=True)
    found = learned(votes, mean_budget=9).ensemble.evaluate(new)
    assert found.value > 0.89
    assert found.mean_cost < 9
    assert learned(votes.drop(columns=["a", "b", "c"]), mean_budget=9).ensemble.evaluate(new).value < 0.87


def test_essays_that_never_agree_change_nothing():
    votes = table(500, marks=True)
    essays = votes.assign(**{name: [f"Essay {row} by {name}" for row in range(500)] for name in "abc"})
    assert learned(essays).ensemble.rule == learned(votes.drop(columns=["a", "b", "c"])).ensemble.rule


@pytest.mark.parametrize("column", ["id", "prompt"])
def test_an_examples_own_text_or_id_draws_the_lot(column):
    votes, new = (
        table(rows, rows, marks=True).drop(columns=["a", "b", "c"]).rename(columns={"id": column})
        for rows in (2000, 4000)
    )
    ensemble = learned(votes, mean_budget=6).ensemble
    assert ensemble.evaluate(new).mean_cost == pytest.approx(6, rel=0.08)
    expected = ensemble.predict(new, trace=True)[:50]
    singly = [ensemble.decide(str, inputs={column: value}, trace=True) for value in new[column][:50]]
    assert [own.asked for own in singly] == [own.asked for own in expected]
    assert ensemble.evaluate(new.drop(columns=column)).mean_cost == pytest.approx(6, rel=0.08)
    assert np.mean([ensemble.decide(str, trace=True).cost for _ in range(2000)]) == pytest.approx(6, abs=0.8)


def test_samples_are_asked_in_order_and_do_not_count_as_members():
    votes, new = (table(rows, rows, samples=9) for rows in (500, 2000))
    ensemble = learned(votes, {"name": ["a", "c"], "cost": [1, 30]}, mean_budget=4).ensemble
    assert len(ensemble.members) > 6
    found = ensemble.evaluate(new)
    assert found.value > 0.96
    assert found.mean_cost < 4 * 1.05
    for decision in ensemble.predict(new[:200], trace=True):
        own = [title for title in decision.asked if title != "c"]
        assert own == [f"a#{number + 1}" for number in range(len(own))]


@settings(max_examples=6)
@given(st.permutations([f"a#{number}" for number in range(1, 6)]), st.booleans())
def test_the_order_of_samples_changes_no_figure_beyond_noise(order, marks):
    votes, new = (table(rows, rows, samples=5, marks=marks) for rows in (600, 3000))
    swaps = {
        f"a#{place + 1}{end}": title + end for place, title in enumerate(order) for end in ("", "_score")
    }
    one, other = (learned(given, mean_budget=2.5) for given in (votes, votes.rename(columns=swaps)))
    assert one.value == pytest.approx(other.value, abs=0.04)
    assert one.expected_cost == pytest.approx(other.expected_cost, rel=0.1)
    assert one.ensemble.evaluate(new).value == pytest.approx(other.ensemble.evaluate(new).value, abs=0.015)


def test_a_long_tables_repeats_are_samples(tmp_path):
    wide = table(200, samples=3).drop(columns=["b"])
    long = wide.melt(["id", "truth"], var_name="member", value_name="answer")
    long["member"] = long["member"].str[0]
    expected = votesack.read_pool({"name": ["a", "c"]}, wide)
    found = votesack.read_pool(
        {"name": ["a", "c"]}, long.set_axis(["task", "truth", "worker", "label"], axis=1)
    )
    assert (found.names, found.accuracy.tolist()) == (("a#1", "a#2", "a#3", "c"), expected.accuracy.tolist())
    for name, rows in long.groupby("member"):
        rows.drop(columns="member").to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True)
    collected = votesack.collect(tmp_path, out=tmp_path / "pool")
    stored = votesack.read_pool(tmp_path / "pool/members.csv", tmp_path / "pool/votes.csv")
    for pool in (collected, stored):
        assert (pool.names, pool.accuracy.tolist()) == (found.names, found.accuracy.tolist())


def test_a_truth_outside_the_format_is_refused():
    votes = table(50).assign(truth="yes")
    with pytest.raises(VotesackError, match="truth"):
        votesack.read_pool(MEMBERS, votes, match="json")


@pytest.mark.parametrize("stand_in", [{}, {"reference": "c"}], ids=str)
def test_prose_among_calls_is_compared_as_text_unless_the_format_is_named(stand_in):
    truths = [f"[f(a={row})]" if row % 5 < 3 else f"City {row}" for row in range(100)]
    wrong = [truth if truth[0] == "[" else "Bananas" for truth in truths]
    votes = {"a": wrong, "b": wrong, "c": truths} | ({} if stand_in else {"truth": truths})
    assert votesack.read_pool(MEMBERS, votes, **stand_in).accuracy.tolist() == [0.6, 0.6, 1]
    assert votesack.read_pool(MEMBERS, votes, match="tool-calls", **stand_in).accuracy.tolist() == [1, 1, 1]


def classes(rows, seed):
    """`a` errs toward class 0 and `b` toward 1, which only a model of each class can use."""
    rng = np.random.default_rng(seed)
    truth = rng.choice([0, 0, 0, 1, 2], rows)
    errors = {"a": (0.55, 0), "b": (0.7, 1), "c": (0.93, rng.integers(3, size=rows))}
    votes = {name: np.where(rng.random(rows) < share, truth, slip) for name, (share, slip) in errors.items()}
    votes["a"][truth == 0] = np.where(rng.random((truth == 0).sum()) < 0.2, 3, 0)
    spelt = {
        name: [rng.choice(SPELLINGS["json"]).format("9" * 120, cell) for cell in votes[name]]
        for name in votes
    }
    return pd.DataFrame({"truth": [SPELLINGS["json"][0].format("9" * 120, cell) for cell in truth], **spelt})


@pytest.mark.parametrize(
    "options", [{"mean_budget": 3}, {"budget": 2}, {"budget": 14, "metric": "f1_macro"}], ids=str
)
def test_a_few_classes_in_json_are_learned_as_classes_but_only_given_replies_are_served(options):
    votes, new = classes(1500, 0), classes(300, 1)
    result = votesack.select(MEMBERS, votes=votes, estimate=False, **options)
    assert result.value == pytest.approx(result.ensemble.evaluate(votes).value)
    assert (len(result.ensemble.labels), result.value > 0.75) == (3, True)
    new.loc[::3, "b"] = None
    assert_drivers_agree(result.ensemble, new)
    for row, decision in enumerate(result.ensemble.predict(new, trace=True)):
        assert decision.label is None or decision.label == new[decision.member][row]


def test_a_few_rows_of_json_are_no_classes():
    ensemble = votesack.select(MEMBERS, votes=table(8), include=["a", "b", "c"], estimate=False).ensemble
    assert ensemble.decide(lambda _: '{"new": 1}') == '{"new": 1}'


def test_a_reference_is_asked_only_once():
    votes = table(300, samples=3).drop(columns="truth")
    result = learned(votes, reference="a", mean_budget=3)
    assert (result.members, result.value) == (["a#1"], 1)


@pytest.mark.parametrize("names", [["Rater #1", "Rater #2"], ["run#1", "run#2", "run#7"]])
def test_numbered_members_are_no_samples(names):
    pool = votesack.read_pool(None, {name: list("abab") for name in ["truth", *names]})
    assert (list(pool.names), pool.first_sample) == (names, ())


def test_an_experiment_names_the_right_baseline_beside_samples(tmp_path):
    table(300, samples=3).to_csv(tmp_path / "votes.csv", index=False)
    pd.DataFrame(MEMBERS).to_csv(tmp_path / "members.csv", index=False)
    config = tmp_path / "grid.toml"
    config.write_text('members = "members.csv"\nvotes = "votes.csv"\nobjective = "weighted"\nholdout = 0.5')
    (run,) = votesack.run(config, tmp_path / "out")
    assert run.single_heldout_value == pytest.approx(0.9, abs=0.06)


def test_a_vote_does_not_end_early_on_a_class_that_nobody_has_given():
    says = {name: {"bare": np.eye(2).tolist()} for name in "abc"}
    rule = {"kind": "soft", "labels": ["x", "y"], "bias": [10, 0], "says": says, "only_given": True}
    votes = pd.DataFrame({"truth": ["x", "y"], "a": ["y", "y"], "b": ["x", "y"], "c": ["y", "y"]})
    ensemble = votesack.Ensemble.of(
        votesack.read_pool(MEMBERS, votes), range(3), votesack.plugin.Rule.of(rule)
    )
    assert_drivers_agree(ensemble, votes)
    assert ensemble.predict(votes) == ["x", "y"]


def test_a_choice_that_is_far_over_budget_in_the_given_order_gives_way_to_a_cheaper_one():
    """The first sample is the blank one, so a plan costs more than it does on shuffled samples."""
    votes = pd.DataFrame({title: list("xyz") * 100 for title in ("truth", "a#1", "a#2", "a#3", "a#4")})
    votes.loc[::2, "a#1"] = None
    members = {"name": ["a"], "cost": [1]}
    budget = 0.998 * learned(votes, members, mean_budget=3).expected_cost
    assert learned(votes, members, mean_budget=budget).ensemble.evaluate(votes).mean_cost <= budget

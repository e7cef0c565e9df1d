"""What is learned from inputs and from scores, on traffic whose best policy is known."""

import json
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import votesack
from traffic import (
    NAMES,
    TOPICS,
    assert_all_drivers_agree,
    random_words,
    routed,
    traffic,
    with_clients,
    with_gaps,
)
from votesack import VotesackError, plugin
from votesack_plugins.featurizers import Text, terms_of
from votesack_plugins.forecasts.fit import Ridge

# The chance that a member is right on its own topic. Elsewhere it is ½.
ON_ITS_TOPIC = norm.cdf(1.5 / 1.25**0.5)
INPUTS = ["topic", "prompt", "size", "embedding"]


def firsts(ensemble, table):
    return [decision.asked[0] for decision in ensemble.predict(table, trace=True)]


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("kind", ["marks", "closed", "open"])
def test_each_kind_of_input_finds_the_specialist(name, kind):
    result = routed(traffic(900, kind=kind), inputs=[name], mean_budget=1)
    found = result.ensemble.evaluate(traffic(4000, seed=1, kind=kind))
    assert found.value == pytest.approx(ON_ITS_TOPIC, abs=0.035)
    assert found.mean_cost == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    "words", [("積分を求めよ", "関数を書いて", "契約の条項は"), ("ปริพันธ์", "เขียนโปรแกรม", "สัญญาเช่า")]
)
def test_text_needs_no_spaces(words):
    def table(seed):
        own, rng = traffic(900, seed), np.random.default_rng(seed)
        noise = ["".join(map(chr, points)) for points in rng.integers(0x4E00, 0x4F00, (len(own), 12))]
        topics = own["topic"].map(dict(zip(TOPICS, words, strict=True)))
        return own.assign(
            prompt=[f"{text[:6]}{topic}{text[6:]}" for text, topic in zip(noise, topics, strict=True)]
        )

    assert routed(table(0), inputs=["prompt"]).ensemble.evaluate(table(1)).value > ON_ITS_TOPIC - 0.03


def test_a_vote_counts_for_more_on_its_members_topic():
    seen, new = (traffic(rows, seed, kind="closed") for seed, rows in enumerate([1500, 6000]))
    plain, informed = (
        routed(seen, inputs=inputs).ensemble.evaluate(new).value for inputs in (None, ["topic"])
    )
    assert informed > max(plain + 0.08, ON_ITS_TOPIC - 0.01)


def test_the_input_tells_a_cascade_when_to_stop():
    """The cheap member is nearly sure on its own topic, and the costly one is good everywhere."""
    table = traffic(3000, kind="closed", lift=3, skills=(-0.5, -9, 1.2))
    result = routed(table, (1, 100, 10), inputs=["topic"], mean_budget=8, objective={"branching": False})
    calls = table.assign(calls=[len(own.asked) for own in result.ensemble.predict(table, trace=True)])
    assert (
        calls.groupby("topic")["calls"].mean()["maths"]
        < 1.05
        < 1.9
        < calls["calls"][table["topic"] != "maths"].mean()
    )


def test_the_costly_member_gets_the_calls_that_are_predicted_to_be_cheap():
    table = traffic(3000, lift=0, skills=(0, -9, 1))
    table["m2_cost"] = np.where(table["topic"] == "code", 2, 20)
    result = routed(table, (1, 100, 14), inputs=["topic"], mean_budget=1.5)
    assert {topic: next(iter(route.first)) for topic, route in result.routes["topic"].items()} == {
        "maths": "m0",
        "code": "m2",
        "law": "m0",
    }


def test_with_confidences_it_asks_again_and_keeps_the_better_answer():
    seen, new = (traffic(rows, seed, confidences=True, lift=0) for seed, rows in enumerate([2000, 6000]))
    ensemble = routed(seen, mean_budget=1.8).ensemble
    decisions = ensemble.predict(new, trace=True)
    assert ensemble.evaluate(new).value > 0.66
    assert {own.asked.index(own.member) for own in decisions if len(own.asked) == 2} == {0, 1}
    assert [own.label for own in decisions] == [new[own.member][row] for row, own in enumerate(decisions)]
    assert routed(seen, mean_budget=1.8, evidence="labels").ensemble.evaluate(new).value < 0.53


@pytest.mark.parametrize("kind", ["marks", "grades", "closed"])
@pytest.mark.parametrize("confidences", [False, True])
@pytest.mark.parametrize("name", ["id", "noise"])
def test_an_input_that_tells_nothing_changes_nothing(kind, confidences, name):
    table = traffic(800, kind=kind, confidences=confidences, skills=(0, 0.3, 1)).assign(
        noise=random_words(800, 5)
    )
    plain, idle = (routed(table, (1, 2, 9), inputs=inputs, mean_budget=4) for inputs in (None, [name]))
    if kind == "closed":
        assert idle.ensemble == plain.ensemble
    # A router's lots may come from another column.
    assert (idle.members, bool(idle.ensemble.inputs)) == (plain.members, kind != "closed" and not confidences)
    assert idle.value == pytest.approx(plain.value, rel=0.04 if idle.ensemble.inputs else 1e-9)
    assert f"The input {name!r}, read as" in idle.notes[0]
    assert "told nothing beyond noise, so it" in idle.notes[0]


def test_an_id_beside_a_category_draws_the_lots_that_spend_the_budget():
    seen, new = (traffic(rows, seed, skills=(0, 0, 2)) for seed, rows in enumerate([3000, 9000]))
    coarse, fine = (
        routed(seen, (1, 1, 10), inputs=own, mean_budget=2.5) for own in (["topic"], ["topic", "id"])
    )
    assert coarse.expected_cost == 1
    assert "Spending comes in steps" in " ".join(coarse.notes)
    assert fine.ensemble.evaluate(new).mean_cost == pytest.approx(2.5, rel=0.08)
    assert (
        "'id', read as category, told nothing beyond the other inputs, so it can only draw lots"
        in " ".join(fine.notes)
    )


def test_the_given_prompts_are_forecast_like_new_ones():
    """Fitted on its own words, each prompt would be sent to a member that happened to pass it."""
    seen, new = (traffic(rows, seed, lift=0.8) for seed, rows in enumerate([1500, 9000]))
    result = routed(seen, inputs=["prompt"])
    assert result.value - result.ensemble.evaluate(new).value < 0.02


@settings(max_examples=24)
@given(
    st.sampled_from(["marks", "grades", "closed", "open"]),
    st.booleans(),
    st.lists(st.sampled_from(INPUTS), max_size=2, unique=True),
    st.sampled_from([{}, {"budget": 3}, {"mean_budget": 1.5}, {"mean_budget": 4}]),
    st.integers(0, 99),
)
def test_all_drivers_agree_and_no_budget_is_passed(tmp_path_factory, kind, confidences, inputs, limit, seed):
    table = traffic(500, seed, kind=kind, confidences=confidences, skills=(0, 0.3, 1))
    result = routed(with_gaps(table, seed) if seed % 2 else table, (1, 2, 6), inputs=inputs, **limit)
    assert result.cost <= limit.get("budget", 9)
    assert result.expected_cost <= limit.get("mean_budget", 9) * (1 + 1e-9)
    assert not [note for note in result.notes if "not what was scored" in note]
    result.ensemble.save(path := tmp_path_factory.mktemp("saved") / "ensemble.json")
    loaded, new = (
        votesack.load(path),
        with_gaps(traffic(60, seed + 1, kind=kind, confidences=confidences), seed),
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert_all_drivers_agree(loaded, new)
        assert loaded.predict(new, trace=True) == result.ensemble.predict(new, trace=True)
    assert loaded == result.ensemble == pickle.loads(pickle.dumps(loaded))


@settings(max_examples=20)
@given(
    st.sampled_from(["marks", "grades"]),
    st.booleans(),
    st.sampled_from([[], ["topic"], ["prompt"]]),
    st.sampled_from([None, 3]),
    st.sampled_from([1e-9, 0.1, 7, 1e12]),
    st.sampled_from([-100, -0.5, 0, 3]),
)
def test_the_unit_of_the_scores_changes_no_decision(kind, confidences, inputs, mean_budget, scale, shift):
    table = traffic(600, kind=kind, confidences=confidences, skills=(0, 0.3, 1))
    table.loc[::7, "m1_score"] = None
    other = table.assign(**{f"{name}_score": (table[f"{name}_score"] + shift) * scale for name in NAMES})
    ours, theirs = (routed(own, (1, 2, 6), inputs=inputs, mean_budget=mean_budget) for own in (table, other))
    new = traffic(300, 1, kind=kind, confidences=confidences)
    assert [(own.asked, own.member) for own in ours.ensemble.predict(new, trace=True)] == [
        (own.asked, own.member) for own in theirs.ensemble.predict(new, trace=True)
    ]
    assert theirs.value / scale - shift == pytest.approx(ours.value)


def test_under_a_hard_budget_it_chooses_among_those_that_fit():
    table = traffic(1500, skills=(0, 0, 2))
    assert routed(table, (1, 1, 10), budget=5, inputs=["topic"]).members == ["m0", "m1"]
    assert routed(table, (1, 1, 10), budget=10).members == ["m2"]
    crowded = routed(table, (3, 3, 10), budget=5, inputs=["topic"])
    assert len(crowded.members) == 1
    assert "the limits do not allow them together" in " ".join(crowded.notes)


def test_with_few_seats_it_finds_the_pair_that_can_spend_the_budget():
    """By a bound that draws lots, the cheapest and the costliest would be best."""
    table = traffic(3000, skills=(0, 0, 3))
    assert routed(table, (1, 1.5, 10), inputs=["topic"], mean_budget=3.5, max_members=2).members == [
        "m0",
        "m1",
    ]


def test_with_an_id_a_category_of_rare_values_keeps_its_budget_on_new_examples():
    spent = []
    for seed in range(4):
        result = routed(with_clients(2000, seed), (1, 1, 10), inputs=["client", "id"], mean_budget=3)
        spent.append(result.ensemble.evaluate(with_clients(5000, seed + 10)).mean_cost / result.expected_cost)
    assert np.mean(spent) == pytest.approx(1, abs=0.05)
    alone = routed(with_clients(2000, 0), (1, 1, 10), inputs=["client"], mean_budget=3)
    assert "An id among the `inputs` would mend that" in alone.notes[0]


def test_a_router_may_have_many_specialists():
    rng, names = np.random.default_rng(0), [f"m{place}" for place in range(12)]
    topic = rng.integers(10, size=3000)
    table = {
        f"{name}_score": rng.random(3000) < 0.3 + 0.6 * (topic == place) for place, name in enumerate(names)
    }
    options = {"votes": table | {"topic": [f"t{own}" for own in topic]}, "inputs": "topic", "estimate": False}
    assert votesack.select(**options).members == names[:10]
    assert len(votesack.select(**options, max_members=4).members) == 4


def test_a_specialist_that_is_poor_on_average_is_shortlisted():
    rng, rare = np.random.default_rng(0), np.arange(3000) % 5 == 0
    table = {"truth": rng.integers(4, size=3000), "topic": np.where(rare, "rare", "usual")}
    chances = {f"m{place}": np.where(rare, 0.1, 0.9) for place in range(11)} | {
        "odd": np.where(rare, 0.95, 0.1)
    }
    for name, chance in chances.items():
        table[name] = np.where(rng.random(3000) < chance, table["truth"], rng.integers(4, size=3000))
    result = votesack.select(votes=table, inputs="topic", mean_budget=1, estimate=False, time_limit=600)
    assert result.routes["topic"]["rare"].first == {"odd": 1}


def test_a_missing_answer_is_passed_on_and_paid_for():
    table = traffic(1000, lift=0, skills=(2, 0, -1))
    table.loc[::4, ["m0", "m0_score"]] = None
    result = routed(table, (1, 2, 5))
    assert (result.members, result.expected_cost) == (["m0", "m1"], 1.5)
    assert [own.member for own in result.ensemble.predict(table[:2], trace=True)] == ["m1", "m0"]


def test_a_few_lucky_scores_do_not_make_a_member_the_best():
    table = traffic(500, lift=0, skills=(1, 0, 0))
    table["m1_score"] = [1, 1, 1] + [None] * 497
    assert routed(table).members == ["m0"]


def test_a_specialist_that_is_seldom_judged_still_gets_its_topic():
    table = traffic(3000, lift=3, skills=(-1.5, 0.5, -3))
    table.loc[table.index % 5 > 0, "m0_score"] = None
    ensemble = routed(table, inputs=["topic"]).ensemble
    first = [ensemble.session({"topic": topic}).wanted[0] for topic in ("maths", "code", "law")]
    assert first == ["m0", "m1", "m1"]


def test_a_blank_or_an_unseen_category_counts_as_the_average():
    ensemble = routed(traffic(1500, skills=(0, 0.5, 0)), inputs=["topic"]).ensemble
    assert [ensemble.session({"topic": topic}).wanted for topic in (None, "", "poetry", " LAW")] == [
        ["m1"],
        ["m1"],
        ["m1"],
        ["m2"],
    ]


def test_a_text_that_gives_the_score_away_is_noted():
    table = traffic(900)
    table["review"] = [
        f"{words} {'good' if mark else 'bad'}"
        for words, mark in zip(random_words(900), table["m1_score"], strict=True)
    ]
    assert "'review' predicts almost exactly how 'm1' does" in " ".join(
        routed(table, inputs=["review"]).notes
    )
    assert "predicts almost" not in " ".join(routed(table, inputs=["prompt"]).notes)


def test_the_saved_file_is_small_and_holds_no_text(tmp_path):
    rng, names = np.random.default_rng(0), [f"m{place}" for place in range(24)]
    vocabulary = np.array(["".join(letters) for letters in rng.choice(list("qxzjkvw"), (6000, 9))])
    topic = rng.integers(24, size=3000)
    words = np.column_stack([vocabulary[topic], rng.choice(vocabulary, (3000, 30))])
    table = {
        f"{name}_score": rng.random(3000) < 0.1 + 0.8 * (topic == place) for place, name in enumerate(names)
    }
    table |= {"prompt": list(map(" ".join, words)), "client": vocabulary[-1 - np.arange(3000) % 5]}
    ensemble = votesack.select(
        votes=table, inputs=["prompt", "client"], estimate=False, time_limit=600
    ).ensemble
    ensemble.save(path := tmp_path / "ensemble.json")
    saved = path.read_text()
    assert 500_000 < len(saved) < 2_000_000
    assert not [word for word in vocabulary if word in saved]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda rule: rule["forecast"]["inputs"]["topic"]["scales"].pop(),
            "each principal component needs a scale",
        ),
        (
            lambda rule: rule["forecast"]["members"]["m0"]["skill_by_trait"].pop(),
            "a figure for each principal component",
        ),
        (lambda rule: rule["forecast"]["members"].pop("m0"), "cover the same members"),
        (lambda rule: rule["forecast"].update(lots="other"), "one of the inputs"),
        (
            lambda rule: rule["graph"]["routing"]["branches"][0]["by_trait"].pop(),
            "two figures for each principal component",
        ),
        (lambda rule: rule["graph"].update(opening=["m0"]), "the opening's place"),
        (
            lambda rule: rule["graph"]["states"][0]["pick"]["predictions"].popitem(),
            "votes|state|vote|predictions",
        ),
        (lambda rule: rule.update(forecast=None), "needs a forecast"),
    ],
)
def test_a_spoilt_file_is_refused(tmp_path, spoil, message):
    ensemble = routed(traffic(600, confidences=True), inputs=["topic"], mean_budget=1.5).ensemble
    ensemble.save(path := tmp_path / "ensemble.json")
    document = json.loads(path.read_text())
    spoil(document["rule"])
    path.write_text(json.dumps(document))
    with pytest.raises(VotesackError, match=message):
        votesack.load(path)


def test_ridge_agrees_with_a_direct_solution():
    rng = np.random.default_rng(0)
    features, counts, folds = rng.normal(size=(200, 6)), rng.uniform(0.2, 2, 200), np.arange(200) % 4
    targets = (features @ rng.normal(size=(6, 2)) + rng.normal(size=(200, 2))).astype(np.float32)
    rows, columns = np.nonzero(features)
    for given_as in (features, plugin.SparseFeatures(rows, columns, features[rows, columns], features.shape)):
        found = Ridge(given_as, counts).weights(targets, np.array([3.0, 300.0]), folds, 4)
        for fold, (target, penalty) in ((fold, pair) for fold in range(4) for pair in enumerate([3, 300])):
            counted = features.T * counts * (folds != fold)
            direct = np.linalg.solve(counted @ features + penalty * np.eye(6), counted @ targets[:, target])
            assert found[:, fold, target] == pytest.approx(direct, abs=0.03)


def buckets_of(text):
    return set(terms_of(text))


@given(st.lists(st.text("aB 7,.é\n東京\0", max_size=30), min_size=1, max_size=5))
def test_a_texts_features_do_not_depend_on_its_neighbours(texts):
    column = np.array(texts * 30, dtype=object)
    buckets = sorted(set().union(*map(buckets_of, texts)))[::2]
    featurizer = Text(buckets=buckets, rarities=[1 + bucket % 7 for bucket in buckets])
    rows, *together, _ = featurizer.transform(column)
    for row in range(len(texts)):
        _, *alone, _ = featurizer.transform(column[row : row + 1])
        assert [part[rows == row].tolist() for part in together] == [part.tolist() for part in alone]


def test_terms_are_words_and_signs_in_any_case_and_their_hashes_never_change():
    assert buckets_of("Solve x+12, then SOLVE") == set().union(
        *map(buckets_of, ["solve", "x", "+", "99", ",", "then"])
    )
    assert len(buckets_of("internationalisation internationalization")) == 2
    assert [sorted(buckets_of(text)) for text in ("internationalisation", "東京")] == [
        [229232],
        [84813, 92096, 117414, 141132],
    ]


def test_a_word_that_is_rare_or_only_in_copies_of_one_text_is_not_kept():
    column = np.array(
        ["secret word"] * 9 + [f"{other} word" for other in ("one", "two", "three")], dtype=object
    )
    assert set(Text().fit(column).buckets) == buckets_of("word")


def test_a_few_prompts_unlike_the_others_are_learned_too():
    words = np.random.default_rng(0).choice
    proofs = [
        f"Prove the {' '.join(words(['prime', 'ring', 'field', 'limit'], 5))} theorem." for _ in range(120)
    ]
    chat = [" ".join(words(["hi", "bye", "cheers", "mate", "well"], 3)) for _ in range(120)]
    notices = [f"[notice] the quota is nearly used up, call {letter}" for letter in "abcdefgh"]
    votes = {
        "prompt": proofs + chat + notices,
        "a_score": [1] * 120 + [9] * 128,
        "b_score": [9] * 120 + [8] * 128,
    }
    result = votesack.select(
        {"name": ["a", "b"], "cost": [1, 10]}, votes=votes, inputs=["prompt"], estimate=False
    )
    assert result.value == pytest.approx(9)

"""Every pair of options: each has its effect beside the other, or the user is told why not, by its name."""

import re
from functools import cache
from itertools import combinations

import numpy as np
import pytest

import votesack
from pools import sure_votes
from votesack import VotesackError, plugin
from votesack.options import OPTIONS

MEMBERS = {"name": ["m0", "m1", "m2", "m3"], "cost": [3, 1, 1, 2], "vendor": list("abbc")}
VALUES = {
    "budget": 3,
    "max_members": 2,
    "mean_budget": 3.5,
    "include": ["m0"],
    "exclude": ["m2"],
    "constraints": [{"kind": "at-most", "column": "vendor", "count": 1}],
    "quorum": 2,
    "promise": 0.6,
    "metric": "f1_macro",
    "require": "balanced_accuracy >= 0.5",
    "evidence": "labels",
    "weights": "w",
    "groups": "g",
    "time": "t",
    "labels": ["x0", "x1", "x2"],
    "match": "loose",
    "missing": "unasked",
    "infer_truth": True,
    "reference": "m3",
    "inputs": ["topic"],
    "selector": "greedy",
    "estimate": False,
    "folds": 2,
    "time_limit": 0,
    "seed": 1,
}
SETTINGS = [
    *VALUES.items(),
    *(("objective", kind) for kind in ("average", "measured", "binary", "correlated", "crowd")),
]
# A limit that does not bind changes nothing, so these are checked on the result.
IS_KEPT = {
    "budget": lambda result: result.cost <= 3,
    "max_members": lambda result: len(result.members) <= 2,
    "mean_budget": lambda result: result.expected_cost <= 3.5,
    "include": lambda result: "m0" in result.members,
    "exclude": lambda result: "m2" not in result.members,
    "constraints": lambda result: not {"m1", "m2"} <= set(result.members),
    "require": lambda result: any(found.low >= 0.5 for found in result.requirements),
    "quorum": lambda result: len(result.members) >= 2 and result.ensemble.quorum == 2,
}


@cache
def table(*, has_truth=True):
    """With all that an option can act on: confidences, bills, blanks, refusals and odd spellings."""
    rng = np.random.default_rng(0)
    votes = sure_votes(150, [0.1, 1.4, 1.4, 1.6], shared=0.2)
    for name in ("truth", *MEMBERS["name"]):
        votes[name] = "x" + votes[name].astype(str)
    for name, cost in zip(MEMBERS["name"], MEMBERS["cost"], strict=True):
        votes[f"{name}_cost"] = cost * rng.uniform(0.8, 1.2, len(votes))
        votes.loc[rng.random(len(votes)) < 0.1, name] = votes[name].str.upper()
        votes.loc[rng.random(len(votes)) < 0.05, name] = "sorry"
        votes.loc[rng.random(len(votes)) < 0.1, [name, f"{name}_confidence"]] = None
    # A topic on which m3 is right, and m1 is not.
    votes["topic"] = np.where(
        (votes["m3"] == votes["truth"]) & (votes["m1"] != votes["truth"]), "home", "away"
    )
    votes = votes.assign(w=rng.uniform(0.2, 3, len(votes)), g=votes.index // 3, t=votes.index)
    return votes if has_truth else votes.assign(truth=votes["truth"].where(votes.index % 4 > 0))


@cache
def outcome(places, *, has_truth):
    options = {"time_limit": 600} | dict(SETTINGS[place] for place in places)
    try:
        return votesack.select(MEMBERS, votes=table(has_truth=has_truth), **options)
    except VotesackError as error:
        return error


def substance(result):
    return result.model_dump(exclude={"config", "notes", "seconds"}), result.ensemble.model_dump()


def names(text, option, value):
    return bool(
        re.search(rf"(?m)^{option}\b|`{option}[`=]|\b{option}\(|the {option} {re.escape(repr(value))}", text)
    )


def test_every_option_is_tried():
    assert {option for option, _ in SETTINGS} == OPTIONS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [pair for pair in combinations(range(len(SETTINGS)), 2) if SETTINGS[pair[0]][0] != SETTINGS[pair[1]][0]],
    ids=lambda pair: "+".join(
        value if option == "objective" else option for option, value in map(SETTINGS.__getitem__, pair)
    ),
)
def test_each_of_two_options_has_its_effect_or_is_named(pair):
    has_truth = all(SETTINGS[place][0] != "infer_truth" for place in pair)
    both = outcome(pair, has_truth=has_truth)
    if isinstance(both, VotesackError):
        assert any(names(str(both), *SETTINGS[place]) for place in pair), both
        return
    for place, other in (pair, pair[::-1]):
        option, value = SETTINGS[place]
        if option in IS_KEPT:
            assert IS_KEPT[option](both), option
            continue
        without = outcome((other,), has_truth=has_truth)
        has_effect = isinstance(without, VotesackError) or substance(without) != substance(both)
        assert has_effect or has_nothing_to_do(option, both) or names("\n".join(both.notes), option, value), (
            option
        )


def has_nothing_to_do(option, result):
    """What the option asks for holds without it."""
    return {
        "evidence": result.ensemble.rule.kind == "vote",
        "selector": result.stop_reason == "time-limit",
        "estimate": result.estimate is None,
        "seed": result.estimate is None or "time" in result.config,
        "objective": result.config["objective"]["kind"] == "crowd" and "missing" in result.config,
    }.get(option, False)


def test_without_the_limits_none_of_them_is_kept():
    free = outcome((), has_truth=True)
    assert [option for option, is_kept in IS_KEPT.items() if is_kept(free)] == []


def test_sparse_votes_say_what_they_leave_unused():
    notes = " ".join(votesack.select(MEMBERS, votes=table(), missing="unasked", groups="g", time="t").notes)
    for unused in (
        "confidences or probabilities are not used",
        "costs in the votes",
        "`groups` has no",
        "`time` has no",
    ):
        assert unused in notes


@pytest.mark.parametrize("selector", ["auto", "exhaustive", "greedy", "local-search"])
def test_a_quorum_gets_enough_members_although_one_alone_is_better(selector):
    members = {"name": list("abcd"), "accuracy": [0.95, 0.6, 0.65, 0.55]}
    assert votesack.select(members, selector=selector).members == ["a"]
    assert votesack.select(members, quorum=2, selector=selector).members == ["a", "b", "c"]
    with pytest.raises(VotesackError, match=r"quorum: it is 2, but .* `max_members`"):
        votesack.select(members, quorum=2, max_members=1, selector=selector)


def test_a_prediction_under_a_quorum_says_how_often_the_quorum_is_reached():
    answers = table()[["m1", "m2", "m3"]].notna().all(axis=1).mean()
    scored = votesack.score(MEMBERS, ["m1", "m2", "m3"], votes=table(), objective="binary", quorum=3)
    assert f"`quorum` on {answers:.1%} of" in " ".join(scored.notes)


def test_inferring_truths_that_are_all_known_is_noted(cli, write):
    ran = cli("select", "--votes", write(table().to_csv(index=False)), "--infer-truth", "--no-estimate")
    assert (ran.code, ran.out.count("--infer-truth has none to infer")) == (0, 1)


def test_a_subclass_of_average_still_refuses_a_quorum():
    class Mine(type(plugin.Objective.of("average"))):
        def bind_for(self, pool, goal):
            return super().bind_for(pool, goal)

    with pytest.raises(votesack.plugin.DeclinedError, match="`quorum`"):
        votesack.select(MEMBERS, votes=table(), quorum=2, objective=Mine())


def test_a_subclass_that_binds_anew_does_not_inherit_what_its_parent_honours():
    class Mine(type(plugin.Objective.of("correlated"))):
        needs = ("votes",)

        def bind(self, pool):
            return plugin.Objective.of("measured").bind(pool)

    with pytest.raises(votesack.plugin.DeclinedError, match="`weights`"):
        votesack.select(MEMBERS, votes=table(), weights="w", objective=Mine())

import pytest

import votesack
from votesack import VotesackError
from votesack_plugins.selectors import Greedy

POOL = {"name": list("abc"), "cost": [0.1, 0.2, 0.0], "accuracy": [0.8, 0.8, 0.8], "memory": [1, 1, 5]}


@pytest.mark.parametrize(
    ("options", "members"),
    [
        ({"budget": 0.3}, "abc"),
        ({"budget": 0.2999}, "c"),
        ({"budget": 0}, "c"),
        ({"budget": float("inf")}, "abc"),
        ({"budget": {"cost": 1, "Memory": 4}}, "a"),
        ({"budget": {"cost": 1, "max_members": 2}}, "c"),
        ({"max_members": 3}, "abc"),
    ],
)
def test_budgets(options, members):
    assert votesack.select(POOL, **options).members == list(members)


def test_without_costs_the_budget_is_a_head_count():
    result = votesack.select({"name": range(9), "accuracy": [0.7] * 9}, 6)
    assert (result.members, result.cost) == (list("01234"), 5)
    assert "each member costs 1" in result.notes[-1]


def test_the_config_repeats_the_run():
    objective = {"kind": "multiclass", "provider": {"kind": "closed-form", "classes": 4}}
    result = votesack.select(POOL, 0.3, objective=objective, selector=Greedy(order="gain"), seed=3)
    assert result.config["selector"] == {"kind": "greedy", "order": "gain"}
    assert result.config["objective"]["provider"] == objective["provider"]
    again = votesack.select(POOL, **result.config)
    assert again.model_dump(exclude={"seconds"}) == result.model_dump(exclude={"seconds"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": {"memory": 0.5}}, "the cheapest in 'memory' is 'a' at 1, and the limit is 0.5"),
        ({"budget": {"memroy": 1}}, "no column 'memroy'; did you mean 'memory'"),
        ({"budget": -1}, "budget: should be a number, 0 or more"),
        ({"budget": {"cost": float("nan")}}, "budget.cost: should be a number"),
        ({"selector": "gredy"}, "selector: unknown selector 'gredy'; did you mean 'greedy'"),
        ({"selector": {"kind": "greedy", "order": "gian"}}, "selector.order: .*did you mean 'gain'"),
        (
            {"objective": {"kind": "multiclass", "provider": {"kind": "majority", "tie": "win"}}},
            "objective.provider.tie: unknown option; did you mean 'ties'",
        ),
        ({"objective": "multiclass"}, "objective: needs `classes`"),
        ({"objective": "measured"}, "needs a votes table"),
        ({"objective": Greedy()}, "should be a kind"),
        ({"time_limit": -1, "seed": "x"}, "time_limit: .*\nseed: "),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(VotesackError, match=message):
        votesack.select(POOL, **options)


def test_a_component_built_directly_raises_our_error():
    with pytest.raises(VotesackError, match="ordr: unknown option; did you mean 'order'"):
        Greedy(ordr="gain")


@pytest.mark.parametrize(
    ("names", "message"), [(["z"], "unknown member"), (["a", "a"], "twice"), ([], "at least")]
)
def test_score_checks_its_names(names, message):
    with pytest.raises(VotesackError, match=message):
        votesack.score(POOL, names)


def test_every_public_name_loads():
    assert all(getattr(votesack, name) is not None for name in votesack.__all__)

import json
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import twins
import votesack
from votesack import VotesackError, testing

OBJECTIVES = [
    "binary",
    {"kind": "multiclass", "classes": 3},
    {"kind": "correlated", "correlation": 0.4},
    "measured",
]
POOL = {
    "name": list("abc"),
    "cost": [1, 2, 4],
    "accuracy": [0.8] * 3,
    "vendor": ["x", "X ", "y"],
    "latency": [9, 1, 1],
}


@settings(max_examples=5 * settings().max_examples)
@given(
    st.data(),
    testing.pools(min_size=2),
    st.sampled_from(OBJECTIVES),
    st.sampled_from(["auto", "branch-and-bound", "exhaustive", "greedy", "local-search", "stepwise"]),
)
def test_constrained_optima_equal_brute_force(data, members, objective, selector):
    names, size = members["name"], len(members["name"])
    members["vendor"] = data.draw(
        st.lists(st.sampled_from(["p", "q", "r", ""]), min_size=size, max_size=size)
    )
    include, exclude = (
        data.draw(st.lists(st.sampled_from(names), max_size=most, unique=True)) for most in (2, 1)
    )
    count, limit, budget = data.draw(
        st.tuples(st.integers(1, 3), st.sampled_from([4, 99]), st.sampled_from([6.0, 12.0, 99.0]))
    )
    pool = votesack.read_pool(members, data.draw(testing.votes(names)) if objective == "measured" else None)

    def is_allowed(subset):
        chosen, vendors = (
            {names[place] for place in subset},
            Counter(members["vendor"][place] for place in subset),
        )
        crowded = any(vendor and number > count for vendor, number in vendors.items())
        return set(include) <= chosen and not (
            chosen & set(exclude) or crowded or any(members["memory"][place] > limit for place in subset)
        )

    scorer = votesack.plugin.Objective.of(objective).bind(pool)
    errors = [
        scorer.error(subset) for subset in twins.affordable_subsets(members, budget) if is_allowed(subset)
    ]
    constraints = [
        {"kind": "at-most", "column": "vendor", "count": count},
        {"kind": "each", "column": "memory", "limit": limit},
    ]
    options = {
        "include": include,
        "exclude": exclude,
        "constraints": constraints,
        "objective": objective,
        "selector": selector,
    }
    if not errors:
        with pytest.raises(VotesackError, match=r"clashes with|no affordable member is left"):
            votesack.select(pool, budget, **options, estimate=False)
        return
    result = votesack.select(pool, budget, **options, estimate=False, time_limit=600)
    assert (is_allowed(pool.positions(result.members)), result.cost <= budget + 1e-6) == (True, True)
    assert result.status == "optimal" or selector in ("greedy", "local-search", "stepwise")
    assert result.status != "optimal" or result.error == pytest.approx(min(errors), rel=1e-9, abs=1e-15)
    assert (result.error_bound or 0) <= min(errors) * (1 + 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["a"], "exclude": ["a"]}, "`include` clashes with `exclude`, over 'a'"),
        (
            {"include": ["a", "b"], "constraints": {"kind": "at-most", "column": "vendor", "count": 1}},
            "clashes with at-most.*for 'x'",
        ),
        (
            {"include": ["a"], "constraints": [{"kind": "each", "column": "latency", "limit": 5}]},
            "clashes with each.*over 'a'",
        ),
        ({"include": ["c"], "budget": 3}, "clashes with the budget of 3"),
        ({"include": ["a", "b"], "max_members": 1}, "clashes with `max_members=1`"),
        ({"exclude": ["a"], "budget": 1}, "no affordable member is left by `exclude`"),
        ({"include": ["d"]}, "unknown member 'd'"),
    ],
)
def test_a_clash_is_named(options, message):
    with pytest.raises(VotesackError, match=message):
        votesack.select(POOL, **options)


def test_on_the_command_line_in_a_frontier_and_in_an_experiment(cli, tmp_path):
    pd.DataFrame(POOL).to_csv(members := tmp_path / "members.csv")
    flags = ["--include", "b,c", "--constraints", '{kind = "each", column = "latency", limit = 5}', "--json"]
    result = json.loads(cli("select", members, *flags).out)
    assert result["members"] == votesack.select(members, **result["config"]).members == ["b", "c"]
    assert [point.members for point in votesack.frontier(members, include=["c"])] == [["c"], list("abc")]
    runs = votesack.run(
        {"members": members, "budget": 2, "grid": {"exclude": [["a"], ["b"]]}}, tmp_path / "out"
    )
    assert [run.result.members for run in runs] == [["b"], ["a"]]

"""What the contract suites share."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack._plugin.component import Component

Case = tuple[votesack.Pool, dict[str, float]]


def close(value: Any) -> Any:
    return pytest.approx(value, rel=1e-9, abs=1e-15)


def subsets(members: range | list[int], most: int | None) -> Iterator[list[int]]:
    sizes = range(1, min(len(members), most or len(members)) + 1)
    return (list(subset) for size in sizes for subset in combinations(members, size))


def least_error(objective: plugin.Objective, pool: votesack.Pool, limits: dict[str, float]) -> float:
    scorer, budget = objective.bind(pool), plugin.Budget(pool, limits)
    return min(
        scorer.error(subset) for subset in subsets(range(len(pool)), scorer.max_size) if budget.fits(subset)
    )


def assert_round_trips(component: Component) -> None:
    options = component.model_dump(mode="json")
    assert options["kind"] == type(component).model_fields["kind"].default, "`kind` needs a default"
    assert type(component).model_validate(options) == component, "its config must rebuild it"


class Contract:
    max_examples = 25
    """Problems drawn for each property. The draws are the same on every run."""

    shrink = True
    """Whether a failing problem is made as small as possible before it is shown, which takes a while."""

    def _for_all(
        self, strategy: st.SearchStrategy[Any], check: Callable[[Any], None], examples: int = 0
    ) -> None:
        options = settings(
            max_examples=examples or self.max_examples,
            derandomize=True,
            phases=[Phase.generate, Phase.shrink] if self.shrink else [Phase.generate],
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        options(given(strategy)(lambda drawn: check(drawn)))()

import pytest
from votesack_knapsack import Knapsack, Milp

import votesack
import votesack.testing


class TestKnapsack(votesack.testing.ObjectiveContract):
    @pytest.fixture
    def objective(self):
        return Knapsack()


class TestMilp(votesack.testing.SelectorContract):
    @pytest.fixture
    def selector(self):
        return Milp()


def test_the_installed_kinds_solve_what_greedy_does_not():
    items = {"name": list("abc"), "cost": [10, 20, 30], "value": [60, 100, 120]}
    result = votesack.select(items, 50, objective="knapsack", selector="milp")
    assert (result.members, result.error, result.accuracy, result.status) == (["b", "c"], 60, None, "optimal")

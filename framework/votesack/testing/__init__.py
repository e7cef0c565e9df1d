"""Tools for testing plugins: hypothesis strategies, and a contract suite for each interface.

They need the extra `testing`. Subclass a suite in a test file, and give it one fixture:

    class TestTwoThirds(votesack.testing.ProviderContract):
        @pytest.fixture
        def provider(self):
            return TwoThirds()
"""

import pytest

pytest.register_assert_rewrite("votesack.testing._contracts")

from votesack.testing._contracts import (  # noqa: E402
    ClassifierContract,
    ObjectiveContract,
    ProviderContract,
    SelectorContract,
)
from votesack.testing._strategies import budgets, points, pools, problems, tables, votes  # noqa: E402

__all__ = [
    "ClassifierContract",
    "ObjectiveContract",
    "ProviderContract",
    "SelectorContract",
    "budgets",
    "points",
    "pools",
    "problems",
    "tables",
    "votes",
]

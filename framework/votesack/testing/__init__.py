"""Tools for testing plugins: hypothesis strategies, and a contract suite for each interface.

They need the extra `testing`. Subclass a suite in a test file, and give it one fixture:

    class TestTwoThirds(votesack.testing.ProviderContract):
        @pytest.fixture
        def provider(self):
            return TwoThirds()
"""

import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from votesack.testing.members import ClassifierContract, ConnectorContract, ReaderContract  # noqa: E402
from votesack.testing.policy import FeaturizerContract, MetricContract, RuleContract  # noqa: E402
from votesack.testing.selection import ObjectiveContract, ProviderContract, SelectorContract  # noqa: E402
from votesack.testing.strategies import budgets, points, pools, problems, scores, tables, votes  # noqa: E402

__all__ = [
    "ClassifierContract",
    "ConnectorContract",
    "FeaturizerContract",
    "MetricContract",
    "ObjectiveContract",
    "ProviderContract",
    "ReaderContract",
    "RuleContract",
    "SelectorContract",
    "budgets",
    "points",
    "pools",
    "problems",
    "scores",
    "tables",
    "votes",
]

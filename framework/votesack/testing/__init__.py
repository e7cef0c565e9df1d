"""Tools for testing plugins: hypothesis strategies, and a contract suite for each interface.

They need the extra `testing`. Subclass a suite in a test file, and give it one fixture:

    class TestTwoThirds(votesack.testing.ProviderContract):
        @pytest.fixture
        def provider(self):
            return TwoThirds()
"""

# ruff: noqa: E402
import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from votesack.testing.members import ClassifierContract, ConnectorContract, FormatContract, ReaderContract
from votesack.testing.policy import FeaturizerContract, MetricContract, RuleContract
from votesack.testing.selection import (
    ConstraintContract,
    LearnerContract,
    ObjectiveContract,
    ProviderContract,
    SelectorContract,
)
from votesack.testing.strategies import budgets, points, pools, problems, scores, tables, votes

__all__ = [
    "ClassifierContract",
    "ConnectorContract",
    "ConstraintContract",
    "FeaturizerContract",
    "FormatContract",
    "LearnerContract",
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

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

from votesack.testing._classifiers import ClassifierContract  # noqa: E402
from votesack.testing._connectors import ConnectorContract  # noqa: E402
from votesack.testing._featurizers import FeaturizerContract  # noqa: E402
from votesack.testing._metrics import MetricContract  # noqa: E402
from votesack.testing._objectives import ObjectiveContract  # noqa: E402
from votesack.testing._providers import ProviderContract  # noqa: E402
from votesack.testing._readers import ReaderContract  # noqa: E402
from votesack.testing._rules import RuleContract  # noqa: E402
from votesack.testing._selectors import SelectorContract  # noqa: E402
from votesack.testing._strategies import budgets, points, pools, problems, scores, tables, votes  # noqa: E402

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

"""Pickled ensembles and estimators name the score table's class by this path."""

from votesack_plugins.rules._score_table import ScoreTable as Say

__all__ = ["Say"]

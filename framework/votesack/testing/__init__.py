"""Tools for testing plugins. They need the `testing` extra."""

from votesack.testing.strategies import budgets, pools, tables, votes

__all__ = ["budgets", "pools", "tables", "votes"]

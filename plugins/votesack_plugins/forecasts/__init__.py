"""What an example's inputs say about each member's skill and cost. docs/routing.md has the method.

_ridge      ridge regression for many targets and folds at once, with cross-validated penalties
_fit        from inputs to traits, and from those to members
_informed   the forecast as a confidence, which votes and cascades already know how to weigh
_scores     a judge's scores in a unit of their own
_prices     the price on cost at which a router meets a budget
_routers    what routers among any members would earn
"""

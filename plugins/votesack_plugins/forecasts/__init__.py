"""What an example's inputs say about each member's skill and cost. docs/routing.md has the method.

_sample        the examples that it is fitted on, and how they are kept apart
_traits        the members' scores and costs as principal components
_ridge         ridge regression for many targets and folds at once, with cross-validated penalties
_regressions   each input's part in the traits
_fit           all this as a forecast, with notes
_informed      the forecast as a confidence, which votes and cascades already know how to weigh
_scores        a judge's scores in a unit of their own
_prices        the price on cost at which a router meets a budget
_routers       what routers among any members would earn
"""

"""The kinds that stand in when a caller names none. No other file of the core spells a plugin's kind."""

OBJECTIVE_WITH_VOTES = "weighted"
OBJECTIVE_WITH_MEAN_BUDGET = "cascade"
OBJECTIVE_WITH_ACCURACIES = "binary"
OBJECTIVE_WITH_PROVIDER = "multiclass"
SELECTOR = "auto"
PROVIDER = "majority"
PROVIDER_IN_THEORY = "cdf"
RULE = "vote"
METRIC = "accuracy"
CONSTRAINT_OF_KEYWORD = {"include": "include", "exclude": "exclude"}
OBJECTIVE_WITH_SPARSE_VOTES = "crowd"

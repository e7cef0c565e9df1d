"""What stands in when a caller names nothing. No other file of the core spells a plugin's kind."""

OBJECTIVE_WITH_VOTES = "weighted"
OBJECTIVE_WITH_MEAN_BUDGET = "cascade"
OBJECTIVE_WITH_ACCURACIES = "correlated"
OBJECTIVE_WITH_PROVIDER = "multiclass"
SELECTOR = "auto"
PROVIDER = "majority"
PROVIDER_IN_THEORY = "cdf"
RULE = "vote"
METRIC = "accuracy"
METRIC_FOR_PROBABILITIES = "log_loss"
CONSTRAINT_OF_KEYWORD = {"include": "include", "exclude": "exclude"}
OBJECTIVE_WITH_SPARSE_VOTES = "crowd"
OBJECTIVE_WITH_SCORES = "router"
RULE_FOR_SCORES = "router"
METRIC_FOR_SCORES = "mean_score"
METRIC_FOR_MARKS = "pass_rate"
FORMAT = "exact"
FORMAT_FOR_MISSPELLINGS = "loose"
FORMAT_FOR_CALLS = "tool-calls"
FORMAT_FOR_PRIVACY = "digest"
CONNECTOR_FOR_CHECKS = "python"
FEATURIZER_FOR_CATEGORIES = "category"
FEATURIZER_FOR_NUMBERS = "number"
FEATURIZER_FOR_VECTORS = "vector"
FEATURIZER_FOR_TEXT = "text"

HOST, PORT = "127.0.0.1", 8000
# Room for a few images, or for the longest contexts.
MAX_BODY = 8 * 2**20
# With bodies of that size, they hold some gigabytes.
MAX_OPEN = 512

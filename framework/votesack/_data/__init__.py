"""The values that flow through the rest: pools, examples, answers, labels and budgets."""

"""The values that flow through the rest: calls, answers, pools and budgets."""

"""Ensembles in use: the drivers of a policy, `evaluate`, and drift."""

"""Ensembles in use: their decision rules, their file format, and early exit."""

"""Ensembles in use: sessions, their drivers, and the rules of format 1."""

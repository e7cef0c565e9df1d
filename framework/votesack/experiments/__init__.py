"""Grids of runs from a config file, stored so that no finished run is repeated, and reported as a page."""

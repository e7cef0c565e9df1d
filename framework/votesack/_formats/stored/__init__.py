"""A frozen model for each stored format. Users' files depend on them, so a released one never changes."""

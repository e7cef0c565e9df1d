"""Calling members: one config, for recording a pool and for serving an ensemble alike."""

"""How good a choice is on examples that did not make it."""

"""What an example's inputs predict about each member: `fit` learns that, and `forecast` serves it."""

"""`select` and `frontier`: the search, the estimate, and the claims."""

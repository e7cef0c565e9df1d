"""Members and their calls: `record` and `connect`, with their limits, retries, cache and cap."""

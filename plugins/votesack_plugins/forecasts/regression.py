from votesack_plugins.forecasts.fit import Ridge as Ridge  # MOVED

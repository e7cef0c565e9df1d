from votesack.experiments.summary import Summary as Summary  # MOVED

from votesack.plugin.rule import Vote as Vote  # MOVED

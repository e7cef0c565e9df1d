from votesack.selection.claims import best_matched as best_matched  # MOVED

from votesack_plugins.voting.tally import Soft as Soft  # MOVED

from votesack_plugins.cascades.graph import best_of as best_of  # MOVED
from votesack_plugins.cascades.rules import ask_in_turn as ask_in_turn  # MOVED

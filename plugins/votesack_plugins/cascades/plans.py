from votesack_plugins.cascades.induction import Plan as Plan  # MOVED
from votesack_plugins.cascades.induction import Planned as Planned  # MOVED
from votesack_plugins.cascades.planner import graph_of as graph_of  # MOVED

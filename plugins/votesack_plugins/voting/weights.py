from collections.abc import Sequence  # MOVED

from votesack import plugin  # MOVED
from votesack_plugins.voting.vote_models import Model  # MOVED


def learned_rule(
    model: Model, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None
) -> plugin.Rule:  # MOVED
    return model.rule(members, names, metric)  # MOVED

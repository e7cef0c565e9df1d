"""The ensembles that serve what a scorer scored."""

from votesack.data.types import Members
from votesack.plugin.objective import Scorer
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble
from votesack.policy.ensemble import Ready as Ready  # MOVED
from votesack.policy.ensemble import Replay as Replay  # MOVED
from votesack.policy.ensemble import ready_to_serve as ready_to_serve  # MOVED
from votesack.policy.ensemble import with_baseline as with_baseline  # MOVED
from votesack.policy.ensemble import with_budgets as with_budgets  # MOVED
from votesack.policy.ensemble import with_estimate as with_estimate  # MOVED
from votesack.policy.ensemble import with_forms as with_forms  # MOVED

Rehearsal = Replay  # MOVED


def scored_ensemble(scorer: Scorer, members: Members, rule: Rule | None = None) -> Ensemble:
    """The ensemble that serves the rule which `scorer` scored."""
    pool = scorer.pool
    errors = None if pool.has_accuracy and not pool.points else [scorer.error([member]) for member in members]
    return Ensemble.of(pool, members, rule or scorer.rule(members), errors)


def lone_member(scorer: Scorer, member: int) -> Ensemble:
    return scored_ensemble(scorer, [member], scorer.lone_rule(member)).replaced(quorum=None)

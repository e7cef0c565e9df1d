"""What a choice is worth beside a much cheaper ensemble."""

from collections.abc import Iterator

from votesack._evaluate.estimate import Estimate
from votesack._evaluate.judge import Judge
from votesack._plugin.errors import listed
from votesack._search.solve import Solution
from votesack._serve.building import scored_ensemble


def cheaper_note(solution: Solution, judge: Judge, estimate: Estimate) -> Iterator[str]:
    """The examples that chose the ensemble favour it, so a rival within noise on them is a fair tip."""
    scorer, best, pool = solution.scorer, solution.best, solution.scorer.pool
    if estimate.mean_cost is not None or not scorer.surrogate or not solution.trail or not best.cost:
        return
    ours = judge(scored_ensemble(scorer, best.members), pool)
    for share in (0.25, 0.5):
        if not (cheap := [rival for rival in solution.trail if rival.cost <= share * best.cost]):
            continue
        rival = min(cheap, key=lambda rival: rival.error)
        lead, margin = ours.lead_over(judge(scored_ensemble(scorer, rival.members), pool))
        if lead <= max(margin, estimate.gain_margin if estimate.within_noise else 0):
            gap = f"{100 * abs(lead):.2f} points" if judge.metric.is_share else f"{abs(lead):.3g}"
            yield (
                f"A much cheaper choice is within noise: {listed(rival.names, 5)}, at cost {rival.cost:.6g}, "
                f"is {gap} {'behind' if lead >= 0 else 'ahead'} on the given examples."
            )
            return

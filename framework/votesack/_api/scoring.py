"""What is reported about any one ensemble, whoever chose it."""

import math
from typing import Any

from votesack._data.types import Members
from votesack._evaluate.judge import Judge
from votesack._interfaces.objective import Scorer
from votesack._serve.building import scored_ensemble, with_early_exit
from votesack._serve.ensemble import Ensemble

_SAME = 1e-9


def score_fields(
    scorer: Scorer, judge: Judge, members: Members, *, estimated: bool = False
) -> dict[str, Any]:
    pool = scorer.pool
    ensemble, expected_cost = with_early_exit(scored_ensemble(scorer, members), pool)
    figures = quality(scorer, members)
    mismatch = _mismatch(scorer, judge, ensemble, figures["value"], estimated)
    return {
        "members": ensemble.members,
        "cost": math.fsum(ensemble.costs),
        "expected_cost": expected_cost,
        "basis": scorer.basis,
        **figures,
        "metric": judge.metric.kind,
        "details": scorer.details,
        "notes": [note for note in (scorer.note, mismatch, *pool.notes) if note],
        "ensemble": ensemble,
    }


def quality(scorer: Scorer, members: Members) -> dict[str, Any]:
    accuracy = scorer.accuracy(members)
    error = 1 - accuracy if scorer.surrogate and accuracy is not None else scorer.error(members)
    return {"accuracy": accuracy, "error": error, "value": accuracy}


def _mismatch(
    scorer: Scorer, judge: Judge, ensemble: Ensemble, scored: float | None, estimated: bool
) -> str | None:
    """The note for an ensemble that is not served as it was scored. Recorded examples can settle that."""
    names_no_rule = type(scorer).rule is Scorer.rule
    reason = scorer.mismatch or (
        "The objective names no rule, so plurality is served." if names_no_rule else None
    )
    facts = []
    if (
        scored is not None
        and judge.can_judge(ensemble, scorer.pool)
        and (reason or scorer.basis == "measured")
    ):
        served = judge(ensemble, scorer.pool).value
        if abs(served - scored) <= _SAME:
            return None
        facts.append(f"Here its {judge.metric.kind} is {served:.2%}, and the objective's is {scored:.2%}.")
    elif reason is None:
        return None
    if estimated:
        facts.append(
            f"The estimate is the served rule's {judge.metric.kind}, not the objective's own figure."
        )
    return " ".join(filter(None, ["The served rule is not what was scored.", reason, *facts]))

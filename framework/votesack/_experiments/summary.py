"""A study's methods compared: over seeds within each case, and then over pools."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from votesack._experiments.naming import grouped
from votesack._experiments.observations import Observation, metric_of, observed
from votesack._experiments.records import Run
from votesack._experiments.statistics import mean_of, ranks, signed_rank_p, tally
from votesack._experiments.store import runs_in
from votesack._experiments.summary_table import SINGLE, Row, Summary
from votesack._interfaces.metric import Metric
from votesack._plugin.errors import VotesackError, listed, quoted, suggestion

NOTHING_TO_COMPARE = "no run has a figure for new examples; give the experiment `holdout` or `test`"
_Figures = Callable[[list[Observation], list[Observation]], Sequence[float | None]]
"""A figure for each seed, from a method's observations and those of its whole case."""


def summary(runs: str | os.PathLike[str] | Iterable[Run], *, baseline: str | None = None) -> Summary:
    """Compare an experiment's methods on examples that they did not select on.

    Args:
        runs: A folder that `run` wrote, or runs.
        baseline: A method as the table names it, or the start of one name. By default `best single`, the
            best affordable single member; for classifiers, the first method.
    """
    given, missing = runs_in(runs)
    if found := summarised(given, missing, baseline):
        return found
    raise VotesackError(f"summary: {NOTHING_TO_COMPARE}")


def summarised(runs: Sequence[Run], missing: int, baseline: str | None) -> Summary | None:
    runs = list({(run.pool, run.key): run for run in runs}.values())
    if not (observations := observed(runs)):
        return None
    baseline = _named(baseline, observations)
    cases, overall, notes = list[Row](), list[Row](), list[str]()
    for measure, own in grouped(observations, lambda seen: seen.measure).items():
        metric = metric_of(own[0].run)
        by_case = list(grouped(own, lambda seen: (seen.run.pool, seen.case)).values())
        cases += [row for case in by_case for row in _over_seeds(case, metric, baseline)]
        methods = list(dict.fromkeys(seen.method for seen in own))
        shared = [seen for case in by_case for seen in _on_shared_seeds(case, methods)]
        if len({seen.run.pool for seen in own}) > 1:
            overall += _over_pools(shared, metric, baseline)
            if len(shared) < len(own):
                notes.append(
                    f"Over pools, {measure} leaves out {len(own) - len(shared)} of {len(own)} runs, "
                    "since another method has no figure for their case and seed."
                )
    notes = [*_caveats(observations, len(runs), missing, bool(overall)), *notes]
    return Summary(baseline=baseline, cases=cases, overall=overall, notes=notes)


def _named(baseline: str | None, observations: list[Observation]) -> str:
    has_single = any(seen.single is not None for seen in observations)
    names = [SINGLE] * has_single + list(dict.fromkeys(seen.method for seen in observations))
    if baseline is None or baseline in names:
        return baseline or names[0]
    fitting = [name for name in names if name.startswith(str(baseline))]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise VotesackError(f"baseline: {quoted(baseline)} could be any of {listed(fitting)}")
    raise VotesackError(f"baseline: unknown method {quoted(baseline)}; {suggestion(str(baseline), names)}")


def _on_shared_seeds(case: list[Observation], methods: list[str]) -> list[Observation]:
    by_seed = grouped(case, lambda seen: seen.run.config["seed"]).values()
    return [seen for own in by_seed if len(own) == len(methods) for seen in own]


def _differences(own: list[Observation], case: list[Observation], baseline: str) -> list[float]:
    """On each seed that both have."""
    if baseline == SINGLE:
        # The single member answers every example, so it is no match for a promise's share of them.
        comparable = (seen for seen in own if not seen.run.config.get("promise"))
        return [seen.value - seen.single for seen in comparable if seen.single is not None]
    theirs = {seen.run.config["seed"]: seen.value for seen in case if seen.method == baseline}
    return [
        seen.value - theirs[seed]
        for seen in own
        if seen.method != baseline and (seed := seen.run.config["seed"]) in theirs
    ]


def _over_seeds(case: list[Observation], metric: Metric, baseline: str) -> Iterator[Row]:
    for method, own in grouped(case, lambda seen: seen.method).items():
        runs, first = [seen.run for seen in own], own[0]
        if len({run.config["seed"] for run in runs}) < len(runs):
            raise VotesackError(
                f"summary: {quoted(method)} has two runs with one seed on {quoted(first.run.pool)}; "
                "pools with different data need different names"
            )
        yield Row(
            measure=first.measure,
            pool=first.run.pool,
            case=first.case,
            method=method,
            count=len(own),
            single=_mean([seen.single for seen in own]),
            cost=_mean([run._spending for run in runs]),
            coverage=_mean([run.heldout_coverage for run in runs]),
            cut_short=_cut_short(own),
            **_figures(
                [seen.value for seen in own], _differences(own, case, baseline), first.overlap, metric
            ),
        )


def _over_pools(shared: list[Observation], metric: Metric, baseline: str) -> Iterator[Row]:
    """A pool counts once, with the mean of its cases, however many budgets and seeds it has."""
    pools = [
        list(grouped(own, lambda seen: seen.case).values())
        for own in grouped(shared, lambda seen: seen.run.pool).values()
    ]

    def per_pool(method: str, figure: _Figures) -> list[float | None]:
        def of_case(case: list[Observation]) -> float | None:
            return _mean(figure([seen for seen in case if seen.method == method], case))

        return [_mean(list(map(of_case, cases))) for cases in pools]

    by_method = grouped(shared, lambda seen: seen.method)
    values = {
        method: [value or 0.0 for value in per_pool(method, lambda own, _: [seen.value for seen in own])]
        for method in by_method
    }
    sign = 1 if metric.higher_is_better else -1
    ranked = [ranks([sign * value for value in pool]) for pool in zip(*values.values(), strict=True)]
    for place, (method, own) in enumerate(by_method.items()):
        paired = per_pool(method, lambda own, case: _differences(own, case, baseline))
        differences = [difference for difference in paired if difference is not None]
        yield Row(
            measure=own[0].measure,
            method=method,
            count=len(pools),
            single=_mean(per_pool(method, lambda own, _: [seen.single for seen in own])),
            coverage=_mean(per_pool(method, lambda own, _: [seen.run.heldout_coverage for seen in own])),
            signed_rank_p=signed_rank_p(differences),
            rank=fmean(pool[place] for pool in ranked),
            cut_short=_cut_short(own),
            **_figures(values[method], differences, 0, metric),
        )


def _figures(
    values: list[float], differences: list[float], overlap: float | None, metric: Metric
) -> dict[str, Any]:
    mean = mean_of(values, overlap)
    low, high = mean.low, mean.high
    if metric.is_share and low is not None and high is not None:
        low, high = max(low, 0), min(high, 1)
    figures = {"mean": mean.value, "spread": mean.spread, "low": low, "high": high}
    figures |= {"is_share": metric.is_share, "higher_is_better": metric.higher_is_better}
    if differences:
        lead, sign = mean_of(differences, overlap), 1 if metric.higher_is_better else -1
        figures |= {"difference": lead.value, "difference_low": lead.low, "difference_high": lead.high}
        outcomes = tally([sign * difference for difference in differences])
        figures |= {"p": lead.p, **dict(zip(("wins", "ties", "losses"), outcomes, strict=True))}
    return figures


def _mean(values: Sequence[float | None]) -> float | None:
    """None unless all are known, lest a mean of some pass for the mean of all."""
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _cut_short(observations: list[Observation]) -> int:
    return sum(bool(seen.run.result and seen.run.result.cut_short) for seen in observations)


def _caveats(observations: list[Observation], runs: int, missing: int, over_pools: bool) -> Iterator[str]:
    if any(seen.overlap for seen in observations):
        yield (
            "Random splits of one pool overlap, so its 95% intervals and paired t-tests have Nadeau and "
            "Bengio's correction. They need two seeds whose figures differ."
        )
    if any(seen.overlap is None for seen in observations):
        yield "Where every seed is scored on the same examples, seeds give no interval and no test."
    if over_pools:
        yield "Over pools, each pool counts once, with the mean of its cases."
    if any(seen.run.result for seen in observations):
        yield f"The {SINGLE} is the best member within each run's budget, which need not be the best of all."
    yield "No p-value is adjusted for the number of comparisons."
    if any(seen.run.config.get("promise") for seen in observations):
        yield "The best single member answers every example, so a promise is not tested against it."
    if cut := _cut_short(observations):
        yield f"The time limit cut short {cut} of {len(observations)} runs; more time may change them."
    if left_out := runs - len(observations):
        yield f"Left out, as declined, failed or with no figure for new examples: {left_out} of {runs} runs."
    if missing:
        yield f"Still missing: {missing} of {runs + missing} runs. Run the experiment again to finish them."

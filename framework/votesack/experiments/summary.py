"""A study's methods compared: over seeds within each case, and then over pools."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy import stats

from votesack import defaults
from votesack.errors import VotesackError, listed, quoted, suggestion
from votesack.experiments.records import (
    BUDGETS,
    Run,
    grouped,
    limits_text,
    metric_label,
    settings_text,
    varying,
)
from votesack.experiments.store import runs_in
from votesack.experiments.tables import SINGLE, Row, Summary
from votesack.plugin.metric import Metric

# MERGED What a run says about new examples, and which other runs that may be compared with.

_CONDITIONS = (
    *BUDGETS,
    "holdout",
    "test",
    "groups",
    "time",
    "weights",
    "promise",
    "train_size",
    "batch_size",
)
"""These set the task, or the rows that it is scored on. Every other option belongs to the method."""


@dataclass(frozen=True)
class Observation:
    run: Run
    measure: str
    """The metric, and the examples that it is about. Different measures are never compared."""
    case: str
    """The budget and other conditions. With the pool, it says which runs faced the same task."""
    method: str
    value: float
    single: float | None
    overlap: float | None
    """As for `mean_of`."""


def metric_of(run: Run) -> Metric:
    return run.result.reported_metric if run.result else Metric.of(defaults.METRIC)


def measure_of(run: Run, stand_in: str | None) -> str:
    answered = " of those answered" * bool(run.config.get("promise"))
    return metric_label(run) + answered + (f" against {stand_in}" if stand_in else "")


def observed(runs: Sequence[Run]) -> list[Observation]:
    """A run with neither a held-out figure nor an estimate says nothing, and is left out."""
    differing = varying(runs, but=BUDGETS)
    conditions = [name for name in differing if name in _CONDITIONS]
    options = [name for name in differing if name not in _CONDITIONS]
    roles = [
        role
        for role in ("objective", "provider", "selector", "classifier")
        if role in ("objective", "classifier") or len({run.labels.get(role) for run in runs}) > 1
    ]
    found = []
    for run in runs:
        estimate = run.result.estimate if run.result else None
        holdout = run.config.get("holdout")
        if run.heldout_value is not None:
            measure = f"{measure_of(run, run.heldout_stand_in)}, held out"
            value, single = run.heldout_value, run.single_heldout_value
        elif estimate and not (holdout or run.config.get("test") or run.config.get("promise")):
            measure = f"{measure_of(run, estimate.stand_in)}, cross-validated"
            value, single = estimate.value, estimate.best_single.value
        else:
            continue
        case = ", ".join(filter(None, [limits_text(run.config), *settings_text(run, conditions)]))
        labels = [run.labels[role] for role in roles if role in run.labels]
        method = ", ".join([*labels, *settings_text(run, options)])
        found.append(Observation(run, measure, case, method, value, single, _overlap(run)))
    return found


def _overlap(run: Run) -> float | None:
    holdout, train_size = run.config.get("holdout"), run.config.get("train_size")
    if train_size and run.heldout_examples:
        return float(run.heldout_examples / train_size)
    return holdout / (1 - holdout) if holdout and not run.config.get("time") else None


# MERGED Means, intervals and paired tests for a study.

_DECIMALS = 12
"""Values that agree this far differ only by rounding, and are a tie."""


@dataclass(frozen=True)
class Mean:
    value: float
    spread: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    """Two-sided, against a mean of zero."""


def mean_of(values: Sequence[float], overlap: float | None) -> Mean:
    """With Student's 95% interval, from the variance s² (1/n + overlap) of Nadeau and Bengio.

    Args:
        overlap: 0 for independent values. For random splits of one table, the rows tested on per row
            selected on. None if all were scored on the same rows, whose luck their spread cannot show.
    """
    mean, count = fmean(values), len(values)
    spread = stdev(values) if count > 1 else None
    # A few equal counts are luck, and no proof of certainty.
    if overlap is None or spread is None or not round(spread, _DECIMALS):
        return Mean(mean, spread)
    error = spread * math.sqrt(1 / count + overlap)
    margin = error * float(stats.t.ppf(0.975, count - 1))
    return Mean(
        mean, spread, mean - margin, mean + margin, 2 * float(stats.t.sf(abs(mean) / error, count - 1))
    )


def signed_rank_p(differences: Sequence[float]) -> float | None:
    """Wilcoxon's two-sided test, with ties dropped."""
    untied = [rounded for difference in differences if (rounded := round(difference, _DECIMALS))]
    return float(stats.wilcoxon(untied).pvalue) if len(untied) > 1 else None


def tally(gains: Sequence[float]) -> tuple[int, int, int]:
    """Wins, ties and losses."""
    signs = np.sign(np.round(gains, _DECIMALS)).tolist()
    return signs.count(1), signs.count(0), signs.count(-1)


def ranks(merits: Sequence[float]) -> list[float]:
    """The highest gets 1, and ties share their ranks."""
    return [float(rank) for rank in stats.rankdata(-np.round(merits, _DECIMALS))]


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
            cost=_mean([run.spending for run in runs]),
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

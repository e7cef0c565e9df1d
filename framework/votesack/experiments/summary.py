"""An experiment's methods compared on new examples: over seeds within each case, and then over pools.

A *case* is a pool with its budgets and conditions. Every other option that varies belongs to the *method*.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from votesack.config import Record
from votesack.display import Block, Bold, Displayed, Line, Tabulation, markdown_text
from votesack.errors import VotesackError, listed, printable, quoted, suggestion
from votesack.experiments import records
from votesack.experiments.records import BUDGETS, Run, cell, grouped, limits_text, measure_of, metric_of
from votesack.experiments.store import runs_in
from votesack.io import outputs

if TYPE_CHECKING:
    import polars as pl

SINGLE = "best single"
NOTHING_TO_COMPARE = "no run has a figure for new examples; give the experiment `holdout` or `test`"
_SPLITS = ("holdout", "test", "groups", "time", "train_size")
_CONDITIONS = (*_SPLITS, "weights", "promise", "require", "batch_size")
"""Beside the budgets, these set the rows that a run is scored on, or its task."""
_LEVEL = 0.05
_MARKS = {"best": " *", "tied": " †"}
_DECIMALS = 12
"""Values that agree this far differ only by rounding, and are a tie."""


class MethodRow(Record):
    """One method: in one case, over seeds; or, without `pool` and `case`, over pools."""

    measure: str
    """The metric, and the examples that it is about."""
    pool: str | None = None
    case: str | None = None
    """The budget, and any other condition that varies."""
    method: str
    count: int
    """Seeds, or pools."""
    mean: float
    spread: float | None
    """The standard deviation."""
    low: float | None
    high: float | None
    """The mean's 95% interval."""
    single: float | None
    """The mean of the best affordable single member, chosen and scored on the same examples."""
    difference: float | None = None
    """The method's value less the baseline's, paired."""
    difference_low: float | None = None
    difference_high: float | None = None
    p: float | None = None
    """Of the two-sided paired t-test."""
    signed_rank_p: float | None = None
    """Over pools: of Wilcoxon's test."""
    wins: int | None = None
    ties: int | None = None
    losses: int | None = None
    rank: float | None = None
    """Over pools: the mean rank among the methods, where 1 is best."""
    cost: float | None = None
    """The members' total or, for a cascade, the mean cost of an example."""
    coverage: float | None = None
    """With a promise, the share answered."""
    cut_short: int
    """The runs that the time limit cut short."""
    is_share: bool
    higher_is_better: bool
    standing: Literal["best", "tied"] | None = None
    """Within a case: the best mean; or one that the paired t-test, at 5%, does not show to be worse."""


class Summary(Displayed, Record):
    """An experiment's methods, compared on new examples."""

    baseline: str
    cases: list[MethodRow]
    """For each pool, budget and method, over seeds."""
    overall: list[MethodRow]
    """For each method, over pools. Empty with only one pool."""
    notes: list[str]

    def __repr__(self) -> str:
        methods, pools = ({getattr(row, part) for row in self.cases} for part in ("method", "pool"))
        return f"<Summary of {listed(sorted(methods), 4)} on {listed(sorted(pools), 3)}>"

    def blocks(self) -> Iterator[Block]:
        for table in _tables_of(self):
            yield from (table, Line())
        yield from map(Line, self.notes)

    def to_frame(self) -> "pl.DataFrame":
        """The rows of `cases`, and then those of `overall`, unrounded."""
        import polars as pl

        return pl.DataFrame(self._records(), infer_schema_length=None)

    def to_csv(self) -> str:
        """The same rows as `to_frame`."""
        rows = self._records()
        return outputs.csv_text([list(rows[0]), *(list(row.values()) for row in rows)])

    def to_markdown(self) -> str:
        tables = [table.markdown() for table in _tables_of(self)]
        return "\n\n".join([*tables, "\n".join(f"- {markdown_text(note)}" for note in self.notes)]) + "\n"

    def to_latex(self) -> str:
        """Tables that need the package booktabs."""
        comments = [f"% {printable(note)}" for note in self.notes]
        return "\n".join(comments + [table.latex() for table in _tables_of(self)]) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .csv, .md or .tex file."""
        forms = {".csv": self.to_csv, ".md": self.to_markdown, ".tex": self.to_latex}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise VotesackError(f"{printable(str(path))}: the name must end in .csv, .md or .tex")
        outputs.SUMMARY.write(Path(path), form())

    def _records(self) -> list[dict[str, object]]:
        return [row.model_dump() | {"baseline": self.baseline} for row in (*self.cases, *self.overall)]


@dataclass(frozen=True)
class _Observation:
    """What a run says about new examples; or the mean of several, with the first one's names."""

    run: Run
    measure: str
    """The metric, and the examples that it is about. Different measures are never compared."""
    case: str
    method: str
    value: float
    single: float | None
    coverage: float | None
    cut_short: int
    difference: float | None = None
    """From the baseline, on the same seed."""

    @property
    def seed(self) -> Any:
        return self.run.config["seed"]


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
    """The summary of these runs, or None if none has a figure for new examples."""
    runs = list({(run.pool, run.method, run.key): run for run in runs}.values())
    if not (observations := list(_observed(runs))):
        return None
    baseline = _named(baseline, observations)
    rows, overall, notes = list[MethodRow](), list[MethodRow](), list[str]()
    for measure, measured in grouped(observations, lambda seen: seen.measure).items():
        by_case = grouped(measured, lambda seen: (seen.run.pool, seen.case))
        cases = [_paired(case, baseline) for case in by_case.values()]
        rows += [row for case in cases for row in _over_seeds(_by_method(case))]
        if len({seen.run.pool for seen in measured}) > 1:
            methods = len(_by_method(measured))
            rivals = [rivals for case in cases for rivals in grouped(case, lambda seen: seen.seed).values()]
            shared = [seen for together in rivals if len(together) == methods for seen in together]
            overall += _over_pools(shared) if shared else ()
            if left_out := len(measured) - len(shared):
                notes.append(
                    f"Over pools, {measure} leaves out {left_out} of {len(measured)} runs, "
                    "since another method has no figure for their case and seed."
                )
    notes = [*_caveats(observations, len(runs), missing, bool(overall)), *notes]
    return Summary(baseline=baseline, cases=rows, overall=overall, notes=notes)


def _observed(runs: Sequence[Run]) -> Iterator[_Observation]:
    """What each run says of new examples. One with no held-out figure and no estimate is left out."""
    differing = records.varying(runs, but=BUDGETS)
    conditions = [name for name in differing if name in _CONDITIONS]
    # Runs under different metrics are in different tables.
    options = [name for name in differing if name not in (*_CONDITIONS, "metric")]
    varied = [role for role in ("provider", "selector") if len({run.labels.get(role) for run in runs}) > 1]
    roles = ["objective", *varied, "classifier"]
    of_methods = {option for run in runs for option in run.method_options}
    usual = {pool: _usual_limits(own) for pool, own in grouped(runs, lambda run: run.pool).items()}
    for run in runs:
        estimate = run.result.estimate if run.result else None
        if run.heldout_value is not None:
            measure = f"{measure_of(run, run.heldout_stand_in)}, held out"
            value, single = run.heldout_value, run.single_heldout_value
        elif estimate and not (records.is_held_out(run) or run.config.get("promise")):
            measure = f"{measure_of(run, estimate.stand_in)}, cross-validated"
            value, single = estimate.value, estimate.best_single.value
        else:
            continue
        labels = [run.method] if run.method else [run.labels[role] for role in roles if role in run.labels]
        method = ", ".join([*labels, *records.settings_text(run, options)])
        is_cut_short = records.is_cut_short(run)
        for limits in _limits_of_cases(run, usual[run.pool], of_methods):
            case = ", ".join(filter(None, [limits_text(limits), *records.settings_text(run, conditions)]))
            yield _Observation(run, measure, case, method, value, single, run.heldout_coverage, is_cut_short)


def _usual_limits(runs: list[Run]) -> list[dict[str, Any]]:
    """The different budgets of one pool, among the methods that have none of their own."""
    plain = [run for run in runs if not {*run.method_options} & {*BUDGETS}]
    each = [{name: run.config.get(name) for name in BUDGETS} for run in plain]
    return list({limits_text(limits): limits for limits in each}.values())


def _limits_of_cases(run: Run, usual: list[dict[str, Any]], of_methods: set[str]) -> list[dict[str, Any]]:
    """A method with a budget of its own stands beside the others at each of theirs."""
    own = {name: run.config.get(name) for name in BUDGETS if name not in run.method_options}
    if len(usual) > 1 and (alike := [limits for limits in usual if limits | own == limits]):
        return alike
    return [{name: limit for name, limit in own.items() if name not in of_methods}]


def _named(baseline: str | None, observations: list[_Observation]) -> str:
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


def _by_method(observations: list[_Observation]) -> list[list[_Observation]]:
    return list(grouped(observations, lambda seen: seen.method).values())


def _paired(case: list[_Observation], baseline: str) -> list[_Observation]:
    """A case's observations with their differences from the baseline, on each seed that both have."""
    of_baseline = {seen.seed: seen.value for seen in case if seen.method == baseline}

    def difference(seen: _Observation) -> float | None:
        theirs = None if seen.method == baseline else of_baseline.get(seen.seed)
        # The single member answers every example, so it is no match for a promise's share of them.
        if baseline == SINGLE and not seen.run.config.get("promise"):
            theirs = seen.single
        return None if theirs is None else seen.value - theirs

    return [replace(seen, difference=difference(seen)) for seen in case]


def _over_seeds(methods: list[list[_Observation]]) -> Iterator[MethodRow]:
    """A row for each method of one case, with its standing."""
    losses = [_loss(_averaged(seeds)) for seeds in methods]
    of_best = {seen.seed: seen.value for seen in methods[losses.index(min(losses))]}
    for loss, seeds in zip(losses, methods, strict=True):
        first, overlap = seeds[0], overlap_of(seeds[0].run)
        if len({seen.seed for seen in seeds}) < len(seeds):
            raise VotesackError(
                f"summary: {quoted(first.method)} has two runs with one seed on {quoted(first.run.pool)}; "
                "pools with different data need different names"
            )
        _, _, p = t_test([seen.value - of_best[seen.seed] for seen in seeds if seen.seed in of_best], overlap)
        standing = "best" if loss == min(losses) else "tied" if p is not None and p >= _LEVEL else None
        cost = _mean([seen.run.spending for seen in seeds])
        yield _row(seeds, overlap, pool=first.run.pool, case=first.case, cost=cost, standing=standing)


def _loss(seen: _Observation) -> float:
    return round(-seen.value if metric_of(seen.run).higher_is_better else seen.value, _DECIMALS)


def _over_pools(shared: list[_Observation]) -> Iterator[MethodRow]:
    """A row for each method. A pool counts once, with the mean of its cases, however many it has."""
    from scipy.stats import rankdata, wilcoxon

    by_case = grouped(shared, lambda seen: (seen.run.pool, seen.case, seen.method))
    by_pool = grouped(map(_averaged, by_case.values()), lambda seen: (seen.run.pool, seen.method))
    methods = _by_method(list(map(_averaged, by_pool.values())))
    ranks = rankdata([list(map(_loss, pools)) for pools in methods], axis=0).mean(axis=1)
    for pools, rank in zip(methods, ranks, strict=True):
        # Wilcoxon's two-sided test drops ties.
        untied = [lead for seen in pools if (lead := round(seen.difference or 0, _DECIMALS))]
        yield _row(pools, 0, rank=rank, signed_rank_p=wilcoxon(untied).pvalue if len(untied) > 1 else None)


def _averaged(samples: list[_Observation]) -> _Observation:
    means: dict[str, Any] = {
        name: _mean([getattr(seen, name) for seen in samples])
        for name in ("value", "single", "coverage", "difference")
    }
    return replace(samples[0], **means, cut_short=sum(seen.cut_short for seen in samples))


def _mean(values: Sequence[float | None]) -> float | None:
    """The mean, or None unless all the values are known."""
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _row(samples: list[_Observation], overlap: float | None, **fields: Any) -> MethodRow:
    mean, metric = _averaged(samples), metric_of(samples[0].run)
    values = [seen.value for seen in samples]
    low, high, _ = t_test(values, overlap)
    if metric.is_share and low is not None and high is not None:
        low, high = max(low, 0), min(high, 1)
    if differences := [seen.difference for seen in samples if seen.difference is not None]:
        fields["difference"] = fmean(differences)
        fields["difference_low"], fields["difference_high"], fields["p"] = t_test(differences, overlap)
        signs = (np.sign(np.round(differences, _DECIMALS)) * (1 if metric.higher_is_better else -1)).tolist()
        fields |= {"wins": signs.count(1), "ties": signs.count(0), "losses": signs.count(-1)}
    return MethodRow(
        measure=mean.measure,
        method=mean.method,
        count=len(samples),
        mean=mean.value,
        spread=stdev(values) if len(values) > 1 else None,
        low=low,
        high=high,
        single=mean.single,
        coverage=mean.coverage,
        cut_short=mean.cut_short,
        is_share=metric.is_share,
        higher_is_better=metric.higher_is_better,
        **fields,
    )


def overlap_of(run: Run) -> float | None:
    """For random splits of one table, the rows tested on per row selected on. None if the split is fixed."""
    holdout, train_size = run.config.get("holdout"), run.config.get("train_size")
    if train_size and run.heldout_examples:
        return float(run.heldout_examples / train_size)
    return holdout / (1 - holdout) if holdout and not run.config.get("time") else None


def t_test(values: Sequence[float], overlap: float | None) -> tuple[float | None, float | None, float | None]:
    """Student's 95% interval of the mean, and the two-sided p-value against a mean of zero.

    The variance is Nadeau and Bengio's s² (1/n + overlap), where `overlap` is 0 for independent values.
    With None there is no test: all were scored on the same rows, so their spread omits the sampling error.
    """
    count = len(values)
    # A few equal counts are luck, and no proof of certainty.
    if overlap is None or count < 2 or not round(spread := stdev(values), _DECIMALS):
        return None, None, None
    mean = fmean(values)
    error = spread * math.sqrt(1 / count + overlap)
    margin = error * float(stdtrit(count - 1, 0.975))
    return mean - margin, mean + margin, 2 * float(stdtr(count - 1, -abs(mean) / error))


def _caveats(observations: list[_Observation], runs: int, missing: int, over_pools: bool) -> Iterator[str]:
    observations = list({id(seen.run): seen for seen in observations}.values())
    if any(overlap_of(seen.run) for seen in observations):
        yield (
            "Random splits of one pool overlap, so its 95% intervals and paired t-tests have Nadeau and "
            "Bengio's correction. They need two seeds whose figures differ."
        )
    if any(overlap_of(seen.run) is None for seen in observations):
        yield "Where every seed is scored on the same examples, seeds give no interval and no test."
    if over_pools:
        yield "Over pools, each pool counts once, with the mean of its cases."
    if any(seen.run.result for seen in observations):
        yield f"The {SINGLE} is the best member within each run's budget, which need not be the best of all."
    yield "No p-value is adjusted for the number of comparisons."
    if any(seen.run.config.get("promise") for seen in observations):
        yield "The best single member answers every example, so a promise is not tested against it."
    if cut := sum(seen.cut_short for seen in observations):
        yield f"The time limit cut short {cut} of {len(observations)} runs; more time may change them."
    if left_out := runs - len(observations):
        yield f"Left out, as declined, failed or with no figure for new examples: {left_out} of {runs} runs."
    if missing:
        yield f"Still missing: {missing} of {runs + missing} runs. Run the experiment again to finish them."


def _tables_of(summary: Summary) -> Iterator[Tabulation]:
    for unit, all_rows in (("seeds", summary.cases), ("pools", summary.overall)):
        for measure, rows in grouped(all_rows, lambda row: row.measure).items():
            caption = f"Over {unit}: {_described(measure, rows[0])}. The baseline is {summary.baseline}."
            yield Tabulation([_cells(row, unit) for row in rows], caption, blank="–")
    for measure, rows in grouped(summary.cases, lambda row: row.measure).items():
        if len({row.method for row in rows}) > 1:
            yield _by_method_and_pool(measure, rows)


def _described(measure: str, row: MethodRow) -> str:
    return measure + ", in percent" * row.is_share + ", lower is better" * (not row.higher_is_better)


def _by_method_and_pool(measure: str, rows: list[MethodRow]) -> Tabulation:
    """The table of a paper: a row for each method, and a column for each pool and budget."""
    columns = grouped(rows, lambda row: (row.pool, row.case))
    has_cases = len({pool for pool, _ in columns}) < len(columns)

    def shown(row: MethodRow, seeds: int) -> str:
        text = f"({row.count} of {seeds} seeds) " * (row.count < seeds) + _figure(row, row.mean)
        return Bold(text + _MARKS[row.standing]) if row.standing else f"{text}  "

    table = {row.method: {"method": row.method} for row in rows}
    for (pool, case), alike in columns.items():
        cells = {row.method: shown(row, max(own.count for own in alike)) for row in alike}
        for method, line in table.items():
            line[f"> {pool}, {case}" if has_cases and case else f"> {pool}"] = cells.get(method, "")
    caption = f"Methods by pools: {_described(measure, rows[0])}. * marks the best"
    if any(row.low is not None for row in rows):
        caption += f", and † those that a paired t-test at {_LEVEL:.0%} cannot tell from it."
    else:
        caption += ". Whether its lead is more than noise was not tested: that takes several random splits."
    return Tabulation(table.values(), caption, blank="–")


def _figure(row: MethodRow, value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{100 * value:{sign}z.2f}" if row.is_share else f"{value:{sign}z.4g}"


def _cells(row: MethodRow, unit: str) -> dict[str, str]:
    figure = partial(_figure, row)

    def between(low: float | None, high: float | None, sign: str = "") -> str:
        return "" if low is None else f"[{figure(low, sign)}, {figure(high, sign)}]"

    return {
        "pool": cell(row.pool),
        "budget": cell(row.case),
        "method": row.method,
        f">{unit}": str(row.count),
        ">mean": figure(row.mean),
        ">95% interval": between(row.low, row.high),
        f">{SINGLE}": figure(row.single) or "–",
        ">difference": figure(row.difference, "+"),
        ">its interval": between(row.difference_low, row.difference_high, "+"),
        ">p": cell(row.p, ".2g"),
        ">Wilcoxon p": cell(row.signed_rank_p, ".2g"),
        ">win/tie/loss": "" if row.wins is None else f"{row.wins}/{row.ties}/{row.losses}",
        ">mean rank": cell(row.rank, ".2f"),
        ">cost": cell(row.cost, ".4g"),
        ">answered": cell(row.coverage, ".1%"),
        ">cut short": cell(row.cut_short or None),
    }

"""An experiment's folder as one page that works offline."""

import base64
import io
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from statistics import mean, median, median_high
from typing import Any

import jinja2
from matplotlib.figure import Figure

from votesack.errors import VotesackError, printable, quoted
from votesack.experiments.figures import Plot, difference_plots, pool_plots
from votesack.experiments.records import (
    BUDGETS,
    Run,
    Singles,
    grouped,
    is_scored,
    limits_text,
    metric_label,
    settings_text,
    title,
    varying,
)
from votesack.experiments.store import REPORT, Store
from votesack.experiments.summary import NOTHING_TO_COMPARE, summarised
from votesack.experiments.tables import Table
from votesack.io import outputs
from votesack.selection.plots import save_figure
from votesack.selection.result import Result

# MERGED How close each selector came to the best that any run found for the same problem.

_OF_THE_SEARCH = ("selector", "time_limit", "estimate", "folds", "seed")
_CAPTION = (
    "The gap is how far a run lies above the least that any run found for the same problem, in what the "
    "search minimised, on the examples used to select. That least is known to be the optimum only where a "
    "run proved it."
)


def selectors_table(runs: Sequence[Run]) -> Table:
    differing = varying(runs, but=BUDGETS)
    rivals = grouped(runs, _problem)
    least = {problem: min(_result(run).minimised for run in own) for problem, own in rivals.items()}

    def gap(run: Run) -> tuple[float, float]:
        """As a share of the least, and as it is."""
        floor = least[_problem(run)]
        above = _result(run).minimised - floor
        return above / abs(floor) if floor else math.inf if above else 0.0, above

    def gaps(own: list[Run]) -> list[str]:
        # An unproved run without a rival would only be compared with itself.
        known = [gap(run) for run in own if _is_proved(run) or len(rivals[_problem(run)]) > 1]
        return [_gap_text(*pick(known)) if known else "–" for pick in (median_high, max)]

    def names(run: Run) -> tuple[str, ...]:
        surrogate = _result(run).surrogate
        objective = [run.labels[role] for role in ("objective", "metric") if role in run.labels]
        return (
            ", ".join(objective) + ", cascade" * _result(run).is_cascade,
            ", ".join([run.labels["selector"], *settings_text(run, differing)]),
            surrogate.name if surrogate else "error",
        )

    rows = [
        [
            *shown,
            str(len(own)),
            str(sum(map(_is_proved, own))),
            str(sum(_result(run).cut_short for run in own)),
            *gaps(own),
            f"{median(run.seconds or 0 for run in own):.3f}",
        ]
        for shown, own in grouped(runs, names).items()
    ]
    figures = ("runs", "proved least", "cut short", "median gap", "worst gap", "median seconds")
    caveat = " A proof or a gap in anything but the error says nothing certain about the accuracy."
    return Table(
        _CAPTION + caveat * any(_result(run).surrogate for run in runs),
        ["objective", "selector", "minimised", *(f">{figure}" for figure in figures)],
        rows,
    )


def _result(run: Run) -> Result:
    assert run.result is not None
    return run.result


def _problem(run: Run) -> str:
    splits = run.config.get("holdout") or run.config.get("promise")
    posed = {name: value for name, value in run.config.items() if name not in _OF_THE_SEARCH}
    return json.dumps([posed, run.config["seed"] if splits else None], sort_keys=True)


def _is_proved(run: Run) -> bool:
    surrogate = _result(run).surrogate
    return surrogate.optimal if surrogate else run.status == "optimal"


def _gap_text(share: float, above: float) -> str:
    if math.isinf(share):
        return f"{above:.3g} above zero"
    return f"{share:.2%}" if share < 10 else f"{share:.3g} times"


def report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    baseline: str | None = None,
    figures: str | None = None,
) -> Path:
    """Write the page, by default as report.html in the folder, and return its path.

    Args:
        baseline: As for `summary`.
        figures: With `svg`, `pdf` or `png`, each plot is also a file, in a folder beside the page:
            report-figures for report.html.
    """
    path = Path(out) if out else Path(folder, REPORT)
    if path.suffix.lower() not in (".html", ".htm"):
        raise VotesackError(f"{printable(str(path))}: the name must end in .html")
    if figures not in (None, "svg", "pdf", "png"):
        raise VotesackError(f"figures: should be svg, pdf or png, not {quoted(figures)}")
    store = Store(folder)
    manifest = store.manifest()
    runs = store.runs_of(manifest)
    missing = len(manifest.runs) - len(runs)
    summary = summarised(runs, missing, baseline)
    if baseline is not None and summary is None:
        raise VotesackError(f"baseline: {NOTHING_TO_COMPARE}")
    differences = list(difference_plots(summary)) if summary else []
    sections = [
        _section(pool, own, manifest.singles.get(pool))
        for pool, own in grouped(runs, lambda run: run.pool).items()
    ]
    page = _template().render(
        title=Path(folder).resolve().name,
        summary=summary,
        no_summary=NOTHING_TO_COMPARE,
        differences=differences,
        sections=sections,
        counts={status: len(own) for status, own in grouped(runs, lambda run: run.status).items()},
        cut_short=sum(bool(run.result and run.result.cut_short) for run in runs),
        missing=missing,
    )
    outputs.REPORT.write(path, page)
    if figures:
        plots = [("summary", plot) for plot in differences]
        plots += [(section["pool"], plot) for section in sections for plot in section["plots"]]
        _save(plots, path.with_name(f"{path.stem}-figures"), figures)
    return path


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"limits": limits_text, "plain": printable, "svg": _svg}
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))


def _section(pool: str, runs: list[Run], singles: Singles | None) -> dict[str, Any]:
    differing = varying(runs, but=BUDGETS)
    finished = [run for run in runs if run.reason is None]
    selections = [run for run in finished if run.result]
    classifiers = [run for run in finished if not run.result]
    return {
        "pool": pool,
        "plots": list(pool_plots(finished, singles)),
        "selectors": selectors_table(selections) if selections else None,
        "selections": selections,
        "choices": _choices(selections, differing) if selections else None,
        "classifiers": _classifiers(classifiers, differing) if classifiers else None,
        "problems": [(title(run, differing), run) for run in runs if run.reason is not None or run.warnings],
    }


def _choices(runs: list[Run], differing: list[str]) -> Table:
    def cells(run: Run) -> dict[str, str]:
        result = run.result
        assert result is not None

        def shown(value: float | None) -> str:
            return "" if value is None else result.reported_metric.formatted(value)

        asked, spent = limits_text(run.config), limits_text(result.config)
        stand_in = f" against {result.stand_in}" if result.stand_in else ""
        if stand_in and run.heldout_value is not None and not run.heldout_stand_in:
            stand_in += "; held out, against the truth"
        return {
            "run": title(run, differing),
            "status": run.standing,
            "metric": metric_label(run) + stand_in,
            "budget": asked,
            ">came to": re.sub(r"\d+\.\d{5,}", lambda long: _number(float(long[0])), spent)
            * (spent != asked),
            ">seed": str(run.config["seed"]),
            ">cost": _number(run.cost),
            ">mean cost": _number(run.spending) if result.is_cascade else "",
            ">error": "" if is_scored(run) else _number(result.error),
            ">own figure": shown(result.value),
            ">estimate": shown(result.estimate.value if result.estimate else None),
            ">held out": shown(run.heldout_value),
            ">answered": "" if run.heldout_coverage is None else f"{run.heldout_coverage:.1%}",
            ">best single, held out": shown(run.single_heldout_value),
        }

    rows = list(map(cells, runs))
    titles = [name for name in rows[0] if any(row[name] for row in rows)]
    caption = (
        "The error and the own figure are the objective's: predicted, or measured on the examples that made "
        "the choice. Only the estimate and the held-out figures speak of new examples."
    )
    caption += " A cascade's mean cost is on the held-out examples, if there are any." * (
        ">mean cost" in titles
    )
    caption += " With a promise, the held-out figure is about those answered." * (">answered" in titles)
    return Table(caption, titles, [[row[name] or "–" for name in titles] for row in rows])


def _classifiers(runs: list[Run], differing: list[str]) -> Table:
    rows = [
        [
            label,
            str(len(own)),
            f"{mean(run.heldout_accuracy or 0 for run in own):.2%}",
            _number(mean(run.cost or 0 for run in own)),
            f"{mean(run.seconds or 0 for run in own):.3f}",
        ]
        for label, own in grouped(runs, lambda run: title(run, differing)).items()
    ]
    return Table("", ["classifier", ">runs", ">held-out accuracy", ">ms per batch", ">seconds"], rows)


def _number(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.4g}" if abs(figure) < 1e4 else f"{figure:,.0f}"


def _svg(figure: Figure) -> str:
    svg = io.BytesIO()
    # A name may hold letters that the plot's font lacks. The tables show it in full.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _save(plots: list[tuple[str, Plot]], folder: Path, ending: str) -> None:
    """Numbered in the page's order, since two pools' names may differ only in what a file name lacks."""
    for number, (pool, plot) in enumerate(plots, 1):
        words = re.findall("[a-z0-9]+", f"{pool[:60]} {plot.title[:60]}".lower())
        save_figure(plot.figure, folder / f"{number:02}-{'-'.join(words)}.{ending}")

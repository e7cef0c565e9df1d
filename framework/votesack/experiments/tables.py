"""A study's summary, and its forms: cells to show, a data frame, CSV, Markdown and LaTeX."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from votesack.config import Record
from votesack.errors import VotesackError, printable
from votesack.experiments.records import grouped
from votesack.io import outputs
from votesack.io.outputs import csv_text

if TYPE_CHECKING:
    import polars as pl


# MERGED Tables as Markdown and LaTeX, with users' text kept as text.

_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--"}
    # After a line's end, these would be read as its arguments.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


@dataclass(frozen=True)
class Table:
    caption: str
    titles: list[str]
    """One that starts with > aligns its column right."""
    rows: list[list[str]]

    @property
    def header(self) -> list[str]:
        return [title.removeprefix(">") for title in self.titles]

    @property
    def numeric(self) -> list[bool]:
        return [title.startswith(">") for title in self.titles]


def markdown(tables: Iterable[Table], notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))

    blocks = []
    for table in tables:
        rows = [
            [cell if right else escaped(cell) for cell, right in zip(row, table.numeric, strict=True)]
            for row in table.rows
        ]
        lines = [table.header, ["---:" if right else "---" for right in table.numeric], *rows]
        blocks += [escaped(table.caption), "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join([*blocks, "\n".join(f"- {escaped(note)}" for note in notes)]) + "\n"


def latex(tables: Iterable[Table], notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return printable(text).translate(_IN_LATEX)

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def cell(text: str, right: bool) -> str:
        return re.sub(r"(?<![e-])-(?=\d)", "$-$", escaped(text)) if right else escaped(text)

    lines = [f"% {printable(note)}" for note in notes]
    for table in tables:
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escaped(table.caption)}}}",
            rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in table.numeric)}}}",
            r"\toprule",
            line(map(escaped, table.header)),
            r"\midrule",
            *(line(map(cell, row, table.numeric)) for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


SINGLE = "best single"


class Row(Record):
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


class Summary(Record):
    """An experiment's methods, compared on new examples."""

    baseline: str
    cases: list[Row]
    """For each pool, budget and method, over seeds."""
    overall: list[Row]
    """For each method, over pools. Empty with only one pool."""
    notes: list[str]

    def to_frame(self) -> "pl.DataFrame":
        """The rows of `cases`, and then those of `overall`, unrounded."""
        import polars as pl

        return pl.DataFrame(self._records(), infer_schema_length=None)

    def to_csv(self) -> str:
        """The same rows as `to_frame`."""
        records = self._records()
        return csv_text([list(records[0]), *(list(record.values()) for record in records)])

    def to_markdown(self) -> str:
        return markdown(self._tables(), self.notes)

    def to_latex(self) -> str:
        """Tables that need the package booktabs."""
        return latex(self._tables(), self.notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .csv, .md or .tex file."""
        forms = {".csv": self.to_csv, ".md": self.to_markdown, ".tex": self.to_latex}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise VotesackError(f"{printable(str(path))}: the name must end in .csv, .md or .tex")
        outputs.SUMMARY.write(Path(path), form())

    def _records(self) -> list[dict[str, object]]:
        return [row.model_dump() | {"baseline": self.baseline} for row in (*self.cases, *self.overall)]

    def _tables(self) -> list[Table]:
        return [
            _table(own, unit, self.baseline)
            for unit, rows in (("seeds", self.cases), ("pools", self.overall))
            for own in grouped(rows, lambda row: row.measure).values()
        ]


def _table(rows: list[Row], unit: str, baseline: str) -> Table:
    first = rows[0]

    def figure(value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{100 * value:{sign}z.2f}" if first.is_share else f"{value:{sign}z.4g}"

    def between(low: float | None, high: float | None, sign: str = "") -> str:
        return "" if low is None else f"[{figure(low, sign)}, {figure(high, sign)}]"

    def plain(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    columns: list[tuple[str, Callable[[Row], str]]] = [
        ("pool", lambda row: row.pool or ""),
        ("budget", lambda row: row.case or ""),
        ("method", lambda row: row.method),
        (f">{unit}", lambda row: str(row.count)),
        (">mean", lambda row: figure(row.mean)),
        (">95% interval", lambda row: between(row.low, row.high)),
        (f">{SINGLE}", lambda row: figure(row.single) or "–"),
        (">difference", lambda row: figure(row.difference, "+")),
        (">its interval", lambda row: between(row.difference_low, row.difference_high, "+")),
        (">p", lambda row: plain(row.p, ".2g")),
        (">Wilcoxon p", lambda row: plain(row.signed_rank_p, ".2g")),
        (">win/tie/loss", lambda row: "" if row.wins is None else f"{row.wins}/{row.ties}/{row.losses}"),
        (">mean rank", lambda row: plain(row.rank, ".2f")),
        (">cost", lambda row: plain(row.cost, ".4g")),
        (">answered", lambda row: plain(row.coverage, ".1%")),
        (">cut short", lambda row: str(row.cut_short or "")),
    ]
    shown = {title: cells for title, cell in columns if any(cells := [cell(row) for row in rows])}
    remarks = ", in percent" * first.is_share + ", lower is better" * (not first.higher_is_better)
    return Table(
        f"Over {unit}: {first.measure}{remarks}. The baseline is {baseline}.",
        list(shown),
        [[cell or "–" for cell in line] for line in zip(*shown.values(), strict=True)],
    )

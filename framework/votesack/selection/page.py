"""The page of `--report`, for someone who decides: what is saved, what is risked, and who answers what.

`select`, `frontier`, `label` and `status` each fill in a `ReportPage`, and the template lays it out.
"""

import base64
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypeAlias

import numpy as np

from votesack.data.pool import Pool
from votesack.display import Block, Bold, Line, Tabulation, in_html
from votesack.errors import VotesackError, printable
from votesack.io import outputs
from votesack.plugin.clock import running_clock
from votesack.selection.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PageTarget: TypeAlias = str | os.PathLike[str] | TextIO


class Curve(NamedTuple):
    """A frontier to plot, and the result on it that the page is about, if there is one."""

    results: Sequence[Result]
    pool: Pool
    caption: str
    chosen: Result | None = None

    def figure(self, inches: float) -> "Figure":
        from votesack.selection.plots import frontier_figure

        figure = frontier_figure(self.results, self.pool, chosen=self.chosen, inches=inches)
        axes = figure.axes[0]
        left, right = axes.get_xlim()
        ticks = [tick for tick in axes.get_xticks() if left <= tick <= right]
        # One label to an inch leaves room for long ones.
        ticks = ticks[:: math.ceil(len(ticks) / int(inches)) or 1]
        axes.set_xticks(ticks, map(per_thousand, ticks))
        axes.set_xlabel("cost of 1,000 requests")
        return figure


@dataclass(kw_only=True)
class ReportPage:
    """What a page says. All its texts are escaped when it is written.

    Attributes:
        subject: What is compared with the member `rival`, as it starts a sentence: "This cascade".
        unit: What is counted by the thousand.
        cost, rival_cost: For one of those. The rival's is None if it is not known.
        is_the_rival: Whether the subject is just that member, so that nothing is saved.
        catch: What the headline would mislead without: "but defers 20% of the requests to a person".
        risk: The main risk with its interval, in a sentence or two. It stands under the headline.
        savings, risks, members: The sections' blocks. The table of costs comes before the `savings`.
        notes: How many the command printed. They may quote answers and errors, so the page only counts them.
    """

    subject: str
    description: str
    rival: str
    unit: str = "requests"
    cost: float
    rival_cost: float | None
    is_the_rival: bool = False
    catch: str = ""
    risk: str
    savings: Sequence[Block] = ()
    risks: Sequence[Block]
    members: Sequence[Block]
    curve: Curve | None
    assumptions: Sequence[str]
    notes: int = 0

    @property
    def headline(self) -> str:
        return ", ".join(filter(None, [self._saving(), self.catch]))

    def _saving(self) -> str:
        if not self.rival_cost:
            return f"{self.subject} costs {per_thousand(self.cost)} for each 1,000 {self.unit}"
        if self.is_the_rival:
            return f"Keep using “{self.rival}”"
        change = self.cost / self.rival_cost - 1
        if abs(change) < 0.005:
            return f"{self.subject} costs about as much as “{self.rival}”"
        # What still costs something is never said to cost 100% less.
        change = max(change, -0.99) if self.cost else change
        direction = "more" if change > 0 else "less"
        return f"{self.subject} costs {abs(change):.0%} {direction} than “{self.rival}”"

    def sections(self) -> dict[str, Sequence[Block]]:
        costs = [(self.subject, per_thousand(self.cost))]
        if self.rival_cost is not None:
            saved = 0 if math.isclose(self.rival_cost, self.cost) else self.rival_cost - self.cost
            costs.insert(0, (f"{self.rival} alone", per_thousand(self.rival_cost)))
            costs.append((Bold("Saved" if saved >= 0 else "Extra cost"), Bold(per_thousand(abs(saved)))))
        table = Tabulation({"": who, f">cost of 1,000 {self.unit}": cost} for who, cost in costs)
        unknown = [Line(f"What {self.rival} would cost is not known.")] * (self.rival_cost is None)
        heading = "What is saved" if self.cost <= (self.rival_cost or 0) else "What it costs"
        return {
            heading: [table, *unknown, *self.savings],
            "What is risked": self.risks,
            "Who answers what": self.members,
        }

    def write(self, target: PageTarget) -> None:
        # The result is not saved yet, so a first Ctrl-C must not lose it.
        with running_clock():
            page = rendered_page(__package__, "page.html.jinja", page=self)
        if isinstance(target, str | os.PathLike):
            outputs.REPORT.write(Path(target), page)
        else:
            target.write(page)


def per_thousand(cost: float) -> str:
    """To three digits or to the unit, and never with an exponent."""
    total = 1000 * cost
    if total >= 100:
        return f"{total:,.0f}"
    return np.format_float_positional(total, precision=3, fractional=False, trim="-")


def check_page(target: PageTarget | None) -> None:
    """Refuse a file that cannot be written. Call it before the work, so that none is lost."""
    if isinstance(target, str | os.PathLike):
        if Path(target).suffix.lower() not in (".html", ".htm"):
            raise VotesackError(f"{printable(os.fspath(target))}: the name must end in .html")
        outputs.REPORT.check(Path(target))


def rendered_page(package: str, template: str, **values: Any) -> str:
    """Fill in a package's template. The filter `plain` is for users' text, and `svg` for a figure."""
    import jinja2

    from votesack.selection.plots import rendered

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "plain": printable,
        "html": in_html,
        "svg": lambda figure: base64.b64encode(rendered(figure, "svg", metadata={"Date": None})).decode(),
    }
    environment.tests["bold"] = lambda cell: isinstance(cell, Bold)
    return environment.from_string(files(package).joinpath(template).read_text("utf-8")).render(values)

"""Tables as Markdown and LaTeX, with users' text kept as text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from votesack._plugin.errors import printable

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

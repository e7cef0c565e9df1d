"""Output for people, written once as blocks: for the terminal, `print`, a notebook, Markdown and LaTeX.

Every form escapes its text, so that a name from a user's table stays text.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple, TypeAlias

from votesack.errors import printable

_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--"}
    | {"±": r"$\pm$", "†": r"\dag{}"}
    # After a line's end, these would be read as its arguments.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


class Line(NamedTuple):
    """A line of text. The style is rich's; `hint` marks one that is only about the command line."""

    text: str = ""
    style: str = ""


class Facts(NamedTuple):
    """Figures by their labels."""

    by_label: Mapping[str, str]


class Notes(NamedTuple):
    """Sentences that may name options, which the command line respells as its flags."""

    texts: Collection[str]


class Bold(str):
    """A cell that stands out, in the forms that can show it."""


class Tabulation:
    """Rows of cells by title. Blank columns are left out, and other blank cells show `blank`.

    A title that starts with > aligns its column right. Put a space before a user's title, to keep it apart.
    """

    def __init__(self, rows: Iterable[Mapping[str, str]], caption: str = "", blank: str = "") -> None:
        rows = list(rows)
        titles = [title for title in rows[0] if any(row[title] for row in rows)] if rows else []
        self.caption = caption
        self.rows = [{title: row[title] or blank for title in titles} for row in rows]
        self.header = [title.removeprefix(">").lstrip() for title in titles]
        self.numeric = [title.startswith(">") for title in titles]

    def lines(self) -> Iterator[Line]:
        """In aligned columns that are never cut or wrapped."""
        from rich.cells import cell_len

        columns = []
        for title, cells, is_numeric in zip(self.header, self._columns(), self.numeric, strict=True):
            texts = list(map(printable, [title, *cells]))
            width, pad = max(map(cell_len, texts)), str.rjust if is_numeric else str.ljust
            columns.append([pad(text, width + len(text) - cell_len(text)) for text in texts])
        for number, line in enumerate(zip(*columns, strict=True)):
            yield Line(("  " + "  ".join(line)).rstrip(), "" if number else "dim")

    def html(self) -> str:
        def row(cells: Iterable[str], tag: str) -> str:
            pairs = zip(cells, self.numeric, strict=True)
            return _html_row((tag, "right" if is_numeric else "left", cell) for cell, is_numeric in pairs)

        caption = f"<p>{_html_text(self.caption)}</p>" if self.caption else ""
        body = "".join(row(cells.values(), "td") for cells in self.rows)
        return f"{caption}<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"

    def markdown(self) -> str:
        def cell(text: str, is_numeric: bool) -> str:
            escaped = text if is_numeric else markdown_text(text)
            return f"**{escaped}**" if isinstance(text, Bold) else escaped

        rule = ["---:" if is_numeric else "---" for is_numeric in self.numeric]
        body = (map(cell, row.values(), self.numeric) for row in self.rows)
        lines = (f"| {' | '.join(line)} |" for line in [map(markdown_text, self.header), rule, *body])
        return "\n".join([markdown_text(self.caption), "", *lines])

    def latex(self) -> str:
        """It needs the package booktabs."""
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_latex_text(self.caption)}}}",
                rf"\begin{{tabular}}{{{''.join('r' if is_numeric else 'l' for is_numeric in self.numeric)}}}",
                r"\toprule",
                " & ".join(map(_latex_text, self.header)) + r" \\",
                r"\midrule",
                *(" & ".join(map(_latex_text, row.values(), self.numeric)) + r" \\" for row in self.rows),
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table}",
            ]
        )

    def _columns(self) -> Iterator[Sequence[str]]:
        return zip(*(row.values() for row in self.rows), strict=True)


Block: TypeAlias = Line | Facts | Notes | Tabulation


class Displayed:
    """An object that `print` shows as its command does, and a notebook as tables."""

    def blocks(self) -> Iterable[Block]:
        """What it shows."""
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(line.text for block in self.blocks() for line in lines_of(block))

    def _repr_html_(self) -> str:
        # Notebooks take text between dollar signs for maths, unless these classes say otherwise.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(in_html, self.blocks()))}</div>'


def lines_of(block: Block) -> Iterator[Line]:
    if isinstance(block, Line):
        yield Line(printable(block.text), "" if block.style == "hint" else block.style)
    elif isinstance(block, Facts):
        width = max(map(len, block.by_label))
        yield from (Line(printable(f"{label:<{width}}  {fact}")) for label, fact in block.by_label.items())
    elif isinstance(block, Notes):
        yield from [Line()] * bool(block.texts)
        yield from (Line(printable(note), "yellow") for note in dict.fromkeys(block.texts))
    else:
        yield from [Line(printable(block.caption), "bold")] * bool(block.caption)
        yield from block.lines()


def in_html(block: Block) -> str:
    if isinstance(block, Line):
        text = _html_text(Bold(block.text) if block.style == "bold" else block.text)
        return f"<p>{text}</p>" if block.text and block.style != "hint" else ""
    if isinstance(block, Facts):
        rows = (
            _html_row([("th", "left", label), ("td", "left", fact)]) for label, fact in block.by_label.items()
        )
        return f"<table>{''.join(rows)}</table>"
    if isinstance(block, Notes):
        items = "".join(f"<li>{_html_text(note)}</li>" for note in dict.fromkeys(block.texts))
        return f"<ul>{items}</ul>" if items else ""
    return block.html()


def _html_row(cells: Iterable[tuple[str, str, str]]) -> str:
    """Each cell is a tag, an alignment and a text."""
    inner = (f'<{tag} style="text-align: {side}">{_html_text(text)}</{tag}>' for tag, side, text in cells)
    return f"<tr>{''.join(inner)}</tr>"


def _html_text(text: str) -> str:
    escaped = escape(printable(text))
    return f"<b>{escaped}</b>" if isinstance(text, Bold) else escaped


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))


def _latex_text(text: str, is_numeric: bool = False) -> str:
    escaped = printable(text).translate(_IN_LATEX)
    escaped = re.sub(r"(?<![e-])-(?=\d)", "$-$", escaped) if is_numeric else escaped
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped

"""All that commands print for people goes through here, so that users' text stays text."""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from votesack._cli.messages import messages
from votesack._plugin.errors import printable


def say(line: str = "", style: str = "") -> None:
    console = Console(highlight=False)
    # Wrap for a person, but never break a line that a script may search.
    console.print(Text(printable(line), style=style), soft_wrap=not console.is_terminal)


def show_notes(notes: Collection[str]) -> None:
    """After a blank line, those that were not given as warnings already."""
    if unsaid := messages.unsaid(notes):
        say()
    for note in unsaid:
        say(messages.spelling(note), "yellow")


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped. A title that starts with > aligns its column right."""
    lines = [
        [printable(cell) for cell in row] for row in ([title.removeprefix(">") for title in titles], *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = Text()
    for number, cells in enumerate(lines):
        padded = [
            (gap + cell if title.startswith(">") else cell + gap)
            for title, cell, width in zip(titles, cells, widths, strict=True)
            for gap in [" " * (width - cell_len(cell))]
        ]
        text.append(("  " + "  ".join(padded)).rstrip() + "\n", style="" if number else "dim")
    Console(highlight=False).print(text, soft_wrap=True, end="")


def show_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for label, fact in facts.items():
        say(f"{label:<{width}}  {fact}")

"""The columns of a table that hold figures: probabilities, scores and tokens."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from votesack import VotesackError, plugin
from votesack_plugins._chat import tokens_of

_TOKENS = (("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens"))
_BLANKS = ("", "na", "n/a", "nan", "null", "none")
_MARKS = {
    **dict.fromkeys(["1", "1.0", "true", "pass", "passed", "yes"], 1.0),
    **dict.fromkeys(["0", "0.0", "false", "fail", "failed", "no"], 0.0),
    **dict.fromkeys(_BLANKS, np.nan),
}


def first_of(sheet: plugin.Sheet, titles: Iterable[str], but: str | None = None) -> str | None:
    return next((title for title in titles if sheet.has(title) and title != (but or "").casefold()), None)


def figures(sheet: plugin.Sheet, title: str | None) -> plugin.Floats | None:
    if not title or not sheet.has(title):
        return None
    with suppress(VotesackError):
        return sheet.numbers(title, blanks=True)
    # Programs spell a blank in many ways.
    columns = list(sheet.cells)
    columns[sheet.columns.place(title)] = [
        "" if cell.casefold() in _BLANKS else cell for cell in sheet.text(title)
    ]
    return plugin.Sheet(sheet.columns, columns, sheet.row_numbers).numbers(title, blanks=True)


def marks(sheet: plugin.Sheet, title: str) -> plugin.Floats | None:
    """None unless every cell says pass or fail, in some spelling."""
    cells = sheet.text(title)
    values = {cell: _MARKS.get(cell.casefold()) for cell in set(cells)}
    return None if None in values.values() else np.array(list(map(values.__getitem__, cells)), dtype=float)


def tokens(sheet: plugin.Sheet) -> plugin.Floats | None:
    """Three rows: in, out, and cached."""
    titles = next((pair for pair in _TOKENS if sheet.has(pair[0])), _TOKENS[0])
    read, written = (figures(sheet, title) for title in titles)
    if read is None or written is None:
        return None
    cached, thinking, total = (
        np.zeros(len(read))
        if (column := figures(sheet, first_of(sheet, own))) is None
        else np.nan_to_num(column)
        for own in (
            ["cached_tokens", "cached_input_tokens"],
            ["reasoning_tokens", "thinking_tokens"],
            ["total_tokens"],
        )
    )
    counts = np.array([read, written, cached])
    for row in np.flatnonzero((total != read + written) & (cached + thinking + total > 0)):
        counts[:, row] = tokens_of(
            read[row], written[row], cached=cached[row], thinking=thinking[row], total=total[row]
        )
    return counts


def probabilities(sheet: plugin.Sheet, prefix: str, labels: Iterable[object]) -> dict[str, plugin.Floats]:
    """By label, as it is spelt among `labels`."""
    titles = probability_titles(sheet, prefix)
    spelt = _as_in_cells(titles, set(map(str, labels))) if titles else {}
    return {label: sheet.numbers(title, blanks=True) for label, title in spelt.items()}


def probability_titles(sheet: plugin.Sheet, prefix: str) -> dict[str, str]:
    """By label."""
    gap = r"(?:\s[_-]\s|[\s_-])"
    name = r"[\s_-]+".join(map(re.escape, re.split(r"[\s_-]+", prefix)))
    found = [match for title in sheet.header if (match := re.fullmatch(f"(?i){name}p{gap}(.+)", title))]
    # Beside titles with `_p_`, one like `bert-p-tuning` is more likely another member's.
    plain = [match for match in found if match[0].lower().startswith(f"{prefix}p_".lower())]
    return {match[1]: match[0] for match in plain or found}


def _words(label: str) -> str:
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=.)", " ", label.casefold())


def _as_in_cells(titles: dict[str, str], cells: set[str]) -> dict[str, str]:
    """By label as the cells spell it, since a title's letter case and gaps are not to be trusted."""
    spellings = defaultdict(list)
    for label in cells - set(titles) if titles else ():
        spellings[_words(label)].append(label)
    respelt = {}
    for label, title in titles.items():
        alike = [] if label in cells else spellings.pop(_words(label), [])
        respelt[alike[0] if len(alike) == 1 else label] = title
    return respelt

"""The code blocks of a page of the manual, and whether the output that it shows is what they print."""

import re

import pytest

NUMBER = re.compile(r"(?<![\w.])[-+]?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?%?")
TIME_COLUMN = "p95 seconds"


def blocks(text):
    """The language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)


def lines_without_times(text):
    lines, column = [], None
    for line in text.splitlines():
        if TIME_COLUMN in line:
            column = line.index(TIME_COLUMN)
        elif line in ("", "..."):
            column = None
        if column is not None:
            line = line[:column] + line[column + len(TIME_COLUMN) :]
        lines.append(re.sub(r"[\d.e-]+ ?s\b", "", line))
    return lines


def is_near(shown, printed):
    """The last digits may differ between machines: a percentage by a point, and any other number by 5%."""
    tolerance = {"abs": 1} if shown.endswith("%") else {"rel": 0.05}
    first, second = (float(number.replace(",", "").removesuffix("%")) for number in (shown, printed))
    return first == pytest.approx(second, **tolerance)


def is_alike(shown, printed):
    has_same_words = NUMBER.sub("#", shown).split() == NUMBER.sub("#", printed).split()
    return has_same_words and all(map(is_near, NUMBER.findall(shown), NUMBER.findall(printed)))


def assert_shows(shown, printed):
    """Each line that is shown was printed, in that order. A line `...` stands for some that are left out."""
    remaining = iter(lines_without_times(printed))
    for line in lines_without_times(shown):
        if line not in ("", "..."):
            assert any(is_alike(line, other) for other in remaining), f"{line}\nis not in:\n{printed}"

"""What a judge said, as a score."""

import math
import re
from typing import Any

from votesack._calling.rows import as_text
from votesack._formats.scored_form import MARKS

_MARKS = MARKS | {"correct": 1.0, "incorrect": 0.0}
_MARK = "|".join(_MARKS)
# Not a part of a word, or of a range such as 6-7.
_SCORE = rf"(?<![\w.-])(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|{_MARK})(?!\w|[.,-]\d)"
_OUT_OF = re.compile(r"(?<=\d)\**\s*(?:/|out of)\s*\d+", re.I)
_ANNOUNCEMENT = r"\[\[|\b(?:score|rating|grade|verdict)[*\"']*\s*(?:is|:|=)[\s*\"':]*"
_ANNOUNCED = re.compile(f"(?:{_ANNOUNCEMENT}){_SCORE}", re.I)
_ALONE = re.compile(rf"[^\w-]*{_SCORE}\W*", re.I)
_GIVEN = re.compile(
    rf"\bI(?: would|'d)? (?:give|rate) (?:it|this|the answer) (?:an? )?(?:\w+ of )?{_SCORE}", re.I
)
_OPENING_MARK = re.compile(rf"\W*({_MARK})[*\"']*[.,:;!]", re.I)


def score_of(verdict: Any) -> float | None:
    """A number or a mark; None unless it is clear which was meant."""
    if isinstance(verdict, int | float):
        scores = {float(verdict)}
    else:
        found = _clearest_in(_OUT_OF.sub("", as_text(verdict).strip()))
        scores = {_MARKS[spelt.lower()] if spelt.lower() in _MARKS else float(spelt) for spelt in found}
    return score if len(scores) == 1 and math.isfinite(score := scores.pop()) else None


def _clearest_in(text: str) -> list[str]:
    """Those alone on the first or last line; or announced, as by "Score:"; or else an opening mark."""
    lines = text.split("\n")
    alone = [found[1] for found in map(_ALONE.fullmatch, (lines[0], lines[-1])) if found]
    opening = _OPENING_MARK.match(text)
    return alone or _ANNOUNCED.findall(text) or _GIVEN.findall(text) or ([opening[1]] if opening else [])

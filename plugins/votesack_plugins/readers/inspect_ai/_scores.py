"""What Inspect's scorers made of each reply."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from string import digits
from typing import Any

from votesack import plugin
from votesack_plugins.readers._picking import pick

# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_UNNAMED = "score"
# For these, the options tell how an answer is taken.
_BUILT_IN = ("answer", "choice", "exact", "f1", "includes", "match", "pattern", _UNNAMED)


class ScoreReader:
    """Reads one scorer's scores throughout a log."""

    def __init__(self, wanted: str | None, metric: str | None, file: plugin.LogFile) -> None:
        self._wanted, self._metric, self._file = wanted, metric, file
        self.name = ""
        """Empty until a sample with scores has been seen."""

    def answer_and_score(self, sample: dict[str, Any]) -> tuple[Any, float | None]:
        # The first format of logs had one score, without a name.
        scores = sample.get("scores") or ({_UNNAMED: sample["score"]} if sample.get("score") else {})
        if scores and not self.name:
            self.name = pick(self._file, "scorer", self._wanted, list(scores))
        if not (score := scores.get(self.name)):
            return None, None
        value = score.get("value")
        if isinstance(value, dict):
            self._metric = pick(self._file, "metric", self._metric, list(value))
            value = value[self._metric]
        elif self._metric and (number := self._number(value)) is not None:
            raise self._file.mistake(f"there is no metric {self._metric!r}; the score is just {number:g}")
        return score.get("answer"), self._number(value)

    def _number(self, value: Any) -> float | None:
        if value is None:
            return None
        if (grade := _GRADES.get(str(value).lower())) is not None:
            return grade
        with suppress(TypeError, ValueError):
            return None if math.isnan(number := float(value)) else number
        raise self._file.mistake(
            f"the score {value!r:.80} is no number or grade; pick another `reader.scorer`"
        )


def extracts_by_target(
    scorer: str, header: dict[str, Any], judged: Iterable[tuple[Any, str | None, float | None]]
) -> bool:
    """Whether the scorer looks for the target in the reply, and logs what it found as the answer.

    Right answers then agree and wrong ones never do, which no vote could bring about at serving. `judged` has
    each answer, reply and score.
    """
    if any(map(_searches, _options_of(scorer, header))):
        return True
    if {scorer, scorer.rstrip(digits)} & set(_BUILT_IN):
        return False
    # A scorer of the user's own shows it by taking answers from right replies only.
    is_taken: dict[bool, set[bool]] = {True: set(), False: set()}
    for answer, reply, score in judged:
        if reply and score is not None:
            is_taken[score > 0].add(
                str(answer or "").strip().casefold() not in ("", reply.strip().casefold())
            )
    return True in is_taken[True] and is_taken[False] == {False}


def _options_of(scorer: str, header: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Versions differ in where they keep them. A scorer that is used twice gets a number after its name."""
    results = header.get("results") or {}
    for own in [
        *(header["eval"].get("scorers") or ()),
        *(results.get("scores") or ()),
        results.get("scorer"),
    ]:
        if own and (scorer == _UNNAMED or own["name"].rpartition("/")[2] in (scorer, scorer.rstrip(digits))):
            yield own.get("options") or own.get("params") or {}


def _searches(options: dict[str, Any]) -> bool:
    """`match` does for a number in any location, and `pattern` among several groups."""
    is_any_number = options.get("numeric") and options.get("location") == "any"
    return bool(is_any_number or options.get("match_all") or _groups_in(options.get("pattern")) > 1)


def _groups_in(pattern: Any) -> int:
    with suppress(re.error, TypeError):
        return re.compile(pattern).groups
    return 0

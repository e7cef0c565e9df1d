"""What Inspect's scorers made of each reply."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from string import digits
from typing import Any

from votesack import plugin
from votesack_plugins.readers._picking import pick

# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_UNNAMED = "score"
# With fewer rejected answers, it may be chance that none of them had an answer to take.
_FEWEST_REJECTED = 10


class Scorer:
    """The one that is read in a log."""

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


def extracts_by_target(scorer: str, header: dict[str, Any], entries: plugin.Entries) -> bool:
    """Whether the scorer looks for the target in the reply, and logs what it found as the answer.

    Right answers then agree and wrong ones never do, which no vote could bring about at serving.
    """
    return any(map(_searches, _options_of(scorer, header))) or _takes_only_right_answers(entries)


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


def _takes_only_right_answers(entries: plugin.Entries) -> bool:
    assert entries.scores is not None
    assert entries.replies is not None
    rejected, takes_some, invents_some = 0, False, False
    for score, label, reply in zip(entries.scores, entries.labels, entries.replies, strict=True):
        answer, whole = str(label or "").strip().casefold(), (reply or "").strip().casefold()
        is_taken = answer not in ("", whole)
        if score == 0 and is_taken:
            return False
        rejected += score == 0 and bool(whole)
        takes_some |= is_taken
        invents_some |= answer not in whole
    return takes_some and rejected >= (1 if invents_some else _FEWEST_REJECTED)


def _groups_in(pattern: Any) -> int:
    with suppress(re.error, TypeError):
        return re.compile(pattern).groups
    return 0

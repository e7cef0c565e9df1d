"""What Inspect's scorers made of each reply."""

import math
import re
from contextlib import suppress
from typing import Any

from votesack import plugin
from votesack_plugins.readers._picking import pick

# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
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
        scores = sample.get("scores") or ({"score": sample["score"]} if sample.get("score") else {})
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

    Right answers then agree, and wrong ones never do. `match` does so for a number in any location, and
    `pattern` for several groups. Any other scorer shows it by taking answers from right replies only.
    """
    results = header.get("results") or {}
    described = [
        *(header["eval"].get("scorers") or ()),
        *(results.get("scores") or ()),
        results.get("scorer"),
    ]
    for own in filter(None, described):
        options = own.get("options") or own.get("params") or {}
        if not scorer.startswith(own.get("name", "").rpartition("/")[2]):
            continue
        if options.get("numeric") and options.get("location") == "any":
            return True
        if options.get("match_all") or _groups_in(options.get("pattern")) > 1:
            return True
    assert entries.scores is not None
    assert entries.replies is not None
    taken: dict[Any, list[bool]] = {0: [], 1: []}
    for score, label, reply in zip(entries.scores, entries.labels, entries.replies, strict=True):
        if score in taken and reply:
            taken[score].append(str(label).strip() not in ("", reply.strip()))
    return len(taken[0]) >= _FEWEST_REJECTED and not any(taken[0]) and any(taken[1])


def _groups_in(pattern: Any) -> int:
    with suppress(re.error, TypeError):
        return re.compile(pattern).groups
    return 0

"""Things in a votes table that can be read, but are probably not what its author meant."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN
from votesack._plugin.errors import listed, quoted

_FORMULA_ERROR = re.compile(r"#(N/A|N/V|NV|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:\d+")


def suspects(votes: Votes, names: Sequence[str]) -> Iterator[str]:
    yield from _foreign_labels(votes, names)
    yield from islice(_lookalikes(votes), 1)
    yield from _formula_errors(votes)
    yield from _row_of_units(votes)


def _foreign_labels(votes: Votes, names: Sequence[str]) -> Iterator[str]:
    """A member whose labels never occur as a truth most likely spells them differently."""
    is_truth = np.zeros(len(votes.labels) + 1, dtype=bool)
    is_truth[votes.truth] = True
    foreign = [
        name
        for name, answers in zip(names, votes.codes, strict=True)
        if not is_truth[answers[:64]].any() and not is_truth[answers].any() and (answers != ABSTAIN).any()
    ]
    if foreign:
        yield (
            f"no answer of {listed(foreign)} occurs in the column 'truth'; labels must match in spelling "
            f"and letter case"
        )


def _lookalikes(votes: Votes) -> Iterator[str]:
    """Such labels stay distinct, but an answer that is wrong only by its spelling is worth a word."""

    def outline(label: str) -> str:
        return unicodedata.normalize("NFKC", label).casefold().rstrip(".")

    truths = {votes.labels[code] for code in np.unique(votes.truth)}
    by_outline = {outline(label): label for label in sorted(truths)}
    for label in votes.labels:
        if label not in truths and (truth := by_outline.get(outline(label))):
            yield f"{quoted(label)} and {quoted(truth)} count as different labels"


def _formula_errors(votes: Votes) -> Iterator[str]:
    for code, label in enumerate(votes.labels):
        if label[0] in "#E" and _FORMULA_ERROR.fullmatch(label):
            truths = np.count_nonzero(votes.truth == code)
            where = f"the truth of {truths:,} of the examples" if truths else "an answer"
            yield (
                f"{quoted(label)}, a spreadsheet's error, is {where}, and counts as a label; fix or clear it"
            )


def _row_of_units(votes: Votes) -> Iterator[str]:
    """Where truths recur, a first row with nothing that is seen again describes the columns."""
    first = np.setdiff1d([votes.truth[0], *votes.codes[:, 0]], [ABSTAIN])
    counts = np.bincount(votes.truth[1:], minlength=len(votes.labels))
    if len(votes.truth) < 4 or counts[first].any() or np.mean(counts[votes.truth[1:]] > 1) < 0.5:
        return
    if not any(np.isin(answers[1:], first).any() for answers in votes.codes):
        yield (
            f"the first row, with the truth {quoted(votes.labels[votes.truth[0]])}, shares no label "
            f"with the rest; "
            "it counts as an example, so remove it if it holds units or descriptions"
        )

"""Things in a votes table that can be read, but are probably not what its author meant."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from votesack.data.examples import ABSTAIN, Votes, random_rows
from votesack.data.pool import Pool
from votesack.data.text import loose_form
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.votes import Transcript

_FORMULA_ERROR = re.compile(r"#(N/A|N/V|NV|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:\d+")
_ROWS_THAT_SHOW_A_PATTERN = 20
# Past this share, a long table's absent rows are more likely a crowd's design than failed calls.
_MOST_ABSENT = 0.2
# Members that refuse or time out leave blanks too, but seldom on a third of the rows.
_MOST_OF_THE_ROWS = 2 / 3


def suspects(votes: Votes, names: Sequence[str], *, is_loose: bool, may_be_sparse: bool) -> Iterator[str]:
    yield from _foreign_labels(votes, names)
    yield from islice(_lookalikes(votes), 1)
    yield from _formula_errors(votes)
    yield from _row_of_units(votes)
    yield from _partly_run(votes, names)
    if has_one_truth(votes):
        yield (
            f"every truth is {quoted(votes.labels[votes.truth[0]])}; if the cells are marks for right and "
            "wrong, all wrong answers count as the same one"
        )
    # A sample is enough to see what is frequent.
    rows = random_rows(len(votes.truth), max(1, 200_000 // len(names)))
    codes, truth = votes.codes[:, rows], votes.truth[rows]
    yield from _never_true(votes, codes)
    if not is_loose:
        yield from _loosely_right(votes.labels, codes, truth)
    if len(names) > 2 and (blank := np.mean(codes == ABSTAIN)) > 0.5:
        yield f"{blank:.0%} of the cells are blank, and count as no answer; {_if_unasked(may_be_sparse)}"


def refuse_undeclared_crowd(pool: Pool, transcript: Transcript, *, may_be_sparse: bool) -> None:
    """Counting unseen tasks as mistakes sinks a good worker, and excusing failed ones flatters a bad one."""
    asked = _asked_where_it_counts(transcript)
    if len(asked) < _ROWS_THAT_SHOW_A_PATTERN:
        return
    absent = 1 - asked.mean() / len(pool)
    # Calls fail here and there, whereas a crowd's design leaves someone out of every task.
    if absent > _MOST_ABSENT or asked.max() < len(pool):
        raise VotesackError(
            f"{pool.source}: on average, a worker has no row for {absent:.0%} of the tasks; "
            f'{_if_unasked(may_be_sparse)}; if they gave no answer, use `missing="abstain"`'
        )


def refuse_unseen_tasks(pool: Pool, transcript: Transcript, quorum: int) -> None:
    """A task that too few members were asked about would count as the ensemble's mistake."""
    asked = _asked_where_it_counts(transcript, needs_truth=True)
    if unseen := np.count_nonzero(asked < quorum):
        who = "no row from any member" if quorum == 1 else f"rows from fewer than {quorum} members"
        raise VotesackError(
            f"{pool.source}: {unseen:,} of {len(asked):,} tasks have {who}; if the members were not asked, "
            "leave those tasks out; if they gave no answer, add their rows with an empty label"
        )


def _asked_where_it_counts(transcript: Transcript, *, needs_truth: bool = False) -> Ints:
    """How many members have a row for each task that plays a part. It is empty for a wide table."""
    if transcript.asked is None or (needs_truth and transcript.truth is None):
        return np.empty(0, dtype=int)
    counts = np.ones(len(transcript.asked), dtype=bool)
    if transcript.sampling.weights is not None:
        counts &= transcript.sampling.weights > 0
    if needs_truth:
        counts &= transcript.truth != ABSTAIN
    return transcript.asked[counts]


def _if_unasked(may_be_sparse: bool) -> str:
    remedy = 'use `missing="unasked"`' if may_be_sparse else "these options need their answers"
    return f"if they were not asked, {remedy}"


def has_one_truth(votes: Votes) -> bool:
    """Although the members give other labels too, and on more rows than chance explains."""
    first = votes.truth[0]
    if len(votes.truth) < _ROWS_THAT_SHOW_A_PATTERN or (votes.truth != first).any():
        return False
    return bool(((votes.codes != first) & (votes.codes != ABSTAIN)).any())


def _partly_run(votes: Votes, names: Sequence[str]) -> Iterator[str]:
    """Members that seem not to have been asked everything, beside others that were."""
    shares = np.array([np.mean(answers != ABSTAIN) for answers in votes.codes])
    if len(votes.truth) < _ROWS_THAT_SHOW_A_PATTERN or shares.max() < _MOST_OF_THE_ROWS:
        return
    partial = [
        member
        for member in np.flatnonzero(shares < 1).tolist()
        if shares[member] < _MOST_OF_THE_ROWS * shares.max() or _ends_blank(votes.codes[member] == ABSTAIN)
    ]
    if partial:
        who = ", ".join(f"{quoted(names[member])} on {1 - shares[member]:.0%}" for member in partial[:5])
        more = f", and {len(partial) - 5} more" if len(partial) > 5 else ""
        yield (
            f"some members are blank on many rows: {who}{more}. Blanks count as wrong answers, so a member "
            "that was not run on those rows is underrated; run it, or keep only the rows that all were run on"
        )


def _ends_blank(blank: NDArray[np.bool_]) -> bool:
    """Whether the rows at either end are all blank, as when a run stopped or began late."""
    return bool(blank[:_ROWS_THAT_SHOW_A_PATTERN].all() or blank[-_ROWS_THAT_SHOW_A_PATTERN:].all())


def _never_true(votes: Votes, codes: Ints) -> Iterator[str]:
    counts = np.bincount(codes[codes >= 0], minlength=len(votes.labels))
    counts[votes.truth] = 0
    if counts.max() >= max(10, min(0.03 * codes.size, 0.3 * codes.shape[1])):
        yield (
            f"{quoted(votes.labels[counts.argmax()])} is {counts.max() / codes.size:.0%} of the "
            f"answers, but never the truth; "
            "if it is a refusal, declare the valid answers with `labels`"
        )


def _loosely_right(labels: Sequence[str], codes: Ints, truth: Ints) -> Iterator[str]:
    members, rows = np.nonzero((codes != truth) & (codes >= 0))
    some, form = random_rows(len(rows), 1000), cache(lambda code: loose_form(labels[code]))
    pairs = zip(codes[members[some], rows[some]].tolist(), truth[rows[some]].tolist(), strict=True)
    mended = sum(form(answer) == form(true) for answer, true in pairs) * len(rows) / max(1, len(some))
    if mended >= max(2, min(0.02 * codes.size, 0.1 * codes.shape[1])):
        hint = '`match="loose"` would count them right'
        yield f"{mended / codes.size:.0%} of the answers are wrong only in case, quotes or spelling; {hint}"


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

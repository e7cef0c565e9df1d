"""Things in a votes table that can be read, but are probably not what its author meant.

Most get a note. Misspelt answers, copied rows and gaps in scores are also mended, and a crowd is refused.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from votesack import defaults
from votesack.data.answer import ABSTAIN
from votesack.data.examples import InputColumn, SparseVotes, Votes, random_rows
from votesack.data.pool import Pool
from votesack.data.samples import turns_among
from votesack.data.text import loose_form, parse_number
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.layout import MULTI_LABEL, REGRESSION, are_quantities
from votesack.io.votes import Transcript

_FORMULA_ERROR = re.compile(r"#(N/A|N/V|NV|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!)|Err:\d+")
_ROWS_THAT_SHOW_A_PATTERN = 20
# Past this share, a long table's absent rows are more likely a crowd's design than failed calls.
_MOST_ABSENT = 0.2
# Members that refuse or time out leave blanks too, but seldom on a third of the rows.
_MOST_OF_THE_ROWS = 2 / 3
# Fewer answers than this may differ from the truths by chance.
_FEWEST_MISSPELT = 8
# So many are enough to tell whether rows were copied.
_ROWS, _MEMBERS = 20_000, 40
_MOST_NAMED = 5
_ROWS_FOR_THE_TARGET, _HARDLY_EVER = 500, 0.05
# So many rows and members are enough to see an input that leaks the truth or a score.
_ROWS_FOR_LEAKS, _MEMBERS_FOR_LEAKS = 5_000, 100
# Fewer pairs of neighbours can be alike by chance.
_FEWEST_PAIRS = 30
# Of the difference between two random examples: how much may be left between two with the same input.
_LITTLE_LEFT = 0.05


def notes_on(pool: Pool, *, may_be_sparse: bool) -> Iterator[str]:
    """A note on each suspect thing in the pool's votes."""
    if (votes := pool.votes) is None:
        return
    names = pool.names
    yield from _foreign_labels(votes, names)
    yield from islice(_lookalikes(votes), 1)
    yield from _formula_errors(votes)
    yield from _row_of_units(votes)
    yield from _partly_run(votes, names)
    yield from _sets_of_labels(votes)
    if has_one_truth(votes):
        yield (
            f"every truth is {quoted(votes.labels[votes.truth[0]])}; if the cells are marks for right and "
            "wrong, all wrong answers count as the same one"
        )
    # A sample is enough to see what is frequent.
    rows = random_rows(len(votes.truth), max(1, 200_000 // len(names)))
    codes, truth = votes.codes[:, rows], votes.truth[rows]
    yield from _never_true(votes, codes)
    if "match" not in pool.reading.given:
        yield from _loosely_right(votes.labels, codes, truth)
    if len(names) > 2 and (blank := np.mean(codes == ABSTAIN)) > 0.5:
        yield f"{blank:.0%} of the cells are blank, and count as no answer; {_if_unasked(may_be_sparse)}"


def refuse_regression(pool: Pool) -> None:
    """Refuse decimal answers that hardly ever equal the truth. Answers to sums are whole, or often right."""
    if not (votes := pool.votes) or len(votes.labels) <= _ROWS_THAT_SHOW_A_PATTERN:
        return
    rows = np.flatnonzero(votes.truth >= 0)[:_ROWS_FOR_THE_TARGET]
    truth, codes = votes.truth[rows], votes.codes[:_MEMBERS, rows]
    if not rows.size or (codes == truth).mean(axis=1).max() > _HARDLY_EVER:
        return
    answers = [parse_number(votes.labels[code]) for code in codes[codes >= 0].tolist()]
    has_decimals = sum(bool(number and number.value % 1) for number in answers) > len(answers) / 2
    if has_decimals and are_quantities(votes.labels[code] for code in truth.tolist()):
        raise VotesackError(
            f"{pool.source}: the answers are numbers that hardly ever equal the truth. {REGRESSION}"
        )


def _sets_of_labels(votes: Votes) -> Iterator[str]:
    """Truths such as `a|b` or `["a", "c"]`: a few parts, in more combinations than that."""
    truths = [votes.labels[code] for code in np.unique(votes.truth[:_ROWS_FOR_THE_TARGET]).tolist()]
    sets = [re.split("[,;|]", truth) for truth in truths if not (parse_number(truth) or "{" in truth)]
    parts = {part.strip("[]\"' ") for own in sets for part in own} - {""}
    if combined := [truth for truth in truths if len(sets) > len(parts) > 1 and re.search("[,;|]", truth)]:
        yield f"truths such as {quoted(combined[0])} look like sets, but count as one label. {MULTI_LABEL}"


def refuse_undeclared_crowd(pool: Pool, transcript: Transcript, *, may_be_sparse: bool) -> None:
    """Ask for `missing` where many rows are absent, since either guess at it could misjudge the workers."""
    asked = _asked(transcript, np.ones(len(transcript.votes.truth), dtype=bool))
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
    asked = _asked(transcript, transcript.votes.truth != ABSTAIN)
    if unseen := np.count_nonzero(asked < quorum):
        who = "no row from any member" if quorum == 1 else f"rows from fewer than {quorum} members"
        raise VotesackError(
            f"{pool.source}: {unseen:,} of {len(asked):,} tasks have {who}; if the members were not asked, "
            "leave those tasks out; if they gave no answer, add their rows with an empty label"
        )


def _asked(transcript: Transcript, counts: NDArray[np.bool_]) -> Ints:
    """How many members have a row for each task that counts and has weight. It is empty for a wide table."""
    if transcript.asked is None:
        return np.empty(0, dtype=int)
    weights = transcript.sampling.weights
    return transcript.asked[counts if weights is None else counts & (weights > 0)]


def _if_unasked(may_be_sparse: bool) -> str:
    remedy = 'use `missing="unasked"`' if may_be_sparse else "these options need their answers"
    return f"if they were not asked, {remedy}"


def has_one_truth(votes: Votes) -> bool:
    """Whether many rows all have the same truth, although the members give other labels too."""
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
            f"{quoted(votes.labels[counts.argmax()])} is {counts.max() / codes.size:.0%} of the answers, but "
            "never the truth; if it is a refusal, declare the valid answers with `labels`"
        )


def _loosely_right(labels: Sequence[str], codes: Ints, truth: Ints) -> Iterator[str]:
    members, rows = np.nonzero((codes != truth) & (codes >= 0))
    some = random_rows(len(rows), 1000)
    form = cache(lambda code: loose_form(labels[code]))
    pairs = zip(codes[members[some], rows[some]].tolist(), truth[rows[some]].tolist(), strict=True)
    mended = sum(form(answer) == form(true) for answer, true in pairs) * len(rows) / max(1, len(some))
    if mended >= max(2, min(0.02 * codes.size, 0.1 * codes.shape[1])):
        hint = '`match="loose"` would count them right'
        yield f"{mended / codes.size:.1%} of the answers are wrong only in case, quotes or spelling; {hint}"


def _foreign_labels(votes: Votes, names: Sequence[str]) -> Iterator[str]:
    """A member whose labels never occur as a truth most likely spells them differently."""
    if who := listed(names[member] for member in _strangers(votes) if (votes.codes[member] >= 0).any()):
        rule = "labels must match in spelling and letter case"
        yield f"no answer of {who} occurs in the column 'truth'; {rule}"


def _strangers(votes: Votes | SparseVotes) -> Ints:
    """The members of which no answer is ever a truth."""
    is_truth = np.isin(np.arange(len(votes.labels) + 1), votes.truth)
    if isinstance(votes, SparseVotes):
        return np.flatnonzero(np.bincount(votes.members, is_truth[votes.codes]) == 0)
    # The first rows mostly settle it.
    return np.flatnonzero([not (is_truth[own[:64]].any() or is_truth[own].any()) for own in votes.codes])


def _lookalikes(votes: Votes) -> Iterator[str]:
    """Notes on labels that differ from a truth only in case, width or a full stop. They stay distinct."""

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
            remedy = "fix or clear it"
            yield f"{quoted(label)}, a spreadsheet's error, is {where}, and counts as a label; {remedy}"


def _row_of_units(votes: Votes) -> Iterator[str]:
    """Where truths recur, a first row with nothing that is seen again describes the columns."""
    first = np.setdiff1d([votes.truth[0], *votes.codes[:, 0]], [ABSTAIN])
    counts = np.bincount(votes.truth[1:], minlength=len(votes.labels))
    if len(votes.truth) < 4 or counts[first].any() or np.mean(counts[votes.truth[1:]] > 1) < 0.75:
        return
    if not any(np.isin(answers[1:], first).any() for answers in votes.codes):
        yield (
            f"the first row, with the truth {quoted(votes.labels[votes.truth[0]])}, shares no label with the "
            "rest; it counts as an example, so remove it if it holds units or descriptions"
        )


def loosened_if_misspelt(pool: Pool) -> Pool:
    """A member that gives the truths only in another spelling, as `True` for `true`, is not always wrong."""
    answered = pool.answered()
    if answered is None or not (truths := np.unique(answered.truth[answered.truth >= 0])).size:
        return pool
    if not (members := _strangers(answered)).size:
        return pool
    strangers = (
        answered.codes[members]
        if isinstance(answered, Votes)
        else [answered.codes[np.isin(answered.members, members)]]
    )
    given = Counter(answered.labels[code] for row in strangers for code in row[row >= 0][:1000].tolist())
    by_form = {loose_form(answered.labels[code]): answered.labels[code] for code in truths}
    mended = Counter({label: count for label, count in given.items() if loose_form(label) in by_form})
    if mended.total() < max(_FEWEST_MISSPELT, given.total() / 3):
        return pool
    ((misspelt, _),) = mended.most_common(1)
    pair = f"the answer {quoted(misspelt)} and the truth {quoted(by_form[loose_form(misspelt)])}"
    if len(by_form) < len(truths):
        raise VotesackError(
            f"{pool.source}: {pair} differ only in spelling, but so do some of the truths; spell the "
            "answers as the truths are"
        )
    note = f'{pool.source}: {pair} differ only in spelling, so answers are compared as by `match="loose"`.'
    return replace(pool, reading=replace(pool.reading, match=defaults.FORMAT_FOR_MISSPELLINGS)).noted(note)


def with_repeats_grouped(pool: Pool) -> Pool:
    """Group copies of a row, which are not independent. The user's groups or periods stay as they are."""
    is_declared = pool.groups is not None or pool.sampling.time is not None
    if is_declared or not pool.votes or (groups := _groups_of_copies(pool.votes)) is None:
        return pool
    note = (
        f"{pool.source}: many rows look like repeats of others, so equal rows count as one group. If a "
        "column tells which belong together, name it with `groups`."
    )
    return replace(pool, sampling=replace(pool.sampling, groups=groups)).noted(note)


def _groups_of_copies(votes: Votes) -> Ints | None:
    """Groups of equal rows, adjacent or not, if they recur far more often than in a shuffled table."""
    truth, codes = votes.truth[:_ROWS], votes.codes[:_MEMBERS, :_ROWS]
    # Rows where everyone is right would make any table look repetitive.
    telling = np.flatnonzero(((codes != truth) & (codes >= 0)).any(axis=0))
    if len(telling) < 30:
        return None
    cells = _salted_cells(votes, _ROWS)
    keys = np.sum(cells, axis=0)
    sizes = np.unique(keys[telling], return_counts=True)[1]
    runs = np.unique(_runs(keys)[telling], return_counts=True)[1]
    rng = np.random.default_rng(0)
    shuffled = [column[telling[np.lexsort((rng.random(len(telling)), truth[telling]))]] for column in cells]
    alone_by_chance = np.mean(np.unique(np.sum(shuffled, axis=0), return_counts=True)[1] == 1)
    # In a table that is merely sorted, many runs have one row, or each kind is one run of any length.
    are_even = runs.max() <= 6 * np.median(runs) <= 60 and (len(runs) > len(sizes) or alone_by_chance > 0.4)
    if len(runs) >= 12 and np.mean(runs == 1) < 0.25 and (are_even or len(runs) >= 1.5 * len(sizes)):
        return _cut(_runs(np.sum(_salted_cells(votes), axis=0)), round(np.quantile(runs, 0.9)))
    if len(sizes) >= 8 and alone_by_chance > 0.4 and np.mean(sizes == 1) < alone_by_chance / 4:
        # Where rows are often equal by chance, the larger kinds hold several questions.
        size = np.quantile(sizes, 0.9 if alone_by_chance > 0.99 else 0.5)
        return _cut(np.sum(_salted_cells(votes), axis=0), round(size))
    return None


def _salted_cells(votes: Votes, rows: int | None = None) -> list[Ints]:
    """The truth, and each member's answer with its confidence. A row's sum is its hash."""
    rng = np.random.default_rng(0)
    columns = [votes.truth[:rows].astype(np.int64)]
    for answers in map(votes.answers, range(min(len(votes.codes), _MEMBERS))):
        detail = answers.confidence if answers.probabilities is None else answers.probabilities[:, 0]
        bits = 0 if detail is None else detail[:rows].astype(np.float32).view(np.int32).astype(np.int64)
        columns.append(answers.values[:rows].astype(np.int64) + (bits << 24))
    # Copies of a member would make any table look repetitive.
    distinct = {column.tobytes(): column for column in columns}.values()
    return [column * rng.integers(2**62) for column in distinct]


def _runs(keys: Ints) -> Ints:
    return np.cumsum(np.diff(keys, prepend=0) != 0)


def _cut(keys: Ints, size: int) -> Ints:
    """Groups of up to so many rows with one key. Different questions may get the same answers too."""
    kinds = np.unique(keys, return_inverse=True)[1]
    return np.unique(kinds * len(kinds) + turns_among(kinds) // size, return_inverse=True)[1]


def with_gaps_settled(pool: Pool) -> tuple[Pool, list[str]]:
    """Leave out examples without any score, and give failed calls the lowest. Notes say so."""
    assert pool.scores is not None
    scores = pool.scores

    def members_without(marks: NDArray[np.bool_]) -> str:
        return listed(name for name, row in zip(pool.names, marks, strict=True) if not row.any())

    def counted(marks: NDArray[np.bool_]) -> str:
        by_name = zip(pool.names, marks.sum(axis=1), strict=True)
        counts = [f"{quoted(name)} {count:,}" for name, count in by_name if count]
        more = f" and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
        return ", ".join(counts[:_MOST_NAMED]) + more

    if unscored := members_without(is_known := ~np.isnan(scores.values)):
        raise VotesackError(f"{pool.source}: {unscored} has no score at all; score it, or leave it out")
    if mute := members_without(scores.replies.codes >= 0):
        raise VotesackError(
            f"{pool.source}: every answer of {mute} is blank; fill that column in, or remove it"
        )
    notes = []
    if (rows := np.flatnonzero(is_known.any(axis=0))).size < pool.examples:
        notes.append(f"{pool.examples - len(rows):,} examples have no score at all, and are left out.")
        pool = pool.take(rows)
        scores = scores.take(rows)
    is_blank = np.isnan(scores.values)
    has_failed = is_blank & (scores.replies.codes < 0)
    if (is_unknown := is_blank & ~has_failed).any():
        notes.append(
            f"Some scores are blank ({counted(is_unknown)}). They count as unknown, and each member's "
            "known scores stand for them. If a blank means a failure, give it the lowest score."
        )
    if has_failed.any():
        lowest, _ = scores.range
        notes.append(
            f"Some answers are blank, and so are their scores ({counted(has_failed)}). They count as "
            f"calls that failed: paid for, and with the lowest score, {lowest:g}. If those members were not "
            'asked, give `missing="unasked"`.'
        )
        scores = replace(scores, values=np.where(has_failed, lowest, scores.values))
    lowest, highest = scores.range
    if (is_outside := (scores.values < lowest) | (scores.values > highest)).any():
        notes.append(
            f"Some scores, such as {scores.values[is_outside][0]:g}, lie far outside the others' range of "
            f"{lowest:g} to {highest:g} ({counted(is_outside)}). They count in full, and may decide the "
            "result. If they stand for errors, blank them."
        )
    return replace(pool, scores=scores), notes


def leaky_inputs(pool: Pool) -> Iterator[str]:
    """Notes on inputs that tell the truth or a score too well to have been known first (*label leakage*).

    Examples with the same text, or with neighbouring numbers, are compared.
    """
    # Shuffled, since neighbours in a sorted table are alike whatever their input.
    sample = pool.take(np.random.default_rng(0).permutation(pool.examples)[:_ROWS_FOR_LEAKS])
    assert sample.inputs is not None
    for name, column in sample.inputs.columns.items():
        if told := next(_told_by(column, sample), None):
            yield (
                f"The input {quoted(name)} gives away {told}. If it is filled in only after the members "
                "have answered, leave it out of `inputs`, or every figure will be too hopeful."
            )


def _told_by(column: InputColumn, pool: Pool) -> Iterator[str]:
    ones, others = _neighbours(column)
    if (votes := pool.votes) and (known := votes.truth >= 0).any():
        shares = np.bincount(votes.truth[known]) / known.sum()
        differ = (votes.truth[ones] != votes.truth[others])[known[ones] & known[others]]
        is_copy = (
            column.ndim == 1 and np.mean((np.take(votes.labels, votes.truth) != column)[known]) < _LITTLE_LEFT
        )
        # A question that is asked twice has one truth, too.
        are_few_values = len(differ) >= max(_FEWEST_PAIRS, 0.9 * known.sum())
        if is_copy or (are_few_values and differ.mean() < _LITTLE_LEFT * (1 - shares @ shares)):
            yield "the truth"
    for member, name in enumerate(pool.names[:_MEMBERS_FOR_LEAKS]):
        if len(ones) >= max(_FEWEST_PAIRS, 0.9 * pool.examples) and _is_told(pool.hits(member), ones, others):
            yield f"the scores of {quoted(name)}" if pool.scores else f"whether {quoted(name)} is right"


def _is_told(hits: Floats, ones: Ints, others: Ints) -> bool:
    return bool(np.mean((hits[ones] - hits[others]) ** 2) < _LITTLE_LEFT * 2 * hits.var())


def _neighbours(column: InputColumn) -> tuple[Ints, Ints]:
    """Pairs of rows with the same text or neighbouring numbers; none for vectors, which have no order."""
    if column.ndim == 1:
        order = np.argsort(column, kind="stable")
        are_alike = column[order[1:]] == column[order[:-1]]
        return order[1:][are_alike], order[:-1][are_alike]
    order = np.argsort(column[:, 0], kind="stable")[: len(column) if column.shape[1] == 1 else 0]
    return order[1:], order[:-1]

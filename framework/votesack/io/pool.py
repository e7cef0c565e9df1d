"""From the user's tables and options to a pool: read, relabel, fill in truths, and note what is suspect."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Unpack

import numpy as np

from votesack import defaults
from votesack.config import as_user_error, parsed_value
from votesack.data import limits
from votesack.data.answer import ABSTAIN, Answers, LabelCodes
from votesack.data.examples import Inputs, SparseVotes, Votes, column_name, spread
from votesack.data.pool import Pool, Reading
from votesack.data.samples import members_of
from votesack.data.sheet import Expected
from votesack.data.text import Spellings, is_summary
from votesack.data.truth import infer, infer_blind, labelling_order, verification_note, verification_weights
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io import suspects
from votesack.io.arrays import as_table
from votesack.io.cells import OtherFormatError, RereadError
from votesack.io.layout import Truths, members_in
from votesack.io.table import TableSource, TruthSource, open_table
from votesack.io.votes import Transcript, with_recorded
from votesack.options import DataOptions, taking
from votesack.plugin.answer_format import AnswerFormat, Matching
from votesack.settings import DataSettings, Settings, refuse_clashes, settings_for, spelt

_log = logging.getLogger("votesack")
# These say how to find things in the table, so they cannot be applied to a pool that was read already.
_NEED_THE_TABLE = ("weights", "groups", "time", "missing")
_ABOUT_SPELLING = ("labels", "match")
_NEED_NO_VOTES = (*_ABOUT_SPELLING, "quorum")
_NOT_FOR_SCORES = ("labels", "quorum", "infer_truth", "reference")
MATCH_COLUMN = "recorded_match"
"""The column of the members table in which `record` keeps the config's `match`, as JSON."""
_NOT_FOR_A_CROWD = {"metric", "mean_budget", "promise", "inputs", "require"}
_MEMBERS = Expected("members", {"name", "cost", "accuracy"}, limits.MEMBERS, counts_cells=False)


@taking(DataOptions)
def read_pool(
    members: TableSource | Pool | None = None,
    votes: TableSource | None = None,
    truth: TruthSource | None = None,
    **options: Unpack[DataOptions],
) -> Pool:
    """Read the tables once, to use them in many calls. Every `members` argument takes the pool.

    Args:
        members: It may be left out if there are votes.
        {options}
    """
    with as_user_error():
        reading = DataSettings.model_validate(options).reading
    return pool_from(members, votes, truth, reading)


def pool_and_settings(
    members: TableSource | Pool | None, votes: TableSource | None, truth: TruthSource | None, **options: Any
) -> tuple[Pool, Settings]:
    """The options are checked first, so that a typing mistake does not wait for a large file."""
    settings = settings_for(members, votes, **options)
    needs_votes = options.get("objective") and "votes" in settings.objective.needs
    is_dense = (
        needs_votes or options.get("cascade") or settings.estimate or {*settings.given} & _NOT_FOR_A_CROWD
    )
    pool = pool_from(members, votes, truth, settings.reading, may_be_sparse=not is_dense)
    # Only the table tells that it has scores or samples, which change the default objective.
    return pool, settings_for(pool, None, **options) if pool.scores or pool.first_sample else settings


def pool_from(
    members: TableSource | Pool | None,
    votes: TableSource | None,
    truth: TruthSource | None,
    reading: Reading,
    *,
    may_be_sparse: bool = True,
    warns: bool = True,
    truths: Truths = "required",
    skips_unknown: bool = False,
) -> Pool:
    """`read_pool`, with checked options. `may_be_sparse` says if the others go with `missing="unasked"`.

    Where `truths` are optional, the rows without one are left out, and not refused.
    """
    if votes is None:
        if members is None:
            raise VotesackError("members: a members table is required, unless there are votes")
        if truth is not None:
            raise VotesackError("truth: it goes with votes in long form, and there are no votes")
        return _with_options(read_members(members), reading)
    truths = "optional" if skips_unknown else truths
    pool, transcript = _read(members, votes, truth, reading, "optional" if reading.stand_in else truths)
    if truths == "optional" and (answered := pool.answered()) and (answered.truth < 0).any():
        if not (known := np.flatnonzero(answered.truth >= 0)).size:
            raise VotesackError(f"{pool.source}: it needs labels and their truths")
        pool, transcript = pool.take(known), None
    if not pool.examples:
        cause = "there are no rows below the header" if pool.weights is None else "no example has weight"
        raise VotesackError(f"{pool.source}: {cause}")
    suspects.refuse_regression(pool)
    notes: list[str] = []
    if transcript and reading.missing is None:
        suspects.refuse_undeclared_crowd(pool, transcript, may_be_sparse=may_be_sparse)
    if pool.scores:
        _refuse_for_scores(reading)
        pool, notes = suspects.with_gaps_settled(pool)
    if pool.inputs and pool.replies:
        notes += suspects.leaky_inputs(pool)
    if pool.sparse and transcript:
        notes += _unused_when_sparse(transcript, reading, has_members_table=members is not None)
    if isinstance(members, Pool) and (lost := [*members.reading.given.keys() - reading.given.keys()]):
        notes.append(f"The pool was read with {spelt(sorted(lost))}, which new votes do not inherit.")
    if reading.stand_in:
        pool = _with_stand_in(pool)
    pool = suspects.with_repeats_grouped(pool)
    notes += (f"{pool.source}: {note}" for note in suspects.notes_on(pool, may_be_sparse=may_be_sparse))
    for note in notes if warns else ():
        _log.warning("%s", note)
    return pool.noted(*notes)


def read_members(source: TableSource | Pool) -> Pool:
    """A members table as a pool that has no examples yet. A pool stays as it is."""
    if isinstance(source, Pool):
        return source
    with open_table(source, _MEMBERS) as table:
        table.header.place("name")
        sheet = table.sheet()
    rows: dict[str, int] = {}
    for row, name in enumerate(sheet.text("name")):
        if not name:
            raise sheet.mistake(
                "name", row, "is empty; name the member, or remove the row if it holds totals"
            )
        if is_summary(name):
            raise sheet.mistake("name", row, "looks like a totals row; remove it, or rename the member")
        if name in rows:
            raise sheet.mistake("name", row, f"repeats the name in row {sheet.row_numbers[rows[name]]}")
        rows[name] = row
    pool = Pool(tuple(rows), sheet)
    # A faulty cost is refused now, before the votes are read.
    _ = pool.cost
    return pool


def _read(
    members: TableSource | Pool | None,
    votes: TableSource,
    truth: TruthSource | None,
    reading: Reading,
    truths: Truths,
) -> tuple[Pool, Transcript | None]:
    """The pool before any truth is filled in, and all that the table holds unless it is of points."""
    members = None if members is None else read_members(members)
    votes, truth_table, classes = as_table(votes, truth, reading, members.names if members else None)
    # An ensemble keeps declared labels in their order, by which it then places new probabilities.
    reading = replace(reading, labels=classes) if classes else reading
    if members is None:
        names, note = members_in(votes, reading, may_be_scored=truths == "required")
    pool = read_members({"name": members_of(names)} if members is None else members)
    if reading.match is None and pool.sheet.has(MATCH_COLUMN) and (recorded := pool.texts(MATCH_COLUMN)[0]):
        reading = replace(reading, match=AnswerFormat.of(parsed_value(recorded)).spec)
    _refuse_labels_among_keys(reading)
    pool, transcript = _with_all_found(pool, votes, truth_table, reading, truths)
    if members is None:
        if pool.first_sample:
            note += " Titles such as NAME#2 are one member's samples, unless a members table lists them."
        pool = replace(pool, table_notes=(note, *pool.table_notes))
        if transcript and len(costs := _mean_costs(transcript, reading)) == len(pool):
            pool = replace(pool, sheet=read_members({"name": pool.names, "cost": costs}).sheet)
    if "match" not in pool.reading.given:
        pool = suspects.loosened_if_misspelt(pool)
    return _relabelled(pool), transcript


def _with_all_found(
    pool: Pool, votes: TableSource, truth: TableSource | None, reading: Reading, truths: Truths
) -> tuple[Pool, Transcript | None]:
    """The pool with its examples. The table is read again if it turns out to have samples, or a format."""
    guess: AnswerFormat | None = None
    while True:
        reading = replace(reading, match=guess.spec) if guess else reading
        try:
            found, transcript = with_recorded(pool, votes, truth, reading, truths, LabelCodes())
            if guess and guess.strict and transcript and transcript.is_mixed:
                raise OtherFormatError
            break
        except RereadError as signs:
            guess = signs.format or guess
            pool = pool.with_samples(signs.samples or [1])
        except OtherFormatError:
            if not (guess and guess.strict):
                raise
            guess = guess.model_copy(update={"strict": False})
    if guess:
        others = "" if guess.strict else " Other answers are compared as text."
        found = found.noted(
            f'The answers are compared as by `match="{guess.kind}"`. {inspect.getdoc(guess)}{others} '
            '`match="exact"` compares their texts.'
        )
    return replace(found, reading=reading), transcript


def _refuse_labels_among_keys(reading: Reading) -> None:
    if reading.labels and Matching(reading.match).extracts:
        raise VotesackError("labels: they do not go with a `match` that finds the answer within a reply")


def _with_options(pool: Pool, reading: Reading) -> Pool:
    """Apply options to a pool that is read already, on top of those that it was read with."""
    before = pool.reading
    changes = {option: value for option, value in reading.given.items() if getattr(before, option) != value}
    matching = Matching(reading.match)
    is_final = pool.scores or Matching(before.match).extracts or (matching.extracts and before.stand_in)
    if is_final and reading.match not in (None, before.match or defaults.FORMAT):
        raise VotesackError("match: the pool was read with another; pass it to read_pool")
    if not changes:
        return pool
    _refuse_labels_among_keys(replace(before, **changes))
    if "match" in changes and matching.extracts and pool.answered():
        pool = _with_answers_found(pool, matching)
    if pool.scores:
        _refuse_for_scores(reading)
    if "inputs" in changes and (pool.replies or pool.sparse):
        pool = replace(pool, inputs=_some_of(pool.carried_inputs or pool.inputs, changes["inputs"]))
        if pool.replies:
            pool = pool.noted(*(note for note in suspects.leaky_inputs(pool) if note not in pool.table_notes))
    for option in changes:
        if not (pool.replies or pool.sparse) and option not in _NEED_NO_VOTES:
            raise VotesackError(f"{option}: it needs a votes table with labels")
        if option in _NEED_THE_TABLE or (before.stand_in and option == "reference"):
            raise VotesackError(f"{option}: the pool was read without it; pass it to read_pool")
    late = [option for option in changes if option in _ABOUT_SPELLING]
    early = [option for option in before.given if option in (*_ABOUT_SPELLING, "infer_truth", "reference")]
    if late and early and pool.answered():
        note = f"The pool was read with {spelt(early)}, and {spelt(late)} cannot undo what that did."
        pool = pool.noted(f"{note} Pass them to read_pool together.")
    pool = _relabelled(replace(pool, reading=replace(before, **changes)))
    return _with_stand_in(pool) if changes.keys() & {"reference", "infer_truth"} else pool


def _with_answers_found(pool: Pool, matching: Matching) -> Pool:
    """A pool whose labels are whole replies, with each one's key in its place."""
    answered, coder = pool.answered(), LabelCodes()
    assert answered is not None
    truths = np.unique(answered.truth).tolist()
    keys = {code: matching.label(answered.labels[code], is_truth=True) for code in truths}
    if strays := [answered.labels[code] for code in truths if not keys[code]]:
        raise VotesackError(f"match: the truth {quoted(strays[0])} is not in that format")
    truth = coder.codes_of(keys.values())[np.searchsorted(truths, answered.truth)]
    found = answered.recoded(coder.codes_of(map(matching.label, answered.labels)), coder.labels)
    found = replace(found, truth=truth.astype(found.codes.dtype))
    return pool.with_answers(replace(found, are_keys=True) if isinstance(found, Votes) else found)


def _some_of(inputs: Inputs | None, specs: list[Any]) -> Inputs:
    titles = Spellings(inputs.columns if inputs else ())
    columns, featurizers = {}, {}
    for spec in specs:
        name = column_name(spec)
        title = next(iter(titles.nearest(name)), None)
        kind = None if isinstance(spec, str) else spec["kind"]
        if not (inputs and title) or kind not in (None, inputs.featurizers[title]["kind"]):
            raise VotesackError(f"inputs: the pool was read without {quoted(spec)}; pass it to read_pool")
        columns[name] = inputs.columns[title]
        featurizers[name] = inputs.featurizers[title]
    return Inputs(columns, featurizers)


def _refuse_for_scores(reading: Reading) -> None:
    for option in reading.given:
        if option in _NOT_FOR_SCORES:
            raise VotesackError(f"{option}: it applies to answers that are voted on, and these have scores")


def _has_soft_outputs(transcript: Transcript) -> bool:
    detailed = transcript.votes.detailed.values()
    return any(answers.confidence is not None or answers.probabilities is not None for answers in detailed)


def _mean_costs(transcript: Transcript, reading: Reading) -> list[float]:
    """The mean cost of a call, for each member whose calls have costs."""
    means = []
    for answers in transcript.votes.detailed.values():
        if answers.cost is not None:
            costs = answers.cost[answers.values >= 0] if reading.missing == "unasked" else answers.cost
            if not np.isnan(costs).all():
                means.append(float(np.nanmean(costs)))
    return means


def _unused_when_sparse(
    transcript: Transcript, reading: Reading, *, has_members_table: bool
) -> Iterator[str]:
    """Notes on the columns that are not used, since sparse votes hold only labels."""
    if reading.evidence == "all" and _has_soft_outputs(transcript):
        yield (
            'With `missing="unasked"`, members are judged and vote by their labels alone, so the confidences '
            "or probabilities are not used."
        )
    costed = len(_mean_costs(transcript, reading))
    if costed and (has_members_table or costed < len(transcript.votes.codes)):
        yield (
            'With `missing="unasked"`, the costs in the votes are used only if every member has them and '
            "there is no members table. Here they are not used."
        )


def _relabelled(pool: Pool) -> Pool:
    """The pool with the options `evidence`, `labels` and `match` applied."""
    reading = pool.reading
    answered = pool.answered()
    if reading.evidence == "labels" and pool.scores:
        return replace(pool, scores=replace(pool.scores, replies=_bare(pool.scores.replies)))
    if reading.evidence == "labels" and isinstance(answered, Votes):
        answered = _bare(answered)
    respelling = Matching(reading.match).respelling
    if answered is None or not (reading.labels or respelling):
        return pool.with_answers(answered) if answered else pool
    truths = [answered.labels[code] for code in dict.fromkeys(answered.truth.tolist()) if code >= 0]
    # Where several spellings are one label, the truth's is kept.
    by_form = {(respelling or str)(label): label for label in reversed(truths)}
    spellings = [label for form, label in reversed(by_form.items()) if form]
    coder = LabelCodes(
        reading.labels or spellings, serving=True, respelling=respelling, closed=bool(reading.labels)
    )
    if strays := [label for label in truths if coder[label] == ABSTAIN]:
        raise VotesackError(f"labels: the truth {listed(strays)} is not among them")
    codes = coder.codes_of(answered.labels)
    pool = pool.noted(*_merged_truths(truths, coder))
    recoded = answered.recoded(codes, coder.labels)
    known = pool.sampling.known
    recoded = replace(recoded, declared=bool(reading.labels)) if isinstance(recoded, Votes) else recoded
    return replace(
        pool.with_answers(recoded),
        sampling=replace(pool.sampling, known=None if known is None else codes[known]),
    )


def _bare(votes: Votes) -> Votes:
    """The votes without confidences and probabilities."""
    costed = {
        member: Answers(answers.values, cost=answers.cost, fingerprints=answers.fingerprints)
        for member, answers in votes.detailed.items()
        if answers.cost is not None or answers.fingerprints is not None
    }
    return replace(votes, detailed=costed)


def _merged_truths(truths: list[str], coder: LabelCodes) -> Iterator[str]:
    """Two truths that differ only in spelling may be a slip, or two classes, as versions 3.1 and 3.10 are."""
    spellings: dict[int, list[str]] = defaultdict(list)
    for truth in truths:
        spellings[coder[truth]].append(truth)
    if merged := [alike for alike in spellings.values() if len(alike) > 1]:
        more = f", and likewise in {len(merged) - 1} more cases" if len(merged) > 1 else ""
        yield (
            f"The truths {listed(merged[0], 4)} count as one label{more}. If they are different classes, "
            "declare each in `labels`, or do without `match`."
        )


def _with_stand_in(pool: Pool) -> Pool:
    """Fill in the truths from one member's answers, or from the agreement of all."""
    reading = pool.reading
    if reading.reference and pool.first_sample:
        # Its first sample is the truth, and so cannot be exchanged with the others.
        pool = pool.first_samples(*pool.positions(reading.reference))
    answered = pool.answered()
    assert answered is not None
    refuse_clashes(reading.given)
    is_known = answered.truth >= 0
    if reading.reference:
        (member,) = pool.positions(reading.reference)
        truth = _answers_of(answered, member)
        # Without these rows, the known truths would be only those that the reference found answerable.
        truth = np.where(truth >= 0, truth, answered.truth)
        blind = infer_blind(_entries(answered), len(pool)) if is_known.any() and not is_known.all() else None
    elif is_known.all():
        pool = replace(pool, reading=replace(reading, infer_truth=False))
        note = "Every truth is known, so `infer_truth` has none to infer."
        return pool if note in pool.table_notes else pool.noted(note)
    else:
        inference = infer(_entries(answered), len(pool))
        truth, blind = inference.posterior.codes, inference.blind
        pool = pool.noted(*inference.notes)
        if isinstance(answered, SparseVotes):
            # Among a few answers, each has a large say in the label that it is then held against.
            answered = replace(answered, confidences=inference.confidences)
    if not (truth >= 0).any():
        raise VotesackError(f"{pool.source}: there are no answers to stand in for the truth")
    if is_known.any():
        weights = None
        if blind:
            weights = verification_weights(is_known, blind.uncertainty, blind.codes, pool.votes, pool.groups)
        pool = replace(pool, sampling=replace(pool.sampling, known=answered.truth, verification=weights))
        pool = pool if weights is None else pool.noted(verification_note(weights))
    pool = pool.with_answers(replace(answered, truth=truth.astype(answered.codes.dtype)))
    return pool if (truth >= 0).all() else replace(pool.take(np.flatnonzero(truth >= 0)), whole=pool)


def _answers_of(answered: Votes | SparseVotes, member: int) -> Ints:
    if isinstance(answered, Votes):
        return np.asarray(answered.codes[member])
    given = answered.members == member
    return spread(answered.codes[given], answered.examples[given], len(answered.truth), ABSTAIN)


def _entries(answered: Votes | SparseVotes) -> SparseVotes:
    return SparseVotes.of(answered) if isinstance(answered, Votes) else answered


@dataclass(frozen=True)
class InferredTruth:
    """The likeliest truths, going by the members' agreement. Each list has an entry for each example.

    Attributes:
        labels: None where nobody answered. A known truth stays as it is.
        confidences: Each label's chance of being right. Agreement alone takes it to 0.97 at most.
        accuracies: By member: its expected share of right answers, among those that it gave.
        known: Whether the truth was given.
        ids: The table's columns that name the examples, by title.
    """

    labels: list[str | None]
    confidences: list[float]
    accuracies: dict[str, float]
    known: list[bool]
    ids: dict[str, list[str]]
    notes: list[str]
    _uncertainty: list[float] | None = field(default=None, repr=False)

    @property
    def label_next(self) -> list[int]:
        """The rows without a known truth, in the order in which to label them. Skip none.

        It takes in turn the most uncertain row, which teaches most, and a random one, for the estimate.
        An estimate takes about 40 of them at least.
        """
        uncertainty = np.array(self._uncertainty or 1 - np.array(self.confidences))
        unknown = np.flatnonzero(np.logical_not(self.known))
        return [int(row) for row in unknown[labelling_order(uncertainty[unknown])]]


def infer_truth(
    votes: TableSource,
    missing: Literal["abstain", "unasked"] | None = None,
    *,
    members: TableSource | Pool | None = None,
    truth: TruthSource | None = None,
    labels: Sequence[str] | None = None,
    match: str | Mapping[str, Any] | AnswerFormat | None = None,
) -> InferredTruth:
    """Infer each example's label and each member's accuracy, from votes with some truths or none.

    A blank tells nothing of the label either way. With missing="abstain" it lowers the member's accuracy,
    in a wide table.
    The other arguments are those of `read_pool`.

    >>> infer_truth({"a": ["x", "y"], "b": ["x", "y"], "c": ["x", "x"]}).labels
    ['x', 'y']
    """
    with as_user_error():
        reading = DataSettings.model_validate({"missing": missing, "labels": labels, "match": match}).reading
    pool, transcript = _read(members, votes, truth, replace(reading, missing="unasked"), "optional")
    if pool.sparse is None or transcript is None:
        raise VotesackError("votes: truths can be inferred for labels, not for points")
    inference = infer(pool.sparse, len(pool))
    found = inference.posterior
    texts = [*pool.sparse.labels, None]
    notes = [*pool.table_notes, *inference.notes]
    if _has_soft_outputs(transcript):
        notes.append("Truths are inferred from labels alone, without the confidences or probabilities.")
    valid = np.bincount(pool.sparse.members[pool.sparse.codes >= 0], minlength=len(pool))
    # In long form, a worker without a row for a task was not asked.
    is_sparse = missing == "unasked" or transcript.is_long
    asked = np.bincount(pool.sparse.members, minlength=len(pool)).clip(1) if is_sparse else pool.examples
    return InferredTruth(
        labels=[texts[code] for code in found.codes.tolist()],
        confidences=inference.confidences.tolist(),
        accuracies=dict(zip(pool.names, (found.accuracies * valid / asked).tolist(), strict=True)),
        known=(pool.sparse.truth >= 0).tolist(),
        ids=transcript.ids,
        notes=notes,
        _uncertainty=inference.blind.uncertainty.tolist(),
    )

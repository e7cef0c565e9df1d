"""From the user's tables and options to a pool."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from votesack.config import as_user_error
from votesack.data.answer import Answers
from votesack.data.examples import ABSTAIN, Inputs, LabelCodes, SparseVotes, Votes, column_name
from votesack.data.pool import Pool, Reading
from votesack.data.sampling import verification_note, verification_weights
from votesack.data.text import loose_form
from votesack.data.truth import Posterior, infer, infer_blind, labelling_order
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import giveaways
from votesack.io.member_columns import Spellings
from votesack.io.members import members_in, read_members, with_recorded
from votesack.io.sampling import with_repeats_grouped
from votesack.io.scores import with_gaps_settled
from votesack.io.suspects import refuse_undeclared_crowd, suspects
from votesack.io.tables.table import TableSource
from votesack.io.votes import Transcript, Truths
from votesack.options import DataOptions, taking
from votesack.settings import DataSettings, Settings, refuse_clashes, settings_for, spelt

# MERGED Fills in a pool's truths from one member's answers, or from the agreement of all.


def with_stand_in(pool: Pool) -> Pool:
    reading, answered = pool.reading, pool.answered()
    assert answered is not None
    refuse_clashes(reading.given)
    is_known = answered.truth >= 0
    if reading.reference:
        truth = _answers_of(pool, reading.reference)
        # Without these rows, the known truths would be only those that the reference found answerable.
        truth = np.where(truth >= 0, truth, answered.truth)
        blind = infer_blind(_entries(answered), len(pool)) if is_known.any() and not is_known.all() else None
    elif is_known.all():
        notes = tuple(
            dict.fromkeys([*pool.table_notes, "Every truth is known, so `infer_truth` has none to infer."])
        )
        return replace(pool, reading=replace(reading, infer_truth=False), table_notes=notes)
    else:
        inference = infer(_entries(answered), len(pool))
        truth, blind = inference.posterior.codes, inference.blind
        pool = replace(pool, table_notes=(*pool.table_notes, *inference.notes))
        if isinstance(answered, SparseVotes):
            # Among a few answers, each has a large say in the label that it is then held against.
            answered = replace(answered, confidences=inference.confidences)
    if not (truth >= 0).any():
        raise VotesackError(f"{pool.source}: there are no answers to stand in for the truth")
    if is_known.any():
        pool = replace(pool, sampling=replace(pool.sampling, known=answered.truth))
        pool = _with_verification(pool, is_known, blind) if blind else pool
    pool = pool.with_answers(replace(answered, truth=truth.astype(answered.codes.dtype)))
    return pool if (truth >= 0).all() else replace(pool.take(np.flatnonzero(truth >= 0)), whole=pool)


def _answers_of(pool: Pool, name: str) -> Ints:
    (member,) = pool.positions(name)
    if pool.votes:
        return np.asarray(pool.votes.codes[member])
    assert pool.sparse is not None
    answers, own = np.full(pool.examples, ABSTAIN), pool.sparse.members == member
    answers[pool.sparse.examples[own]] = pool.sparse.codes[own]
    return answers


def _entries(answered: Votes | SparseVotes) -> SparseVotes:
    return SparseVotes.of(answered) if isinstance(answered, Votes) else answered


def _with_verification(pool: Pool, is_known: NDArray[np.bool_], blind: Posterior) -> Pool:
    weights = verification_weights(is_known, blind.uncertainty, blind.codes, pool.votes, pool.groups)
    if weights is None:
        return pool
    sampling = replace(pool.sampling, verification=weights)
    return replace(pool, sampling=sampling, table_notes=(*pool.table_notes, verification_note(weights)))


_log = logging.getLogger("votesack")
# These say how to find things in the table, so they cannot be applied to a pool that was read already.
_NEED_THE_TABLE = ("weights", "groups", "time", "missing")
_ABOUT_SPELLING = ("labels", "match")
_NEED_NO_VOTES = (*_ABOUT_SPELLING, "quorum")
_NOT_FOR_SCORES = (*_NEED_NO_VOTES, "infer_truth", "reference")
# Fewer answers than this may differ from the truths by chance.
_FEWEST_MISSPELT = 8
_NOT_FOR_A_CROWD = {"metric", "mean_budget", "promise", "inputs"}


@taking(DataOptions)
def read_pool(
    members: TableSource | Pool | None = None,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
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
    members: TableSource | Pool | None, votes: TableSource | None, truth: TableSource | None, **options: Any
) -> tuple[Pool, Settings]:
    """The options are checked first, so that a typing mistake does not wait for a large file."""
    settings = settings_for(members, votes, **options)
    needs_votes = options.get("objective") and "votes" in settings.objective.needs
    is_dense = (
        needs_votes or options.get("cascade") or settings.estimate or {*settings.given} & _NOT_FOR_A_CROWD
    )
    pool = pool_from(members, votes, truth, settings.reading, may_be_sparse=not is_dense)
    # Only the table tells that it has scores, which change the default objective.
    return pool, settings_for(pool, None, **options) if pool.scores else settings


def pool_from(
    members: TableSource | Pool | None,
    votes: TableSource | None,
    truth: TableSource | None,
    reading: Reading,
    *,
    may_be_sparse: bool = True,
) -> Pool:
    """`may_be_sparse` says whether the other options would go with `missing="unasked"`."""
    if votes is not None:
        return _with_votes(members, votes, truth, reading, may_be_sparse=may_be_sparse)
    if members is None:
        raise VotesackError("members: a members table is required, unless there are votes")
    if truth is not None:
        raise VotesackError("truth: it goes with votes in long form, and there are no votes")
    return _with_options(members if isinstance(members, Pool) else read_members(members), reading)


def _with_votes(
    members: TableSource | Pool | None,
    votes: TableSource,
    truth: TableSource | None,
    reading: Reading,
    *,
    may_be_sparse: bool,
) -> Pool:
    pool, transcript = answers_from(
        members, votes, truth, reading, "optional" if reading.stand_in else "required"
    )
    notes: list[str] = []
    if transcript and reading.missing is None:
        refuse_undeclared_crowd(pool, transcript, may_be_sparse=may_be_sparse)
    if pool.scores:
        _refuse_for_scores(reading)
        pool, notes = with_gaps_settled(pool)
    notes += giveaways(pool)
    if pool.sparse and transcript:
        notes += _unused_when_sparse(transcript, reading, has_members_table=members is not None)
    if isinstance(members, Pool) and (lost := [*members.reading.given.keys() - reading.given.keys()]):
        notes.append(f"The pool was read with {spelt(sorted(lost))}, which new votes do not inherit.")
    if reading.stand_in:
        pool = with_stand_in(pool)
    pool = with_repeats_grouped(pool)
    if pool.votes:
        suspicions = suspects(
            pool.votes, pool.names, is_loose=pool.reading.match == "loose", may_be_sparse=may_be_sparse
        )
        notes += [f"{pool.source}: {suspicion}" for suspicion in suspicions]
    for note in notes:
        _log.warning("%s", note)
    return _noted(pool, notes)


def _with_options(pool: Pool, reading: Reading) -> Pool:
    """Options for a pool that is read already, on top of those that it was read with."""
    before = pool.reading
    changes = {option: value for option, value in reading.given.items() if getattr(before, option) != value}
    if not changes:
        return pool
    if pool.scores:
        _refuse_for_scores(reading)
    if "inputs" in changes and (pool.replies or pool.sparse):
        pool = replace(pool, inputs=_some_of(pool.carried_inputs or pool.inputs, changes["inputs"]))
        pool = _noted(pool, [note for note in giveaways(pool) if note not in pool.table_notes])
    for option in changes:
        if not (pool.replies or pool.sparse) and option not in _NEED_NO_VOTES:
            raise VotesackError(f"{option}: it needs a votes table with labels")
        if option in _NEED_THE_TABLE or (before.stand_in and option == "reference"):
            raise VotesackError(f"{option}: the pool was read without it; pass it to read_pool")
    late = [option for option in changes if option in _ABOUT_SPELLING]
    early = [option for option in before.given if option in (*_ABOUT_SPELLING, "infer_truth", "reference")]
    if late and early and pool.answered():
        note = f"The pool was read with {spelt(early)}, and {spelt(late)} cannot undo what that did."
        pool = _noted(pool, [f"{note} Pass them to read_pool together."])
    pool = _relabelled(replace(pool, reading=replace(before, **changes)))
    return with_stand_in(pool) if changes.keys() & {"reference", "infer_truth"} else pool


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
            raise VotesackError(
                f"{option}: it applies to answers that can be compared, and these have scores"
            )


def answers_from(
    members: TableSource | Pool | None,
    votes: TableSource,
    truth: TableSource | None,
    reading: Reading,
    truths: Truths,
) -> tuple[Pool, Transcript | None]:
    """The pool before any truth is filled in, and all that the table holds unless it is of points."""
    notes = []
    source = members
    if source is None:
        names, note = members_in(votes, reading, may_be_scored=truths == "required")
        source = {"name": names}
        notes.append(note)
    pool = source if isinstance(source, Pool) else read_members(source)
    pool, transcript = with_recorded(pool, votes, truth, reading, truths, LabelCodes())
    if members is None and transcript and len(costs := _mean_costs(transcript, reading)) == len(pool):
        pool = replace(pool, sheet=read_members({"name": pool.names, "cost": costs}).sheet)
    pool = replace(pool, table_notes=(*notes, *pool.table_notes), reading=reading)
    return _relabelled(pool if reading.match == "loose" else _loosened_if_misspelt(pool)), transcript


def _loosened_if_misspelt(pool: Pool) -> Pool:
    """A member that gives the truths only in another spelling, as `True` for `true`, is not always wrong."""
    answered = pool.answered()
    if answered is None or not (truths := np.unique(answered.truth[answered.truth >= 0])).size:
        return pool
    is_truth = np.isin(np.arange(len(answered.labels) + 1), truths)
    if isinstance(answered, Votes):
        strangers = [own for own in answered.codes if not (is_truth[own[:64]].any() or is_truth[own].any())]
    else:
        is_stranger = np.bincount(answered.members, is_truth[answered.codes]) == 0
        strangers = [answered.codes[is_stranger[answered.members]]]
    if not strangers:
        return pool
    given = Counter(answered.labels[code] for own in strangers for code in own[own >= 0][:1000].tolist())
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
    return _noted(replace(pool, reading=replace(pool.reading, match="loose")), [note])


def has_soft_outputs(transcript: Transcript) -> bool:
    return any(
        own.confidence is not None or own.probabilities is not None for own in transcript.detailed.values()
    )


def _mean_costs(transcript: Transcript, reading: Reading) -> list[float]:
    """The mean cost of a call, for each member whose calls have costs."""
    means = []
    for own in transcript.detailed.values():
        if own.cost is not None:
            costs = own.cost[own.values >= 0] if reading.missing == "unasked" else own.cost
            if not np.isnan(costs).all():
                means.append(float(np.nanmean(costs)))
    return means


def _unused_when_sparse(
    transcript: Transcript, reading: Reading, *, has_members_table: bool
) -> Iterator[str]:
    """Sparse votes hold only labels."""
    if reading.evidence == "all" and has_soft_outputs(transcript):
        yield (
            'With `missing="unasked"`, members are judged and vote by their labels alone, so the confidences '
            "or probabilities are not used."
        )
    costed = len(_mean_costs(transcript, reading))
    if costed and (has_members_table or costed < len(transcript.codes)):
        yield (
            'With `missing="unasked"`, the costs in the votes are used only if every member has them and '
            "there is no members table. Here they are not used."
        )


def _noted(pool: Pool, notes: list[str]) -> Pool:
    return replace(pool, table_notes=(*pool.table_notes, *notes))


def _relabelled(pool: Pool) -> Pool:
    """With the options `evidence`, `labels` and `match` applied."""
    reading = pool.reading
    answered = pool.answered()
    if reading.evidence == "labels" and pool.scores:
        return replace(pool, scores=replace(pool.scores, replies=_bare(pool.scores.replies)))
    if reading.evidence == "labels" and isinstance(answered, Votes):
        answered = _bare(answered)
    if answered is None or not (reading.labels or reading.match == "loose"):
        return pool.with_answers(answered) if answered else pool
    truths = [answered.labels[code] for code in dict.fromkeys(answered.truth.tolist()) if code >= 0]
    # Where several spellings are one label, the truth's is kept.
    spellings = list({loose_form(label): label for label in reversed(truths)}.values())[::-1]
    coder = LabelCodes(
        reading.labels or spellings, serving=True, loose=reading.match == "loose", closed=bool(reading.labels)
    )
    if strays := [label for label in truths if coder[label] == ABSTAIN]:
        raise VotesackError(f"labels: the truth {listed(strays)} is not among them")
    codes = coder.codes_of(answered.labels)
    pool = _noted(pool, list(_merged_truths(truths, coder)))
    recoded = answered.recoded(codes, coder.labels)
    known = pool.sampling.known
    recoded = replace(recoded, declared=bool(reading.labels)) if isinstance(recoded, Votes) else recoded
    return replace(
        pool.with_answers(recoded),
        sampling=replace(pool.sampling, known=None if known is None else codes[known]),
    )


def _bare(votes: Votes) -> Votes:
    """Without confidences and probabilities."""
    costed = {
        member: Answers(own.values, cost=own.cost)
        for member, own in votes.detailed.items()
        if own.cost is not None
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
            'declare each in `labels`, or do without `match="loose"`.'
        )


# MERGED Labels for examples that have none.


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
        uncertainty = (
            1 - np.array(self.confidences) if self._uncertainty is None else np.array(self._uncertainty)
        )
        unknown = np.flatnonzero(np.logical_not(self.known))
        return [int(row) for row in unknown[labelling_order(uncertainty[unknown])]]


def infer_truth(
    votes: TableSource,
    missing: Literal["abstain", "unasked"] | None = None,
    *,
    members: TableSource | Pool | None = None,
    truth: TableSource | None = None,
    labels: Sequence[str] | None = None,
    match: Literal["exact", "loose"] = "exact",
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
    pool, transcript = answers_from(members, votes, truth, replace(reading, missing="unasked"), "optional")
    if pool.sparse is None or transcript is None:
        raise VotesackError("votes: truths can be inferred for labels, not for points")
    inference = infer(pool.sparse, len(pool))
    found = inference.posterior
    texts = [*pool.sparse.labels, None]
    notes = [*pool.table_notes, *inference.notes]
    if has_soft_outputs(transcript):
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

"""The data that a selection works on: members, their columns, and what they answered."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack import defaults
from votesack.data.answer import Answers
from votesack.data.examples import (
    FEWEST_PERIODS,
    Inputs,
    Points,
    Sampling,
    Scores,
    SparseVotes,
    Votes,
    forecast_shift,
    has_trend,
    periods_of,
    random_rows,
)
from votesack.data.samples import sample_in, titles_of
from votesack.data.sheet import Sheet
from votesack.data.text import clean, fold, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted, suggestion


@dataclass(frozen=True)
class Reading:
    """How a votes table is to be understood: the options of `read_pool`, which documents them."""

    evidence: str = "all"
    weights: str | None = None
    groups: str | None = None
    time: str | None = None
    labels: Sequence[str] | None = None
    match: str | dict[str, Any] | None = None
    quorum: int = 1
    missing: str | None = None
    infer_truth: bool = False
    reference: str | None = None
    inputs: Sequence[str | Mapping[str, Any]] | None = None
    by: str | None = None
    """For `evaluate`: a further column, whose values name its parts."""
    summary: str | None = None
    """For a saved ensemble: the title of a column that, in its log, stands in for any missing inputs."""
    is_served: bool = False
    """Whether it is read for a saved ensemble, so that nothing is guessed, and a log's own columns count."""

    @property
    def stand_in(self) -> str | None:
        """What takes the truth's place, if anything does."""
        if self.reference:
            return f"the answers of {self.reference}"
        return "the inferred labels" if self.infer_truth else None

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults. `abstain` and `exact` count as defaults."""
        usual = {"missing": "abstain", "match": defaults.FORMAT}
        options = {name: value for name, value in vars(self).items() if value != getattr(Reading, name)}
        return {name: value for name, value in options.items() if value != usual.get(name)}


@dataclass(frozen=True, eq=False)
class Pool:
    """The members to choose from, and their recorded answers. Build one with `votesack.read_pool`.

    At most one of `votes`, `sparse`, `scores` and `points` is set.
    """

    names: tuple[str, ...]
    sheet: Sheet
    """The members table, with a row for each member."""
    votes: Votes | None = None
    """Answers that are labels, with a truth for each example."""
    points: Points | None = None
    cost_column: str = "cost"
    """The column of the members table that `cost` reads."""
    table_notes: tuple[str, ...] = ()
    """What was noticed while the tables were read. `notes` has these and more."""
    sampling: Sampling = field(default_factory=Sampling)
    """The examples' weights, groups and times, and which of their truths are real."""
    reading: Reading = field(default_factory=Reading)
    """The options that the votes were read with."""
    source: str = "the votes"
    """What messages call the votes table."""
    sparse: SparseVotes | None = None
    """In place of `votes`, where a blank means that the member was not asked."""
    whole: "Pool | None" = None
    """If examples were left out because nothing could stand in for their truth: the pool with them."""
    scores: Scores | None = None
    """In place of `votes`, where answers have scores and there is no truth."""
    inputs: Inputs | None = None
    carried_inputs: Inputs | None = None
    """Inputs that came with the logs. They count only once the option `inputs` names them."""
    first_sample: tuple[int, ...] = ()
    """By position: that of the same member's first sample. Empty unless some member has several."""
    seconds: Floats | None = None
    """Members × examples: how long each call took, or NaN. None if the table has no `NAME_seconds`."""

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<Pool of {listed(self.names)}, with {self.examples:,} examples>"

    @property
    def examples(self) -> int:
        recorded = self.replies or self.points or self.sparse
        return len(recorded.truth) if recorded else 0

    @property
    def weights(self) -> Floats | None:
        """What each example counts for; None if all count alike."""
        return self.sampling.weights

    @property
    def groups(self) -> Ints | None:
        """A number for each example, which is the same for examples that are not independent."""
        return self.sampling.groups

    @property
    def quorum(self) -> int:
        """The fewest answers that make a decision."""
        return self.reading.quorum

    @cached_property
    def name_rank(self) -> Ints:
        """Each member's place when sorted by name, which breaks any tie that remains."""
        return np.argsort(sorted(range(len(self)), key=lambda place: sample_in(self.names[place])))

    @cached_property
    def cost(self) -> Floats:
        """The column `cost`, or else the one that the budget names. Without either, every member costs 1."""
        return self._amounts(self.cost_column) if self.sheet.has(self.cost_column) else np.ones(len(self))

    @cached_property
    def accuracy(self) -> Floats:
        """Each member's share of right votes, or its mean score; or else the column `accuracy`."""
        accuracy = self._accuracy_by_column()
        if not self.first_sample:
            return accuracy
        # A member's samples are exchangeable, so they share their mean.
        firsts = np.array(self.first_sample)
        return np.asarray(np.bincount(firsts, accuracy)[firsts] / np.bincount(firsts)[firsts])

    def _accuracy_by_column(self) -> Floats:
        if self.scores:
            return self.scores.means(self.weights)
        if self.sparse:
            return self.sparse.accuracy(len(self), self.weights)
        if self.votes:
            hits = (answers == self.votes.truth for answers in self.votes.codes)
            if (weights := self.weights) is None:
                return np.array([np.count_nonzero(is_right) for is_right in hits]) / self.examples
            right = np.array([weights[is_right].sum() for is_right in hits])
            return np.asarray(np.minimum(right / weights.sum(), 1))
        return self.sheet.fractions("accuracy")

    @property
    def has_accuracy(self) -> bool:
        """Whether `accuracy` can be read. An objective that does not need it runs without."""
        try:
            return self.accuracy is not None
        except VotesackError:
            return False

    @property
    def notes(self) -> list[str]:
        """What a reader of any result should know about the tables."""
        if self.sheet.has("cost"):
            return [*self.table_notes]
        stand_in = f"costs are those of {quoted(self.cost_column)}"
        outcome = stand_in if self.sheet.has(self.cost_column) else "each member costs 1"
        return [*self.table_notes, f"There is no column `cost`, so {outcome}."]

    def column(self, name: str) -> Floats:
        """Any column of the members table, as numbers."""
        return self.sheet.numbers(name)

    def texts(self, name: str) -> list[str]:
        """Any column of the members table, as trimmed text."""
        return self.sheet.text(name)

    def answers(self, member: int) -> Answers:
        """The member's recorded answers, in a pool with votes or scores."""
        assert self.replies is not None
        return self.replies.answers(member)

    def call_costs(self, member: int) -> Floats | None:
        """What each of the member's calls cost, with `cost` for a blank; None if all are blank."""
        recorded = self.answers(member).cost
        return None if recorded is None else np.nan_to_num(recorded, nan=self.cost[member])

    def call_seconds(self, member: int) -> Floats | None:
        """How long each of the member's calls took; None if all are blank.

        A blank counts as its slowest call, since the calls that go unmeasured are often those that timed out.
        """
        if self.seconds is None or np.isnan(recorded := self.seconds[member]).all():
            return None
        return np.asarray(np.nan_to_num(recorded, nan=np.nanmax(recorded)))

    @cached_property
    def mean_cost(self) -> Floats:
        """Each member's mean cost on the recorded examples. It is `cost` unless calls have their own."""
        costs = self.cost.copy()
        for member in self.replies.detailed if self.replies else ():
            if (recorded := self.call_costs(member)) is not None:
                costs[member] = np.average(recorded, weights=self.weights)
        return costs

    def costs(self, name: str) -> Floats:
        """A column that a budget limits, so none of it may be negative."""
        if name.casefold() != "cost":
            return self._amounts(name)
        lookalikes = [title for title in self.sheet.header if "cost" in title.casefold()]
        if lookalikes and not self.sheet.has("cost"):
            raise VotesackError(
                f"{self.sheet.source}: there is no column 'cost', but there is {listed(lookalikes)}; "
                "rename it, or name it in the budget (to limit the head count, use `max_members`)"
            )
        return self.cost

    def take(self, rows: Ints) -> "Pool":
        """The same members with only these examples. Accuracies are counted anew."""
        parts = ("votes", "points", "sparse", "scores", "inputs", "carried_inputs", "sampling")
        taken = {name: part.take(rows) for name in parts if (part := getattr(self, name))}
        seconds = None if self.seconds is None else self.seconds.take(rows, axis=1)
        return replace(self, **taken, seconds=seconds, whole=None)

    def samples_of(self, member: int) -> list[int]:
        """The positions of all samples of the member at this one, in order."""
        if not self.first_sample:
            return [member]
        first = self.first_sample[member]
        return list(range(first, first + self.first_sample.count(first)))

    @cached_property
    def is_repeat(self) -> NDArray[np.bool_]:
        """By position: whether it is a second or later sample."""
        positions = np.arange(len(self))
        return np.asarray(positions != (self.first_sample or positions))

    def with_samples(self, counts: Sequence[int]) -> "Pool":
        """For a pool without examples: each member in as many places as it has samples."""
        if max(counts) == 1:
            return self
        names = [title for pair in zip(self.names, counts, strict=True) for title in titles_of(*pair)]
        if len(set(names)) < len(names):
            raise VotesackError(f"{self.sheet.source}: a member is named as another's sample is; rename it")
        firsts = np.repeat(np.cumsum([0, *counts[:-1]]), counts).tolist()
        sheet = self.sheet.take(np.repeat(range(len(self)), counts).tolist())
        return replace(self, names=tuple(names), sheet=sheet, first_sample=tuple(firsts))

    def rearranged(self, sources: Ints) -> "Pool":
        """With the answers of the members at `sources`, which has a position for each one, or each cell."""
        assert self.replies is not None
        cells = np.broadcast_to(sources.reshape(len(sources), -1), (len(sources), self.examples))
        replies = self.replies.gathered(cells)
        seconds = None if self.seconds is None else np.take_along_axis(self.seconds, cells, axis=0)
        scores = self.scores and self.scores.gathered(cells, replies)
        return replace(self, votes=None if scores else replies, scores=scores, seconds=seconds, whole=None)

    def first_samples(self, of: int | None = None) -> "Pool":
        """This pool with each member, or the one at this position, asked only once."""
        is_kept = ~self.is_repeat | (of is not None and np.array(self.first_sample) != self.first_sample[of])
        kept = np.flatnonzero(is_kept)
        firsts = np.searchsorted(kept, np.array(self.first_sample)[kept]).tolist()
        pool = replace(
            self.rearranged(kept), first_sample=tuple(firsts) if self.is_repeat[kept].any() else ()
        )
        names = tuple(self.names[member] for member in kept)
        scores = pool.scores and replace(pool.scores, replies=replace(pool.scores.replies, labels=names))
        return replace(pool, names=names, sheet=self.sheet.take(kept.tolist()), scores=scores)

    def with_earlier_samples(self, members: Iterable[int]) -> list[int]:
        """These positions, ascending, and those of the samples that must be asked before them."""
        return sorted({own for member in members for own in self.samples_of(member) if own <= member})

    def positions(self, names: Iterable[str]) -> list[int]:
        """Where the named members stand in the pool, ascending."""
        known = self._places
        found: set[int] = set()
        for given in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
            name = clean(to_text(given))
            # A member's name stands for its first sample.
            name = first if name not in known and (first := f"{name}#1") in known else name
            if name not in known:
                raise VotesackError(f"unknown member {quoted(name)}; {suggestion(name, known)}")
            if known[name] in found:
                raise VotesackError(f"the member {quoted(name)} is named twice")
            found.add(known[name])
        if not found:
            raise VotesackError("name at least one member")
        return sorted(found)

    def require(self, needs: Iterable[str], by: str) -> None:
        """Raise unless the pool has all of `needs`, which is as in `Objective.needs`."""
        for need in needs:
            if need == "votes" and self.sparse:
                raise VotesackError(
                    f'{by} needs answers side by side, so it does not go with `missing="unasked"`'
                )
            if need == "votes" and self.scores:
                raise VotesackError(
                    f"{by} needs answers that can be compared with a truth, and this table has scores"
                )
            if need == "scores" and not self.scores:
                raise VotesackError(f"{by} needs a votes table with scores, and without the column 'truth'")
            if need == "votes" and not self.votes:
                hint = "; this one holds points, which are for 'measured-points'" if self.points else ""
                raise VotesackError(f"{by} needs a votes table with the column 'truth'{hint}")
            if need == "points" and not self.points:
                raise VotesackError(f"{by} needs a votes table with the columns 'truth_x' and 'truth_y'")
            if need == "accuracy":
                _ = self.accuracy
            elif need not in ("votes", "points", "scores"):
                self.column(need)

    def priced_for(self, budget: object) -> "Pool":
        """Without a column `cost`, the costs are in the column that the budget names first, or as a price."""
        limited = list(budget) if isinstance(budget, Mapping) else []
        named = [column for column in limited if fold(column) == "cost"]
        if not named and not self.sheet.has("cost"):
            named = sorted(limited, key=lambda column: not re.search("cost|price", fold(column)))
        return replace(self, cost_column=named[0]) if named and named[0] != self.cost_column else self

    @property
    def replies(self) -> Votes | None:
        """Every member's reply on every example, whether a truth or scores judge them."""
        return self.scores.replies if self.scores else self.votes

    def hits(self, member: int) -> Floats:
        """By example: the member's score, or else whether it is right. An unknown score is its mean."""
        if self.scores:
            return np.asarray(np.nan_to_num(self.scores.values[member], nan=self.accuracy[member]))
        assert self.votes is not None
        return np.asarray(self.votes.codes[member] == self.votes.truth, dtype=float)

    def with_all_inputs(self) -> "Pool":
        """This pool with `carried_inputs` as its inputs, for an ensemble that says which it reads."""
        return replace(self, inputs=self.carried_inputs) if self.carried_inputs else self

    def noted(self, *notes: str) -> "Pool":
        """This pool with further `table_notes`."""
        return replace(self, table_notes=(*self.table_notes, *notes)) if notes else self

    def answered(self) -> Votes | SparseVotes | None:
        """The answers that are labels: `votes`, or else `sparse`."""
        return self.votes or self.sparse

    def with_answers(self, answers: Votes | SparseVotes) -> "Pool":
        """This pool with other answers in place of `answered()`."""
        return replace(self, votes=answers) if isinstance(answers, Votes) else replace(self, sparse=answers)

    def verified(self) -> "Pool":
        """If something stands in for the truth: the examples with a real one, weighted to stand for all."""
        sampling, answered = self.sampling, self.answered()
        known, verified = sampling.known, sampling.verified
        if known is None or verified is None or answered is None:
            return self
        if (weights := sampling.verification) is not None:
            weights = weights if sampling.weights is None else weights * sampling.weights
            sampling = replace(sampling, weights=weights, verification=None)
        with_real_truths = self.with_answers(replace(answered, truth=known))
        return replace(with_real_truths, sampling=sampling).take(np.flatnonzero(verified))

    @property
    def has_only_inferred_truths(self) -> bool:
        """Whether every truth comes from the members' agreement, so that none can test a claim."""
        return self.reading.infer_truth and self.sampling.known is None

    def sample(self, most: int) -> "Pool":
        """This pool with at most so many examples: the same random ones each time."""
        return self if self.examples <= most else self.take(random_rows(self.examples, most))

    def contents(self) -> list[object]:
        """All that can change a result, as arrays and plain data."""
        parts: list[object] = [self.sheet.header, list(map(list, self.sheet.cells))]
        if self.points:
            parts += [self.points.xy, self.points.truth]
        if self.sparse:
            parts += vars(self.sparse).values()
        if replies := self.replies:
            parts += [replies.codes, replies.truth, replies.labels]
            for member, answers in replies.detailed.items():
                # The keys of stored runs cover only the parts that their answers have.
                figures = list(vars(answers).values())
                parts += [member, *(figures[:-1] if answers.fingerprints is None else figures)]
        if self.scores:
            parts += [part for part in (self.scores.values, self.scores.refused) if part is not None]
        parts += [] if self.seconds is None else [self.seconds]
        for column in self.inputs.columns.values() if self.inputs else ():
            parts.append(column.tolist() if column.dtype == object else column)
        sampling = self.sampling
        columns = [sampling.weights, sampling.groups, sampling.time, sampling.known]
        return parts + ([self.reading.given, *columns] if self.reading.given else [])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def _amounts(self, name: str) -> Floats:
        values = self.column(name)
        self.sheet.refuse(name, values < 0, "is negative")
        self.sheet.refuse(name, values > 1e300, "is too large to add up")
        return values


def has_too_few_periods(pool: Pool) -> bool:
    """Whether the examples have times, but too few different ones to tell how a figure varies."""
    time = pool.sampling.time
    return time is not None and bool(periods_of(time, pool.groups).max() + 1 < FEWEST_PERIODS)


def members_trend(pool: Pool) -> float:
    """Where the members' mean accuracy is heading; 0 if that may be noise.

    All members on all rows show a trend long before one ensemble's few mistakes do.
    """
    if pool.sampling.time is None:
        return 0.0
    pool = pool.verified()
    time = pool.sampling.time
    if pool.replies is None or time is None:
        return 0.0
    hits = sum(map(pool.hits, range(len(pool)))) / len(pool)
    influences = np.bincount(periods_of(time, pool.groups), hits - np.mean(hits)) / pool.examples
    return forecast_shift(influences) if has_trend(influences) else 0.0

"""Members plus a decision rule: what a selection leaves behind to be used."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack import _limits
from votesack._config import Config, as_user_error
from votesack._discs import largest_groups
from votesack._errors import VotesackError, printable, quoted
from votesack._io.documents import read_document, refuse_newer
from votesack._io.labels import LabelCodes
from votesack._io.sheet import to_text
from votesack._io.table import TableSource
from votesack._io.votes import read_answers, read_points
from votesack._io.writing import readable_json, write_atomically
from votesack._pool import ABSTAIN, Pool, Votes
from votesack._serving.rules import Disc, Rule, Vote
from votesack._serving.tally import Tally
from votesack._types import Floats, Ints, Members

FORMAT_VERSION = 1

Decision = str | tuple[float, float] | None


class Ensemble(Config):
    """A label per example, or a point for detectors; None where there is no decision."""

    format_version: Literal[1]
    members: Annotated[list[str], Field(min_length=1)]
    """Names, in the pool's order."""
    costs: list[Annotated[float, Field(ge=0)]]
    priority: list[str]
    """The members by falling accuracy, which settles ties."""
    order: list[str]
    """The order in which `decide` asks them."""
    rule: Annotated[Rule, Field(discriminator="kind")]

    @model_validator(mode="after")
    def _is_about_one_set_of_members(self) -> Self:
        lists: list[Any] = [self.priority, self.order]
        if isinstance(self.rule, Vote):
            lists += [] if self.rule.weights is None else [self.rule.weights]
            lists += [self.rule.tables] if self.rule.labels or self.rule.tables else []
        names = sorted(set(self.members))
        if any(sorted(it) != names for it in [self.members, *lists]) or len(self.costs) != len(names):
            raise ValueError(
                "members, costs, priority, order, weights and tables must cover the same members"
            )
        return self

    @classmethod
    def of(cls, pool: Pool, members: Members, rule: Rule, errors: Sequence[float] | None = None) -> Self:
        """For these positions in a pool. `errors` rank the members for ties; by default, accuracies do."""
        names, costs = [pool.names[member] for member in members], pool.cost[list(members)].tolist()
        ranking = -pool.accuracy[list(members)] if errors is None else errors
        priority = [name for _, name in sorted(zip(ranking, names, strict=True))]
        order = sorted(priority, key=dict(zip(names, costs, strict=True)).__getitem__)
        return cls(format_version=1, members=names, costs=costs, priority=priority, order=order, rule=rule)

    def predict(self, votes: TableSource) -> list[Decision]:
        """A decision for each row of a votes table, which needs only the members' columns."""
        return self._predict(votes)[1]

    def decide(self, ask: Callable[[str], Any]) -> Decision:
        """Call `ask(name)` for one member at a time, and stop once the rest cannot change the answer.

        `ask` returns the member's label, or None to abstain. A detector returns (x, y); since the mean of a
        group depends on every vote, all detectors are asked.
        """
        if not callable(ask):
            raise VotesackError("decide takes a function from a member's name to its answer")
        return self.decide_many(lambda name, _: [ask(name)], 1)[0]

    def decide_many(self, ask: Callable[[str, Ints], Sequence[Any]], examples: int) -> list[Decision]:
        """`decide` for a batch: `ask(name, rows)` gives the answers on the rows still undecided."""
        rows = np.arange(examples)

        def answers(name: str, wanted: Ints) -> Sequence[Any]:
            given = ask(name, wanted)
            if len(given) != len(wanted):
                raise VotesackError(f"{quoted(name)} gave {len(given)} answers for {len(wanted)} rows")
            return given

        if isinstance(self.rule, Disc):
            points = {name: [_point(name, it) for it in answers(name, rows)] for name in self.order}
            xy = np.array([points[name] for name in self.priority]).reshape(len(points), examples, 2)
            return _as_tuples(self._centres(xy))
        coder = LabelCodes(self.rule.labels)
        decisions, _ = self._ask_in_turn(
            lambda name, it: [coder[to_text(a)] for a in answers(name, it)], examples
        )
        return _as_labels(decisions, coder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small JSON file that `votesack.load` reads."""
        write_atomically(Path(path), readable_json(self.model_dump(mode="json")))

    def right_on(self, pool: Pool) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """Whether the decision is right, for each recorded example of a pool that has these members."""
        pool.require(["votes"], "checking an ensemble")
        codes, truth = self._recoded(pool)
        return np.asarray(self._tally().outcome(codes)[0] == truth)

    def _predict(self, votes: TableSource) -> tuple[list[str] | None, list[Decision]]:
        """Also gives the tasks, if the table is in long form."""
        if isinstance(self.rule, Disc):
            return None, _as_tuples(self._centres(read_points(votes, self.priority)))
        coder = LabelCodes(self.rule.labels)
        tasks, codes = read_answers(votes, self.order, coder)
        return tasks, _as_labels(self._tally().outcome(codes)[0], coder)

    def _tally(self) -> Tally:
        assert isinstance(self.rule, Vote)
        return Tally(self.rule, self.order, self.priority)

    def _recoded(self, pool: Pool) -> tuple[Ints, Ints]:
        """The members' recorded answers, in the order of asking, and the truth, in this rule's codes."""
        assert isinstance(self.rule, Vote)
        assert isinstance(pool.votes, Votes)
        codes, truth = pool.votes.codes[[pool.positions(name)[0] for name in self.order]], pool.votes.truth
        if not self.rule.labels:
            return codes, truth
        coder = LabelCodes(self.rule.labels)
        ours = np.array([*map(coder.__getitem__, pool.votes.labels), ABSTAIN], dtype=np.int32)
        return ours[codes], ours[truth]

    def _ask_in_turn(self, ask: Callable[[str, Ints], Any], examples: int) -> tuple[Ints, float]:
        """The decisions' codes, and the total cost of the questions asked."""
        tally, cost_of = self._tally(), dict(zip(self.members, self.costs, strict=True))
        codes = np.empty((len(self.order), examples), dtype=np.int32)
        decisions, rows, spent = np.full(examples, ABSTAIN), np.arange(examples), 0.0
        sway = np.zeros(examples, dtype=np.int64)
        for place, name in enumerate(self.order):
            if not rows.size:
                break
            codes[place, rows] = ask(name, rows)
            spent += cost_of[name] * len(rows)
            sway[rows] += tally.sway[place] * (codes[place, rows] != ABSTAIN)
            # A tally goes over all answers so far, so a large ensemble cannot afford one after each member.
            if (ripe := rows[sway[rows] >= tally.sway_needed[place]]).size:
                decisions[ripe], final = tally.outcome(codes[: place + 1, ripe])
                rows = np.setdiff1d(rows, ripe[final], assume_unique=True)
        return decisions, spent

    def _centres(self, xy: Floats) -> Floats:
        """For points in the order of `priority`. NaN where nobody voted."""
        assert isinstance(self.rule, Disc)
        _limits.DISC_SIZE.check(len(xy), "the ensemble")
        rows, _, means = largest_groups(xy, self.rule.diameter)
        voted, first = np.unique(rows, return_index=True)
        centres = np.full((xy.shape[1], 2), np.nan)
        centres[voted] = means[first]
        return centres


def _point(name: str, answer: Any) -> tuple[float, float]:
    try:
        x, y = (np.nan, np.nan) if answer is None else answer
        return float(x), float(y)
    except (TypeError, ValueError):
        raise VotesackError(
            f"{quoted(name)} answered {quoted(answer)}; it should be (x, y) or None"
        ) from None


def _as_labels(codes: Ints, coder: LabelCodes) -> list[Decision]:
    labels: list[Decision] = [*coder.labels, None]
    return [labels[code] for code in codes.tolist()]


def _as_tuples(points: Floats) -> list[Decision]:
    return [None if x != x else (x, y) for x, y in points.tolist()]


def load(path: str | os.PathLike[str]) -> Ensemble:
    """Read an ensemble that `Ensemble.save` or `votesack select --out` wrote."""
    name = printable(str(path))
    document = read_document(Path(path), _limits.ENSEMBLE_BYTES, syntax=".json")
    if type(document.get("format_version")) is not int:
        raise VotesackError(f"{name}: it is not a saved ensemble, since it has no format_version")
    refuse_newer(document, FORMAT_VERSION, path)
    try:
        with as_user_error():
            ensemble = Ensemble.model_validate(document, strict=True)
        # A saved file spells out every field, so a missing one is damage and must not fall to its default.
        if missing := type(ensemble.rule).model_fields.keys() - ensemble.rule.model_fields_set:
            raise VotesackError(f"rule.{min(missing)}: is required")
    except VotesackError as error:
        raise VotesackError(f"{name}: the ensemble is damaged: {error}") from None
    return ensemble

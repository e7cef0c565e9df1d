"""Exchanges on the best ensemble: one member for several outsiders, or several members for one.

A move's error is guessed as if the members' gains and losses added up. Only the few best are scored.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from votesack.plugin import Floats, Ints
from votesack_plugins.selectors.stepwise._steps import LARGE, Steps, without_each

# For each unit of `width`: the moves that are scored, and the outsiders that are tried in each kind of move.
_MOVES_SCORED, _OUTSIDERS_TRIED = 2, 4


class _Move(NamedTuple):
    guess: float
    members: tuple[int, ...]


def exchanged(steps: Steps) -> bool:
    """Whether a round of exchanges found a better ensemble."""
    search = steps.search
    before = search.best
    members = steps.best_members()
    outsiders = steps.outsiders(members)
    if before is None or not outsiders.size or not 2 <= len(members) <= LARGE:
        return False
    added = steps.guesses_with(members, outsiders)
    # Members × outsiders: the error with the one in place of the other.
    swapped = np.array([steps.guesses_with(rest, outsiders) for rest in without_each(members)])
    moves = [
        *_one_leaves(steps, members, outsiders, swapped),
        *_one_joins(steps, members, outsiders, added, swapped),
    ]
    promising = dict.fromkeys(
        move.members for move in sorted(moves, key=lambda move: move.guess) if move.guess < before.error
    )
    for ensemble in list(promising)[: _MOVES_SCORED * steps.width]:
        if search.best is before:
            search.consider(ensemble)
    return search.best is not before


def _one_leaves(steps: Steps, members: list[int], outsiders: Ints, swapped: Floats) -> Iterator[_Move]:
    """The outsiders that gain most fill its room."""
    for rest, error, guesses in zip(
        without_each(members), steps.guesses_without(members), swapped, strict=True
    ):
        gains = dict(zip(outsiders.tolist(), (error - guesses).tolist(), strict=True))
        fitting = steps.search.budget.additions(rest, outsiders[guesses < error]).tolist()
        best_first = sorted(fitting, key=gains.__getitem__, reverse=True)
        larger = steps.filled(rest, best_first[: _OUTSIDERS_TRIED * steps.width])
        yield _Move(error - sum(gains[joiner] for joiner in larger[len(rest) :]), tuple(sorted(larger)))


def _one_joins(
    steps: Steps, members: list[int], outsiders: Ints, added: Floats, swapped: Floats
) -> Iterator[_Move]:
    """The members that are missed least for their price make room for it."""
    for place in np.argsort(added, kind="stable")[: _OUTSIDERS_TRIED * steps.width]:
        harms = swapped[:, place] - added[place]
        most_missed = [members[other] for other in np.argsort(-harms / steps.price[members], kind="stable")]
        kept = steps.filled([int(outsiders[place])], most_missed)
        lost = harms[[member not in kept for member in members]].sum()
        yield _Move(added[place] + lost, tuple(sorted(kept)))

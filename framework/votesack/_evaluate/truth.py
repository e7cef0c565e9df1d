"""Truths from the members' agreement, checked against those that are known.

Dawid and Skene's method can lock on to mistakes that most members share, and a few anchored rows do not pull
it away. So where a vote that is fitted to the known truths predicts them better, that vote takes its place.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._evaluate.candidates import Candidates
from votesack._evaluate.dawid_skene import Posterior, dawid_skene
from votesack._evaluate.fitted_vote import FittedVote

# On fewer, neither method could be told from the other.
_FEWEST_TRUTHS_TO_COMPARE = 10
# The fitted vote must lead by this many standard errors. The bar is low, since a close call costs little.
_LEAD_TO_OVERRULE = 1.0
# About so many random truths tell two methods apart that differ widely.
_TRUTHS_THAT_SETTLE_IT = 100
# The share of the examples on which the method overturns the majority. On public pools where both do about
# equally well, it is mostly under this.
_WIDE_DISAGREEMENT = 0.1


@dataclass(frozen=True)
class Inference:
    posterior: Posterior
    blind: Posterior
    """From the answers alone. Labelling more rows does not move it."""
    notes: list[str]


def infer_blind(votes: SparseVotes, members: int) -> Posterior:
    return dawid_skene(replace(_valid(votes), truth=np.full(len(votes.truth), ABSTAIN)), members)


def infer(votes: SparseVotes, members: int) -> Inference:
    votes, blind = _valid(votes), infer_blind(votes, members)
    known = np.flatnonzero(votes.truth >= 0)
    if len(known) >= _FEWEST_TRUTHS_TO_COMPARE and votes.codes.size:
        vote = FittedVote(votes, members)
        theirs = blind.codes[known] == votes.truth[known]
        ours = vote.cross_validated() == votes.truth[known]
        if _leads(ours, theirs):
            note = (
                f"The members' agreement gets {theirs.mean():.0%} of the known truths right, and a vote "
                f"fitted to them {ours.mean():.0%}, cross-validated. So that vote infers the rest."
            )
            return Inference(vote.posterior(), blind, [note])
    posterior = dawid_skene(votes, members) if known.size else blind
    overturned = _share_overturned(votes, posterior.codes)
    if len(known) >= _TRUTHS_THAT_SETTLE_IT or overturned < _WIDE_DISAGREEMENT:
        return Inference(posterior, blind, [])
    note = (
        f"On {overturned:.0%} of the examples, the inferred label is not the majority's. Either a few "
        "members know better, or related ones share their mistakes, and agreement cannot tell which. "
        f"About {_TRUTHS_THAT_SETTLE_IT} truths on random rows would."
    )
    return Inference(posterior, blind, [note])


def labelling_order(uncertainty: Floats) -> Ints:
    """In turn, the most uncertain row that is left and a random one."""
    by_uncertainty = iter(np.argsort(-uncertainty, kind="stable").tolist())
    by_lot = iter(np.random.default_rng(0).permutation(len(uncertainty)).tolist())
    order: dict[int, None] = {}
    while len(order) < len(uncertainty):
        source = by_lot if len(order) % 2 else by_uncertainty
        order[next(row for row in source if row not in order)] = None
    return np.array(list(order), dtype=np.intp)


def _valid(votes: SparseVotes) -> SparseVotes:
    valid = votes.codes >= 0
    codes = votes.codes[valid].astype(np.intp)
    return replace(votes, members=votes.members[valid], examples=votes.examples[valid], codes=codes)


def _leads(ours: NDArray[np.bool_], theirs: NDArray[np.bool_]) -> bool:
    """McNemar's test."""
    return int(ours.sum()) - int(theirs.sum()) > _LEAD_TO_OVERRULE * math.sqrt(np.sum(ours != theirs))


def _share_overturned(votes: SparseVotes, inferred: Ints) -> float:
    """Of the answered examples without a truth: those where another label has more votes."""
    candidates = Candidates(votes)
    counts = np.bincount(candidates.of_answer)
    most = np.zeros(len(inferred))
    np.maximum.at(most, candidates.examples, counts)
    ours = np.bincount(votes.examples, votes.codes == inferred[votes.examples], len(inferred))
    counted = (most > 0) & (votes.truth < 0)
    return float(np.mean(ours[counted] < most[counted])) if counted.any() else 0.0

"""Labelling a file so that a promised share of its labels is what a reference member would have said.

1. The *pilot* asks the reference and the cheaper members about a few random rows, and drops members as it
   goes. Cascades of the rest are learned from it.
2. A cascade *proposes* labels for the other rows, a round at a time, so that little money is ever at risk.
3. The *test* goes down the proposals from the surest, and asks the reference about each with the chance f.
   It keeps the others, until it has caught c differences.
4. The reference *mends* every row that was not kept.

The promise allows E labels that differ. Each label is fixed before its coin is tossed, so each difference is
caught with the chance f, whatever the members and the learner do. The promise breaks only if E + 1 pass
before c are caught, and c is the largest number with

    P(Binomial(E + c, f) < c) ≤ RISK

Nothing here makes a call. Money is counted in calls to the reference.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.policy.ensemble import Ensemble
from votesack.policy.replay import Replay
from votesack.selection import imitation
from votesack.selection.imitation import HIGHEST_BILL, HIGHEST_COST, OPTIMISM, PRIOR_CATCHES, ROWS_FOR_COSTS

RISK = 0.07
"""The chance that the promise breaks. It leaves a margin under the stated 10%, since the bound is exact."""
MOST_LOSS = 0.025
"""What the cheaper members may cost beyond all that they have saved, as a share of the reference's bill."""
PILOT_MONEY = 0.018
"""The pilot's part of that. The rest pays for the first round."""

# The pilot has this many times rows^(2/3), which balances what examples cost against what they teach.
_PILOT_ROWS = 0.7
_FEWEST_PILOT_ROWS, _MOST_PILOT_ROWS = 24, 4000
# By the pilot's rows after a stage: the share of its money that the stage may take. The last may take all.
# The first two only tell what calls cost.
_STAGES = {1: 0.2, 3: 0.2, **dict.fromkeys([16, 32, 64, 128, 256, 1024], 2 / 3)}
_LEAST_LEFT = PILOT_MONEY / 2
_RATES: list[float] = np.geomspace(0.001, 0.4, 30).tolist()
# Cheap members show their doubt by disagreeing, so the pilot keeps so many of the best, within this cost.
_BEST_FEW, _COST_OF_THE_FEW = 3, 0.3
# The test's rate must suit a cascade that differs this many times as often as the pilot predicts.
_OPTIMISMS = (1, 2, 4)
# A cascade's further members gain less on new rows than in the pilot, so its cost is marked up.
_COST_MARKUP = 1.25
# An early round uses only this part of its share of the catches. The last one chooses among all that is left.
_PACE = 0.45
# As a share of the rows. If the money at hand pays for less, the cheaper members are given up.
_SMALLEST_ROUND = 0.01
_TINY = 1e-12


class Asker(ABC):
    """Makes the calls about a file's distinct rows, which are numbered in a random order."""

    @abstractmethod
    def survey(self, rows: int, members: Sequence[str]) -> Pool | None:
        """Ask these members and the reference about the first rows. None if the reference answers none."""

    @abstractmethod
    def propose(self, ensemble: Ensemble, rows: Ints) -> Floats:
        """Label the rows by the ensemble. Returns each label's chance of differing; NaN if there is none."""

    @abstractmethod
    def test(self, rows: Ints) -> NDArray[np.bool_]:
        """Label the rows by the reference. Returns where that differs from what was proposed."""

    @abstractmethod
    def paid(self) -> tuple[Floats, float]:
        """What the reference has cost on each row, or NaN; and what all others have cost together."""


class CheaperMember(NamedTuple):
    """A member beside the reference: the cost of its call, or 0 until that is known, and its samples."""

    cost: float
    samples: int


class Comparison(NamedTuple):
    """In money: what the reference alone would cost, and how much more it comes to if it labels the rest."""

    alone: float
    excess: float


class Proposer:
    """A cascade that was replayed on the pilot. `price` is the reference's mean cost."""

    def __init__(self, replay: Replay, price: float) -> None:
        self.ensemble = replay.ensemble
        self.cost = replay.mean_cost / price
        doubts = np.sort(1 - np.nan_to_num(replay.served.confidence))
        # For each share of the rows, from the surest: the differences that it is expected to hold, per row.
        self._shares = np.linspace(0, 1, len(doubts) + 1)
        self._differences = np.append(0, doubts.cumsum()) / len(doubts)

    def kept(self, differences: float) -> float:
        """The share of its labels that can be kept, with so many differences for each row."""
        return float(np.interp(differences, self._differences, self._shares))

    def bill(self, differences: float, rate: float, markup: float = 1.0) -> float:
        """A row's mean cost, with the test and the mending."""
        return self.cost * markup + 1 - self.kept(differences) * (1 - rate)


def catches_allowed(differences: int, rate: float) -> int:
    """c in the formula above: the test stops at this catch. With 0, no label may be kept."""
    from scipy.special import bdtr

    catches = np.arange(1, int(2 * rate * differences / (1 - rate)) + 3)
    return int((bdtr(catches - 1, differences + catches, rate) <= RISK).sum())


class AgreementTest:
    """Step 3, which alone carries the promise. All else in this module only keeps the bill down.

    Attributes:
        is_kept: By row: whether its proposed label stands.
        is_sampled: By row: whether the reference was asked about it among the kept ones.
    """

    def __init__(self, copies: Ints, rng: np.random.Generator) -> None:
        self.rate = 0.0
        self.catches_left = 0
        self.is_kept = np.zeros(len(copies), dtype=bool)
        self.is_sampled = np.zeros(len(copies), dtype=bool)
        self._copies = copies
        self._rng = rng
        self._caught = 0
        # By kept row: how many differences had been caught before it.
        self._caught_before = np.zeros(len(copies), dtype=np.int32)

    def allow(self, differences: int) -> None:
        """Set E. Lowering it later takes back the labels that were kept after the new last catch."""
        catches = catches_allowed(differences, self.rate)
        self.catches_left = max(catches - self._caught, 0)
        self.is_kept &= self._caught_before < catches

    def run(self, asker: Asker, rows: Ints, most_rows: int, most_catches: float) -> tuple[Ints, Ints]:
        """Go down the rows, within these limits. Returns how often each was sampled, and caught differing."""
        heads = self._rng.binomial(self._copies[rows], self.rate)
        caught = heads.copy()
        caught[heads > 0] *= asker.test(rows[heads > 0])
        # Only earlier coins decide where it stops. A row beyond that gets a new coin if it comes up again.
        before = caught.cumsum() - caught
        is_passed = (before < min(most_catches, self.catches_left)) & (np.arange(len(rows)) < most_rows)
        self.is_kept[rows[is_passed & (heads == 0)]] = True
        self.is_sampled[rows[is_passed & (heads > 0)]] = True
        self._caught_before[rows] = self._caught + before
        self._caught += (catches := int(caught[is_passed].sum()))
        self.catches_left = max(self.catches_left - catches, 0)
        return heads, caught


class LabellingPlan:
    """The steps at the top of this module. `run` takes the first three.

    Attributes:
        members: The candidates that are left, the most promising first.
        pilot_rows: The most that the pilot asks about.
        pool: The pilot's, with the reference's answers as its truths.
        forecast: Of the whole file's bill, in money, once the pilot is over.
        setback: Why the reference labels rows that no cheaper member was asked about, if it does.
    """

    def __init__(
        self,
        reference: str,
        candidates: Mapping[str, CheaperMember],
        copies: Ints,
        promise: float,
        rng: np.random.Generator,
    ) -> None:
        """`copies` says how often the file holds each row."""
        self._reference = reference
        self._candidates = dict(candidates)
        self._copies = copies
        self._mean_copies = float(copies.mean())
        self.promise = promise
        self._rows = rows = len(copies)
        self._allowed = self._allowed_among(int(copies.sum()))
        wanted = max(round(_PILOT_ROWS * rows ** (2 / 3)), _FEWEST_PILOT_ROWS)
        self.pilot_rows = min(wanted, _MOST_PILOT_ROWS, rows)
        self.pool: Pool | None = None
        self.test = AgreementTest(copies, rng)
        self.forecast: float | None = None
        self.setback = ""
        cheap = (name for name, own in candidates.items() if own.cost <= HIGHEST_COST)
        self.members = sorted(cheap, key=candidates.__getitem__)
        if not self.members:
            self.setback = "no other member is clearly cheaper"
        elif 2 * self.pilot_rows > rows or not catches_allowed(self._allowed, _RATES[-1] / self._mean_copies):
            self.members, self.setback = [], "the file is too small to test so high a promise for less"
        # By row: the chance that its label differs, while that is proposed and not yet tested.
        self._doubts = np.full(rows, np.nan)
        # Over all sampled rows: the differences that were found, and those that were predicted.
        self._found, self._predicted = OPTIMISM * PRIOR_CATCHES, float(PRIOR_CATCHES)
        # What was spent beyond the pilot's money on finding out what members cost.
        self._written_off = 0.0

    def run(self, asker: Asker) -> None:
        done = self._pilot(asker)
        if self.pool is None or not self.members:
            self.setback = self.setback or "no cheaper member was of use in the pilot"
            return
        proposers = self._proposers(self.pool)
        # The promise is about labels, and the reference may leave rows without one.
        answered = self.pool.examples / done
        self._allowed = int(self._allowed * max(0, answered - math.sqrt(answered * (1 - answered) / done)))
        self.test.rate = self._best_rate(proposers, int(self._copies[done:].sum()))
        self.test.allow(self._allowed)
        start = done
        while done < self._rows and (size := self._round(asker, proposers, start, done)):
            done += size
        if done < self._rows:
            self.setback = "the cheaper members saved too little at this promise"
        if self.test.catches_left:
            self._test(asker, np.arange(self._rows), math.inf, math.inf)
        self.forecast = sum(self.bills(asker))

    def takes_back(self, labelled: int) -> bool:
        """Hold the promise to the number of labels that there are. Says whether more must then be mended."""
        kept = int(self.test.is_kept.sum())
        if kept and (allowed := self._allowed_among(labelled)) < self._allowed:
            self.test.allow(allowed)
        return bool(self.test.is_kept.sum() < kept)

    def bills(self, asker: Asker, *, is_mended: bool = False) -> Comparison:
        """The bill so far, against the reference's alone. Once mended, rows that it failed on cost 0."""
        costs, others = asker.paid()
        price = _mean(costs[: self.pilot_rows], 0)
        saved = float(self.test.is_kept.sum()) * _mean(costs[self.test.is_sampled], price)
        alone = math.fsum(np.nan_to_num(costs[~self.test.is_kept], nan=0 if is_mended else price)) + saved
        return Comparison(alone, others - saved)

    def ensemble(self) -> Ensemble | None:
        """For other rows: the cheapest cascade, with the reference in it, that should reach the promise."""
        if self.pool is None:
            return None
        everyone = [self._reference, *self._candidates]
        for replay in imitation.cascades(self.pool, self._reference, everyone) if self.members else ():
            if imitation.difference_rate(replay) * OPTIMISM <= 1 - self.promise:
                return replay.ensemble
        return imitation.on_its_own(self.pool, self._reference).ensemble

    def _allowed_among(self, labels: int) -> int:
        # A hair more, since 1 − 0.9 is less than 0.1 in floats.
        return math.floor((1 - self.promise) * labels + 1e-9)

    def _pilot(self, asker: Asker) -> int:
        """Successive halving: each stage has more rows, and only the members that its money pays for."""
        done = 0
        for wanted in (*(rows for rows in _STAGES if 1.4 * rows < self.pilot_rows), self.pilot_rows):
            members, rows = self._stage(done, wanted, self._money_at_hand(asker, PILOT_MONEY))
            if rows <= done:
                break
            self.pool, done = asker.survey(rows, members), rows
            self.members = self._ranked(self.pool, members) if self.pool else members
            if done <= ROWS_FOR_COSTS:
                # Finding that a member is expensive must not leave the cheap ones without a chance.
                left = self._money_at_hand(asker, PILOT_MONEY)
                self._written_off += max(0, _LEAST_LEFT * self._rows - left)
        if pool := self.pool:
            self.members = [name for name in self.members if imitation.is_of_use(pool, name, self.promise)]
        return done

    def _stage(self, done: int, wanted: int, money: float) -> tuple[list[str], int]:
        """The next stage's members and rows. Once the best few are known, it has fewer rows to keep them."""
        share = _STAGES[wanted] if wanted < self.pilot_rows else 1
        members = self._within(money * share / (wanted - done))
        if done < _FEWEST_PILOT_ROWS:
            return members, wanted
        few = self._within(max(_COST_OF_THE_FEW, self.cost_of(self.members[:1])))[:_BEST_FEW]
        if set(few) <= set(members):
            return members, wanted if members else done
        return few, min(wanted, done + int(money / max(self.cost_of(few), _TINY)))

    def cost_of(self, members: Sequence[str]) -> float:
        """What it costs to ask these members about one row, with all their samples."""
        return sum(math.prod(self._candidates[name]) for name in members)

    def _money_at_hand(self, asker: Asker, share: float) -> float:
        """What the cheaper members may still be paid: their savings, and this share of the whole bill."""
        alone, excess = self.bills(asker)
        return self._rows * (share - (excess / alone if alone else 0)) + self._written_off

    def _within(self, money: float) -> list[str]:
        members = []
        for name in self.members:
            if (cost := self.cost_of([name])) <= money:
                money -= cost
                members.append(name)
        return members

    def _ranked(self, pool: Pool, members: Sequence[str]) -> list[str]:
        costs = imitation.ranked(pool, self._reference, members)
        for name, cost in costs.items():
            if cost is not None:
                self._candidates[name] = self._candidates[name]._replace(cost=cost)
        return list(costs)

    def _proposers(self, pool: Pool) -> list[Proposer]:
        replays = imitation.cascades(pool, self._reference, self.members)
        replays = replays or [imitation.on_its_own(pool, self.members[0])]
        return [Proposer(replay, imitation.mean_cost(pool, self._reference)) for replay in replays]

    def _best_rate(self, proposers: Sequence[Proposer], copies: int) -> float:
        """The test's rate f for so many rows. A higher one costs more calls, but needs less margin.

        It is judged at one standard deviation of the catches either way. Each copy of a row has a coin.
        """

        def bill(share: float) -> float:
            rate = share / self._mean_copies
            catches = catches_allowed(self._allowed, rate)
            passed = [(catches + luck * math.sqrt(catches)) / rate / copies for luck in (-1, 1)]
            return sum(
                min(proposer.bill(differences / optimism, share, _COST_MARKUP) for proposer in proposers)
                for differences, optimism in product(passed, _OPTIMISMS)
            )

        return min(_RATES, key=bill) / self._mean_copies

    def _round(self, asker: Asker, proposers: Sequence[Proposer], start: int, done: int) -> int:
        """Propose for as many more rows as the money at hand pays for, and return how many. 0 gives up."""
        left, test = self._rows - done, self.test
        # Earlier rounds have left some of their rows open, and those need catches too.
        copies = self._copies[done:].sum() + (1 - _PACE) * self._copies[start:done].sum()
        differences = test.catches_left / test.rate / copies * self._predicted / self._found
        rate = test.rate * self._mean_copies
        proposer = min(proposers, key=lambda proposer: proposer.bill(differences, rate, _COST_MARKUP))
        if not differences or proposer.bill(differences, rate) > HIGHEST_BILL:
            return 0
        alone, excess = self.bills(asker)
        yet_to_keep = (self._rows - start) * proposer.kept(differences) * (1 - rate) - test.is_kept.sum()
        self.forecast = alone + excess + alone * float(left * proposer.cost - yet_to_keep) / self._rows
        end = self._proposed(asker, proposer, done)
        if done < end < self._rows:
            catches = 2 * test.catches_left * (end - done) / left + 1
            rows = np.arange(done, end)
            self._test(asker, rows, catches, _PACE * differences * self._copies[rows].sum())
        return end - done

    def _proposed(self, asker: Asker, proposer: Proposer, done: int) -> int:
        """Propose while the money lasts, and return where that ends.

        It looks at the bills each time that the rows have doubled, since the pilot may have missed rare
        replies that are very long.
        """
        while done < self._rows:
            affordable = self._money_at_hand(asker, MOST_LOSS) / max(proposer.cost, _TINY)
            if affordable < min(self._rows - done, max(1, _SMALLEST_ROUND * self._rows)):
                break
            rows = np.arange(done, done := done + int(min(affordable, done, self._rows - done)))
            self._doubts[rows] = asker.propose(proposer.ensemble, rows)
        return done

    def _test(self, asker: Asker, rows: Ints, catches: float, differences: float) -> None:
        """Test those of the rows that have a proposal, up to so many catches and predicted differences."""
        rows = rows[~np.isnan(self._doubts[rows])]
        risks = self._doubts[rows] * self._copies[rows]
        order = np.argsort(risks, kind="stable")
        rows, surest = rows[order], int((risks[order].cumsum() <= differences).sum())
        heads, caught = self.test.run(asker, rows, surest, catches)
        self._found += int(caught.sum())
        self._predicted += float(self._doubts[rows] @ heads)
        self._doubts[rows[self.test.is_kept[rows] | (heads > 0)]] = np.nan


def _mean(costs: Floats, otherwise: float) -> float:
    known = costs[~np.isnan(costs)]
    return math.fsum(known) / len(known) if known.size else otherwise

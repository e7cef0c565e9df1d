"""The proof for objectives that count right votes: one tree for each ensemble size, best sizes first."""

import math
from collections.abc import Iterator

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import incumbent, kernel
from votesack_plugins.selectors.branch_and_bound import tree as _tree

_WORK_IN_SLICE = 200_000
# Below this, products of chances lose digits to underflow, and comparisons prove nothing.
_SMALLEST_TRUSTED = 1e-280
_MOST_CELLS_IN_TREE = 30_000_000


def prove(search: plugin.Search, model: plugin.Counting) -> Iterator[float]:
    pool = _Ordered(search, model)
    open_sizes: dict[int, float] = {}
    for size in _coarse_to_fine(search.budget.max_size):
        yield 0.0
        if _underflows(search):
            return
        if not _never_better_than_smaller(model, size):
            root = _Tree(pool, size, pool.contenders(size), levels=2)
            if root.step(work=1):
                open_sizes[size] = root.bound

    for size in sorted(open_sizes, key=open_sizes.__getitem__):
        yield min(open_sizes.values())
        # The incumbent has improved since the first look, so the root now rules out more.
        root = _Tree(pool, size, pool.contenders(size), levels=2)
        if root.step(work=1):
            if size * size * len(model.scenarios(size)[0]) > _MOST_CELLS_IN_TREE:
                continue
            tree = _Tree(pool, size, root.survivors(), levels=size + 1)
            while tree.step(_WORK_IN_SLICE):
                open_sizes[size] = max(open_sizes[size], tree.bound)
                if _underflows(search):
                    return
                yield min(open_sizes.values())
        del open_sizes[size]
    if not _underflows(search):
        yield min(open_sizes.values(), default=math.inf)


def _underflows(search: plugin.Search) -> bool:
    return search.best is not None and 0 < search.best.error < _SMALLEST_TRUSTED


def _coarse_to_fine(largest: int) -> list[int]:
    """Sizes from 2 up, a sparse ladder first, so that a good incumbent comes early."""
    ladder = {int(1.5**rung) + odd for rung in range(2, 30) for odd in (0, 1)}
    return sorted(range(2, largest + 1), key=lambda size: (size not in ladder, size))


def _never_better_than_smaller(model: plugin.Counting, size: int) -> bool:
    """Whether leaving out a random member never hurts, as with an even majority whose ties do not win."""
    smaller, right = model.miss(size - 1), np.arange(size + 1)
    without_one = (right * np.append(0, smaller) + (size - right) * np.append(smaller, 0)) / size
    return bool(np.all(model.miss(size) >= without_one * (1 - 1e-15)))


class _Ordered:
    """The affordable members, by falling accuracy, then cost, then name: dominators come first."""

    def __init__(self, search: plugin.Search, model: plugin.Counting) -> None:
        pool, budget = search.pool, search.budget
        self.search, self.model = search, model
        order = np.lexsort((pool.name_rank, pool.cost, -pool.accuracy))
        self.members: Ints = order[np.isin(order, budget.affordable)]
        self.accuracy = pool.accuracy[self.members]
        self.name_rank = pool.name_rank[self.members]
        limited = budget.ceilings > 0
        shares = list((budget.costs[self.members][:, limited] / budget.ceilings[limited]).T)
        if len(shares) > 1:
            # The mean of the limits is a limit too, and bounds better when several of them bind.
            shares.append(np.mean(shares, axis=0))
        self.costs: Floats = np.array([*shares, pool.cost[self.members]])
        self.ceilings: Floats = np.array([1.0] * len(shares) + [math.inf])
        self._dominators = np.zeros(len(self.members), dtype=np.intp)
        if all(np.array_equal(column, pool.cost) for column in budget.costs.T):
            _, cost_rank = np.unique(self.costs[-1], return_inverse=True)
            _count_dominators(cost_rank, np.zeros(len(cost_rank) + 1, dtype=np.intp), self._dominators)

    def contenders(self, size: int) -> Ints:
        """A member with `size` dominators is never needed: one of them is always free to replace it."""
        return np.flatnonzero(self._dominators < size)


@kernel
def _count_dominators(cost_rank: Ints, fenwick: Ints, counts: Ints) -> None:
    """For each member, the earlier ones that cost no more."""
    for member in range(len(cost_rank)):
        node = cost_rank[member] + 1
        while node:
            counts[member] += fenwick[node]
            node -= node & -node
        node = cost_rank[member] + 1
        while node < len(fenwick):
            fenwick[node] += 1
            node += node & -node


class _Tree:
    """One size's search among some of the ordered members."""

    def __init__(self, pool: _Ordered, size: int, among: Ints, levels: int) -> None:
        self._search, self._among = pool.search, among
        self._members = pool.members[among]
        weights, wrong = pool.model.scenarios(size)
        self._problem = _tree.Problem(
            pool.accuracy[among],
            pool.name_rank[among],
            pool.costs.take(among, axis=1),
            pool.ceilings,
            weights,
            wrong.take(self._members, axis=1),
        )
        tails, steps = np.zeros((2, levels, len(weights), size + 1))
        tails[0] = pool.model.miss(size)
        steps[0, :, :-1] = -np.diff(tails[0])
        logs, live_costs, keys, scratch = np.empty((4, max(len(among), size) + 1))
        self._state = _tree.State(
            cursor=np.zeros(3, dtype=np.intp),
            taken=np.zeros(size, dtype=np.intp),
            dropped_at=np.full(len(among), _tree.LIVE, dtype=np.intp),
            spent=np.zeros((levels, len(pool.costs))),
            tails=tails,
            steps=steps,
            root_bound=np.zeros(1),
            found=np.zeros(size, dtype=np.intp),
            live=np.zeros(len(among), dtype=np.intp),
            logs=logs,
            live_costs=live_costs,
            keys=keys,
            scratch=scratch,
            floors=np.zeros(len(weights)),
        )

    @property
    def bound(self) -> float:
        return float(self._state.root_bound[0])

    def step(self, work: int) -> bool:
        """Search on, and return whether any of the tree is left. With `work` 1, only the root is seen."""
        cursor = self._state.cursor
        _tree.advance(self._problem, self._state, incumbent(self._search), work)
        self._search.evaluations += int(cursor[_tree.VISITED])
        if cursor[_tree.FOUND]:
            self._search.consider(self._members[self._state.found])
        return bool(cursor[_tree.DEPTH] >= 0)

    def survivors(self) -> Ints:
        kept: Ints = self._among[self._state.dropped_at == _tree.LIVE]
        return kept

"""The compiled branch and bound, for objectives that count right votes: a tree for each ensemble size.

Members stand in order of falling accuracy. Each node takes its first live candidate, or skips it together
with everyone that it dominates.

The bound: no completion beats equal members at the best shifted geometric mean that the budget buys.

Let tail[k] be the chance of a wrong decision if k of the r open seats vote right, and step[k] be
tail[k] − tail[k+1]. Fix all seats but two, which are wrong with chances q and q′. With d₀ and d₁ the expected
steps at the others' count and one above it, the error is a constant plus d₁(q + q′) + (d₀ − d₁)·q·q′.

Hold (q + s)(q′ + s) fixed, where s = t/(1 − t). The error is then a constant plus a multiple of q + q′ that
is not negative if d₁ ≥ t·d₀. So it is least at q = q′, and by repeating the step, at r equal members with
the same Σ log(q + s). That sum is separable, so a knapsack's Lagrangian dual bounds it. Any table allows
t = 0; a larger t is tighter.
"""

import math
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import TOLERANCE, Incumbent, incumbent, inner_kernel, kernel, may_win

_WORK_IN_SLICE = 200_000
# Below this, products of chances lose digits to underflow, and comparisons prove nothing.
_SMALLEST_TRUSTED = 1e-280
_MOST_CELLS_IN_TREE = 30_000_000
# Covers rounding in logarithms and their sums, always toward a lower bound.
_MARGIN = 1e-13
_LARGEST_TILT = 0.99
_LIVE = -1
_DEPTH, _VISITED, _FOUND = range(3)


def prove(search: plugin.Search, model: plugin.Counting) -> Iterator[float]:
    """A proof in slices. It bounds every size at its root, and then searches the most promising first."""
    trees = _Trees(search, model)
    open_sizes: dict[int, float] = {}
    for size in _coarse_to_fine(search.budget.max_size):
        yield 0.0
        if _underflows(search):
            return
        if not _never_better_than_smaller(model, size) and (root := trees.open_root(size)):
            open_sizes[size] = float(root.bound[0])

    for size in sorted(open_sizes, key=open_sizes.__getitem__):
        yield min(open_sizes.values())
        # The incumbent has improved since the first look, so the root now rules out more.
        if root := trees.open_root(size):
            if size * size * len(root.weights) > _MOST_CELLS_IN_TREE:
                continue
            tree = trees.new(size, root.members[root.dropped_at == _LIVE], levels=size + 1)
            while trees.step(tree, _WORK_IN_SLICE):
                open_sizes[size] = max(open_sizes[size], float(tree.bound[0]))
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


class _Tree(NamedTuple):
    """One size's search, and where it stands. A candidate goes by its index in `members`."""

    members: Ints
    accuracy: Floats
    name_rank: Ints
    costs: Floats
    """Columns × candidates. The last column breaks ties and has no ceiling."""
    ceilings: Floats
    weights: Floats
    wrong: Floats
    """Scenarios × candidates."""
    cursor: Ints
    taken: Ints
    found: Ints
    dropped_at: Ints
    """The depth at which each candidate was ruled out, so going back up revives those dropped below."""
    spent: Floats
    tails: Floats
    """Depth × scenario × k: the chance of a wrong decision if k of the open seats vote right."""
    steps: Floats
    """The differences of `tails`, kept apart because subtracting would lose the small ones."""
    bound: Floats
    """Of the root, as one entry. All that follows is working space for one node."""
    floors: Floats
    live: Ints
    logs: Floats
    live_costs: Floats
    keys: Floats
    scratch: Floats


class _Trees:
    """Makes and runs the trees of one search."""

    def __init__(self, search: plugin.Search, model: plugin.Counting) -> None:
        pool, budget = search.pool, search.budget
        self._search = search
        self._model = model
        # By falling accuracy, then cost, then name, so that dominators come first.
        order = np.lexsort((pool.name_rank, pool.cost, -pool.accuracy))
        self._members = order[np.isin(order, budget.affordable)]
        limited = budget.ceilings > 0
        with np.errstate(over="ignore"):
            shares = list((budget.costs[:, limited] / budget.ceilings[limited]).T)
            if len(shares) > 1:
                # The mean of the limits is a limit too, and bounds better when several of them bind.
                shares.append(np.mean(shares, axis=0))
        self._costs = np.array([*shares, pool.cost])
        self._dominators = np.zeros(len(self._members), dtype=np.intp)
        if all(np.array_equal(column, pool.cost) for column in budget.costs.T):
            self._dominators[:] = list(_count_dominators(pool.cost[self._members], budget.max_size))

    def open_root(self, size: int) -> _Tree | None:
        """The tree of this size with only its root searched, or None if that rules out the size."""
        # A member with `size` dominators is never needed: one of them is always free to replace it.
        root = self.new(size, self._members[self._dominators < size], levels=2)
        return root if self.step(root, work=1) else None

    def new(self, size: int, members: Ints, levels: int) -> _Tree:
        weights, wrong = self._model.scenarios(size)
        tails, steps = np.zeros((2, levels, len(weights), size + 1))
        tails[0] = self._model.miss(size)
        steps[0, :, :-1] = -np.diff(tails[0])
        logs, live_costs, keys, scratch = np.empty((4, max(len(members), size) + 1))
        return _Tree(
            members=members,
            accuracy=self._search.pool.accuracy[members],
            name_rank=self._search.pool.name_rank[members],
            costs=self._costs.take(members, axis=1),
            ceilings=np.append(np.ones(len(self._costs) - 1), math.inf),
            weights=weights,
            wrong=wrong.take(members, axis=1),
            cursor=np.zeros(3, dtype=np.intp),
            taken=np.zeros(size, dtype=np.intp),
            found=np.zeros(size, dtype=np.intp),
            dropped_at=np.full(len(members), _LIVE, dtype=np.intp),
            spent=np.zeros((levels, len(self._costs))),
            tails=tails,
            steps=steps,
            bound=np.zeros(1),
            floors=np.zeros(len(weights)),
            live=np.zeros(len(members), dtype=np.intp),
            logs=logs,
            live_costs=live_costs,
            keys=keys,
            scratch=scratch,
        )

    def step(self, tree: _Tree, work: int) -> bool:
        """Search on, and return whether any of the tree is left."""
        _advance(tree, incumbent(self._search), work)
        self._search.evaluations += int(tree.cursor[_VISITED])
        if tree.cursor[_FOUND]:
            self._search.consider(tree.members[tree.found])
        return bool(tree.cursor[_DEPTH] >= 0)


def _count_dominators(costs: Floats, most: int) -> Iterator[int]:
    """For each member, how many earlier ones cost no more. It counts up to `most`."""
    cheapest: list[float] = []
    for cost in costs.tolist():
        yield (dominators := bisect(cheapest, cost))
        if dominators < most:
            cheapest.insert(dominators, cost)
            del cheapest[most:]


@kernel
def _advance(tree: _Tree, best: Incumbent, work: int) -> None:
    """Search until `work` is spent, the tree is done, or `found` holds an ensemble that may win."""
    size, depth = len(tree.taken), tree.cursor[_DEPTH]
    tree.cursor[_FOUND] = tree.cursor[_VISITED] = 0
    while work > 0 and depth >= 0 and not tree.cursor[_FOUND]:
        tree.cursor[_VISITED] += 1
        start = tree.taken[depth - 1] + 1 if depth else 0
        length = 0
        if depth == size:
            error = 0.0
            for scenario in range(len(tree.weights)):
                error += tree.weights[scenario] * tree.tails[depth, scenario, 0]
            if may_win(error, tree.spent[depth, -1], size, best):
                tree.cursor[_FOUND] = 1
                for seat in range(size):
                    tree.found[seat] = tree.taken[seat]
        else:
            for member in range(start, len(tree.dropped_at)):
                if tree.dropped_at[member] == _LIVE:
                    tree.live[length] = member
                    length += 1
            work -= len(tree.weights) * (length + (size - depth) ** 2 // 32)
            length = _tighten(tree, depth, length, best)
        work -= 8 + (len(tree.dropped_at) - start) // 16

        if length:
            _take(tree, depth, tree.live[0])
            depth += 1
        else:
            for member in range(start, len(tree.dropped_at)):
                if tree.dropped_at[member] == depth:
                    tree.dropped_at[member] = _LIVE
            depth -= 1
            if depth >= 0:
                _skip(tree, depth, tree.taken[depth])
    tree.cursor[_DEPTH] = depth


@inner_kernel
def _take(tree: _Tree, depth: int, member: int) -> None:
    tree.taken[depth] = member
    for column in range(len(tree.costs)):
        tree.spent[depth + 1, column] = tree.spent[depth, column] + tree.costs[column, member]
    for scenario in range(len(tree.weights)):
        fails = tree.wrong[scenario, member]
        tail, step = tree.tails[depth, scenario], tree.steps[depth, scenario]
        for k in range(len(tree.taken) - depth):
            tree.tails[depth + 1, scenario, k] = fails * tail[k] + (1 - fails) * tail[k + 1]
            tree.steps[depth + 1, scenario, k] = fails * step[k] + (1 - fails) * step[k + 1]


@inner_kernel
def _skip(tree: _Tree, depth: int, member: int) -> None:
    """Drop the member, and everyone whom it could replace to make a better ensemble, ties included."""
    tree.dropped_at[member] = depth
    for other in range(member + 1, len(tree.dropped_at)):
        if tree.dropped_at[other] != _LIVE:
            continue
        dominated = (
            tree.accuracy[other] < tree.accuracy[member] - TOLERANCE
            or tree.costs[-1, member] < tree.costs[-1, other] * (1 - 1e-9)
            or tree.name_rank[member] < tree.name_rank[other]
        )
        for column in range(len(tree.costs)):
            dominated &= tree.costs[column, member] <= tree.costs[column, other]
        if dominated:
            tree.dropped_at[other] = depth


@inner_kernel
def _tighten(tree: _Tree, depth: int, length: int, best: Incumbent) -> int:
    """Drop the candidates that no winner includes, and return how many remain: 0 if the node is cut."""
    size = len(tree.taken)
    seats = size - depth
    while True:
        before, cheapest = length, 0.0
        for column in range(len(tree.costs)):
            if length < seats:
                return 0
            _gather_costs(tree, column, length)
            edge = kth_smallest(tree.live_costs, length, seats, tree.scratch)
            cheapest = tree.spent[depth, column]
            for place in range(seats):
                cheapest += tree.scratch[place]
            if cheapest > tree.ceilings[column]:
                return 0
            for place in range(length):
                tree.keys[place] = tree.live_costs[place] - edge
            length = _drop_above(tree, depth, length, tree.ceilings[column] - cheapest)

        bound = 0.0
        for scenario in range(len(tree.weights)):
            tree.floors[scenario] = _error_of_first(tree, depth, scenario, tree.live)
            bound += tree.weights[scenario] * tree.floors[scenario]
        if not may_win(bound, cheapest, size, best):
            return 0
        for scenario in range(len(tree.weights)):
            floor = tree.floors[scenario]
            length = _relax(tree, depth, length, scenario, best)
            bound += tree.weights[scenario] * (tree.floors[scenario] - floor)
            if length < seats or not may_win(bound, cheapest, size, best):
                return 0
        if depth == 0:
            tree.bound[0] = max(tree.bound[0], bound)
        # With fewer candidates the best one may be weaker, which allows a tighter shift.
        if 8 * length >= 7 * before or len(tree.weights) > 1:
            return length


@inner_kernel
def _relax(tree: _Tree, depth: int, length: int, scenario: int, best: Incumbent) -> int:
    """Raise the scenario's floor by each budget column's relaxation, and return the candidates left."""
    seats = len(tree.taken) - depth
    tail, alone = tree.tails[depth, scenario], len(tree.weights) == 1
    if not alone and tree.weights[scenario] * (tail[0] - tree.floors[scenario]) < 1e-7 * best[0]:
        return length
    for column in range(len(tree.costs) - 1):
        least_wrong = tree.wrong[scenario, tree.live[0]]
        shift = safe_shift(tree.steps[depth, scenario], seats, least_wrong, tree.scratch)
        for place in range(length):
            tree.logs[place] = math.log(tree.wrong[scenario, tree.live[place]] + shift + 1e-305)
        _gather_costs(tree, column, length)
        room = tree.ceilings[column] - tree.spent[depth, column]
        log_sum, price = least_log_sum(
            tree.logs, tree.live_costs, length, seats, room, tree.keys, tree.scratch
        )
        floor = error_of_equals(tail, seats, log_sum, shift)
        tree.floors[scenario] = max(tree.floors[scenario], floor)
        target = best[0] / tree.weights[scenario] * (1 + 4 * TOLERANCE)
        if floor > target:
            return 0
        slack = _slack(tree, length, tail, seats, log_sum, shift, target) if alone else math.inf
        if not tree.cursor[_FOUND] and (alone or (depth == 0 and scenario % 8 == 0)):
            _round(tree, depth, length, price, best)
        length = _drop_above(tree, depth, length, slack)
        if length < seats:
            return 0
    return length


@inner_kernel
def _slack(
    tree: _Tree, length: int, tail: Floats, seats: int, log_sum: float, shift: float, target: float
) -> float:
    """A rise in the log sum beyond which the error is sure to pass the target."""
    high = 0.0
    for place in range(length):
        high = max(high, tree.keys[place])
    if error_of_equals(tail, seats, log_sum + high, shift) <= target:
        return math.inf
    low = 0.0
    for _ in range(40):
        middle = (low + high) / 2 if low else high / 4
        if error_of_equals(tail, seats, log_sum + middle, shift) > target:
            high = middle
        else:
            low = middle
        if high - low < 0.05 * high:
            break
    return high


@inner_kernel
def _round(tree: _Tree, depth: int, length: int, price: float, best: Incumbent) -> None:
    """Try the relaxation's affordable choice as an ensemble. It is what finds good incumbents early."""
    size = len(tree.taken)
    for place in range(length):
        tree.logs[place] += price * tree.live_costs[place]
    edge = kth_smallest(tree.logs, length, size - depth, tree.scratch)
    seat = depth
    for place in range(length):
        if tree.logs[place] <= edge and seat < size:
            tree.found[seat] = tree.live[place]
            seat += 1
    if seat < size:
        return
    for column in range(len(tree.costs)):
        total = tree.spent[depth, column]
        for seat in range(depth, size):
            total += tree.costs[column, tree.found[seat]]
        if total > tree.ceilings[column]:
            return
    error = 0.0
    for scenario in range(len(tree.weights)):
        error += tree.weights[scenario] * _error_of_first(tree, depth, scenario, tree.found[depth:])
    if error < best[0] * (1 - 1e-9):
        tree.cursor[_FOUND] = 1
        for seat in range(depth):
            tree.found[seat] = tree.taken[seat]


@inner_kernel
def _error_of_first(tree: _Tree, depth: int, scenario: int, members: Ints) -> float:
    """The error in one scenario when the first of `members` fill the open seats."""
    seats, tail = len(tree.taken) - depth, tree.scratch
    for k in range(seats + 1):
        tail[k] = tree.tails[depth, scenario, k]
    for seat in range(seats):
        fails = tree.wrong[scenario, members[seat]]
        for k in range(seats - seat):
            tail[k] = fails * tail[k] + (1 - fails) * tail[k + 1]
    return float(tail[0])


@inner_kernel
def _gather_costs(tree: _Tree, column: int, length: int) -> None:
    for place in range(length):
        tree.live_costs[place] = tree.costs[column, tree.live[place]]


@inner_kernel
def _drop_above(tree: _Tree, depth: int, length: int, most: float) -> int:
    kept = 0
    for place in range(length):
        if tree.keys[place] > most:
            tree.dropped_at[tree.live[place]] = depth
        else:
            tree.live[kept] = tree.live[place]
            kept += 1
    return kept


@inner_kernel
def safe_shift(step: Floats, seats: int, least_wrong: float, scratch: Floats) -> float:
    """The largest s for which d₁ ≥ t·d₀ holds however the other seats are filled.

    d₁ − t·d₀ is affine in each seat's chance, so it is enough to try seats at the two extremes: always
    wrong, or as good as the best candidate.
    """
    for k in range(seats):
        scratch[k] = step[k]
    tilt = _LARGEST_TILT
    for others in range(seats - 1):
        if scratch[1] < tilt * scratch[0]:
            tilt = scratch[1] / scratch[0]
        for k in range(seats - 1 - others):
            scratch[k] = least_wrong * scratch[k] + (1 - least_wrong) * scratch[k + 1]
    return tilt / (1 - tilt) * (1 - 1e-9)


@inner_kernel
def error_of_equals(tail: Floats, seats: int, log_sum: float, shift: float) -> float:
    """The error when every open seat has the q for which seats · log(q + shift) = log_sum."""
    mean = log_sum / seats
    wrong = min(math.exp(mean - _MARGIN * (1 + abs(mean))) - shift, 1.0)
    if wrong <= 0:
        return float(tail[seats])
    # Binomial weights relative to the mode's, so that none overflows.
    right = 1 - wrong
    mode = min(int(right * (seats + 1)), seats)
    error, total, weight = float(tail[mode]), 1.0, 1.0
    for k in range(mode, 0, -1):
        weight *= k * wrong / ((seats - k + 1) * right)
        error += weight * tail[k - 1]
        total += weight
    weight = 1.0
    for k in range(mode, seats):
        weight *= (seats - k) * right / ((k + 1) * wrong)
        error += weight * tail[k + 1]
        total += weight
    return error / total


@inner_kernel
def kth_smallest(values: Floats, length: int, k: int, scratch: Floats) -> float:
    """The k-th smallest of values[:length], counted from 1, by quickselect."""
    for place in range(length):
        scratch[place] = values[place]
    low, high, target = 0, length - 1, k - 1
    while low < high:
        pivot, left, right = scratch[(low + high) // 2], low, high
        while left <= right:
            while scratch[left] < pivot:
                left += 1
            while scratch[right] > pivot:
                right -= 1
            if left <= right:
                scratch[left], scratch[right] = scratch[right], scratch[left]
                left += 1
                right -= 1
        if right < target:
            low = left
        if target < left:
            high = right
    return float(scratch[target])


@inner_kernel
def _totals_of_least(
    keys: Floats, logs: Floats, costs: Floats, length: int, seats: int, scratch: Floats
) -> tuple[float, float, float]:
    """The last key among the `seats` candidates with the least keys, and their totals of logs and costs."""
    edge = kth_smallest(keys, length, seats, scratch)
    log_sum = cost = 0.0
    for place in range(length):
        if keys[place] < edge:
            log_sum += logs[place]
            cost += costs[place]
            seats -= 1
    for place in range(length):
        if keys[place] == edge and seats > 0:
            log_sum += logs[place]
            cost += costs[place]
            seats -= 1
    return edge, log_sum, cost


@inner_kernel
def least_log_sum(
    logs: Floats, costs: Floats, length: int, seats: int, room: float, keys: Floats, scratch: Floats
) -> tuple[float, float]:
    """A lower bound on Σ logs over `seats` candidates whose costs fit `room`, and a price that fits.

    The bound is the Lagrangian dual, maximised by cutting planes; `logs` must ascend. Afterwards keys[i]
    is how much the bound rises if candidate i has to be among them. At the returned price λ, the least
    logs + λ·costs are affordable.
    """
    costly_logs = costly_cost = 0.0
    for place in range(seats):
        costly_logs += logs[place]
        costly_cost += costs[place]
    for place in range(length):
        keys[place] = logs[place]
    price, fitting_price, edge, dual = 0.0, 0.0, logs[seats - 1], costly_logs
    if costly_cost > room:
        _, cheap_logs, cheap_cost = _totals_of_least(costs, logs, costs, length, seats, scratch)
        fitting_price = 1e200
        for _round in range(30):
            trial = (cheap_logs - costly_logs) / (costly_cost - cheap_cost)
            if not 0 <= trial < 1e200:
                break
            price = trial
            for place in range(length):
                keys[place] = logs[place] + price * costs[place]
            edge, log_sum, cost = _totals_of_least(keys, logs, costs, length, seats, scratch)
            dual = log_sum + price * (cost - room)
            if dual >= costly_logs + price * (costly_cost - room) - 1e-10 * (1 + abs(dual)):
                fitting_price = price * (1 + 1e-6)
                break
            if cost > room:
                costly_logs, costly_cost = log_sum, cost
            else:
                cheap_logs, cheap_cost, fitting_price = log_sum, cost, price
    for place in range(length):
        keys[place] = max(0.0, keys[place] - edge) * (1 - _MARGIN)
    size = max(abs(logs[0]), abs(logs[length - 1]))
    return float(dual - _MARGIN * seats * (size + price * room)), fitting_price

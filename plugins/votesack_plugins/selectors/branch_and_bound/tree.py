"""The resumable search for the best ensemble of one size.

Members stand in order of falling accuracy. Each node takes its first live candidate, or skips it together
with everyone that it dominates. `dropped_at[i]` is the depth at which candidate i was ruled out, so going
back up revives exactly those that were dropped below.
"""

import math
from typing import NamedTuple

from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import TOLERANCE, Incumbent, kernel, may_win

# MERGED The bound: no completion beats equal members at the best shifted geometric mean that the budget buys.
#
# Let tail[k] be the chance of a wrong decision if k of the r open seats vote right, and step[k] be
# tail[k] − tail[k+1]. Fix all seats but two, which are wrong with chances q and q′. With d₀ and d₁ the expected
# steps at the others' count and one above it, the error is a constant plus d₁(q + q′) + (d₀ − d₁)·q·q′.
#
# Hold (q + s)(q′ + s) fixed, where s = t/(1 − t). The error is then a constant plus a multiple of q + q′ that
# is not negative if d₁ ≥ t·d₀. So it is least at q = q′, and by repeating the step, at r equal members with
# the same Σ log(q + s). That sum is separable, so a knapsack's Lagrangian dual bounds it. Any table allows
# t = 0; a larger t is tighter.

# Covers rounding in logarithms and their sums, always toward a lower bound.
_MARGIN = 1e-13
_LARGEST_TILT = 0.99


@kernel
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


@kernel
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


@kernel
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


@kernel
def _totals_of_least(
    keys: Floats, logs: Floats, costs: Floats, length: int, seats: int, scratch: Floats
) -> tuple[float, float, float]:
    """The last key among the `seats` candidates with the least keys, and their totals of logs and costs."""
    edge = kth_smallest(keys, length, seats, scratch)
    log_sum = cost = 0.0
    at_edge = 0
    for place in range(length):
        if keys[place] < edge:
            log_sum += logs[place]
            cost += costs[place]
            seats -= 1
    for place in range(length):
        if keys[place] == edge and at_edge < seats:
            log_sum += logs[place]
            cost += costs[place]
            at_edge += 1
    return edge, log_sum, cost


@kernel
def least_log_sum(
    logs: Floats, costs: Floats, length: int, seats: int, room: float, keys: Floats, scratch: Floats
) -> tuple[float, float]:
    """A lower bound on Σ logs over `seats` candidates whose costs fit `room`, and a price that fits.

    The bound is the Lagrangian dual, maximised by cutting planes; `logs` must ascend. Afterwards keys[i]
    is how much the bound rises if candidate i has to be among them. At the returned price λ, the least
    logs + λ·costs are affordable.
    """
    dear_logs = dear_cost = 0.0
    for place in range(seats):
        dear_logs += logs[place]
        dear_cost += costs[place]
    for place in range(length):
        keys[place] = logs[place]
    price, fitting_price, edge, dual = 0.0, 0.0, logs[seats - 1], dear_logs
    if dear_cost > room:
        _, cheap_logs, cheap_cost = _totals_of_least(costs, logs, costs, length, seats, scratch)
        fitting_price = 1e200
        for _round in range(30):
            trial = (cheap_logs - dear_logs) / (dear_cost - cheap_cost)
            if not 0 <= trial < 1e200:
                break
            price = trial
            for place in range(length):
                keys[place] = logs[place] + price * costs[place]
            edge, log_sum, cost = _totals_of_least(keys, logs, costs, length, seats, scratch)
            dual = log_sum + price * (cost - room)
            if dual >= dear_logs + price * (dear_cost - room) - 1e-10 * (1 + abs(dual)):
                fitting_price = price * (1 + 1e-6)
                break
            if cost > room:
                dear_logs, dear_cost = log_sum, cost
            else:
                cheap_logs, cheap_cost, fitting_price = log_sum, cost, price
    for place in range(length):
        keys[place] = max(0.0, keys[place] - edge) * (1 - _MARGIN)
    size = max(abs(logs[0]), abs(logs[length - 1]))
    return float(dual - _MARGIN * seats * (size + price * room)), fitting_price


LIVE = -1
DEPTH, VISITED, FOUND = range(3)


class Problem(NamedTuple):
    accuracy: Floats
    name_rank: Ints
    costs: Floats
    """Columns × members. The last column breaks ties and has no ceiling."""
    ceilings: Floats
    weights: Floats
    wrong: Floats
    """Scenarios × members."""


class State(NamedTuple):
    cursor: Ints
    taken: Ints
    dropped_at: Ints
    spent: Floats
    tails: Floats
    """Depth × scenario × k: the chance of a wrong decision if k of the open seats vote right."""
    steps: Floats
    """The differences of `tails`, kept apart because subtracting would lose the small ones."""
    root_bound: Floats
    found: Ints
    live: Ints
    logs: Floats
    live_costs: Floats
    keys: Floats
    scratch: Floats
    floors: Floats


@kernel
def advance(problem: Problem, state: State, best: Incumbent, work: int) -> None:
    """Search until `work` is spent, the tree is done, or `found` holds an ensemble that may win."""
    size, depth = len(state.taken), state.cursor[DEPTH]
    state.cursor[FOUND] = state.cursor[VISITED] = 0
    while work > 0 and depth >= 0 and not state.cursor[FOUND]:
        state.cursor[VISITED] += 1
        start = state.taken[depth - 1] + 1 if depth else 0
        length = 0
        if depth == size:
            error = 0.0
            for scenario in range(len(problem.weights)):
                error += problem.weights[scenario] * state.tails[depth, scenario, 0]
            if may_win(error, state.spent[depth, -1], size, best):
                state.cursor[FOUND] = 1
                for seat in range(size):
                    state.found[seat] = state.taken[seat]
        else:
            for member in range(start, len(state.dropped_at)):
                if state.dropped_at[member] == LIVE:
                    state.live[length] = member
                    length += 1
            work -= len(problem.weights) * (length + (size - depth) ** 2 // 32)
            length = _tighten(problem, state, depth, length, best)
        work -= 8 + (len(state.dropped_at) - start) // 16

        if length:
            _take(problem, state, depth, state.live[0])
            depth += 1
        else:
            for member in range(start, len(state.dropped_at)):
                if state.dropped_at[member] == depth:
                    state.dropped_at[member] = LIVE
            depth -= 1
            if depth >= 0:
                _skip(problem, state, depth, state.taken[depth])
    state.cursor[DEPTH] = depth


@kernel
def _take(problem: Problem, state: State, depth: int, member: int) -> None:
    state.taken[depth] = member
    for column in range(len(problem.costs)):
        state.spent[depth + 1, column] = state.spent[depth, column] + problem.costs[column, member]
    for scenario in range(len(problem.weights)):
        fails = problem.wrong[scenario, member]
        tail, step = state.tails[depth, scenario], state.steps[depth, scenario]
        for k in range(len(state.taken) - depth):
            state.tails[depth + 1, scenario, k] = fails * tail[k] + (1 - fails) * tail[k + 1]
            state.steps[depth + 1, scenario, k] = fails * step[k] + (1 - fails) * step[k + 1]


@kernel
def _skip(problem: Problem, state: State, depth: int, member: int) -> None:
    """Drop the member, and everyone whom it could replace to make a better ensemble, ties included."""
    state.dropped_at[member] = depth
    for other in range(member + 1, len(state.dropped_at)):
        if state.dropped_at[other] != LIVE:
            continue
        dominated = (
            problem.accuracy[other] < problem.accuracy[member] - TOLERANCE
            or problem.costs[-1, member] < problem.costs[-1, other] * (1 - 1e-9)
            or problem.name_rank[member] < problem.name_rank[other]
        )
        for column in range(len(problem.costs)):
            dominated &= problem.costs[column, member] <= problem.costs[column, other]
        if dominated:
            state.dropped_at[other] = depth


@kernel
def _tighten(problem: Problem, state: State, depth: int, length: int, best: Incumbent) -> int:
    """Drop the candidates that no winner includes, and return how many remain: 0 if the node is cut."""
    size = len(state.taken)
    seats = size - depth
    while True:
        before, cheapest = length, 0.0
        for column in range(len(problem.costs)):
            if length < seats:
                return 0
            _gather_costs(problem, state, column, length)
            edge = kth_smallest(state.live_costs, length, seats, state.scratch)
            cheapest = state.spent[depth, column]
            for place in range(seats):
                cheapest += state.scratch[place]
            if cheapest > problem.ceilings[column]:
                return 0
            for place in range(length):
                state.keys[place] = state.live_costs[place] - edge
            length = _drop_above(state, depth, length, problem.ceilings[column] - cheapest)

        bound = 0.0
        for scenario in range(len(problem.weights)):
            state.floors[scenario] = _error_of_first(problem, state, depth, scenario, state.live)
            bound += problem.weights[scenario] * state.floors[scenario]
        if not may_win(bound, cheapest, size, best):
            return 0
        for scenario in range(len(problem.weights)):
            floor = state.floors[scenario]
            length = _relax(problem, state, depth, length, scenario, best)
            bound += problem.weights[scenario] * (state.floors[scenario] - floor)
            if length < seats or not may_win(bound, cheapest, size, best):
                return 0
        if depth == 0:
            state.root_bound[0] = max(state.root_bound[0], bound)
        # With fewer candidates the best one may be weaker, which allows a tighter shift.
        if 8 * length >= 7 * before or len(problem.weights) > 1:
            return length


@kernel
def _relax(problem: Problem, state: State, depth: int, length: int, scenario: int, best: Incumbent) -> int:
    """Raise the scenario's floor by each budget column's relaxation, and return the candidates left."""
    seats = len(state.taken) - depth
    tail, alone = state.tails[depth, scenario], len(problem.weights) == 1
    if not alone and problem.weights[scenario] * (tail[0] - state.floors[scenario]) < 1e-7 * best[0]:
        return length
    for column in range(len(problem.costs) - 1):
        least_wrong = problem.wrong[scenario, state.live[0]]
        shift = safe_shift(state.steps[depth, scenario], seats, least_wrong, state.scratch)
        for place in range(length):
            state.logs[place] = math.log(problem.wrong[scenario, state.live[place]] + shift + 1e-305)
        _gather_costs(problem, state, column, length)
        room = problem.ceilings[column] - state.spent[depth, column]
        log_sum, price = least_log_sum(
            state.logs, state.live_costs, length, seats, room, state.keys, state.scratch
        )
        floor = error_of_equals(tail, seats, log_sum, shift)
        state.floors[scenario] = max(state.floors[scenario], floor)
        target = best[0] / problem.weights[scenario] * (1 + 4 * TOLERANCE)
        if floor > target:
            return 0
        slack = _slack(state, length, tail, seats, log_sum, shift, target) if alone else math.inf
        if not state.cursor[FOUND] and (alone or (depth == 0 and scenario % 8 == 0)):
            _round(problem, state, depth, length, price, best)
        length = _drop_above(state, depth, length, slack)
        if length < seats:
            return 0
    return length


@kernel
def _slack(
    state: State, length: int, tail: Floats, seats: int, log_sum: float, shift: float, target: float
) -> float:
    """A rise in the log sum beyond which the error is sure to pass the target."""
    high = 0.0
    for place in range(length):
        high = max(high, state.keys[place])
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


@kernel
def _round(problem: Problem, state: State, depth: int, length: int, price: float, best: Incumbent) -> None:
    """Try the relaxation's affordable choice as an ensemble. It is what finds good incumbents early."""
    size = len(state.taken)
    for place in range(length):
        state.logs[place] += price * state.live_costs[place]
    edge = kth_smallest(state.logs, length, size - depth, state.scratch)
    seat = depth
    for place in range(length):
        if state.logs[place] <= edge and seat < size:
            state.found[seat] = state.live[place]
            seat += 1
    if seat < size:
        return
    for column in range(len(problem.costs)):
        total = state.spent[depth, column]
        for seat in range(depth, size):
            total += problem.costs[column, state.found[seat]]
        if total > problem.ceilings[column]:
            return
    error = 0.0
    for scenario in range(len(problem.weights)):
        error += problem.weights[scenario] * _error_of_first(
            problem, state, depth, scenario, state.found[depth:]
        )
    if error < best[0] * (1 - 1e-9):
        state.cursor[FOUND] = 1
        for seat in range(depth):
            state.found[seat] = state.taken[seat]


@kernel
def _error_of_first(problem: Problem, state: State, depth: int, scenario: int, members: Ints) -> float:
    """The error in one scenario when the first of `members` fill the open seats."""
    seats, tail = len(state.taken) - depth, state.scratch
    for k in range(seats + 1):
        tail[k] = state.tails[depth, scenario, k]
    for seat in range(seats):
        fails = problem.wrong[scenario, members[seat]]
        for k in range(seats - seat):
            tail[k] = fails * tail[k] + (1 - fails) * tail[k + 1]
    return float(tail[0])


@kernel
def _gather_costs(problem: Problem, state: State, column: int, length: int) -> None:
    for place in range(length):
        state.live_costs[place] = problem.costs[column, state.live[place]]


@kernel
def _drop_above(state: State, depth: int, length: int, most: float) -> int:
    kept = 0
    for place in range(length):
        if state.keys[place] > most:
            state.dropped_at[state.live[place]] = depth
        else:
            state.live[kept] = state.live[place]
            kept += 1
    return kept

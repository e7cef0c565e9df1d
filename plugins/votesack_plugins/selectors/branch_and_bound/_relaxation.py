"""The bound: no completion beats equal members at the best shifted geometric mean that the budget buys.

Let tail[k] be the chance of a wrong decision if k of the r open seats vote right, and step[k] be
tail[k] − tail[k+1]. Fix all seats but two, which are wrong with chances q and q′. With d₀ and d₁ the expected
steps at the others' count and one above it, the error is a constant plus d₁(q + q′) + (d₀ − d₁)·q·q′.

Hold (q + s)(q′ + s) fixed, where s = t/(1 − t). The error is then a constant plus a multiple of q + q′ that
is not negative if d₁ ≥ t·d₀. So it is least at q = q′, and by repeating the step, at r equal members with
the same Σ log(q + s). That sum is separable, so a knapsack's Lagrangian dual bounds it. Any table allows
t = 0; a larger t is tighter.
"""

import math

from votesack.plugin import Floats
from votesack_plugins._jit import kernel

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

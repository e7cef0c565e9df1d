"""Forward selection: add the member that gains most, or most for its price, while one helps."""

from collections.abc import Sequence

import numpy as np

from votesack.plugin import Floats, Ints
from votesack_plugins.selectors._members import ranked
from votesack_plugins.selectors.stepwise._steps import LARGE, MOST_CANDIDATES, Steps

# Gains are divided by the price to this power. With 1, cheap members join early and later ones make them
# needless, which lost 0.05 points on generated pools.
_PRICE_POWER = 0.7
# Beside so many members, gains tell who is worth a further look. Of many candidates, so many then stay by
# gain, and so many by gain for their price. Among 300 members that saves a tenth of the time.
_TELLING_SIZE, _KEPT = 2, 40


def grow(steps: Steps, members: list[int], *, per_price: bool, barred: Sequence[int] = ()) -> None:
    """The search keeps the best ensemble on the way."""
    search = steps.search
    power = _PRICE_POWER if per_price else 0
    error = search.consider(members) if members else None
    while (joiners := search.budget.additions(members, steps.outsiders([*members, *barred]))).size:
        if error is not None and len(members) >= LARGE:
            _grow_in_batches(steps, members, error, per_price=per_price)
            return
        guesses = steps.guesses_with(members, joiners)
        prices = steps.price[joiners] ** power
        if steps.screening and error is not None and len(members) == _TELLING_SIZE:
            _narrow(steps, joiners, error - guesses)
        # No members have no score, so the first one's gain is over the worst single member.
        before = guesses.max() if error is None else error
        guessed_rates = (before - guesses) / prices

        errors: dict[int, float] = {}
        best, best_rate = 0, -np.inf
        for place in np.argsort(-guessed_rates, kind="stable")[: steps.width].tolist():
            # A score is dear, and worth asking for only if its guess would win.
            if guessed_rates[place] > best_rate:
                errors[place] = search.consider([*members, joiners[place]])
                if (rate := (before - errors[place]) / prices[place]) > best_rate:
                    best, best_rate = place, rate
        if error is not None and best_rate <= 0:
            return
        members = [*members, int(joiners[best])]
        error = errors[best]


def _narrow(steps: Steps, joiners: Ints, gains: Floats) -> None:
    """Candidates that could not join here were not judged, and stay."""
    if len(joiners) > 3 * _KEPT:
        best = [
            joiners[np.argsort(-key, kind="stable")[:_KEPT]] for key in (gains, gains / steps.price[joiners])
        ]
        steps.candidates = steps.candidates[~np.isin(steps.candidates, np.setdiff1d(joiners, best))]


def _grow_in_batches(steps: Steps, members: list[int], error: float, *, per_price: bool) -> None:
    """Add the members that look best, up to half as many again at once, and fewer when that fails."""
    search = steps.search
    everyone = ranked(search, "ratio" if per_price else "accuracy")
    power = _PRICE_POWER if per_price else 0
    batch = len(members) // 2
    while (joiners := search.budget.additions(members, everyone[~np.isin(everyone, members)])).size:
        joiners = joiners[: max(MOST_CANDIDATES, 2 * len(members))]
        rates = (error - steps.guesses_with(members, joiners)) / steps.price[joiners] ** power
        promising = joiners[np.argsort(-rates, kind="stable")[: max(1, np.count_nonzero(rates > 0))]]
        while True:
            larger = steps.filled(members, promising[:batch].tolist())
            if (larger_error := search.consider(larger)) < error:
                break
            if not (batch := (len(larger) - len(members)) // 2):
                return
        members = larger
        error = larger_error
        batch = min(2 * batch, len(members) // 2)

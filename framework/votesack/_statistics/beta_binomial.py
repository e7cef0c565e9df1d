"""Empirical Bayes for the members' accuracies.

accuracy[m] ~ Beta(pseudo_count · mean, pseudo_count · (1 − mean))
right[m] ~ Binomial(answered[m], accuracy[m])
"""

import math

from votesack._statistics.newton import Floats

# From members that differ widely to members that are much alike. The likelihood is flat between them.
_PSEUDO_COUNTS = (2, 4, 8, 16, 32, 64)


def accuracy_prior(right: Floats, answered: Floats) -> tuple[float, float]:
    """The mean and the pseudo-count of the beta prior that best explains the members' records."""

    def mean_for(pseudo_count: float) -> float:
        # However many answers a member gave, it tells no more of the mean than the pseudo-count allows.
        share = pseudo_count / (answered + pseudo_count)
        return float((share @ right + 0.5) / (share @ answered + 1))

    def log_likelihood(pseudo_count: float) -> float:
        a = pseudo_count * mean_for(pseudo_count)
        b = pseudo_count - a
        posteriors = map(_log_beta, (right + a).tolist(), (answered - right + b).tolist())
        return sum(posteriors) - len(right) * _log_beta(a, b)

    best = max(_PSEUDO_COUNTS, key=log_likelihood)
    return mean_for(best), best


def _log_beta(a: float, b: float) -> float:
    """scipy has this, but takes longer to import than a small selection does to run."""
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)

"""Plain, slow versions of what the product computes quickly. They share no code with it."""

import math
from collections import Counter
from fractions import Fraction
from itertools import combinations, product


def error_by_enumeration(accuracies, miss):
    """Eq. 2 as printed: a sum over every set of right members."""
    return math.fsum(
        miss[sum(pattern)]
        * math.prod(p if right else 1 - p for p, right in zip(accuracies, pattern, strict=True))
        for pattern in product((0, 1), repeat=len(accuracies))
    )


def plurality_credit(answers, truth, ties="split"):
    counts = Counter(answer for answer in answers if answer not in ("", None))
    winners = [label for label, count in counts.items() if count == max(counts.values())]
    if truth not in winners or (ties == "lose" and len(winners) > 1):
        return Fraction(0)
    return Fraction(1, len(winners))


def plurality_error(votes, names, ties="split"):
    rows = zip(votes["truth"], *(votes[name] for name in names), strict=True)
    return float(
        sum(1 - plurality_credit(answers, truth, ties) for truth, *answers in rows) / len(votes["truth"])
    )


def pnk_by_enumeration(n, k, classes):
    cases = list(product(range(1, classes), repeat=n - k))
    return sum(plurality_credit([0] * k + list(wrong), 0) for wrong in cases) / len(cases)


def affordable_subsets(members, budget, max_members=None):
    limits = budget if isinstance(budget, dict) else {"cost": budget}
    count = len(members["name"])
    for size in range(1, min(count, max_members or count) + 1):
        for subset in combinations(range(count), size):
            if all(sum(members[key][i] for i in subset) <= most * (1 + 1e-9) for key, most in limits.items()):
                yield subset


def brute_force(members, budget, error_of, max_members=None):
    """The names and error of the optimum. Ties go to the cheaper, then the smaller, then by name."""
    scored = [
        (
            error_of(subset),
            sum(members["cost"][i] for i in subset),
            sorted(members["name"][i] for i in subset),
        )
        for subset in affordable_subsets(members, budget, max_members)
    ]
    for field in (0, 1):
        least = min(entry[field] for entry in scored)
        scored = [entry for entry in scored if math.isclose(entry[field], least, rel_tol=1e-12)]
    error, _, names = min(scored, key=lambda entry: (len(entry[2]), entry[2]))
    return names, error


def enclosing_radius(points):
    """The smallest enclosing circle is fixed by two or three of the points."""
    points = [complex(*point) for point in points]
    centres = [(a + b) / 2 for a in points for b in points]
    for a, b, c in combinations(points, 3):
        b, c = b - a, c - a
        if abs(cross := (b.conjugate() * c).imag) > 1e-12:
            centres.append(a + (abs(b) ** 2 * c - abs(c) ** 2 * b) / (2j * cross))
    return min(max(abs(point - centre) for point in points) for centre in centres)


def largest_groups(points, diameter):
    voters = [place for place, point in enumerate(points) if not math.isnan(point[0])]
    for size in range(len(voters), 0, -1):
        subsets = combinations(voters, size)
        if groups := [
            subset
            for subset in subsets
            if enclosing_radius([points[i] for i in subset]) <= diameter / 2 + 1e-10
        ]:
            return groups
    return []


def weighted_vote(votes, names, labels):
    """The weighted vote with one accuracy a member, for full tables: its weights, by a general optimiser.

    A vote for a label is worth log(p / ((1 − p) / (K − 1))), times a weight. The weights share a level with
    a standard normal prior, and differ from it with a standard deviation of 0.2.
    """
    from scipy.optimize import minimize

    rows = list(zip(votes["truth"], *(votes[name] for name in names), strict=True))
    chances = [
        (sum(row[0] == row[place] for row in rows) + 0.5) / (len(rows) + 1)
        for place in range(1, len(names) + 1)
    ]
    evidence = [math.log(chance * (len(labels) - 1) / (1 - chance)) for chance in chances]

    def loss(point):
        level, *weights = point
        total = level**2 / 2 + sum((weight - level) ** 2 for weight in weights) / (2 * 0.2**2)
        for (truth, *answers), count in Counter(rows).items():
            scores = dict.fromkeys(labels, 0.0)
            for answer, weight, worth in zip(answers, weights, evidence, strict=True):
                scores[answer] += weight * worth
            total += count * (math.log(sum(map(math.exp, scores.values()))) - scores[truth])
        return total

    weights = minimize(loss, [1.0] * (len(names) + 1)).x[1:]
    return {name: weight * worth for name, weight, worth in zip(names, weights, evidence, strict=True)}

"""How much is promised, against the binomial test worked out by hand.

A promise is tested on the latest three fifths of the rows, so a `time` fixes which those are.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta, binom

import votesack
from pools import chosen, sure_votes

RISK = 0.1


@pytest.mark.parametrize(("accuracy", "seed"), [(0.85, 0), (0.9, 1), (0.92, 2), (0.95, 3), (0.99, 4)])
def test_the_threshold_is_lowered_until_a_binomial_test_fails(accuracy, seed):
    votes = sure_votes(330, (1.6,), labels=2, seed=seed).assign(day=[0] * 132 + [1] * 198)
    result, tested = chosen(votes, promise=accuracy, time="day"), votes[132:]
    decisions = result.ensemble.model_copy(update={"promise": None}).predict(tested, trace=True)
    confidence = np.array([decision.confidence for decision in decisions])
    wrong = np.array([int(decision.label) for decision in decisions]) != tested["truth"].to_numpy()
    steps = [confidence >= level for level in sorted(set(confidence), reverse=True)]
    assert result.promise.curve == pytest.approx(
        np.array([[step.mean(), 1 - wrong[step].mean()] for step in steps]), abs=6e-5
    )

    steps = [step for step in steps if accuracy ** step.sum() <= RISK]
    clarity = [(confidence[step] - accuracy).sum() / np.sqrt(step.sum()) for step in steps]
    answered = np.zeros(len(tested), dtype=bool)
    for step in steps[np.argmax(clarity) if steps else 0 :]:
        if binom.cdf(wrong[step].sum(), step.sum(), 1 - accuracy) > RISK:
            break
        answered = step
    assert result.coverage == pytest.approx(answered.mean())
    assert [label is not None for label in result.ensemble.predict(tested)] == answered.tolist()


def promise_for(wrong, accuracy, day=0, group=None):
    """Of a member that is equally sure of each of these 600 rows, having been chosen on 400 earlier ones."""
    truth = np.arange(1000) % 2
    # As often wrong as later on, and on both labels alike.
    earlier = np.arange(400) // 2 % 10 == 5
    votes = pd.DataFrame({"truth": truth, "m0": truth ^ np.append(earlier, wrong)})
    votes["day"] = np.append(np.arange(-400, 0), np.broadcast_to(day, 600))
    if group is not None:
        votes["group"] = np.append(np.arange(-400, 0), group)
    groups = None if group is None else "group"
    return chosen(votes, objective="measured", promise=accuracy, time="day", groups=groups)


def assert_promises_up_to(error, effective_rows, wrong, **columns):
    """Clopper and Pearson's lower bound."""
    bound = beta.ppf(RISK, effective_rows * (1 - error), effective_rows * error + 1)
    assert [promise_for(wrong, bound + step, **columns).coverage for step in (-1e-5, 1e-5)] == [1, 0]


def wrong_by_period(counts):
    return np.concatenate([np.arange(30) < count for count in counts])


def test_independent_rows_count_in_full():
    assert_promises_up_to(0.1, 600, wrong_by_period([3] * 20))


def test_groups_count_by_korn_and_graubard_s_effective_rows():
    group, wrong = np.repeat(np.arange(24), [10, 20, 30, 40] * 6), wrong_by_period([0, 6] * 10)
    residuals, largest = np.bincount(group, wrong - 0.1) / 600, 40 / 600
    effective_rows = (0.1 * 0.9 + largest) / (residuals @ residuals + largest**2)
    assert_promises_up_to(0.1, effective_rows, wrong, group=group)


@pytest.mark.parametrize(
    ("counts", "effective_rows"),
    [([0, 6, 6, 0] * 5, 0.1 * 0.9 / (0.1**2 / 20)), ([2, 4, 4, 2] * 5, 600)],
    ids=["unlike", "more alike than chance"],
)
def test_periods_count_by_how_much_they_differ(counts, effective_rows):
    assert_promises_up_to(0.1, effective_rows, wrong_by_period(counts), day=np.arange(600) // 30)


def test_a_rising_error_is_tested_where_its_line_leads_and_a_falling_one_as_it_is():
    counts, day = np.repeat([1, 2, 3, 4, 5], 4), np.arange(600) // 30
    # The middle of the next quarter lies 0.625 spans from the middle of the tested rows.
    forecast = np.polyval(np.polyfit((np.arange(20) - 9.5) / 20, counts / 30, 1), 0.625)
    assert_promises_up_to(forecast, 600 / (1 + 12 * 0.625**2), wrong_by_period(counts), day=day)
    assert_promises_up_to(0.1, 600, wrong_by_period(counts[::-1]), day=day)


@pytest.mark.parametrize(("rows", "coverage"), [(73, 0), (75, 1)])
def test_a_flawless_member_needs_45_rows_to_promise_95_percent(rows, coverage):
    """0.95 ** 44 is 0.105, and 0.95 ** 45 is 0.099."""
    votes = {"truth": np.arange(rows) % 2, "m0": np.arange(rows) % 2, "day": np.arange(rows)}
    result = chosen(votes, objective="measured", promise=0.95, time="day")
    assert result.coverage == coverage
    assert (
        "44 were left to test it, and even with no mistake it takes 45" in " ".join(result.notes)
    ) != coverage


@pytest.mark.parametrize(
    ("accuracy", "group", "note"),
    [
        (0.8, None, "The promise was tested on 600 examples"),
        (0.95, None, "sure enough to promise 0.95, or they are too few"),
        (0.95, np.arange(600) // 10, "or the groups are too few or too unequal"),
        (
            0.99,
            None,
            "too few to promise 0.99: 600 were left to test it, and even with no mistake it takes 230",
        ),
    ],
)
def test_a_note_says_what_became_of_the_promise(accuracy, group, note):
    assert note in " ".join(promise_for(wrong_by_period([3] * 20), accuracy, group=group).notes)


def test_a_decision_at_the_threshold_is_answered_by_every_driver():
    ensemble = promise_for(wrong_by_period([3] * 20), 0.8).ensemble
    confidence = ensemble.decide(lambda name: "1", trace=True).confidence
    for threshold, label in ((confidence, "1"), (confidence + 1e-8, None)):
        promise = votesack.Promise(accuracy=0.8, threshold=threshold, coverage=1, examples=1, curve=[])
        strict = ensemble.model_copy(update={"promise": promise})
        assert [strict.decide(lambda name: "1"), *strict.predict({"m0": ["1"]})] == [label, label]

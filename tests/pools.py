"""Generated votes tables whose truth is known."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest

import votesack


def sure_votes(
    examples, skills=(1.0, 1.2, 1.4), labels=3, seed=0, *, detail="confidence", shares=None, shared=0.0
):
    """Each member sees the truth through noise of its own and some that all share, and reports its
    posterior."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(labels, examples, p=shares)
    table, common = {"truth": truth}, rng.normal(size=(examples, labels))
    for place, skill in enumerate(skills):
        noise = shared**0.5 * common + (1 - shared) ** 0.5 * rng.normal(size=(examples, labels))
        odds = np.exp(skill * (skill * np.eye(labels)[truth] + noise))
        chances = odds / odds.sum(axis=1, keepdims=True)
        table[f"m{place}"] = chances.argmax(axis=1)
        if detail == "confidence":
            table[f"m{place}_confidence"] = chances.max(axis=1)
        elif detail == "probabilities":
            table |= {f"m{place}_p_{label}": column for label, column in enumerate(chances.T)}
    return pd.DataFrame(table)


def names_in(votes):
    return [name for name in votes if re.fullmatch(r"m\d+", name)]


def chosen(votes, budget=None, costs=None, **options):
    names = names_in(votes)
    members = {"name": names, "cost": costs or [1] * len(names)}
    return votesack.select(members, budget, votes=votes, **{"estimate": False, "time_limit": 600, **options})


def accuracy(ensemble, votes):
    return np.mean(np.array(ensemble.predict(votes)) == votes["truth"].astype(str))


def as_open(votes):
    """The same answers, with labels that never recur."""
    return votes.assign(**{name: votes[name] + 10 * votes.index for name in ("truth", *names_in(votes))})


def answer_in(row, name):
    """As a callback would give it."""
    start = f"{name}_p_"
    chances = {title.removeprefix(start): value for title, value in row.items() if title.startswith(start)}
    return votesack.Answer(row[name], row.get(f"{name}_confidence"), chances or None, row.get(f"{name}_cost"))


def with_holes(votes, seed):
    """With abstentions, strange labels, bare answers and top-k lists."""
    rng, holed = np.random.default_rng(seed), votes.astype(float)
    for name in names_in(votes):
        details = [title for title in votes if title.startswith(f"{name}_")]
        for titles, value in (
            (details[:1], np.nan),
            (details, np.nan),
            ([name, *details], np.nan),
            ([name], -7),
        ):
            holed.loc[rng.random(len(votes)) < 0.1, titles] = value
    return holed


def assert_drivers_agree(ensemble, votes):
    rows = votes.to_dict("records")
    expected = ensemble.predict(votes, trace=True)
    assert ensemble.predict(votes) == [decision.label for decision in expected]
    singly = [ensemble.decide(partial(answer_in, row), trace=True) for row in rows]
    batched = ensemble.decide_many(
        lambda name, wanted: [answer_in(rows[row], name) for row in wanted], len(rows), trace=True
    )
    for found in (singly, batched):
        for part in ("label", "asked", "deferred", "member", "problems"):
            assert [getattr(one, part) for one in found] == [getattr(one, part) for one in expected]
        for part in ("confidence", "cost"):
            assert [getattr(one, part) for one in found] == pytest.approx(
                [getattr(one, part) for one in expected], abs=1e-7
            )

"""Generated mixed traffic, where each member has a topic of its own."""

import asyncio
from functools import partial

import numpy as np
import pandas as pd
import pytest

import votesack

NAMES = ["m0", "m1", "m2"]
TOPICS = np.array(["maths", "code", "law"])
_WORDS = np.array([["integral", "prime"], ["python", "compile"], ["contract", "statute"]])
_FILLERS = np.array(
    [f"{first}{second}{third}" for first in "bdfgklm" for second in "aeiou" for third in "nprst"]
)


def random_words(rows, seed=0):
    return [" ".join(words) for words in np.random.default_rng(seed).choice(_FILLERS, (rows, 8))]


def traffic(rows, seed=0, *, kind="marks", confidences=False, lift=1.5, skills=(0, 0, 0)):
    """Each of `topic`, `prompt`, `size` and `embedding` tells the topic. `kind` is how answers are judged."""
    rng = np.random.default_rng(seed)
    topic, ease = rng.integers(3, size=rows), rng.normal(0, 0.5, rows)
    keywords = _WORDS[topic, rng.integers(2, size=rows)]
    table = {
        "id": [f"q{seed}-{row}" for row in range(rows)],
        "topic": TOPICS[topic],
        "prompt": [
            f"{words} {keyword}?" for words, keyword in zip(random_words(rows, seed), keywords, strict=True)
        ],
        "size": (10.0**topic * rng.uniform(1, 3, rows)).round(2),
        "embedding": (np.eye(5)[topic] + rng.normal(0, 0.2, (rows, 5))).round(3).tolist(),
    }
    if kind in ("closed", "open"):
        table["truth"] = rng.integers(4, size=rows) + 10 * np.arange(rows) * (kind == "open")
    for place, name in enumerate(NAMES):
        margin = skills[place] + lift * (topic == place) + ease + rng.normal(size=rows)
        if "truth" in table:
            wrong = table["truth"] // 10 * 10 + (table["truth"] % 10 + rng.integers(1, 4, rows)) % 4
            table[name] = np.where(margin > 0, table["truth"], wrong)
        else:
            table[name] = [f"What {name} wrote on {row}." for row in range(rows)]
            table[f"{name}_score"] = (
                (margin > 0) * 1 if kind == "marks" else (5 + 2 * margin).round().clip(1, 10)
            )
        if confidences:
            table[f"{name}_confidence"] = (margin + rng.normal(size=rows)).round(3)
    return pd.DataFrame(table)


def routed(table, costs=(1, 1, 1), **options):
    members = {"name": NAMES, "cost": list(costs)}
    return votesack.select(members, votes=table, **{"estimate": False, "time_limit": 600, **options})


def with_gaps(table, seed=0):
    """With missing answers, missing confidences, and blank or unseen inputs."""
    rng, gapped = np.random.default_rng(seed), table.astype(object)
    for title in (
        *NAMES,
        *(title for title in table if title.endswith("_confidence")),
        "topic",
        "prompt",
        "size",
        "embedding",
    ):
        gapped.loc[rng.random(len(table)) < 0.15, title] = None
    gapped.loc[rng.random(len(table)) < 0.1, "topic"] = "poetry"
    return gapped


def assert_all_drivers_agree(ensemble, table):
    rows = table.to_dict("records")

    def answer(row, name):
        return votesack.Answer(row[name], row.get(f"{name}_confidence"))

    def by_hand(row):
        session = ensemble.session(row)
        while session.wanted:
            session.tell(session.wanted[-1], answer(row, session.wanted[-1]))
        return session.decision

    async def awaited(row):
        async def ask(name):
            return answer(row, name)

        return await ensemble.adecide(ask, inputs=row, trace=True, parallel=True)

    async def all_awaited():
        return [await awaited(row) for row in rows]

    expected = ensemble.predict(table, trace=True)
    assert ensemble.predict(table) == [decision.label for decision in expected]
    drivers = (
        [ensemble.decide(partial(answer, row), inputs=row, trace=True) for row in rows],
        list(map(by_hand, rows)),
        asyncio.run(all_awaited()),
        ensemble.decide_many(
            lambda name, wanted: [answer(rows[row], name) for row in wanted],
            len(rows),
            inputs=table,
            trace=True,
        ),
    )
    for found in drivers:
        for part in ("label", "asked", "deferred", "member"):
            assert [getattr(one, part) for one in found] == [getattr(one, part) for one in expected], part
        for part in ("confidence", "cost"):
            assert [getattr(one, part) for one in found] == pytest.approx(
                [getattr(one, part) for one in expected], abs=1e-7
            ), part


def with_clients(rows, seed):
    """Each of 600 clients has a topic, and sends a few of the rows. m2 is better than the others."""
    table = traffic(rows, seed, lift=3, skills=(-1.5, -1.5, -0.5))
    number = np.random.default_rng(seed + 1000).integers(200, size=rows)
    return table.assign(client=table["topic"] + "-" + number.astype(str))

"""Generated pools whose future is known, in the situations that `claims.py` counts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import votesack

Table = dict[str, Any]
NAMES = list("abcde")
MEMBERS = {"name": NAMES, "cost": [1, 1.5, 3, 6, 20]}
# The true figures come from so many new rows, which leaves them a standard error of about 0.2 points.
FUTURE_ROWS = 30_000
CHECKED_ROWS = 500


class World:
    """Five members of rising skill and cost. Each sees the truth through noise, part of which all share."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._labels = rng.integers(2, 5)
        self._skills = np.sort(rng.uniform(1.0, 2.6, len(NAMES)))
        self._shared = rng.uniform(0.2, 0.7)
        self._has_confidences = rng.random() < 0.75

    def table(self, ease: Any, rare: float | None = None, samples: int = 1, habit: float = 0.6) -> Table:
        """A row for each entry of `ease`, which scales the members' skills: all alike, or each its own.

        With `rare`, all labels but the first share that part of the rows, and the members know it.
        With `samples`, the cheapest three are asked that often. `habit` of their own noise repeats.
        """
        rng, shape = self.rng, (len(ease), self._labels)
        truth, common = rng.integers(self._labels, size=len(ease)), rng.normal(size=shape)
        if rare:
            truth = (rng.random(len(ease)) < rare) * rng.integers(1, self._labels, len(ease))
        by_member = np.broadcast_to(np.transpose(ease), (len(NAMES), len(ease)))
        table = {"truth": truth.astype(float)}
        for name, skill, own_ease in zip(NAMES, self._skills, by_member, strict=True):
            usual = rng.normal(size=shape)
            has_samples = samples > 1 and name in NAMES[:3]
            for title in [f"{name}#{place + 1}" for place in range(samples)] if has_samples else [name]:
                own = usual
                if has_samples:
                    own = np.sqrt(habit) * usual + np.sqrt(1 - habit) * rng.normal(size=shape)
                seen = self._shared * common + np.sqrt(1 - self._shared**2) * own
                seen[np.arange(len(ease)), truth] += skill * own_ease
                seen[:, 0] -= np.log(rare) / skill if rare else 0
                table[title] = seen.argmax(axis=1).astype(float)
                if self._has_confidences:
                    odds = np.exp(skill * (seen.T - seen.max(axis=1)))
                    table[f"{title}_confidence"] = 1 / odds.sum(axis=0)
        return table


@dataclass
class Situation:
    votes: Table
    future: Table
    later: Table
    """A further sample of the unchanged world, for the drift check."""
    options: dict[str, Any] = field(default_factory=dict)
    later_options: dict[str, Any] = field(default_factory=dict)


def independent(world: World, rows: int) -> Situation:
    return Situation(*(world.table(np.ones(size)) for size in (rows, FUTURE_ROWS, CHECKED_ROWS)))


def rare_classes(world: World, rows: int) -> Situation:
    rare = world.rng.choice([0.005, 0.02, 0.1])
    return Situation(*(world.table(np.full(size, 1.5), rare) for size in (rows, FUTURE_ROWS, CHECKED_ROWS)))


def with_samples(world: World, rows: int) -> Situation:
    """In a third of the worlds, a member's samples are all the same, as at temperature 0."""
    options = {"samples": world.rng.choice([3, 5, 8]), "habit": world.rng.choice([0.2, 0.6, 1])}
    return Situation(*(world.table(np.ones(size), **options) for size in (rows, FUTURE_ROWS, CHECKED_ROWS)))


def unequal_groups(world: World, rows: int) -> Situation:
    """A tenth of the groups have 20 rows and are harder. Each group has a difficulty of its own."""

    def table(size: int) -> Table:
        large = world.rng.random(size // 3) < 0.1
        group = np.repeat(np.arange(len(large)), np.where(large, 20, 1))
        ease = np.where(large, 0.8, 1.2) * world.rng.lognormal(0, 0.4, len(large))
        return world.table(ease[group]) | {"group": group}

    declared = {"groups": "group"}
    return Situation(table(rows), table(3 * FUTURE_ROWS), table(CHECKED_ROWS), declared, declared)


def repeated_rows(world: World, rows: int) -> Situation:
    """Each question is there one to nine times, with the same answers."""

    def table(size: int) -> Table:
        group = np.repeat(np.arange(size // 5), world.rng.integers(1, 10, size // 5))
        return {title: cells[group] for title, cells in world.table(np.ones(size // 5)).items()} | {
            "group": group
        }

    declared = {"groups": "group"}
    return Situation(table(rows), world.table(np.ones(FUTURE_ROWS)), table(CHECKED_ROWS), declared, declared)


def good_and_bad_days(world: World, rows: int) -> Situation:
    """Each of 40 days has a difficulty of its own."""

    def table(size: int, days: int) -> Table:
        day = np.arange(size) * days // size
        return world.table(world.rng.lognormal(0, 0.25, days)[day]) | {"day": day}

    future = table(FUTURE_ROWS, FUTURE_ROWS)
    return Situation(table(rows, 40), future, table(CHECKED_ROWS, 40), {"time": "day"}, {"groups": "day"})


def steady_decline(world: World, rows: int) -> Situation:
    """The members lose a third of their skill over the table. The future is the next fifth of that span."""
    votes = world.table(np.linspace(1.2, 0.8, rows)) | {"day": np.arange(rows)}
    future = world.table(np.linspace(0.8, 0.72, FUTURE_ROWS))
    return Situation(votes, future, {}, {"time": "day"})


def mixed_traffic(world: World, rows: int) -> Situation:
    """Each member has its topics. A prompt's words hint at its topic and ease; its length sets the bills."""
    rng, topics = world.rng, 6
    specialities = rng.lognormal(0, 0.3, (topics, len(NAMES)))

    def table(size: int) -> Table:
        topic, ease, length = (
            rng.integers(topics, size=size),
            rng.lognormal(0, 0.3, size),
            rng.integers(5, 25, size),
        )
        hints = zip(topic * 10 + rng.integers(10, size=size), np.log(ease) // 0.2 + 80, strict=True)
        prompts = [
            f"{_word(about)} {_word(int(level))} {filler}"
            for (about, level), filler in zip(hints, random_words(rng, length), strict=True)
        ]
        bills = {
            f"{name}_cost": cost * length / 14.5 for name, cost in zip(NAMES, MEMBERS["cost"], strict=True)
        }
        inputs = {"topic": np.array(list("ABCDEF"))[topic], "prompt": prompts}
        return world.table(specialities[topic] * ease[:, np.newaxis]) | inputs | bills

    return Situation(*map(table, (rows, FUTURE_ROWS, CHECKED_ROWS)), {"inputs": ["topic", "prompt"]})


def idle_inputs(world: World, rows: int) -> Situation:
    found = independent(world, rows)
    for table in (found.votes, found.future, found.later):
        table["prompt"] = random_words(world.rng, np.full(len(table["truth"]), 12))
    found.options = {"inputs": ["prompt"]}
    return found


def random_words(rng: np.random.Generator, lengths: Any) -> list[str]:
    """From a vocabulary of 5,000, whose frequencies follow Zipf's law."""
    chances = 1 / np.arange(1, 5001)
    vocabulary = np.array([_word(100 + place) for place in range(len(chances))], dtype=object)
    words = rng.choice(vocabulary, np.sum(lengths), p=chances / chances.sum())
    return [" ".join(own) for own in np.split(words, np.cumsum(lengths)[:-1])]


def _word(number: int) -> str:
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:04}")


def scored(
    make: Callable[[World, int], Situation], *, grades: bool = False, blank: float = 0, as_json: bool = False
) -> Callable[[World, int], Situation]:
    """With marks in place of the answers; or with a noisy judge's grades from 1 to 10. Some may be blank.

    With `as_json`, the answers stay beside them, spelt in two ways.
    """

    def situation(world: World, rows: int) -> Situation:
        found = make(world, rows)
        for table in (found.votes, found.future, found.later):
            truth = table.pop("truth")
            for place, name in enumerate([title for title in table if title.partition("#")[0] in NAMES]):
                if name.endswith("_confidence"):
                    continue
                scores = ((answers := table.pop(name)) == truth).astype(float)
                if as_json:
                    form = '{{"row": {}, "value": {}}}' if place % 2 else '{{"value":{1:.0f},"row":{0}}}'
                    table[name] = [form.format(row, answer) for row, answer in enumerate(answers)]
                if grades:
                    scores = world.rng.normal(4 + 4 * scores, 1.5).round().clip(1, 10)
                is_blank = world.rng.random(len(truth)) < (0 if table is found.future else blank)
                table[f"{name}_score"] = np.where(is_blank, np.nan, scores)
        return found

    return situation


def with_seconds(
    make: Callable[[World, int], Situation], *, pareto: bool = False
) -> Callable[[World, int], Situation]:
    """Each call takes a lognormal time, or one with a Pareto tail. A long request slows all the members."""

    def situation(world: World, rows: int) -> Situation:
        found, rng = make(world, rows), world.rng
        medians = np.array(MEMBERS["cost"]) ** 0.4 * rng.lognormal(0, 0.4, len(NAMES))
        spreads, shared = rng.uniform(0.5, 1.1, len(NAMES)), rng.uniform(0, 0.6)
        for table in (found.votes, found.future, found.later):
            size = len(next(iter(table.values())))
            length = rng.lognormal(0, shared, size)
            for name, usual, spread in zip(NAMES, medians, spreads, strict=True):
                own = 1 + rng.pareto(2.2, size) if pareto else rng.lognormal(0, spread, size)
                table[f"{name}_seconds"] = usual * length * own
        return found

    return situation


def labelled(choose: Callable[[World, Table, Table], Any]) -> Callable[[World, int], Situation]:
    """A tenth of the rows have a truth: the first of those that `choose` lists."""

    def situation(world: World, rows: int) -> Situation:
        found = independent(world, rows)
        answers = {name: found.votes[name] for name in NAMES}
        known = np.asarray(choose(world, answers, found.votes))[: rows // 10]
        found.votes["truth"] = np.where(np.isin(np.arange(rows), known), found.votes["truth"], np.nan)
        found.options = {"infer_truth": True}
        return found

    return situation


def at_random(world: World, answers: Table, votes: Table) -> Any:
    return world.rng.permutation(len(votes["truth"]))


def as_advised(world: World, answers: Table, votes: Table) -> Any:
    return votesack.infer_truth(answers, members=MEMBERS).label_next


def most_doubtful(world: World, answers: Table, votes: Table) -> Any:
    return np.argsort(votesack.infer_truth(answers, members=MEMBERS).confidences, kind="stable")


def on_complaint(world: World, answers: Table, votes: Table) -> Any:
    """A row that the best member got wrong is three times as likely to be labelled."""
    wrong = votes[NAMES[-1]] != votes["truth"]
    return np.argsort(world.rng.exponential(size=len(wrong)) / (1 + 2 * wrong))


def undeclared(make: Callable[[World, int], Situation]) -> Callable[[World, int], Situation]:
    def situation(world: World, rows: int) -> Situation:
        found = make(world, rows)
        return Situation(found.votes, found.future, found.later)

    return situation

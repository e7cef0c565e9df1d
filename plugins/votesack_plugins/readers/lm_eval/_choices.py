"""The answers and truths of a task that measures the likelihood of each choice."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from votesack import plugin
from votesack_plugins.readers.lm_eval._samples import Samples, listed_in

_OTHER_WEIGHINGS = ("acc_norm", "acc_bytes", "acc_mutual_info")
_NOWHERE = -1


def with_choices(
    entries: plugin.Entries, samples: Samples, metric: str, config: dict[str, Any]
) -> plugin.Entries:
    """Labels are the choices' texts if all questions share them, and otherwise letters."""
    delimiter = config.get("target_delimiter", " ")
    choices = [[text.removeprefix(delimiter) for text in own] for own in samples.texts]
    shared = [text.strip() for text in choices[0]]
    by_text = all(shared) and len(set(shared)) == len(shared) and choices.count(choices[0]) == len(choices)
    names = shared if by_text else plugin.choice_letters(max(map(len, choices)))
    weighing = metric if metric in _OTHER_WEIGHINGS else "acc"
    chosen, chances = _weighed(samples.outputs, choices, weighing)
    labels = [names[place] for place in chosen]
    options = ', labels="texts"' * by_text + f', metric="{weighing}"' * (weighing != "acc")
    return replace(
        entries,
        labels=labels,
        probabilities=dict(zip(names, chances.T, strict=True)),
        truths=_likeliest_first(list(_readings(samples, choices, chosen, names)), labels, samples.scores),
        setup=replace(entries.setup, returns=f"votesack.choice_answer(choices, log_likelihoods{options})"),
    )


def _weighed(
    log_likelihoods: Sequence[list[float]], choices: list[list[str]], metric: str
) -> tuple[list[int], plugin.Floats]:
    """The place chosen in each sample, and samples × places of probabilities."""
    by_count = defaultdict(list)
    for row, own in enumerate(choices):
        by_count[len(own)].append(row)
    chosen, chances = np.zeros(len(choices), dtype=int), np.full((len(choices), max(by_count)), np.nan)
    for count, rows in by_count.items():
        chosen[rows], chances[rows, :count] = plugin.weigh_choices(
            [choices[row] for row in rows], np.array([log_likelihoods[row] for row in rows]), metric
        )
    return chosen.tolist(), chances


def _readings(
    samples: Samples, choices: list[list[str]], chosen: list[int], names: list[str]
) -> Iterator[tuple[str, ...]]:
    """The labels that each target may stand for: as an index, a text and a letter; or a list's items."""

    def named(places: list[int], count: int) -> tuple[str, ...]:
        return tuple(names[place] if 0 <= place < count else "" for place in places)

    @cache
    def readings(target: str, as_text: int, count: int) -> tuple[str, ...]:
        as_letter = _place(target.strip("()"), plugin.choice_letters(26))
        return named([int(target) if target.isdecimal() else _NOWHERE, as_text, as_letter], count)

    for target, own, pick, score in zip(samples.targets, choices, chosen, samples.scores, strict=True):
        as_text = _place(target.strip(), [*map(str.strip, own)])
        if own.count(own[0]) == len(own) > 1:
            # Contexts share one ending, as in Winogrande, and the target is only that ending.
            yield (names[pick == score],) if len(own) == 2 and score in (0, 1) else ()
        elif as_text == _NOWHERE and target.startswith("["):
            items = listed_in(target)
            yield named([int(item) if item.isdecimal() else _place(item, own) for item in items], len(own))
        else:
            yield readings(target.strip(), as_text, len(own))


def _likeliest_first(
    readings: list[tuple[str, ...]], labels: list[str], scores: Sequence[float | None]
) -> list[tuple[str, ...]]:
    """Whether the target `2` is an index or a text shows in which reading gives more of the verdicts."""
    agreed = Counter[int]()
    for (forms, label, score), count in Counter(zip(readings, labels, scores, strict=True)).items():
        agreed.update({place: count for place, form in enumerate(forms) if (form == label) == score})
    ordered = {
        forms: tuple(forms[place] for place in sorted(range(len(forms)), key=lambda place: -agreed[place]))
        for forms in set(readings)
    }
    return [ordered[forms] for forms in readings]


def _place(text: str, among: list[str]) -> int:
    return among.index(text) if text in among else _NOWHERE

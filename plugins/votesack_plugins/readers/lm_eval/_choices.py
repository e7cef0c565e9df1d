"""The answers and truths of a task that measures the likelihood of each choice."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from votesack import plugin
from votesack_plugins.readers.lm_eval._samples import Sample, listed_in

_OTHER_WEIGHINGS = ("acc_norm", "acc_bytes", "acc_mutual_info")


def with_choices(
    entries: plugin.Entries, samples: list[Sample], metric: str | None, config: dict[str, Any]
) -> plugin.Entries:
    """Labels are the choices' texts if all questions share them, and otherwise letters."""
    delimiter = config.get("target_delimiter", " ")
    choices = [[text.removeprefix(delimiter) for text in sample.continuations] for sample in samples]
    shared = [text.strip() for text in choices[0]]
    by_text = all(shared) and len(set(shared)) == len(shared) and choices.count(choices[0]) == len(choices)
    names = shared if by_text else plugin.choice_letters(max(map(len, choices)))
    weighing = metric if metric in _OTHER_WEIGHINGS else "acc"
    chosen, chances = _weighed(samples, choices, weighing)
    call = "votesack.choice_answer(choices, log_likelihoods{}{})".format(
        ', labels="texts"' * by_text, f', metric="{weighing}"' * (weighing != "acc")
    )
    letters = {letter: place for place, letter in enumerate(plugin.choice_letters(min(len(names), 26)))}
    return replace(
        entries,
        labels=[names[place] for place in chosen],
        probabilities=dict(zip(names, chances.T, strict=True)),
        truths=[
            tuple(
                [
                    names[place] if 0 <= place < len(own) else ""
                    for place in _golds(sample, own, pick, letters)
                ]
            )
            for sample, own, pick in zip(samples, choices, chosen, strict=True)
        ],
        setup=replace(entries.setup, returns=call),
    )


def _weighed(samples: list[Sample], choices: list[list[str]], metric: str) -> tuple[list[int], plugin.Floats]:
    """The place chosen in each sample, and samples × places of probabilities."""
    by_count = defaultdict(list)
    for row, own in enumerate(choices):
        by_count[len(own)].append(row)
    chosen, chances = np.zeros(len(samples), dtype=int), np.full((len(samples), max(by_count)), np.nan)
    for count, rows in by_count.items():
        likelihoods = np.array([samples[row].log_likelihoods for row in rows])
        chosen[rows], chances[rows, :count] = plugin.weigh_choices(
            [choices[row] for row in rows], likelihoods, metric
        )
    return chosen.tolist(), chances


def _golds(sample: Sample, choices: list[str], chosen: int, letters: dict[str, int]) -> list[int]:
    """The places that the target may stand for, with −1 for a reading that does not apply.

    The target `2` may be an index or a choice's text. Which it is shows in the verdicts.
    """
    if len(choices) > 1 and len(set(choices)) == 1:
        # Contexts share one ending, as in Winogrande, and the target is only that ending.
        return [int(chosen == sample.score)] if len(choices) == 2 and sample.score in (0, 1) else []
    target, texts = sample.target.strip(), [text.strip() for text in choices]
    if target in texts:
        as_text = texts.index(target)
    elif items := listed_in(target):
        return [
            int(item) if item.isdecimal() else texts.index(item) if item in texts else -1 for item in items
        ]
    else:
        as_text = -1
    as_index = int(target) if target.isdecimal() and len(target) < 6 else -1
    return [as_index, as_text, letters.get(target.strip("()"), -1)]

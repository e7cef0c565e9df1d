"""Samples: a member that may be asked again has a column for each time, titled NAME#1, NAME#2 and so on.

In a pool and in an ensemble, each sample stands as a member under that title. They are exchangeable, so only
how many are asked can matter, and they are always asked in order.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from votesack.data import limits
from votesack.data.types import Ints

_TITLE = re.compile(r"(.*\S)#([1-9][0-9]{0,3})")
# A sample that more of the examples lack would count as a call that often fails.
_MOST_LACKING = 0.1


def titles_of(name: str, samples: int) -> list[str]:
    """A member that is asked only once keeps its name."""
    return [f"{name}#{number}" for number in range(1, samples + 1)] if samples > 1 else [name]


def sample_in(title: str) -> tuple[str, int]:
    """The member's name, and the sample's number; or the title itself, and 0."""
    return (found[1], int(found[2])) if (found := _TITLE.fullmatch(title)) else (title, 0)


def in_order(titles: Sequence[str]) -> list[str]:
    """The titles with each member's samples ascending, in the places that they have between them."""
    waiting: dict[str, list[str]] = {}
    for title in sorted(titles, key=sample_in, reverse=True):
        waiting.setdefault(sample_in(title)[0], []).append(title)
    return [waiting[sample_in(title)[0]].pop() for title in titles]


def members_of(titles: Iterable[str]) -> list[str]:
    """The members' names, where some titles are two or more samples of one, numbered from 1 without a gap."""
    known = dict.fromkeys(titles)
    counts = Counter(sample_in(title)[0] for title in known)
    is_sampled = {
        name: count > 1 and {*titles_of(name, count)} <= known.keys() for name, count in counts.items()
    }
    return list(dict.fromkeys(name if is_sampled[name := sample_in(title)[0]] else title for title in known))


def turns_among(examples: Ints) -> Ints:
    """For each of a member's answers, how many earlier ones are about the same example."""
    order = np.argsort(examples, kind="stable")
    turns = np.empty(len(examples), dtype=np.intp)
    turns[order] = np.arange(len(examples)) - np.searchsorted(examples[order], examples[order])
    return turns


def samples_among(turns: Ints, are_copies: bool) -> int:
    """How many samples a member's repeats make: as many as nearly every example has. Copies make none."""
    counts = np.bincount(turns, minlength=1)
    usual = int(np.count_nonzero(counts >= max(1, (1 - _MOST_LACKING) * counts[0])))
    return 1 if are_copies else min(max(usual, 1), limits.SAMPLES.most)

"""Text as hashed terms with inverse document frequencies, and its length."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.featurizers._terms import BUCKETS, terms_of

# Rarer terms tell next to nothing, and may name a person.
_FEWEST_EXAMPLES = 4
# Bounds the saved file. The terms after these gained nothing on new examples.
_MOST_TERMS = 3_000
# Beside terms, whose weights have a length of 1: enough that the ridge hardly shrinks these two features.
_LENGTH_SCALE = 0.3
# In standard deviations.
_LONGEST = 8.0


class Text(plugin.Featurizer):
    """TF-IDF on hashed terms, the length, and its logarithm."""

    kind: Literal["text"] = "text"
    buckets: list[Annotated[int, Field(ge=0, lt=BUCKETS)]] = Field(default=[], repr=False)
    """Learned: the hashes of the terms that recur."""
    rarities: list[Annotated[float, Field(gt=0, le=100)]] = Field(default=[], repr=False)
    """Learned: their inverse document frequencies."""
    length_means: tuple[float, float] = Field(default=(0, 0), repr=False)
    length_spreads: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]] = Field(
        default=(1, 1), repr=False
    )

    survives_fork: ClassVar[bool] = True

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if not len(self.rarities) == len(self.buckets) == len(set(self.buckets)):
            raise ValueError("the buckets must be distinct, with a rarity each")
        return self

    def fit(self, column: plugin.InputColumn) -> Self:
        # A prompt that is repeated is still one, and its words are as rare as they were.
        texts = list(dict.fromkeys(filter(None, column.tolist())))
        counts = np.zeros(BUCKETS, dtype=np.intp)
        for _, buckets in terms_of(texts):
            counts += np.bincount(buckets, minlength=BUCKETS)
        recurring = np.flatnonzero(counts >= _FEWEST_EXAMPLES)
        kept = recurring[np.argsort(-counts[recurring], kind="stable")[:_MOST_TERMS]]
        lengths = _lengths(texts or [""])
        return type(self)(
            buckets=kept.tolist(),
            rarities=(1 + np.log(len(texts) / counts[kept])).round(2).tolist(),
            length_means=lengths.mean(axis=0).round(4).tolist(),
            length_spreads=np.maximum(lengths.std(axis=0).round(4), [0.01, 1]).tolist(),
        )

    def transform(self, column: plugin.InputColumn) -> plugin.SparseFeatures:
        texts = column.tolist()
        places, rarities = self._lookup.places, self._lookup.rarities
        rows, terms = [np.empty(0, dtype=np.intp)], [np.empty(0, dtype=np.intp)]
        for own_rows, buckets in terms_of(texts):
            is_known = places[buckets] >= 0
            rows.append(own_rows[is_known])
            terms.append(places[buckets[is_known]])
        term_rows, columns = np.concatenate(rows), np.concatenate(terms)
        weights = rarities[columns]
        weights /= np.sqrt(np.bincount(term_rows, weights**2))[term_rows]

        given = np.flatnonzero(column != "")
        lengths = (_lengths(texts)[given] - self.length_means) / self.length_spreads
        all_rows = np.concatenate([np.repeat(given, 2), term_rows])
        order = np.argsort(all_rows, kind="stable")
        return plugin.SparseFeatures(
            all_rows[order],
            np.concatenate([np.arange(2 * len(given)) % 2, columns + 2])[order],
            np.concatenate([_LENGTH_SCALE * lengths.clip(-_LONGEST, _LONGEST).ravel(), weights])[order],
            (len(texts), 2 + len(self.buckets)),
        )

    @cached_property
    def _lookup(self) -> "_Lookup":
        places = np.full(BUCKETS, -1, dtype=np.int32)
        places[self.buckets] = np.arange(len(self.buckets))
        return _Lookup(places, np.array(self.rarities, dtype=float))


@dataclass(frozen=True, eq=False)
class _Lookup:
    """Not a tuple, whose arrays would be compared when two featurizers are."""

    places: Ints
    """By bucket; −1 for a term that is not known."""
    rarities: Floats


def _lengths(texts: list[str]) -> Floats:
    """Examples × 2. Difficulty tends to go with the logarithm, and cost with the length itself."""
    lengths = np.array(list(map(len, texts)), dtype=float)
    return np.column_stack([np.log1p(lengths), lengths])

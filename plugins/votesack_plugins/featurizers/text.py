"""Text as hashed terms with inverse document frequencies, and its length.

A term is a word or a sign, in any letter case; all digits count as one. In scripts without spaces, such as
Chinese, Japanese and Thai, it is a character or two in a row. No model and no dictionary is needed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated, ClassVar, Literal, Self
from zlib import crc32

import numpy as np
from pydantic import Field, model_validator

from votesack import plugin
from votesack.plugin import Floats, Ints

# Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han, Hangul (whose words are long chains), and more Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# On UTF-8, where every other script's letters and marks are bytes above 127.
_TERM = re.compile(rb"[a-z0\x80-\xff]+|[!-~]")
_ONE_DIGIT = bytes.maketrans(b"123456789", b"000000000")
# Few enough that a bucket is shared by many words, and does not tell which was seen.
_BUCKETS = 2**18
# Rarer terms tell next to nothing, and may name a person.
_FEWEST_EXAMPLES = 4
# Bounds the saved file. The terms after these gained nothing on new examples.
_MOST_TERMS = 3_000
# Of a longer text, so many characters are read at each end. That bounds the time of a decision.
_AT_EACH_END = 2_000
# Bounds the memory.
_ROWS_AT_ONCE = 5_000
# Beside terms, whose weights have a length of 1: enough that the ridge hardly shrinks these two features.
_LENGTH_SCALE = 0.3
# In standard deviations.
_LONGEST = 8.0


class Text(plugin.Featurizer):
    """TF-IDF on hashed terms, the length, and its logarithm."""

    kind: Literal["text"] = "text"
    buckets: list[Annotated[int, Field(ge=0, lt=_BUCKETS)]] = Field(default=[], repr=False)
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
        counts = np.zeros(_BUCKETS, dtype=np.intp)
        for _, buckets in _terms(texts):
            counts += np.bincount(buckets, minlength=_BUCKETS)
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
        for own_rows, buckets in _terms(texts):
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
        places = np.full(_BUCKETS, -1, dtype=np.int32)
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


def _terms(texts: list[str]) -> Iterator[tuple[Ints, Ints]]:
    """In parts: the row and the bucket of each term, once for each text that has it."""
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        hashes = list(map(_hashes, texts[start : start + _ROWS_AT_ONCE]))
        rows = np.repeat(np.arange(start, start + len(hashes)), list(map(len, hashes)))
        keys = rows * _BUCKETS + np.fromiter(chain.from_iterable(hashes), np.int64, len(rows)) % _BUCKETS
        keys.sort()
        yield np.divmod(keys[np.diff(keys, prepend=-1) > 0], _BUCKETS)


def _hashes(text: str) -> list[int]:
    if len(text) > 2 * _AT_EACH_END:
        text = f"{text[:_AT_EACH_END]} {text[-_AT_EACH_END:]}"
    hashes: list[int] = []
    if not text.isascii() and (runs := _UNSPACED_RUN.findall(text)):
        points = np.frombuffer(" ".join(runs).encode("utf-32-le"), dtype="<u4").astype(np.int64)
        # Any odd multiplier would do to spread the pairs over the buckets.
        hashes = [*points.tolist(), *(points[:-1] * 40_503 + points[1:] * 9_973).tolist()]
        text = _UNSPACED_RUN.sub(" ", text)
    spaced = text.casefold().encode(errors="replace").translate(_ONE_DIGIT)
    hashes += map(crc32, _TERM.findall(spaced))
    return hashes

"""Built-in featurizers. They need numpy alone, since they run when an ensemble is served."""

import math
import re
import string
from array import array
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

# A value or a term that is seen less often tells next to nothing, and may name a person.
_FEWEST_FOR_A_VALUE = 3
_FEWEST_FOR_A_TERM = 4
_MOST_VALUES = 2_000
# Bounds the saved file. The terms after these gained nothing on new examples.
_MOST_TERMS = 3_000
# Beside terms, whose weights have a length of 1: enough that the ridge hardly shrinks these two features.
_LENGTH_SCALE = 0.3
# In standard deviations.
_LONGEST = 8.0
# Of a number's piecewise-linear curve, by how many numbers there are: more would only fit noise.
_KNOTS_BY_WIDTH = ((1, 7), (16, 5), (64, 3))
# In standard deviations. A wild value at serving must not outweigh all the others.
_FURTHEST = 5.0
_DIGITS = 7

_BITS = 18
BUCKETS = 2**_BITS
"""Few enough that a bucket is shared by many words, and does not tell which was seen."""
# Of a longer text, so many characters are read at each end. That bounds the time of a decision.
_AT_EACH_END = 2_000
# A selection reads the same texts for each fold, so the terms of large batches are kept: up to about 60 MB.
_LARGE_BATCH, _MOST_TEXTS_KEPT, _MOST_BYTES_KEPT = 100, 150_000, 40_000_000
_WORDS_CACHED = 2**14
# Two further buckets, which stand for a text's length and its logarithm.
_LENGTH_BUCKETS = (BUCKETS, BUCKETS + 1)

# Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han, Hangul (whose words are long chains), and more Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")

# Tables for the bytes of UTF-8. Every other script's letters and marks are bytes above 127.
_NO_SIGNS = bytes(byte for byte in range(256) if chr(byte) not in string.punctuation)
_SEPARATORS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_ONLY_WORDS = bytes.maketrans(b"123456789" + _SEPARATORS, b"000000000" + b" " * len(_SEPARATORS))
# A word is known by its length and by so many bytes from its start, which are read eight at a time.
_BYTES_READ = 24
# 2⁶⁴ over the golden ratio, as in Fibonacci hashing.
_MULTIPLIER = 0x9E3779B97F4A7C15
_LOW_64_BITS = 2**64 - 1


class Category(plugin.Featurizer):
    """One-hot, in any letter case. A blank, a rare or an unseen value has no feature."""

    kind: Literal["category"] = "category"
    hashes: list[str] = Field(default=[], repr=False)
    """Learned: of the values, the commonest first."""

    survives_fork: ClassVar[bool] = True

    def fit(self, column: plugin.InputColumn) -> Self:
        counts = Counter(value.casefold() for value in column.tolist() if value)
        common = [(-count, _hashed(value)) for value, count in counts.items() if count >= _FEWEST_FOR_A_VALUE]
        return type(self)(hashes=[digest for _, digest in sorted(common)[:_MOST_VALUES]])

    def transform(self, column: plugin.InputColumn) -> plugin.SparseFeatures:
        values = column.tolist()
        place_of = {value: self._places.get(_hashed(value.casefold()), -1) for value in set(values)}
        places = np.array([place_of[value] for value in values], dtype=np.intp)
        rows = np.flatnonzero(places >= 0)
        return plugin.SparseFeatures(rows, places[rows], np.ones(len(rows)), (len(values), len(self.hashes)))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {digest: place for place, digest in enumerate(self.hashes)}


def _hashed(value: str) -> str:
    return blake2b(value.encode(errors="replace"), digest_size=6).hexdigest()


class Vector(plugin.Featurizer):
    """A list of numbers, such as an embedding. Up to 64 of them each get a curve, and more a line."""

    kind: Literal["vector"] = "vector"
    knots: list[list[float]] = Field(default=[], repr=False)
    """Learned, for curves: each number's quantiles."""
    means: list[float] = Field(default=[], repr=False)
    spreads: list[Annotated[float, Field(gt=0)]] = Field(default=[], repr=False)
    """Learned: of each feature."""

    takes: ClassVar[Literal["text", "numbers"]] = "numbers"
    survives_fork: ClassVar[bool] = True

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        knots = sum(map(len, self.knots)) if self.knots else len(self.means)
        if not len(self.means) == len(self.spreads) == knots:
            raise ValueError("each feature needs a mean and a spread, and in a curve a knot")
        if not all(curve and curve == sorted(curve) for curve in self.knots):
            raise ValueError("knots must ascend")
        return self

    def fit(self, column: plugin.InputColumn) -> Self:
        count = next((knots for width, knots in _KNOTS_BY_WIDTH if column.shape[1] <= width), 0)
        knots = [_knots(values[~np.isnan(values)], count) for values in column.T] if count else []
        raw = _hats(column, knots) if knots else column
        given = np.maximum((~np.isnan(raw)).sum(axis=0), 1)
        means = np.nansum(raw, axis=0, dtype=float) / given
        spreads = np.sqrt(np.nansum(np.square(raw - means.astype(raw.dtype)), axis=0, dtype=float) / given)
        # A feature that never varied has nothing to tell, whatever it is later.
        spreads = np.where(spreads > 1e-6 * np.abs(means), spreads, 1e30)
        return type(self)(knots=knots, means=_rounded(means), spreads=_rounded(spreads))

    def transform(self, column: plugin.InputColumn) -> Floats:
        width = len(self.knots or self.means)
        if column.shape[1] != width:
            if np.isnan(column).all():
                return np.zeros((len(column), len(self.means)))
            raise votesack.VotesackError(f"it has {column.shape[1]} numbers, but was learned with {width}")
        features = (_hats(column, self.knots) if self.knots else column) - np.array(self.means)
        features /= self.spreads
        features[np.isnan(features)] = 0
        return np.asarray(features.clip(-_FURTHEST, _FURTHEST, out=features))


class Number(Vector):
    """One number. It gets a curve through its quantiles, which is level beyond them."""

    kind: Literal["number"] = "number"  # type: ignore[assignment]


def _knots(values: Floats, count: int) -> list[float]:
    levels = np.linspace(0.01, 0.99, count)
    return list(np.unique(np.quantile(values, levels, method="nearest")).tolist()) if values.size else [0.0]


def _hats(column: plugin.InputColumn, knots: list[list[float]]) -> Floats:
    """Examples × knots. Each rises from 0 to 1 at its knot, and falls again until the next.

    A few numbers get such bends, since skill is seldom linear in them.
    """
    places = np.column_stack(
        [np.interp(values, curve, range(len(curve))) for values, curve in zip(column.T, knots, strict=True)]
    )
    # With one knot, `interp` gives a number for NaN too.
    places[np.isnan(column)] = np.nan
    sizes = list(map(len, knots))
    knot_places = np.array([place for size in sizes for place in range(size)])
    return np.asarray(np.maximum(1 - np.abs(np.repeat(places, sizes, axis=1) - knot_places), 0))


def _rounded(figures: Floats) -> list[float]:
    return [float(f"{figure:.{_DIGITS}g}") for figure in figures.tolist()]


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
        counts = np.bincount(_buckets_of(texts)[1], minlength=BUCKETS)[:BUCKETS]
        recurring = np.flatnonzero(counts >= _FEWEST_FOR_A_TERM)
        kept = recurring[np.argsort(-counts[recurring], kind="stable")[:_MOST_TERMS]]
        # Difficulty tends to go with the logarithm, and cost with the length itself.
        lengths = np.array([(math.log1p(len(text)), len(text)) for text in texts or [""]])
        return type(self)(
            buckets=kept.tolist(),
            rarities=(1 + np.log(len(texts) / counts[kept])).round(2).tolist(),
            length_means=lengths.mean(axis=0).round(4).tolist(),
            length_spreads=np.maximum(lengths.std(axis=0).round(4), [0.01, 1]).tolist(),
        )

    def transform(self, column: plugin.InputColumn) -> plugin.SparseFeatures:
        texts, lookup = column.tolist(), self._lookup
        rows, buckets = _buckets_of(texts)
        columns = lookup.columns.take(buckets)
        known = (columns >= 0).nonzero()[0]
        rows, columns = rows.take(known), columns.take(known)
        values = lookup.rarities.take(columns)
        values /= np.sqrt(np.bincount(rows, values * values)).take(rows)
        values[columns < 2] = [feature for text in texts if text for feature in self._of_length(len(text))]
        return plugin.SparseFeatures(rows, columns, values, (len(texts), len(lookup.rarities)))

    def _of_length(self, length: int) -> tuple[float, float]:
        """The first two features: the logarithm of the length, and the length, both standardised."""
        means, spreads = self.length_means, self.length_spreads
        return _bounded((math.log1p(length) - means[0]) / spreads[0]), _bounded(
            (length - means[1]) / spreads[1]
        )

    @cached_property
    def _lookup(self) -> "_Lookup":
        buckets = [*_LENGTH_BUCKETS, *self.buckets]
        columns = np.full(BUCKETS + 2, -1, dtype=np.int32)
        columns[buckets] = np.arange(len(buckets))
        # The two for the length add nothing to a text's norm, but keep it above 0.
        return _Lookup(columns, np.array([1e-100, 1e-100, *self.rarities]))


@dataclass(frozen=True, eq=False)
class _Lookup:
    """The known terms. Not a tuple, whose arrays would be compared when two featurizers are."""

    columns: Ints
    """By bucket; −1 for a term that is not known."""
    rarities: Floats
    """By column."""


def _bounded(deviations: float) -> float:
    return _LENGTH_SCALE * (deviations if abs(deviations) < _LONGEST else math.copysign(_LONGEST, deviations))


# By the hash of a text, so that no text is kept.
_kept: dict[int, bytes] = {}


def _buckets_of(texts: list[str]) -> tuple[Ints, Ints]:
    """The row and the bucket of each feature that the texts may have. A blank has none."""
    if len(texts) < _LARGE_BATCH:
        packed = list(map(_packed, texts))
    else:
        if len(_kept) > _MOST_TEXTS_KEPT or sum(map(len, [*_kept.values()])) > _MOST_BYTES_KEPT:
            _kept.clear()
        packed = [_kept.get(hash(text)) or _kept.setdefault(hash(text), _packed(text)) for text in texts]
    rows = np.arange(len(texts)).repeat([len(own) // 4 for own in packed])
    return rows, np.frombuffer(b"".join(packed), np.int32)


def _packed(text: str) -> bytes:
    return array("i", [*_LENGTH_BUCKETS, *terms_of(text)]).tobytes() if text else b""


def terms_of(text: str) -> list[int]:
    """The distinct buckets of a text's terms, ascending. Saved ensembles depend on these hashes.

    A term is a word or a sign, in any letter case; all digits count as one. In scripts without spaces, such
    as Chinese, Japanese and Thai, it is a character or two in a row.
    """
    if len(text) > 2 * _AT_EACH_END:
        text = f"{text[:_AT_EACH_END]} {text[-_AT_EACH_END:]}"
    buckets: set[int] = set()
    if not text.isascii() and (runs := _UNSPACED_RUN.findall(text)):
        buckets.update(_character_buckets(" ".join(runs)))
        text = _UNSPACED_RUN.sub(" ", text)
    encoded = text.casefold().encode(errors="replace")
    buckets.update(map(_word_bucket, set(encoded.translate(_ONLY_WORDS).split())))
    buckets.update(map(_SIGN_BUCKETS.__getitem__, encoded.translate(None, _NO_SIGNS)))
    return sorted(buckets)


@lru_cache(_WORDS_CACHED)
def _word_bucket(word: bytes) -> int:
    digest = len(word)
    for start in range(0, min(len(word), _BYTES_READ), 8):
        digest = _mixed(digest, int.from_bytes(word[start : start + 8], "little"))
    return digest >> 64 - _BITS


def _character_buckets(runs: str) -> list[int]:
    """The bucket of each character alone, and with the next."""
    points = np.frombuffer(f"{runs} ".encode("utf-32-le"), dtype="<u4").astype(np.uint64)
    places = np.flatnonzero(points != ord(" "))
    singly = _mixed(points[places], points[places])
    return list((np.append(singly, _mixed(singly, points[places + 1])) >> 64 - _BITS).tolist())


def _mixed(digest: Any, more: Any) -> Any:
    """Adds 64 bits to a hash. Both are whole numbers, or arrays of them."""
    product = (digest * _MULTIPLIER ^ more) * _MULTIPLIER & _LOW_64_BITS
    return (product ^ product >> 32) * _MULTIPLIER & _LOW_64_BITS


_SIGN_BUCKETS = [_word_bucket(bytes([byte])) for byte in range(128)]

__all__ = ["Category", "Number", "Text", "Vector"]

COMPONENTS: list[type] = [Category, Number, Vector, Text]

"""Built-in featurizers. They need numpy alone, since they run when an ensemble is served."""

import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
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
# Bounds the memory.
_ROWS_AT_ONCE = 1_000

# Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han, Hangul (whose words are long chains), and more Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")

# What each byte of UTF-8 is. Every other script's letters and marks are bytes above 127.
_SPACE, _LETTER, _SIGN = range(3)
_CLASSES = bytes(
    _LETTER if byte > 127 or chr(byte).isalnum() else _SIGN if chr(byte) in string.punctuation else _SPACE
    for byte in range(256)
)
_ONE_DIGIT = bytes.maketrans(b"123456789", b"000000000")
# A word is known by its length and by so many bytes from its start, which are read eight at a time.
_BYTES_READ = 24
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], dtype=np.uint64)
# 2⁶⁴ over the golden ratio, as in Fibonacci hashing.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_Hashes = NDArray[np.uint64]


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
        counts = np.zeros(BUCKETS, dtype=np.intp)
        for _, buckets in terms_of(texts):
            counts += np.bincount(buckets, minlength=BUCKETS)
        recurring = np.flatnonzero(counts >= _FEWEST_FOR_A_TERM)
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
        for part_rows, buckets in terms_of(texts):
            is_known = places[buckets] >= 0
            rows.append(part_rows[is_known])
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
    """The known terms. Not a tuple, whose arrays would be compared when two featurizers are."""

    places: Ints
    """By bucket; −1 for a term that is not known."""
    rarities: Floats


def _lengths(texts: list[str]) -> Floats:
    """Examples × 2. Difficulty tends to go with the logarithm, and cost with the length itself."""
    lengths = np.array(list(map(len, texts)), dtype=float)
    return np.column_stack([np.log1p(lengths), lengths])


def terms_of(texts: list[str]) -> Iterator[tuple[Ints, Ints]]:
    """In parts: the row and the bucket of each term, once for each text that has it, by rising row.

    A term is a word or a sign, in any letter case; all digits count as one. In scripts without spaces, such
    as Chinese, Japanese and Thai, it is a character or two in a row. Saved ensembles depend on these hashes.
    """
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        spaced, unspaced = zip(*map(_by_script, texts[start : start + _ROWS_AT_ONCE]), strict=True)
        found = [_words(spaced), *([_characters(unspaced)] if any(unspaced) else [])]
        rows, hashes = map(np.concatenate, zip(*found, strict=True))
        keys = (start + rows) * BUCKETS + (hashes >> np.uint64(64 - _BITS)).astype(np.int64)
        keys.sort()
        keys = np.concatenate([keys[:1], keys[1:][keys[1:] > keys[:-1]]])
        yield keys >> _BITS, keys & (BUCKETS - 1)


def _by_script(text: str) -> tuple[bytes, str]:
    """The part with spaces as UTF-8, and the runs without."""
    if len(text) > 2 * _AT_EACH_END:
        text = f"{text[:_AT_EACH_END]} {text[-_AT_EACH_END:]}"
    runs = [] if text.isascii() else _UNSPACED_RUN.findall(text)
    spaced = _UNSPACED_RUN.sub(" ", text) if runs else text
    return spaced.casefold().encode(errors="replace"), " ".join(runs)


def _words(texts: tuple[bytes, ...]) -> tuple[Ints, _Hashes]:
    joined = b" ".join([b"", *texts, b" " * _BYTES_READ]).translate(_ONE_DIGIT)
    classes = np.frombuffer(joined.translate(_CLASSES), dtype=np.uint8)
    before, after = classes[:-1], classes[1:]
    is_cut = (before != after) | (after == _SIGN)
    starts = np.flatnonzero(is_cut & (after != _SPACE)) + 1
    lengths = np.flatnonzero(is_cut & (before != _SPACE)) + 1 - starts
    # The eight bytes from each place on.
    eights: _Hashes = np.ndarray(len(joined) - 7, dtype="<u8", buffer=joined, strides=(1,))
    hashes = _mixed(lengths.astype(np.uint64), eights[starts] & _FIRST_BYTES[np.minimum(lengths, 8)])
    for offset in range(8, min(lengths.max(initial=0), _BYTES_READ), 8):
        longer = np.flatnonzero(lengths > offset)
        further = eights[starts[longer] + offset] & _FIRST_BYTES[np.minimum(lengths[longer] - offset, 8)]
        hashes[longer] = _mixed(hashes[longer], further)
    return _rows_at(starts - 1, texts), hashes


def _characters(texts: tuple[str, ...]) -> tuple[Ints, _Hashes]:
    """The rows and the hashes of each character alone, and with the next."""
    points = np.frombuffer(" ".join([*texts, ""]).encode("utf-32-le"), dtype="<u4").astype(np.uint64)
    places = np.flatnonzero(points != ord(" "))
    singly = _mixed(points[places], points[places])
    return np.tile(_rows_at(places, texts), 2), np.append(singly, _mixed(singly, points[places + 1]))


def _rows_at(places: Ints, texts: tuple[str | bytes, ...]) -> Ints:
    """The row at each of these ascending places in the texts, each of which is followed by a space."""
    if len(texts) == 1:
        # As in serving, where the search would take as long as the hashes.
        return np.zeros(len(places), dtype=np.intp)
    ends = np.searchsorted(places, np.cumsum([len(text) + 1 for text in texts]))
    return np.repeat(np.arange(len(texts)), np.diff(ends, prepend=0))


def _mixed(hashes: _Hashes, more: _Hashes) -> _Hashes:
    product = (hashes * _MULTIPLIER ^ more) * _MULTIPLIER
    return (product ^ product >> np.uint64(32)) * _MULTIPLIER


__all__ = ["Category", "Number", "Text", "Vector"]

COMPONENTS: list[type] = [Category, Number, Vector, Text]

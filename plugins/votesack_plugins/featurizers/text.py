"""Text as hashed terms with inverse document frequencies, and its length."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack import plugin
from votesack.plugin import Floats, Ints

# MERGED Cuts texts into terms and hashes them, many texts at once. No model and no dictionary is needed.
#
# A term is a word or a sign, in any letter case; all digits count as one. In scripts without spaces, such as
# Chinese, Japanese and Thai, it is a character or two in a row. Saved ensembles depend on these hashes.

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


def terms_of(texts: list[str]) -> Iterator[tuple[Ints, Ints]]:
    """In parts: the row and the bucket of each term, once for each text that has it, by rising row."""
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        spaced, unspaced = zip(*map(_by_script, texts[start : start + _ROWS_AT_ONCE]), strict=True)
        found = [_words(spaced), *([_characters(unspaced)] if any(unspaced) else [])]
        rows, hashes = map(np.concatenate, zip(*found, strict=True))
        keys = (start + rows) * BUCKETS + (hashes >> np.uint64(64 - _BITS)).astype(np.int64)
        keys.sort()
        keys = keys[np.diff(keys, prepend=-1) > 0]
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
    for offset in range(8, _BYTES_READ, 8):
        longer = np.flatnonzero(lengths > offset)
        further = eights[starts[longer] + offset] & _FIRST_BYTES[np.minimum(lengths[longer] - offset, 8)]
        hashes[longer] = _mixed(hashes[longer], further)
    return _rows_at(starts - 1, texts), hashes


def _characters(texts: tuple[str, ...]) -> tuple[Ints, _Hashes]:
    """Each one alone, and with the next."""
    points = np.frombuffer(" ".join([*texts, ""]).encode("utf-32-le"), dtype="<u4").astype(np.uint64)
    places = np.flatnonzero(points != ord(" "))
    singly = _mixed(points[places], points[places])
    return np.tile(_rows_at(places, texts), 2), np.append(singly, _mixed(singly, points[places + 1]))


def _rows_at(places: Ints, texts: tuple[str | bytes, ...]) -> Ints:
    """For ascending places in the texts, each of which is followed by a space."""
    ends = np.searchsorted(places, np.cumsum([len(text) + 1 for text in texts]))
    return np.repeat(np.arange(len(texts)), np.diff(ends, prepend=0))


def _mixed(hashes: _Hashes, more: _Hashes) -> _Hashes:
    product = (hashes * _MULTIPLIER ^ more) * _MULTIPLIER
    return (product ^ product >> np.uint64(32)) * _MULTIPLIER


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

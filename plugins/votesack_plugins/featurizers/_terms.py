"""Cuts texts into terms and hashes them, many texts at once. No model and no dictionary is needed.

A term is a word or a sign, in any letter case; all digits count as one. In scripts without spaces, such as
Chinese, Japanese and Thai, it is a character or two in a row. Saved ensembles depend on these hashes.
"""

import re
import string
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Ints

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

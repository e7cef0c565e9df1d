"""Text with one spelling for what looks the same, and numbers as people write them."""

import hashlib
import json
import math
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from votesack.errors import quoted

_SUMMARY = re.compile(r"(grand |sub)?totals?([ :(].*)?|(sum|averages?) ?(\(.*\))?:?")
_MISSING = ("NAType", "NaTType", "MaskedConstant")
_PLAIN = (str, int, float, NoneType, np.bool_, np.datetime64, Number, Enum, date, time, timedelta, UUID)
_ALREADY_PLAIN = frozenset([str, int, bool, NoneType])
_MOST_WRAPPERS = 5
_INVISIBLE = "\ufeff\u200b"
GAP = r"[\s_\u2010-\u2015-]"
"""What people put between words: a space, an underscore, a hyphen or a dash."""
ID_TITLE = re.compile(r"(.+[ _-])?(id|uuid)|task|key|row|index")
"""A folded title of a column that names the examples."""
_INNER_GAPS = re.compile(rf"(?<=.)(?<!{GAP}){GAP}++(?=.)")

_FENCE = re.compile(r"```(?:[\w+#-]*[ \t]*\n)?(.*?)```", re.DOTALL)
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’", "«": "»", "„": "“", "「": "」"}
_NUMBER = re.compile(
    r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)", re.ASCII
)
_DIGEST = re.compile(r"digest:(?P<checksum>[0-9a-f]{8})[0-9a-f]{8}")

_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<gap>[,. '’])\d{3}(?:(?P=gap)\d{3})*(?:(?!(?P=gap))([.,])\d+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_UNITS = "%$€£¥"
_LONGEST = 400


def to_text(value: Any) -> str:
    """A typed value as a text file would hold it. A missing value is empty."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, float | np.floating | Decimal):
        # Rounding gives −0.0, which is 0.
        return "" if value != value else str(value if value else abs(value)).removesuffix(".0")
    if value is None or type(value).__name__ in _MISSING:
        return ""
    return "" if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value) else str(value)


def one_value(value: Any) -> Any:
    """The plain value itself, or the only one that it holds. Raises TypeError for anything else."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(value, _PLAIN) or type(value).__name__ in _MISSING:
            return value
        if hasattr(value, "as_py"):
            value = value.as_py()
        elif isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        elif hasattr(value, "__array__") and (array := np.asanyarray(value)).size == 1:
            value = array.ravel()[0]
        else:
            break
    raise TypeError(f"{quoted(value)} is no label")


def plain(value: Any) -> Any:
    """The value as JSON would give it back, so that a cached one equals a fresh one. Raises TypeError."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, (list, tuple)):
        return [part if type(part) in _ALREADY_PLAIN else plain(part) for part in value]
    if isinstance(value, (dict, Mapping)):
        return {key if type(key) is str else as_text(plain(key)): plain(part) for key, part in value.items()}
    if isinstance(value, Enum):
        return plain(value.value)
    for method in ("tolist", "to_list", "model_dump"):
        if hasattr(value, method) and not isinstance(value, np.datetime64 | np.timedelta64):
            return plain(getattr(value, method)())
    try:
        return str(to_text(one_value(value))) or None
    except TypeError:
        raise TypeError(f"a value of the type {type(value).__name__} cannot be stored as JSON") from None


def as_text(value: Any) -> str:
    """A plain value as it is written in a prompt or a cell."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else to_text(value)


def reply_text(reply: Any) -> str:
    """Any reply as text, to be compared. A list, a mapping or a pydantic model is JSON."""
    try:
        return reply if isinstance(reply, str) else as_text(plain(reply))
    except (TypeError, RecursionError):
        return object.__repr__(reply)


def clean(cell: str) -> str:
    """Trimmed, and with one spelling for what looks the same: accented letters and no-break spaces."""
    text = cell.strip()
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.strip(_INVISIBLE).strip().replace("\xa0", " "))


def fold(title: str) -> str:
    """The form in which headers are compared."""
    return " ".join(clean(title).casefold().split())


def words(title: str) -> str:
    """Folded, with a space for each gap between words. A sign at either end stays, so −1 is not 1."""
    return _INNER_GAPS.sub(" ", fold(title))


class Spellings:
    """Finds the titles, names or labels that a text may stand for."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = list(known)
        self._by_fold: dict[str, list[int]] = defaultdict(list)
        self._by_words: dict[str, list[int]] = defaultdict(list)
        for place, text in enumerate(self._known):
            self._by_fold[fold(text)].append(place)
            self._by_words[words(text)].append(place)

    def places(self, text: str) -> list[int]:
        """Of the text itself, or else of those that differ in letter case, or else in their gaps too."""
        alike = self._by_fold.get(fold(text)) or self._by_words.get(words(text), [])
        return [place for place in alike if self._known[place] == text] or alike

    def nearest(self, text: str) -> list[str]:
        return [self._known[place] for place in self.places(text)]


def is_summary(cell: str) -> bool:
    """Whether a row with this name most likely sums up the others."""
    return bool(_SUMMARY.fullmatch(fold(cell)))


def loose_form(label: str) -> str:
    """The form in which `match="loose"` compares answers.

    It has no letter case, width, enclosing quotes or fences, or final full stop, and numbers go by value.
    """
    text = unicodedata.normalize("NFKC", label).casefold().strip()
    for _ in range(8):
        if fenced := _FENCE.fullmatch(text):
            inner = fenced[1]
        elif len(text) > 1 and _QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
            inner = text[1:-1]
        else:
            inner = text[:-1] if text.endswith((".", "。")) and not text.endswith("..") else text
        if inner == text or not inner.strip():
            break
        text = inner.strip()
    if _NUMBER.fullmatch(number := text.replace("−", "-")):
        digits = f"{Decimal(number.replace(',', '')):f}"
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    return text


class WrittenNumber(NamedTuple):
    """A number with either decimal mark, perhaps with grouped digits and a percent or currency sign."""

    value: float
    unit: str
    mark: str
    """The decimal mark that this spelling proves, if any."""
    doubt: str
    """The mark in a number such as 1,234, which could also group thousands. `value` reads it as decimal."""


def parse_number(cell: str) -> WrittenNumber | None:
    """None unless the cell holds one finite number."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")
    if not text or len(text) > _LONGEST:
        return None
    unit = text[-1] if text[-1] in _UNITS else text[0] if text[0] in _UNITS else ""
    text = text.replace(unit, "", 1).strip() if unit else text
    if found := _EITHER_WAY.fullmatch(text):
        return WrittenNumber(float(text.replace(",", ".")), unit, "", found[1])
    if _PLAIN_NUMBER.fullmatch(text):
        mark = "." if "." in text else ""
    elif _DECIMAL_COMMA.fullmatch(text):
        mark = ","
    elif found := _GROUPED.fullmatch(text):
        mark = found[2] or {",": ".", ".": ","}.get(found["gap"], "")
        text = text.replace(found["gap"], "")
    else:
        return None
    value = float(text.replace(",", "."))
    return WrittenNumber(value, unit, mark, "") if math.isfinite(value) else None


def decimal_marks(numbers: Iterable[WrittenNumber | None]) -> set[str]:
    return {number.mark for number in numbers if number and number.mark}


def settled(number: WrittenNumber, marks: set[str]) -> float | None:
    """The value, given the decimal marks that the numbers around it prove; None if it stays ambiguous."""
    if not number.doubt or marks == {number.doubt} or (number.doubt == "." and not marks):
        return number.value
    if number.doubt == "," and marks == {"."}:
        return float(round(number.value * 1000))
    return None


def checksum_of(label: str) -> int:
    """A 32-bit hash for random draws. It is the same for an answer's loose spellings, and for its digest."""
    if found := _DIGEST.fullmatch(label):
        return int(found["checksum"], 16)
    return zlib.crc32(loose_form(label).encode(errors="replace"))


def fingerprint_of(label: str) -> int:
    """A 32-bit hash that tells answers apart. It is the same for an answer's digest."""
    if is_digest(label):
        return int(label[-8:], 16)
    return int.from_bytes(hashlib.blake2b(label.encode(errors="replace"), digest_size=4).digest())


def digest_of(label: str) -> str:
    """What a log holds in place of an answer in free text. Equal answers have equal digests."""
    return label if is_digest(label) else f"digest:{checksum_of(label):08x}{fingerprint_of(label):08x}"


def is_digest(label: str) -> bool:
    return bool(_DIGEST.fullmatch(label))

"""The format `number`: the final number of a reply that may reason at length."""

import re
from collections.abc import Iterator
from decimal import Decimal, localcontext
from fractions import Fraction
from typing import Any, Literal

from votesack import plugin
from votesack_plugins.chat import without_thinking

# The answer stands near the end, and this bounds the time for any reply.
_TAIL = 4000
_DIGITS, _MOST_CLOSINGS = 100, 6

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:[, ]\d{3}(?!\d))+|\d+)(?:[.,]\d+)?(?:[eE][+-]?\d{1,3})?|\.\d+"
# Not a part of a word, a date, a time, or an expression such as 2^10 or \sqrt{2}.
_NUMBER = re.compile(
    rf"(?<![\w.^/{{√-])(?<!\d[:,])(?P<sign>[+-]?)(?P<value>{_UNSIGNED})(?: ?/ ?(?P<divisor>{_UNSIGNED}))?"
    r"(?![\d^}√π]|[.,:/-]\d| ?\\)",
    re.ASCII,
)
_MARKED = re.compile(
    r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<(?:final.?)?answer>([^<]*)</"
    r'|^####([^a-z\n]*)$|"(?:final.?)?answer"\s*:\s*("[^"]*"|[^,}\n]*)',
    re.I | re.M,
)
_ANNOUNCED = re.compile(r"\banswer\b[*_\"']*\s*(?:is\b|:|=)[\s:*]*([^\n]*?)(?:\.\s|$)", re.I | re.M)
_BOLD = re.compile(r"\*\*([^*\d]*\d[^*:]*)\*\*")
# A statement that starts with its result, up to any remark on it.
_RESULT = re.compile(r"[\W_]*(?:\w\s*=\s*)?\d.*?(?=, | \((?![\d\W]*=)|$)")
# What may follow the last number: the end of a formula, and a line of courtesy.
_CLOSING = re.compile(r"(?:\n[^\n\d]{1,200}[.!?]|\s|\\\]|\$\$|```)$")
# In turn, these make plain text of LaTeX and of grouped digits.
_PLAIN: list[tuple[str, Any]] = [
    (r"\{,\}|,\\!|(?<=\d)(?:\\[, ]|['_\u00a0\u2009\u202f])(?=\d{3})", ","),
    (r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}", r"\1/\2"),
    (r"(?<![\d.,])(\d{1,9}) +(\d\d?)/(\d\d?)\b", lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}"),
    (r"\\?[$€£¥]|\^\{?\\circ\}?|\\[()\[\],;! %]", ""),
]
_TYPESET = str.maketrans("−０１２３４５６７８９．", "-0123456789.")


class FinalNumber(plugin.AnswerFormat):
    """The answer is the last number that is boxed or tagged; or else announced; or else in the last line."""

    kind: Literal["number"] = "number"

    def key(self, reply: str) -> str | None:
        text = without_thinking(reply).strip()[-_TAIL:].translate(_TYPESET)
        if marked := ["".join(groups) for groups in _MARKED.findall(text)]:
            return _only_number_in(marked[-1].rpartition("=")[2])
        for statement in reversed(_ANNOUNCED.findall(text)):
            result = _RESULT.match(statement)
            first = result and next(_numbers_in(result[0].rpartition("=")[2]), None)
            if number := first or _bold_number_in(statement) or _only_number_in(statement):
                return number
        # A line that ends so was cut off.
        if text.endswith(tuple("=+-×,:(")):
            return None
        for _ in range(_MOST_CLOSINGS):
            text = _CLOSING.sub("", text)
        last_line = text.rpartition("\n")[2]
        return _bold_number_in(last_line) or [None, *_numbers_in(last_line)][-1]


def _only_number_in(text: str) -> str | None:
    numbers = list(_numbers_in(text))
    return numbers[0] if len(numbers) == 1 else None


def _bold_number_in(text: str) -> str | None:
    return _only_number_in(" ".join(_BOLD.findall(text)[-1:]))


def _numbers_in(text: str) -> Iterator[str]:
    """Each number in its one spelling: a decimal, or else a fraction in its lowest terms."""
    for pattern, replacement in _PLAIN:
        text = re.sub(pattern, replacement, text)
    for found in _NUMBER.finditer(text):
        if len(found[0]) > _DIGITS or not (divisor := _value(found["divisor"] or "1")):
            continue
        value = _value(found["value"]) / divisor * (-1 if found["sign"] == "-" else 1)
        with localcontext(prec=_DIGITS):
            decimal = (Decimal(value.numerator) / value.denominator).normalize()
        yield f"{decimal:f}" if decimal == value else str(value)


def _value(spelt: str) -> Fraction:
    """A comma before three digits groups thousands, and any other is a decimal mark."""
    ungrouped = spelt if spelt.startswith("0") else re.sub(r"[, ](?=\d{3}(?!\d))", "", spelt)
    return Fraction(ungrouped.replace(",", "."))

"""The form in which answers are compared under `match="loose"`."""

import re
import unicodedata
from decimal import Decimal

_FENCE = re.compile(r"```(?:[\w+#-]*[ \t]*\n)?(.*?)```", re.DOTALL)
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’", "«": "»", "„": "“", "「": "」"}
_NUMBER = re.compile(
    r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)", re.ASCII
)


def loose_form(label: str) -> str:
    """Without letter case, width, enclosing quotes or fences, or a final full stop; and numbers by value."""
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

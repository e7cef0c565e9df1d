"""A member that is a plain function: it counts the good and the bad words of a review."""

import re
from collections.abc import Mapping

import votesack

GOOD = """amazing awesome beautiful best clear comfortable easy enjoy excellent fantastic fast fine fun good
great happy impressed like love loved nice perfect pleased recommend reliable solid superb wonderful works"""
BAD = """annoying awful bad boring broke broken cheap complaint crashed difficult disappointed disappointing
dull fail failed flaw hard hate horrible junk poor problem problems slow terrible useless waste worst wrong"""
SIGNS = dict.fromkeys(GOOD.split(), 1) | dict.fromkeys(BAD.split(), -1)


def lexicon(row: Mapping[str, str]) -> votesack.Answer:
    balance = 0
    for clause in re.split(r"[.,;!?]| but ", row["prompt"].lower()):
        words = re.findall(r"[a-z']+", clause)
        sign = -1 if any(word in ("not", "never", "no") or word.endswith("n't") for word in words) else 1
        balance += sign * sum(SIGNS.get(word, 0) for word in words)
    return votesack.Answer("positive" if balance >= 0 else "negative", confidence=abs(balance))

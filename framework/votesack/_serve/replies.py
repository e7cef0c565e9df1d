"""What a callback returns, checked and made into an answer."""

import math
from typing import Any

from votesack._data.answer import Answer, Point
from votesack._plugin.errors import VotesackError, quoted


def point_of(name: str, reply: Any) -> Point | None:
    reply = reply.label if isinstance(reply, Answer) else reply
    try:
        x, y = (math.nan, math.nan) if reply is None else map(float, reply)
    except (TypeError, ValueError):
        raise VotesackError(f"{quoted(name)} answered {quoted(reply)}; it should be (x, y) or None") from None
    return None if math.isnan(x) or math.isnan(y) else (x, y)

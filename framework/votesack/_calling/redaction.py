"""Keeps keys out of errors. A user's function may quote any of them in its exception."""

import os
import re
from collections.abc import Collection

from votesack._plugin.errors import printable

_HOLDS_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW", re.I)
# Shorter values of such variables are switches and counts.
_SHORTEST_SECRET = 8
_LONGEST_CAUSE = 500


def redacted(cause: object, key_variables: Collection[str]) -> str:
    """On one short line, without the values of these variables, or of any that is named like a secret."""
    text = str(cause)
    for variable, value in os.environ.items():
        is_secret = variable in key_variables or _HOLDS_A_SECRET.search(variable)
        if is_secret and len(secret := value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[key]")
    return printable(" ".join(text.split())[:_LONGEST_CAUSE])

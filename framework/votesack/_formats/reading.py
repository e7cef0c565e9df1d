"""Faults in reading a user's file, in words."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from votesack._plugin.errors import VotesackError, printable


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Word whatever goes wrong while a user's file is read."""
    name = printable(str(path))
    if "\0" in str(path):
        raise VotesackError(f"{name}: this is not a file name")
    try:
        yield
    except OSError as error:
        raise VotesackError(f"{name}: cannot read it: {error.strerror or error}") from None
    except (EOFError, zlib.error):
        raise VotesackError(f"{name}: cannot unpack it: it is damaged or cut short") from None
    except UnicodeDecodeError:
        raise VotesackError(f"{name}: it is not UTF-8 text; save it with the encoding UTF-8") from None

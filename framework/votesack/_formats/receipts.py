"""Replaces only files that we wrote. Votes can be dear, so a receipt beside them holds their digests."""

import hashlib
import io
from pathlib import Path
from typing import IO, cast

from votesack._formats.reading import reading
from votesack._formats.writing import rewound, write_atomically
from votesack._plugin.errors import VotesackError, printable


class PoolFolder:
    """Where members.csv and votes.csv go. Call `check` before the work, so that a refusal loses none."""

    def __init__(self, folder: Path) -> None:
        self.members, self.votes = folder / "members.csv", folder / "votes.csv"
        self._receipt = folder / ".votesack-pool"

    def holds(self, path: Path) -> bool:
        return path.resolve() in (self.members.resolve(), self.votes.resolve())

    def check(self) -> list[str]:
        """The digests of the files that exist. Each must be one that we wrote, unedited."""
        with reading(self._receipt):
            ours = self._receipt.read_text("utf-8").split() if self._receipt.exists() else []
        digests = []
        for path in (self.members, self.votes):
            with reading(path):
                if path.exists():
                    with path.open("rb") as stream:
                        digests.append(_digest(stream))
            if not set(digests) <= set(ours):
                raise VotesackError(
                    f"{printable(str(path))}: votesack did not write it, or it was edited since; "
                    "move it, or name another folder"
                )
        return digests

    def write(self, members: bytes, votes: bytes | IO[bytes]) -> None:
        files = {self.votes: rewound(votes), self.members: rewound(members)}
        # The old digests stay, so that a crash between these writes leaves both files replaceable.
        write_atomically(self._receipt, "\n".join([*self.check(), *map(_digest, files.values()), ""]))
        for path, content in files.items():
            write_atomically(path, content)


def _digest(content: IO[bytes]) -> str:
    return hashlib.file_digest(cast(io.BufferedIOBase, content), "sha256").hexdigest()

"""Replaces only files that we wrote. Votes can be dear, so a receipt beside them holds their digests."""

import hashlib
from pathlib import Path

from votesack._formats.reading import reading
from votesack._formats.writing import write_atomically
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
                digests += [_digest(path.read_bytes())] if path.exists() else []
            if not set(digests) <= set(ours):
                raise VotesackError(
                    f"{printable(str(path))}: votesack did not write it, or it was edited since; "
                    "move it, or name another folder"
                )
        return digests

    def write(self, members: bytes, votes: bytes) -> None:
        files = {self.votes: votes, self.members: members}
        # The old digests stay, so that a crash between these writes leaves both files replaceable.
        write_atomically(self._receipt, "\n".join([*self.check(), *map(_digest, files.values()), ""]))
        for path, content in files.items():
            write_atomically(path, content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

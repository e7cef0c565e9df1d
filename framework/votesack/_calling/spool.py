"""Numbered records that wait on disk, so that memory does not grow with their length."""

import json
from array import array
from collections.abc import Iterator
from typing import IO, Any

_ABSENT = -1


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q")
        self._end = 0
        self.count = 0

    def put(self, number: int, record: dict[str, Any]) -> None:
        self._offsets.extend([_ABSENT] * (number + 1 - len(self._offsets)))
        self._offsets[number] = self._file.seek(self._end)
        self._end += self._file.write(json.dumps(record).encode() + b"\n")
        self.count += 1

    def get(self, number: int) -> dict[str, Any]:
        self._file.seek(self._offsets[number])
        record: dict[str, Any] = json.loads(self._file.readline())
        return record

    def numbers(self) -> Iterator[int]:
        return (number for number, offset in enumerate(self._offsets) if offset != _ABSENT)

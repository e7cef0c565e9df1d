"""The stated limits on input. docs/formats.md lists them for users."""

from dataclasses import dataclass

from votesack.errors import VotesackError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, amount: int, where: str) -> None:
        if amount > self.most:
            raise VotesackError(f"{where}: over the limit of {self.most:,} {self.unit}")


MEMBERS = Limit(1_000_000, "members")
VOTE_CELLS = Limit(500_000_000, "cells in a votes table")
TABLE_SIZE = Limit(2_000, "members in a p(n,k) table")
FILE_BYTES = Limit(8 * 2**30, "bytes in a table file")
UNPACKED_BYTES = Limit(2**30, "bytes in an unpacked gzip file")
JSON_BYTES = Limit(512 * 2**20, "bytes in a JSON document")
JSON_BRACKETS = Limit(10_000_000, "opening brackets in a JSON document")
JSON_CELLS = Limit(50_000_000, "cells in a JSON Lines table")
LOGGED_CELLS = Limit(50_000_000, "cells in a collected table")
LOGGED_ANSWERS = Limit(5_000_000, "collected answers")
LINE_LENGTH = Limit(32 * 2**20, "characters in a line")
WORKBOOK_BYTES = Limit(256 * 2**20, "bytes in an unpacked workbook")
SHEET_CELLS = Limit(20_000_000, "cells in a sheet's used range")
DISC_SIZE = Limit(256, "members in a vote among points")
ENSEMBLE_BYTES = Limit(32 * 2**20, "bytes in an ensemble file")
CONFIG_BYTES = Limit(256 * 2**10, "bytes in a config file")
NESTING = Limit(20, "levels of nesting")
LABELLED_CELLS = Limit(20_000_000, "cells in a labelled table")
STORED_BYTES = Limit(64 * 2**20, "bytes in a stored run or manifest")
RUNS = Limit(100_000, "runs in a grid")
CLOSED_LABELS = Limit(1_000, "labels with a probability each")
PROBABILITY_CELLS = Limit(200_000_000, "confidences, probabilities and costs in a votes table")
INPUTS = Limit(100, "input columns")
VECTOR_WIDTH = Limit(4_096, "numbers in a vector")
PARTS = Limit(1_000, "values in the column that `by` names")

"""What every reader must do."""

from contextlib import suppress
from pathlib import Path

import votesack
from votesack import plugin
from votesack._formats.logs.file import DiskFile
from votesack.testing._contract import Contract, assert_round_trips


class ReaderContract(Contract):
    """Needs the fixtures `reader`, and `log`: the path of a small file that it reads."""

    def test_config_round_trips(self, reader: plugin.Reader) -> None:
        assert_round_trips(reader)

    def test_it_claims_its_log_and_no_strangers(
        self, reader: plugin.Reader, log: Path, tmp_path: Path
    ) -> None:
        assert reader.claims(DiskFile(log)), "it must claim its own log"
        for name, text in {"list.json": "[1]", "other.json": "{}", "notes.md": "Some notes."}.items():
            (tmp_path / name).write_text(text)
            assert not reader.claims(DiskFile(tmp_path / name)), f"it must not claim {name}: {text}"

    def test_the_same_log_gives_the_same_entries(self, reader: plugin.Reader, log: Path) -> None:
        entries = list(reader.read(DiskFile(log)))
        assert entries, "its log must hold answers"
        assert entries == list(reader.read(DiskFile(log))), "a reader must keep no state"
        keys = {(entry.member, entry.example, entry.repeat) for entry in entries}
        assert len(keys) == len(entries), "runs of one example must differ in `repeat`"

    def test_a_log_that_is_cut_short_adds_no_examples(
        self, reader: plugin.Reader, log: Path, tmp_path: Path
    ) -> None:
        whole, content = votesack.collect(log, reader=reader).examples, log.read_bytes()
        for length in range(0, len(content), len(content) // 7 + 1):
            (tmp_path / log.name).write_bytes(content[:length])
            with suppress(votesack.VotesackError):
                assert votesack.collect(tmp_path / log.name, reader=reader).examples <= whole

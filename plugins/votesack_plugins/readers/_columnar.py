"""The base of readers that work column by column."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from votesack import plugin


class ColumnarReader(plugin.Reader):
    @abstractmethod
    def _columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]: ...

    def _columns_for_entries(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        """A reader may put more into entries than `collect` needs."""
        return self._columns(file)

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        for entries in self._columns_for_entries(file):
            for entry, place in zip(entries, entries.places, strict=True):
                file.place = place if isinstance(place, str) else f"row {place}"
                yield entry

    def read_columns(self, file: plugin.LogFile) -> Iterable[plugin.Entries]:
        # A user's subclass may edit the entries in `read`, and must not be bypassed.
        is_edited = type(self).read is not ColumnarReader.read
        return super().read_columns(file) if is_edited else self._columns(file)

"""Bad records, kept beside the documents so that they can be mended and read again."""

import pyarrow as pa

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.ingest.base import LeftOut, Reader
from marin_dagster.data.tables import TableWriter, number_array, string_array

_GROUP_BYTES = 4 << 20


class Quarantine:
    """One shard's. Its `line` is a row in Parquet, and a record in WARC."""

    def __init__(self, path: StorePath, max_bad: float) -> None:
        self._writer, self._max_bad = TableWriter(path), max_bad
        self._rows: list[tuple[bytes, bytes, int, bytes, bytes]] = []
        self._size = 0
        self.count = 0
        self.first = ""
        """The place and cause of the first."""

    def add(self, reader: Reader, bad: LeftOut) -> LeftOut:
        """Keeps the reader's latest record. Returns it with its place in the note."""
        note = f"{reader.source_name}, {reader.unit} {reader.position}: {bad.note}"
        self.count, self.first = self.count + 1, self.first or note
        require_few(self.count, None, self._max_bad, self.first)
        raw = reader.raw_bytes()
        self._rows.append(
            (bad.source_id.encode(), reader.source_name.encode(), reader.position, bad.note.encode(), raw)
        )
        self._size += len(raw) + len(note)
        if self._size >= _GROUP_BYTES:
            self._flush()
        return bad._replace(note=note)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._rows:
            source_id, file, line, cause, raw = zip(*self._rows, strict=True)
            columns = {
                "source_id": string_array(source_id),
                "file": string_array(file),
                "line": number_array(line),
                "cause": string_array(cause),
                "raw": string_array(raw).view(pa.large_binary()),
            }
            self._writer.write(pa.Table.from_arrays(list(columns.values()), names=list(columns)))
            self._rows, self._size = [], 0


def require_few(bad: int, records: int | None, max_bad: float, first: str) -> None:
    """`max_bad` is a share below 1, and else a count. `records` is None while some are still to be read."""
    if bad > max_bad if max_bad >= 1 else records and bad / records > max_bad:
        found = f"At least {bad:,}" if records is None else f"{bad:,} of {records:,}"
        raise UserError(f"{found} records are bad, which is more than max_bad={max_bad:g} allows. The first: {first}")

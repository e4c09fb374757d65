"""Parquet files."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from marin_dagster.core import UserError
from marin_dagster.data import records
from marin_dagster.data.documents import runs
from marin_dagster.data.ingest.base import Reader, Span
from marin_dagster.data.ingest.chats import CHAT_FIELDS
from marin_dagster.data.ingest.decoding import DamagedFile, blocks, compression
from marin_dagster.data.records import BadRecord

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1000


class StrictParquetReader(Reader):
    name = "Parquet"
    unit = "row"

    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        with self._parquet(file) as parquet:
            self.check_columns(parquet.schema_arrow)
            for number in range(self.span.start, self.span.stop) if self.span else range(parquet.num_row_groups):
                for row in self._rows(parquet, number):
                    self.position += 1
                    self.raw = row
                    yield row

    def raw_bytes(self) -> bytes:
        """A row has no bytes of its own, so this is its fields as JSON."""
        try:
            return records.canonical_json(records.plain(self.raw)).encode() if isinstance(self.raw, dict) else b""
        except BadRecord:
            return b""

    def cuts(self, size: int, span_bytes: int) -> list[Span]:
        with self.opened() as file:
            if compression(file.read(4)):
                return []
            with self._parquet(file) as parquet:
                sizes = [parquet.metadata.row_group(number).total_byte_size for number in range(parquet.num_row_groups)]
        return [Span(run.start, run.stop) for run in runs(sizes, span_bytes * sum(sizes) // size)]

    def count(self, span: Span) -> tuple[int, int]:
        with self.opened() as file, self._parquet(file) as parquet:
            rows = sum(parquet.metadata.row_group(number).num_rows for number in range(span.start, span.stop))
        return rows, rows

    def check_columns(self, schema: pa.Schema) -> None:
        """What is wrong with every row is wrong with the file, at any tolerance."""
        for name in (name for name in schema.names if schema.names.count(name) > 1):
            raise UserError(f"{self.path.url}: two columns are named {name!r}. Rename one.")
        wanted = {self.text_key.strip().casefold(), *(CHAT_FIELDS if self.text_key == "text" else ())}
        if not wanted & {name.strip().casefold() for name in schema.names}:
            candidates = [field.name for field in schema if _may_hold_text(field.type)]
            raise UserError(
                f"{self.path.url}: no field {self.text_key!r} among {schema.names[:20]}. {records.name_one(candidates)}"
            )

    def _rows(self, parquet: pq.ParquetFile, number: int) -> Iterator[dict[str, Any] | BadRecord]:
        group = parquet.metadata.row_group(number)
        mean = group.total_byte_size // max(group.num_rows, 1)
        # The footer gives sizes by group only. Statistics and encodings add a little to them.
        if mean > records.MOST_BYTES * 1.1 and (group.num_rows == 1 or not self.options.max_bad):
            more = f"It is one of the {group.num_rows} from here on. " * (group.num_rows > 1)
            yield records.too_large(f"{more}Split or remove it.")
            return
        rows = min(_BATCH_BYTES // (mean + 1) + 1, _BATCH_ROWS)
        for batch in parquet.iter_batches(rows, row_groups=[number], use_threads=False):
            yield from _fields(batch)

    @contextmanager
    def _parquet(self, file: IO[bytes]) -> Iterator[pq.ParquetFile]:
        try:
            with ExitStack() as stack:
                file.seek(0)
                if compression(file.read(4)):
                    # Parquet is read from its end, so a file that was compressed as a whole is unpacked to disk.
                    file.seek(0)
                    packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                    file.writelines(blocks(packed))
                yield pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError, DamagedFile) as error:
            raise UserError(
                f"{self.path.url}: cannot be read as Parquet after row {self.position} ({str(error).strip()}). "
                "If the file was cut short, copy or download it again."
            ) from None


def _fields(batch: pa.RecordBatch) -> list[Any]:
    """Halves a batch that cannot be converted, down to the rows that are at fault."""
    fault = records.too_large()
    if batch.nbytes <= records.MOST_BYTES:
        try:
            return batch.to_pylist()
        except (ValueError, OverflowError) as error:
            fault = BadRecord(f"a value cannot be read ({error}). Fix or remove the row.")
    half = batch.num_rows // 2
    return [*_fields(batch.slice(0, half)), *_fields(batch.slice(half))] if half else [fault]


def _may_hold_text(kind: pa.DataType) -> bool:
    while hasattr(kind, "value_type"):  # A list or a dictionary.
        kind = kind.value_type
    if pa.types.is_struct(kind):
        return any(field.name in ("role", "from") for field in kind)
    return "string" in str(kind) or "binary" in str(kind)

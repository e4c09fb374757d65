"""The records of an eval file, by ingest's readers, but with no text field known beforehand."""

import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.decontamination.fields import is_passage, is_question
from marin_dagster.data.ingest.base import Reader, ReadOptions
from marin_dagster.data.ingest.decoding import BadText, DamagedFile, blocks, head_of, lines, text_chunks
from marin_dagster.data.ingest.delimited import CsvReader
from marin_dagster.data.ingest.formats import format_of
from marin_dagster.data.ingest.jsons import JsonReader, StrictJsonlReader
from marin_dagster.data.ingest.parquet import StrictParquetReader
from marin_dagster.data.records import BadRecord, plain

_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.-]+){0,2})?")


class _AnyParquet(StrictParquetReader):
    def check_columns(self, schema: pa.Schema) -> None:
        pass


class _AnyCsv(CsvReader):
    stated: Sequence[str] | None = None

    def key_among(self, rows: Sequence[Sequence[str]]) -> str:
        names = [[cell.replace("\ufeff", "").strip() for cell in row] for row in rows]
        widest = max(map(len, names), default=0)
        # A title may be called "Questions" too, so the widest rows come first.
        headers = sorted((row for row in names if all(map(_NAME.fullmatch, row))), key=lambda row: -len(row))
        cells = [cell for row in headers for cell in row if cell]
        if self.stated:
            wanted = {name.strip().casefold() for name in self.stated}
            return next((cell for row in names for cell in row if cell.casefold() in wanted), self.stated[0])
        if known := [*filter(is_question, cells), *filter(is_passage, cells)]:
            return known[0]
        first = next((row for row in names if len(row) == widest), [])
        if first not in headers or not any(first) or any(" " in cell for cell in first):
            raise UserError(
                f"{self.path.url} has no header, as far as can be told. Add one that calls a column 'question', "
                "or name the column in fields (--field)."
            )
        return next(filter(None, first))


class _Lines(Reader):
    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        for line in lines(text_chunks(file, self.path.url, self.options.encoding)):
            self.position += 1
            if line.strip(" \t\r\n\x1a"):
                yield line.strip()


_READERS = {"jsonl": StrictJsonlReader, "json": JsonReader, "parquet": _AnyParquet, "csv": _AnyCsv, "text": _Lines}


def read_records(path: StorePath, stated: Sequence[str] | None, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Each record, after the words for where it is. A text file has an item on each line."""
    with path.open("rb") as file:
        kind = format_of(file, path, stated[0] if stated else "question", stated=None, encoding=encoding)
        file.seek(0)
        if kind == "text" and re.match(rb'\W{0,8}\{\s*"', head_of(blocks(file))[:64].replace(b"\0", b"")):
            kind = "json"
        if kind not in _READERS:
            raise UserError(f"{path.url} is {kind.upper()}. Give eval items as JSON, Parquet, CSV or lines of text.")
        reader = _READERS[kind](path, path.name, ReadOptions(encoding=encoding))
        if isinstance(reader, _AnyCsv):
            reader.stated = stated
        file.seek(0)
        try:
            for record in reader.parse(file):
                if isinstance(record, BadRecord):
                    raise record
                yield f"{path.url}, {reader.unit} {reader.position}", plain(record)
        except BadText as error:
            raise UserError(f"{path.url}, line {error.line}: {error.cause}") from None
        except DamagedFile as error:
            raise UserError(f"{path.url}: {error}. Copy or download the file again.") from None
        except BadRecord as error:
            raise reader.error(str(error)) from None

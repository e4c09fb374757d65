"""datatrove readers that fail where the stock ones skip.

Those drop invalid lines, records with no text and the rest of a damaged file, with a warning at most. These raise,
naming file and line. They pass blank texts on, so that the caller can count them.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
from datatrove.data import Document
from datatrove.io import DataFolder, get_datafolder
from datatrove.pipeline.readers import JsonlReader, ParquetReader
from datatrove.pipeline.readers.base import BaseDiskReader

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.ingest.decoding import DamagedFile, blocks, compression, lines, text_chunks
from marin_dagster.data.ingest.formats import detect_format
from marin_dagster.data.records import BadRecord, split_record
from marin_dagster.data.splitting import split_text


@dataclass(frozen=True)
class ReadOptions:
    text_field: str = "text"
    id_field: str = "id"
    split_bytes: int | None = None
    format: str | None = None
    encoding: str | None = None


class _Strict(BaseDiskReader):
    """Reads the one file at `path`. Its `name` within the source stands in for ids that the records lack."""

    data_folder: DataFolder
    unit = "line"

    def __init__(self, path: StorePath, name: str, options: ReadOptions) -> None:
        super().__init__((path.parent.path, path.fs), text_key=options.text_field, id_key=options.id_field)
        self.path, self.source_name, self.options = path, name, options
        self.records = 0
        self.position = 0  # The line or row of the latest record, for error messages.

    def documents(self) -> Iterator[Document]:
        # `run` would list the folder again, and log each file.
        for document in self.read_file(self.path.name):
            if self.options.split_bytes is None:
                yield document
            else:
                pieces = split_text([document.text], self.options.split_bytes)
                yield from _numbered(pieces, document.id, document.metadata)

    def get_document_from_dict(self, data: Any, source_file: str, id_in_file: int) -> Document:
        self.records += 1
        try:
            text, own_id, extra = split_record(data, self.text_key, self.id_key)
        except BadRecord as error:
            raise self.error(str(error)) from None
        return Document(text, f"{self.source_name}:{self.records}" if own_id is None else own_id, metadata=extra)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.path.url}, {self.unit} {self.position}: {message}")


class TextReader(_Strict):
    """A file is one document. With `split_bytes` it is cut as it streams, so it may be of any size."""

    name = "Text"

    def documents(self) -> Iterator[Document]:
        return self.read_file(self.path.name)

    def read_file(self, filepath: str) -> Iterator[Document]:
        self.records += 1
        limit = self.options.split_bytes
        with self.data_folder.open(filepath, "rb") as file:
            chunks = text_chunks(file, self.path.url, self.options.encoding)
            yield from _numbered(split_text(chunks, limit) if limit else ["".join(chunks)], self.source_name, {})


class StrictJsonlReader(_Strict, JsonlReader):
    def read_file(self, filepath: str) -> Iterator[Document]:
        with self.data_folder.open(filepath, "rb") as file:
            for line in lines(text_chunks(file, self.path.url, self.options.encoding)):
                self.position += 1
                # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
                if line := line.strip("\ufeff\x1a \t"):
                    try:
                        yield self.get_document_from_dict(self._parse(line), filepath, self.position)
                    except RecursionError:
                        raise self.error("the record is nested too deeply. Flatten or remove it.") from None

    def _parse(self, line: str) -> Any:
        if line.startswith("["):
            raise self.error("this is a JSON array. Write one JSON object on each line, as `jq -c '.[]'` does.")
        try:
            record = orjson.loads(line)
            # orjson rounds integers beyond 64 bits, which some ids are.
            values = record.values() if isinstance(record, dict) else ()
            if not any(type(value) is float and abs(value) >= 2**63 for value in values):
                return record
        except orjson.JSONDecodeError:
            pass  # The standard parser also takes the NaN that Python writes.
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise self.error(
                f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')}). Each line must be one whole "
                "JSON object. If the file was cut short, copy or download it again."
            ) from None
        except UnicodeEncodeError as error:
            raise self.error(f"{error.object[error.start]!a} is half of a character. Fix or remove it.") from None
        except ValueError as error:
            raise self.error(f"invalid JSON ({error}). Fix or remove the record.") from None
        return record


class StrictParquetReader(_Strict, ParquetReader):
    unit = "row"

    def get_document_from_dict(self, data: Any, source_file: str, id_in_file: int) -> Document:
        self.position += 1
        return super().get_document_from_dict(data, source_file, id_in_file)

    def read_file(self, filepath: str) -> Iterator[Document]:
        with self.data_folder.open(filepath, "rb") as file:
            compressed = compression(file.read(4))
        try:
            yield from self._read_unpacked(filepath) if compressed else super().read_file(filepath)
        except (pa.ArrowException, OSError, UnicodeDecodeError, DamagedFile) as error:
            raise UserError(
                f"{self.path.url}: cannot be read as Parquet after row {self.position} ({str(error).strip()}). "
                "If the file was cut short, copy or download it again."
            ) from None

    def _read_unpacked(self, filepath: str) -> Iterator[Document]:
        """Parquet is read from its end, so a file that was compressed as a whole is unpacked to disk first."""
        source = self.data_folder
        with tempfile.TemporaryDirectory() as folder, source.open(filepath, "rb") as file:
            with (Path(folder) / "unpacked").open("wb") as unpacked:
                unpacked.writelines(blocks(file))
            self.data_folder = get_datafolder(folder)
            try:
                yield from super().read_file("unpacked")
            finally:
                self.data_folder = source


def open_reader(path: StorePath, name: str, options: ReadOptions) -> _Strict:
    readers = {"text": TextReader, "jsonl": StrictJsonlReader, "parquet": StrictParquetReader}
    kind = detect_format(path, options.text_field, stated=options.format, encoding=options.encoding)
    return readers[kind](path, name, options)


def _numbered(pieces: Iterable[str], source_id: str, extra: dict[str, Any]) -> Iterator[Document]:
    """The pieces of one text, as `<id>#1`, `<id>#2`... A text that was not cut keeps its id."""
    rest = iter(pieces)
    first, second = next(rest), next(rest, None)
    if second is None:
        yield Document(first, source_id, metadata=extra)
        return
    for number, piece in enumerate(chain([first, second], rest), 1):
        yield Document(piece, f"{source_id}#{number}", metadata=extra)

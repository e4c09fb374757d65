"""What all readers share. They are datatrove blocks that fail, or account for a record, where the stock ones skip."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

from datatrove.data import Document
from datatrove.pipeline.readers.base import BaseReader

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.ingest.decoding import BadText, DamagedFile
from marin_dagster.data.records import BadRecord, split_record, with_source
from marin_dagster.data.splitting import split_text

BAD = "bad record"


@dataclass(frozen=True)
class ReadOptions:
    text_field: str = "text"
    id_field: str = "id"
    split_bytes: int | None = None
    format: str | None = None
    encoding: str | None = None
    source_field: str | None = None
    label: str | None = None
    max_bad: float = 0


class Span(NamedTuple):
    """A part of a file that can be read by itself: bytes of JSON Lines, or row groups of Parquet."""

    start: int
    stop: int
    position: int = 0
    """The lines or rows before it."""
    records: int = 0
    """The records before it."""


class LeftOut(NamedTuple):
    """A record that gives no document."""

    reason: str
    note: str
    source_id: str = ""


class Reader(BaseReader):
    """Reads the one file at `path`. Its `name` within the source stands in for ids that the records lack.

    `file` is that file, if it is open already. Blank texts are passed on, so that the caller can count them.
    """

    unit = "line"

    def __init__(self, path: StorePath, name: str, options: ReadOptions, file: IO[bytes] | None = None) -> None:
        super().__init__(text_key=options.text_field, id_key=options.id_field)
        self.path, self.source_name, self.options, self._file = path, name, options, file
        self.span: Span | None = None
        self.records = 0
        self.position = 0
        """The line, row or WARC record at which the latest record begins."""
        self.raw: Any = b""
        """The latest record as it was read. See `raw_bytes`."""

    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        """Each record's fields, or a BadRecord or LeftOut in its place. It keeps `position` and `raw` up to date."""
        raise NotImplementedError

    def raw_bytes(self) -> bytes:
        return self.raw

    def cuts(self, size: int, span_bytes: int) -> list[Span]:
        """The file in spans of about `span_bytes`; none if it must be read from its start."""
        return []

    def count(self, span: Span) -> tuple[int, int]:
        """The lines or rows, and the records, in one of those spans."""
        raise NotImplementedError

    def run(self, data: Iterable[Document] | None = None, rank: int = 0, world_size: int = 1) -> Iterator[Document]:
        return chain(data or (), self.documents() if rank == 0 else ())

    def documents(self) -> Iterator[Document]:
        return (entry for entry in self.entries() if isinstance(entry, Document))

    def entries(self, span: Span | None = None) -> Iterator[Document | LeftOut]:
        if span:
            self.span, self.position, self.records = span, span.position, span.records
        limit = self.options.split_bytes
        for entry in self.read_file(self.source_name):
            if limit is None or isinstance(entry, LeftOut):
                yield entry
            else:
                yield from numbered(split_text([entry.text], limit), entry.id, entry.metadata)

    def read_file(self, filepath: str) -> Iterator[Document | LeftOut]:
        with self.opened() as file:
            try:
                for record in self.parse(file):
                    self.records += 1
                    try:
                        if isinstance(record, BadRecord):
                            raise record
                        is_left_out = isinstance(record, LeftOut)
                        yield record if is_left_out else self.get_document_from_dict(record, filepath, self.records)
                    except BadRecord as error:
                        yield self.refuse(str(error), f"{filepath}:{self.records}")
            except DamagedFile as error:
                self.position += 1
                raise self.error(f"{error}. Copy or download the file again.") from None

    def get_document_from_dict(self, data: Any, source_file: str, id_in_file: int) -> Document:
        text, own_id, extra = split_record(data, self.text_key, self.id_key)
        own_id = f"{source_file}:{id_in_file}" if own_id is None else own_id
        return Document(text, own_id, metadata=with_source(extra, self.options.source_field, self.options.label))

    def opened(self) -> AbstractContextManager[IO[bytes]]:
        if self._file is None:
            return self.path.open("rb")
        self._file.seek(0)
        return nullcontext(self._file)

    def refuse(self, cause: str, source_id: str) -> LeftOut:
        if not self.options.max_bad:
            raise self.error(cause) from None
        return LeftOut(BAD, cause, source_id)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.path.url}, {self.unit} {self.position}: {message}")


class WholeFileReader(Reader):
    """For a file that is one record, and has its name as its id."""

    def chunks(self, file: IO[bytes]) -> Iterable[str]:
        """The text, in as many chunks as it likes."""
        raise NotImplementedError

    def raw_bytes(self) -> bytes:
        with self.opened() as file:
            return file.read(1 << 20)

    def entries(self, span: Span | None = None) -> Iterator[Document | LeftOut]:
        self.records = self.position = 1
        limit = self.options.split_bytes
        try:
            extra = with_source({}, self.options.source_field, self.options.label)
            with self.opened() as file:
                chunks = self.chunks(file)
                yield from numbered(split_text(chunks, limit) if limit else ["".join(chunks)], self.source_name, extra)
        except DamagedFile as error:
            raise UserError(f"{self.path.url}: {error}. Copy or download the file again.") from None
        except BadText as error:
            self.position = error.line
            yield self.refuse(error.cause, self.source_name)
        except BadRecord as error:
            yield self.refuse(str(error), self.source_name)


def numbered(pieces: Iterable[str], source_id: str, extra: dict[str, Any]) -> Iterator[Document]:
    """The pieces of one text, as `<id>#1`, `<id>#2`... A text that was not cut keeps its id."""
    rest = iter(pieces)
    first, second = next(rest), next(rest, None)
    if second is None:
        yield Document(first, source_id, metadata=extra)
        return
    for number, piece in enumerate(chain([first, second], rest), 1):
        yield Document(piece, f"{source_id}#{number}", metadata=extra)

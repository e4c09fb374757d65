"""Whole JSON Lines records, read as strictly and in as many encodings as ingested documents."""

from collections.abc import Iterator
from typing import Any

from marin_dagster.core import StorePath
from marin_dagster.data.ingest.readers import ReadOptions, StrictJsonlReader


class _RecordReader(StrictJsonlReader):
    def get_document_from_dict(self, data: Any, source_file: str, id_in_file: int) -> Any:
        if not isinstance(data, dict):
            raise self.error("the record is not a JSON object. Write one object on each line.")
        return f"{self.path.url}, line {self.position}", data


def read_records(path: StorePath) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after the file and line that an error about it should name."""
    reader: Any = _RecordReader(path, path.name, ReadOptions())
    yield from reader.read_file(path.name)

"""Reads datasets: Parquet shards in `documents/`, whose names sort in row order."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from marin_dagster.core import Artifact, StorePath, UserError
from marin_dagster.data.rows import Row
from marin_dagster.data.tables import group_sizes, row_groups, table_files


class Piece(NamedTuple):
    """A run of a dataset's rows that can be read by itself, in any process."""

    rows: int
    size: int
    """Uncompressed bytes."""
    read: Callable[[Sequence[str]], Iterator[pa.Table]]
    """Gives some columns, a row group at a time."""


def read_documents(artifact: Artifact) -> Iterator[dict[str, Any]]:
    """Streams `id`, `source_id` and `text` in stored order, and `extra` (a dict) where the input had other fields."""
    for row in read_rows(artifact):
        document: dict[str, Any] = {"id": row.id, "source_id": row.source_id, "text": row.text}
        if row.extra != "{}":
            document["extra"] = json.loads(row.extra)
        yield document


def read_rows(artifact: Artifact) -> Iterator[Row]:
    for table in read_tables(artifact, Row._fields):
        yield from map(Row, *(table[name].to_pylist() for name in Row._fields))


def read_tables(artifact: Artifact, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Some columns, a row group at a time."""
    readers = (
        [piece.read for piece in pieces(artifact, 0)]
        if artifact.is_adopted
        else [partial(row_groups, path) for path in _shards(artifact)]
    )
    for read in readers:
        yield from read(columns)


def pieces(artifact: Artifact, size: int) -> list[Piece]:
    """The dataset in order, cut at the end of each file, and after about `size` bytes within one."""
    if artifact.is_adopted:
        from marin_dagster.data.adopted import adopted_pieces

        return adopted_pieces(artifact)
    paths, found = _shards(artifact), []
    with ThreadPoolExecutor(16) as pool:
        for path, groups in zip(paths, pool.map(group_sizes, paths), strict=True):
            for run in runs([group_bytes for _, group_bytes in groups], size):
                rows, total = map(sum, zip(*groups[run.start : run.stop], strict=True))
                found.append(Piece(rows, total, partial(row_groups, path, groups=run)))
    return found


def runs(sizes: Sequence[int], target: int) -> list[range]:
    """Groups neighbours until each group, but for the last, reaches the target."""
    found, start, total = [], 0, 0
    for index, size in enumerate(sizes, 1):
        total += size
        if total >= target or index == len(sizes):
            found.append(range(start, index))
            start, total = index, 0
    return found


def _shards(artifact: Artifact) -> list[StorePath]:
    paths = table_files(artifact, "documents")
    if not paths and artifact.result.get("documents") != 0:
        raise UserError(f"{artifact.name} holds no documents/*.parquet. Write them with Ingest or write_documents.")
    return paths

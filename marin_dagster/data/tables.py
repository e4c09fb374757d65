"""Parquet files in the store, read and written a row group at a time."""

import contextlib
import hashlib
import re
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from marin_dagster.core import Artifact, StorePath


def table_files(artifact: Artifact, folder: str) -> list[StorePath]:
    """An artifact's Parquet files in one folder. Their names sort in row order."""
    names = (name for name in artifact.files if re.fullmatch(rf"{re.escape(folder)}/[^/]+\.parquet", name))
    return [artifact.path / name for name in sorted(names)]


@contextlib.contextmanager
def open_parquet(path: StorePath) -> Iterator[pq.ParquetFile]:
    # Read-ahead would fetch the columns that were not asked for.
    with (
        pa.OSFile(path.path) if path.is_local else path.fs.open(path.path, "rb", cache_type="none") as file,
        pq.ParquetFile(file) as parquet,
    ):
        yield parquet


def row_groups(
    path: StorePath, columns: Sequence[str] | None = None, groups: Iterable[int] | None = None
) -> Iterator[pa.Table]:
    with open_parquet(path) as parquet:
        for group in range(parquet.num_row_groups) if groups is None else groups:
            yield parquet.read_row_group(group, columns=None if columns is None else list(columns), use_threads=False)


def group_sizes(path: StorePath) -> list[tuple[int, int]]:
    """Each row group's rows and uncompressed bytes."""
    with open_parquet(path) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]


class TableWriter:
    """Writes each table as a row group. The file exists once there is one."""

    def __init__(self, path: StorePath) -> None:
        self._path, self._open = path, contextlib.ExitStack()
        self._writer: pq.ParquetWriter | None = None

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            file = self._open.enter_context(self._path.open("wb"))
            options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
            self._writer = self._open.enter_context(pq.ParquetWriter(file, table.schema, **options))
        self._writer.write_table(table)

    def close(self) -> None:
        self._open.close()


# pa.array() imports pandas, which takes longer than the rest of a small job. These two wrap buffers instead.
def string_array(values: Sequence[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    return pa.Array.from_buffers(
        pa.large_string(), len(values), [None, *map(pa.py_buffer, (offsets, b"".join(values)))]
    )


def number_array(values: Sequence[float] | np.ndarray, dtype: type = np.int64) -> pa.Array:
    numbers: np.ndarray = np.ascontiguousarray(values, dtype)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)])


def row_hash(*fields: bytes) -> bytes:
    digest = hashlib.sha256(struct.pack(f"<{len(fields)}Q", *map(len, fields)))
    for value in fields:
        digest.update(value)
    return digest.digest()

"""Attributes: Parquet sidecars in `attributes/`, with an `id` and some values for each row of one dataset, in order."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

import polars as pl

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.core.hashing import hash_json
from marin_dagster.data.stages.parts import Batch, Part, as_frame, split_into_parts
from marin_dagster.data.stages.workers import Workers
from marin_dagster.data.tables import TableWriter, group_sizes, row_groups, table_files

_RESERVED = ("id", "source", "source_id", "text", "extra")


class Attributes:
    """Reads sidecars by position. It can be sent to workers."""

    def __init__(self, paths: Sequence[StorePath]) -> None:
        with ThreadPoolExecutor(16) as pool:
            sizes = list(pool.map(group_sizes, paths))
        self._groups = [(path, group) for path, own in zip(paths, sizes, strict=True) for group in range(len(own))]
        self._starts = [0, *accumulate(rows for own in sizes for rows, _ in own)]

    @classmethod
    def of(cls, artifact: Artifact, documents: Artifact | None = None) -> "Attributes":
        """With `documents`, refuses attributes of any other dataset."""
        if documents is not None and artifact.result["of"] != documents.digest:
            raise UserError(
                f"{artifact.name} holds attributes of other documents than {documents.name}. "
                f"Compute them with documents={documents.name}."
            )
        return cls(table_files(artifact, "attributes"))

    def read(self, start: int, stop: int, columns: Sequence[str] | None = None) -> pl.DataFrame:
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)
        frames = [self._group(index, columns) for index in range(first, last)]
        return pl.concat(frames).slice(start - self._starts[first], stop - start)

    def frames(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Streams all rows."""
        return (self._group(index, columns) for index in range(len(self._groups)))

    def _group(self, index: int, columns: Sequence[str] | None) -> pl.DataFrame:
        path, group = self._groups[index]
        (table,) = row_groups(path, columns, [group])
        return as_frame(table)


def annotate(
    workers: Workers, documents: Artifact, compute: Callable[[Batch], pl.DataFrame]
) -> tuple[Output, Attributes]:
    """Writes what `compute` gives for each batch: a row for each of its rows, in columns of numbers, strings or bools.

    A row's values must not depend on which others share its batch. The sidecars also get `id` and `source`.
    """
    shards = workers.map("annotate", partial(_write, workers.ctx.name, compute), split_into_parts([documents]))
    for shard in shards:
        _require_same(workers.ctx.name, shards[0].result, shard.result)
    workers.publish(shards)
    attributes = Attributes([shard.folder / name for shard in shards for name in shard.files])
    columns, count = shards[0].result, documents.result["documents"]
    output = Output(
        content=_content(attributes, ["id", *columns]),
        result={"documents": count, "of": documents.digest, "columns": columns},
        metrics={"read": count, "kept": count, "removed": {}, "resumed_shards": workers.resumed},
    )
    return output, attributes


def _write(name: str, compute: Callable[[Batch], pl.DataFrame], part: Part, folder: StorePath) -> dict[str, Any]:
    columns: dict[str, str] = {}
    with closing(TableWriter(folder / "attributes/000000.parquet")) as writer:
        for batch in part.batches():
            values = compute(batch)
            if values.height != batch.frame.height:
                raise UserError(f"{name} gave {values.height} values for {batch.frame.height} documents.")
            types = _types(name, values)
            _require_same(name, columns := columns or types, types)
            writer.write(batch.frame.select("id", "source").hstack(values).to_arrow())
    return columns


def _types(name: str, values: pl.DataFrame) -> dict[str, str]:
    for column, dtype in values.schema.items():
        if column.lower() in _RESERVED:
            raise UserError(f"{name}: an attribute cannot be called {column!r}, which is a column of documents.")
        if not (dtype.is_integer() or dtype.is_float() or dtype in (pl.String, pl.Boolean)):
            raise UserError(f"{name}: the attribute {column!r} is {dtype}. Make it a number, a string or a bool.")
    return {column: str(dtype) for column, dtype in values.schema.items()}


def _require_same(name: str, first: dict[str, str], later: dict[str, str]) -> None:
    if list(first.items()) != list(later.items()):
        raise UserError(f"{name} gave the columns {first} for some documents and {later} for others.")


def _content(attributes: Attributes, columns: Sequence[str]) -> str:
    """Each column's nulls, lengths and values are hashed as streams, so the ends of row groups do not count."""
    streams = {column: [hashlib.sha256() for _ in range(3)] for column in columns}
    for frame in attributes.frames(columns):
        for column, (nulls, lengths, values) in streams.items():
            nulls.update(frame[column].is_null().to_numpy().tobytes())
            present = frame[column].drop_nulls()
            if present.dtype == pl.String:
                lengths.update(present.str.len_bytes().cast(pl.Int64).to_numpy().tobytes())
                values.update("".join(present).encode())
            else:
                values.update(present.to_numpy().tobytes())
    return hash_json({column: [stream.hexdigest() for stream in own] for column, own in streams.items()})

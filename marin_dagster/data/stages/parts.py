"""Cuts datasets into parts, which workers read in batches. The cuts do not depend on the number of workers.

A row's position counts from the start of the first dataset. Equal digests mean equal rows at equal positions, but
not equal files, so whatever belongs to a row is found by position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from marin_dagster.core import Artifact, UserError
from marin_dagster.data.documents import Piece, pieces, runs
from marin_dagster.data.rows import Row

# A part is a 64th of the text, within these limits.
LEAST_PART_BYTES = 8 << 20
MOST_PART_BYTES = 256 << 20


class Batch(NamedTuple):
    """About 4 MiB of neighbouring rows."""

    start: int
    frame: pl.DataFrame

    @property
    def stop(self) -> int:
        return self.start + self.frame.height

    def rows(self) -> Iterator[Row]:
        return map(Row._make, self.frame.select(Row._fields).iter_rows())


@dataclass(frozen=True)
class Part:
    dataset: int
    """Its index among the datasets."""
    start: int
    stop: int
    size: int = field(repr=False)
    """Uncompressed bytes."""
    name: str = field(repr=False)
    pieces: tuple[Piece, ...] = field(repr=False)

    def batches(self, columns: Sequence[str] = Row._fields) -> Iterator[Batch]:
        """Rows that have no source get their dataset's name for one."""
        start = self.start
        for table in (table for piece in self.pieces for table in piece.read(columns)):
            frame = as_frame(table)
            if "source" in columns:
                frame = frame.with_columns(pl.col("source").replace("", self.name))
            yield Batch(start, frame)
            start += frame.height


def as_frame(table: pa.Table) -> pl.DataFrame:
    return pl.DataFrame(table)


def split_into_parts(datasets: Sequence[Artifact]) -> list[Part]:
    """No part spans two datasets."""
    size = min(max(sum(dataset.result["bytes"] for dataset in datasets) // 64, LEAST_PART_BYTES), MOST_PART_BYTES)
    parts, start = [], 0
    for index, dataset in enumerate(datasets):
        found = pieces(dataset, size)
        for run in runs([piece.size for piece in found], size):
            own = tuple(found[run.start : run.stop])
            stop = start + sum(piece.rows for piece in own)
            parts.append(Part(index, start, stop, sum(piece.size for piece in own), dataset.name, own))
            start = stop
    if not parts:
        names = ", ".join(dataset.name for dataset in datasets)
        raise UserError(f"There are no documents in {names}. `marin-dagster show` says what removed them.")
    return parts

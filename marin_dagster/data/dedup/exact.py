"""Drops documents whose text came earlier."""

from collections.abc import Iterator, Sequence

import polars as pl

from marin_dagster.core import Artifact, Output
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers


def drop_duplicates(workers: Workers, datasets: Sequence[Artifact]) -> Output:
    parts = split_into_parts(datasets)
    first = pl.concat(batch.frame["id"] for part in parts for batch in part.batches(["id"])).is_first_distinct()

    def sifter(part: Part) -> Iterator[Row | Removed]:
        for batch in part.batches():
            for row, keep in zip(batch.rows(), first[batch.start : batch.stop], strict=True):
                yield row if keep else Removed(row, "duplicate", row.id, 1.0)

    return sift(workers, parts, sifter)

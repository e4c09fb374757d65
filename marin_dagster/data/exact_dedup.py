"""Drops documents whose text came earlier. Only ids are compared, so text is streamed once."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import polars as pl

from marin_dagster.core import Artifact, Context, Output
from marin_dagster.data.documents import dataset_output, read_ids, rows_with_progress, write_rows

# Larger inputs take several passes over their ids, each on one slice of the id space.
IDS_PER_PASS = 10_000_000


def drop_duplicates(ctx: Context, datasets: Sequence[Artifact]) -> Output:
    first = _first_occurrences(datasets)
    rows = (row if keep else "duplicate" for row, keep in zip(rows_with_progress(ctx, datasets), first, strict=True))
    return dataset_output([write_rows(ctx.out, rows)])


def _first_occurrences(datasets: Sequence[Artifact]) -> np.ndarray:
    """[documents] bool: whether no earlier document has the same id."""
    first = np.zeros(sum(dataset.result["documents"] for dataset in datasets), bool)
    passes = -(-len(first) // IDS_PER_PASS)
    for number in range(passes):
        frames, start = [], 0
        for ids in chain.from_iterable(map(read_ids, datasets)):
            frame = pl.DataFrame({"id": ids}).with_columns(position=pl.int_range(start, start + len(ids)))
            frames.append(frame.filter(pl.col("id").str.head(8).str.to_integer(base=16) % passes == number))
            start += len(ids)
        first[pl.concat(frames).filter(pl.col("id").is_first_distinct())["position"].to_numpy()] = True
    return first

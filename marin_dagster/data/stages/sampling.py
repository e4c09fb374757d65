"""Bounded samples of a dataset: the rows with the lowest hashes, whatever its parts and workers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import xxhash

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.stages.parts import Batch, Part, as_frame
from marin_dagster.data.stages.workers import Workers
from marin_dagster.data.tables import TableWriter, row_groups

MOST_GROUPS = 10_000


class Grouping(NamedTuple):
    """`of` gives a string for each row of a batch that has `columns`. Rows that get null are never drawn."""

    of: Callable[[Batch], pl.Series]
    columns: tuple[str, ...] = ()


class Drawn(NamedTuple):
    rows: pl.DataFrame
    """`position` and `group`, in a seeded order. Its first rows are a sample too."""
    sizes: Counter[str]
    """How many rows each group has in the dataset."""


def draw(
    workers: Workers, parts: Sequence[Part], count: int, *, seed: int, distinct: bool, by: Grouping | None = None
) -> Drawn:
    """Up to `count` rows of each group. With `distinct`, a text is drawn once however often it occurs."""
    ranker = _Ranker(workers.ctx.name, count, seed, distinct, by)
    lowest, sizes = list[pl.DataFrame](), Counter[str]()
    for shard in workers.map("draw", ranker, parts):
        sizes.update(shard.result)
        lowest = [ranker.lowest([*lowest, *map(as_frame, row_groups(shard.folder / "ranks.parquet"))], len(sizes))]
    return Drawn(lowest[0].select("position", "group"), sizes)


@dataclass(frozen=True)
class _Ranker:
    name: str
    count: int
    seed: int
    distinct: bool
    by: Grouping | None

    def __call__(self, part: Part, folder: StorePath) -> dict[str, int]:
        keys = ["id"] if self.distinct else ["id", "source_id"]
        lowest, sizes = list[pl.DataFrame](), Counter[str]()
        for batch in part.batches([*keys, *(self.by.columns if self.by else ())]):
            texts = batch.frame.select(pl.concat_str(keys).cast(pl.Binary)).to_series()
            ranks = pl.DataFrame(
                {
                    "rank": np.array([xxhash.xxh3_64_intdigest(text, self.seed) for text in texts], np.uint64),
                    "position": np.arange(batch.start, batch.stop),
                }
            )
            ranks = ranks.with_columns(group=self.by.of(batch) if self.by else pl.lit("")).drop_nulls()
            sizes.update(dict(ranks.group_by("group").len().iter_rows()))
            lowest = [self.lowest([*lowest, ranks], len(sizes))]
        with closing(TableWriter(folder / "ranks.parquet")) as writer:
            writer.write(lowest[0].to_arrow())
        return sizes

    def lowest(self, frames: Sequence[pl.DataFrame], groups: int) -> pl.DataFrame:
        if groups > MOST_GROUPS:
            raise UserError(
                f"{self.name}: there are over {MOST_GROUPS:,} buckets. Choose another column, or give cuts."
            )
        ranks = pl.concat(frames).sort("rank", "position")
        if self.distinct:
            ranks = ranks.unique(["rank", "group"], keep="first", maintain_order=True)
        return ranks.filter(pl.int_range(pl.len()).over("group") < self.count)


@dataclass(frozen=True, eq=False)
class Picked:
    """A task: some rows of one part."""

    part: Part
    checksum: str
    """Of the positions, so that shards of another sample are never resumed from."""
    positions: np.ndarray = field(repr=False)

    def select(self, batch: Batch) -> pl.DataFrame:
        """The batch's picked rows, with their `position`."""
        own = self.positions[(batch.start <= self.positions) & (self.positions < batch.stop)]
        return batch.frame[own - batch.start].with_columns(position=pl.Series(own))

    def texts(self, characters: int) -> Iterator[list[str]]:
        for batch in self.part.batches(["text"]):
            if texts := self.select(batch)["text"].str.head(characters).to_list():
                yield texts


def pick(parts: Sequence[Part], positions: np.ndarray, *, every_part: bool = False) -> list[Picked]:
    """Tasks that read the rows in order of position."""
    positions = np.unique(positions)
    shares = np.split(positions, np.searchsorted(positions, [part.stop for part in parts[:-1]]))
    return [
        Picked(part, xxhash.xxh3_64_hexdigest(own.tobytes()), own)
        for part, own in zip(parts, shares, strict=True)
        if len(own) or every_part
    ]


def fetch(
    workers: Workers, parts: Sequence[Part], positions: np.ndarray, characters: int | None = None
) -> Iterator[pl.DataFrame]:
    """Streams those rows in order of `position`, with texts cut to `characters`."""
    shards = workers.map("fetch", partial(_copy, characters), pick(parts, positions))
    return (as_frame(table) for shard in shards for table in row_groups(shard.folder / "rows.parquet"))


def _copy(characters: int | None, task: Picked, folder: StorePath) -> None:
    with closing(TableWriter(folder / "rows.parquet")) as writer:
        for rows in map(task.select, task.part.batches()):
            if rows.height:
                writer.write(
                    (rows.with_columns(pl.col("text").str.head(characters)) if characters else rows).to_arrow()
                )

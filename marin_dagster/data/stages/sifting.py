"""The last phase of a stage that removes or changes documents."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from marin_dagster.core import Output, StorePath
from marin_dagster.data.document_writer import gather_dataset, write_shard
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part
from marin_dagster.data.stages.workers import Workers

Sifter = Callable[[Part], Iterable[Row | Removed]]
"""Gives, for each row of a part in order, that row, a changed one, or why it goes."""


def sift(workers: Workers, parts: Sequence[Part], sifter: Sifter, *, list_removed: bool = True) -> Output:
    return gather_dataset(workers, workers.map("write", partial(_write, sifter, list_removed), parts))


def _write(sifter: Sifter, list_removed: bool, part: Part, folder: StorePath) -> dict[str, Any]:
    result = write_shard(folder, sifter(part), list_removed=list_removed)
    accounted = sum(sum(reasons.values()) for reasons in result["account"]["counts"].values())
    if accounted != part.stop - part.start:
        raise RuntimeError(f"{part} has {part.stop - part.start} rows, but {accounted} were kept or removed.")
    return result

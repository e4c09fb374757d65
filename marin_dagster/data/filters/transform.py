"""Runs any datatrove blocks over the parts of a dataset."""

import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.document_writer import gather_dataset, write_shard
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.documents import as_document, as_row, draw_by_document, labels_of
from marin_dagster.data.filters.making import make
from marin_dagster.data.filters.tracking import Tracked, Tracker
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.workers import Workers


def transform(workers: Workers, documents: Artifact, blocks: list[Block]) -> Output:
    parts = split_into_parts([documents])
    shards = workers.map("write", _Pipeline(blocks, documents.digest, len(parts)), list(enumerate(parts)))
    added = sum((Counter(shard.result["added"]) for shard in shards), Counter[str]())
    changed = sum(shard.result["changed"] for shard in shards)
    return gather_dataset(workers, shards, added=dict(added), changed=changed)


@dataclass(frozen=True)
class _Pipeline:
    blocks: list[Block]
    digest: str
    world_size: int

    def __call__(self, task: tuple[int, Part], folder: StorePath) -> dict[str, Any]:
        rank, part = task
        removed: deque[Removed] = deque()
        stream: Iterator[Tracked] = ((row, as_document(row)) for batch in part.batches() for row in batch.rows())
        trackers, changed = [], 0

        def rows() -> Iterator[Row | Removed]:
            nonlocal changed
            for origin, document in stream:
                row = as_row(document, origin)
                changed += isinstance(row, Row) and row.id != origin.id
                while removed:
                    yield removed.popleft()
                yield row
            yield from removed

        with tempfile.TemporaryDirectory() as scratch:
            for label, block in zip(labels_of(self.blocks), self.blocks, strict=True):
                made = make(block, Path(scratch, label))
                if not callable(made):
                    raise UserError(f"{label} is not a block. Use a PipelineStep, or a function that yields documents.")
                draw_by_document(made, f"{self.digest}/{label}/{block.arguments.get('seed')}")
                trackers.append(Tracker(label, made, removed.append))
                stream = trackers[-1].run(stream, rank, self.world_size)
            result = write_shard(folder, rows())
            (folder / "extras").upload(scratch)
        return {**result, "added": {tracker.label: tracker.added for tracker in trackers}, "changed": changed}

"""Splits documents into train and validation by a hash of their ids."""

import hashlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers


def hold_out(
    workers: Workers, documents: Artifact, *, side: str, fraction: float, seed: int, min_documents: int
) -> Output:
    # A first pass over the ids alone lets both sides fail alike, before any text is copied.
    parts, count = split_into_parts([documents]), max(min_documents, 1)
    ranges = [shard.result for shard in workers.map("rank", partial(_rank_range, seed, count), parts)]
    lowest = heapq.nsmallest(count, {rank for found in ranges for rank in found["lowest"]})
    cutoff = max(int(fraction * 2**64), lowest[-1] + 1 if min_documents else 0)

    total = documents.result["documents"]
    if max(found["highest"] for found in ranges) < cutoff:
        raise UserError(
            f"Holding out documents from {documents.name}, which has {total:,}, leaves none to train on. "
            "Add documents, cut long ones with Ingest's split_bytes, or lower fraction or min_documents."
        )
    if lowest[0] >= cutoff:
        raise UserError(
            f"A fraction of {fraction:g} holds out none of the {total:,} documents of {documents.name}. "
            "Set min_documents=1, raise fraction, or cut long documents with Ingest's split_bytes."
        )
    # The validation side would list nearly the whole dataset as removed.
    return sift(workers, parts, _Side(side, seed, cutoff), list_removed=side == "train")


def _rank(seed: int, document_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{document_id}".encode(), digest_size=8).digest(), "little")


def _rank_range(seed: int, count: int, part: Part, folder: StorePath) -> dict[str, Any]:
    ranks = {_rank(seed, document_id) for batch in part.batches(["id"]) for document_id in batch.frame["id"]}
    return {"lowest": heapq.nsmallest(count, ranks), "highest": max(ranks)}


@dataclass(frozen=True)
class _Side:
    side: str
    seed: int
    cutoff: int

    def __call__(self, part: Part) -> Iterator[Row | Removed]:
        for row in (row for batch in part.batches() for row in batch.rows()):
            side = "validation" if _rank(self.seed, row.id) < self.cutoff else "train"
            yield row if side == self.side else Removed(row, side)

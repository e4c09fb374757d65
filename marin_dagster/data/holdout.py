"""Splits documents into train and validation by a hash of their ids."""

import hashlib
import heapq
from collections.abc import Iterator

from marin_dagster.core import Artifact, Context, Output, UserError
from marin_dagster.data.documents import Row, dataset_output, read_ids, rows_with_progress, write_rows


def hold_out(ctx: Context, documents: Artifact, *, part: str, fraction: float, seed: int, min_documents: int) -> Output:
    def rank(document_id: str) -> int:
        return int.from_bytes(hashlib.blake2b(f"{seed}/{document_id}".encode(), digest_size=8).digest(), "little")

    # A first pass over the ids alone lets both sides fail alike, before any text is copied.
    lowest: list[int] = []
    highest = 0
    for ids in read_ids(documents):
        ranks = set(map(rank, ids))
        lowest = heapq.nsmallest(max(min_documents, 1), ranks.union(lowest))
        highest = max(highest, *ranks)
    cutoff = max(int(fraction * 2**64), lowest[-1] + 1 if min_documents else 0)

    total = documents.result["documents"]
    if highest < cutoff:
        raise UserError(
            f"Holding out documents from {documents.name}, which has {total:,}, leaves none to train on. "
            "Add documents, cut long ones with Ingest's split_bytes, or lower fraction or min_documents."
        )
    if lowest[0] >= cutoff:
        raise UserError(
            f"A fraction of {fraction:g} holds out none of the {total:,} documents of {documents.name}. "
            "Set min_documents=1, raise fraction, or cut long documents with Ingest's split_bytes."
        )

    def rows() -> Iterator[Row | str]:
        for row in rows_with_progress(ctx, [documents]):
            side = "validation" if rank(row.id) < cutoff else "train"
            yield row if side == part else side

    return dataset_output([write_rows(ctx.out, rows())])

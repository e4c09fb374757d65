"""Writes datasets: `documents/` for the rows that stay, and `removed/` for a list of the others.

A dataset's content is the SHA-256 of its rows' own hashes. Workers can so hash their shards apart, and the result
does not depend on where shards or row groups end.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from marin_dagster.core import Context, Output, StorePath, UserError
from marin_dagster.data.accounts import KEPT, Account, excerpt
from marin_dagster.data.rows import CONTENT, Removed, Row, new_row
from marin_dagster.data.stages.workers import Done, Workers
from marin_dagster.data.tables import TableWriter, number_array, row_hash, string_array

# Both count uncompressed bytes. A row group is the most that a reader or writer holds at once.
SHARD_BYTES = 256 << 20
ROW_GROUP_BYTES = 4 << 20
_REMOVED_GROUP_ROWS = 20_000
# For each source and reason in a shard. The whole text is in the stage's input.
_EXCERPTS = 10
_REMOVED_COLUMNS = ("id", "source_id", "source", "reason", "match", "note", "excerpt")


@dataclass
class Written:
    account: Account = field(default_factory=Account)
    row_hashes: bytearray = field(default_factory=bytearray)


def write_documents(ctx: Context, documents: Iterable[Mapping[str, Any]]) -> Output:
    """The output of a lab's own step that produces documents. Each has `text`, and may have `source_id` and `extra`."""

    def rows() -> Iterator[Row | Removed]:
        for number, document in enumerate(documents, 1):
            text = document.get("text") if isinstance(document, Mapping) else None
            if not isinstance(text, str):
                raise UserError(f"{ctx.name}: document {number} has no string under 'text'. Yield {{'text': ...}}.")
            yield new_row(text, str(document.get("source_id", number)), document.get("extra"))

    output = dataset_output(ctx, [write_rows(ctx.out, rows())])
    if output.result["documents"] == 0:
        raise UserError(f"{ctx.name} wrote no documents. Check what it filters out.")
    return output


def write_shard(folder: StorePath, rows: Iterable[Row | Removed], *, list_removed: bool = True) -> dict[str, Any]:
    """One worker's share of a dataset. The task returns this dict, with more keys if it likes, for `gather_dataset`."""
    written = write_rows(folder, rows, list_removed=list_removed)
    (folder / "hashes.bin").write_bytes(bytes(written.row_hashes))
    return {"account": vars(written.account)}


def gather_dataset(workers: Workers, shards: Sequence[Done], **metrics: Any) -> Output:
    workers.publish(shards)
    written = (
        Written(Account(**shard.result["account"]), bytearray((shard.folder / "hashes.bin").read_bytes()))
        for shard in shards
    )
    return dataset_output(workers.ctx, written, resumed_shards=workers.resumed, **metrics)


def dataset_output(ctx: Context, parts: Iterable[Written], **metrics: Any) -> Output:
    content, account = hashlib.sha256(), Account()
    for part in parts:
        content.update(part.row_hashes)
        account.add(part.account)
    return Output(
        content=content.hexdigest(),
        result={"documents": account.kept, "bytes": account.text_bytes},
        metrics={**account.metrics(ctx.name), **metrics},
        preview=account.preview(ctx.name),
    )


def write_rows(out: StorePath, rows: Iterable[Row | Removed], *, list_removed: bool = True) -> Written:
    written, number, room = Written(), 0, 0
    with ExitStack() as shard, closing(_RemovedList(out / "removed/000000.parquet")) as removed:
        for table, size in tables_of(rows, written, removed.add if list_removed else None):
            if room <= 0:
                shard.close()
                writer = shard.enter_context(closing(TableWriter(out / f"documents/{number:06d}.parquet")))
                number, room = number + 1, SHARD_BYTES
            writer.write(table)
            room -= size
    return written


def tables_of(
    rows: Iterable[Row | Removed], written: Written, on_removed: Callable[[Removed, int], None] | None = None
) -> Iterator[tuple[pa.Table, int]]:
    """Row groups with their sizes in bytes. `written` takes the account."""
    group: list[list[bytes]] = []
    size, account = 0, written.account
    for row in rows:
        if isinstance(row, Removed):
            count = account.count(row.row.source, row.reason, row.row.source_id, row.row.text, row.note)
            if on_removed:
                on_removed(row, count)
            continue
        fields = [value.encode() for value in row]
        written.row_hashes += row_hash(*fields[: len(CONTENT)])
        account.count(row.source, KEPT, row.source_id, row.text)
        account.text_bytes += len(fields[2])
        group.append(fields)
        size += sum(map(len, fields))
        if size >= ROW_GROUP_BYTES:
            yield _table(group, Row._fields), size
            group, size = [], 0
    if group:
        yield _table(group, Row._fields), size


def _table(rows: list[list[bytes]], names: Sequence[str]) -> pa.Table:
    return pa.Table.from_arrays([*map(string_array, zip(*rows, strict=True))], names=names)


class _RemovedList:
    def __init__(self, path: StorePath) -> None:
        self._writer = TableWriter(path)
        self._rows: list[list[bytes]] = []
        self._scores: list[float] = []

    def add(self, removed: Removed, count: int) -> None:
        row = removed.row
        text = excerpt(row.text) if count <= _EXCERPTS else ""
        values = (row.id, row.source_id, row.source, removed.reason, removed.match, removed.note, text)
        self._rows.append([value.encode() for value in values])
        self._scores.append(removed.score)
        if len(self._rows) == _REMOVED_GROUP_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._rows:
            table = _table(self._rows, _REMOVED_COLUMNS)
            self._writer.write(table.append_column("score", number_array(self._scores, np.float64)))
            self._rows, self._scores = [], []

"""The stored form of documents: Parquet shards in `documents/`, whose names sort in row order.

A dataset's content is the SHA-256 of its rows' own hashes. Workers can so hash their shards apart, and the result
does not depend on where shards or row groups end.
"""

import hashlib
import json
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from marin_dagster.core import Artifact, Context, Output, StorePath, UserError
from marin_dagster.data.records import canonical_json

# Both count uncompressed bytes. A row group is the most that a reader or writer holds at once.
SHARD_BYTES = 256 << 20
ROW_GROUP_BYTES = 4 << 20
# Reporting progress costs more than copying a short row.
PROGRESS_ROWS = 256
_SAMPLES = 3
_SAMPLE_CHARACTERS = 400


class Row(NamedTuple):
    """One document. `extra` is the input's other fields as canonical JSON, so their types may differ by row."""

    id: str
    source_id: str
    text: str
    extra: str


Shard = Callable[[Sequence[str]], Iterator[pa.Table]]
"""Reads some columns of one part of a dataset, a row group at a time."""


def read_documents(artifact: Artifact) -> Iterator[dict[str, Any]]:
    """Streams `id`, `source_id` and `text` in stored order, and `extra` (a dict) where the input had other fields."""
    for row in read_rows(artifact):
        document: dict[str, Any] = {"id": row.id, "source_id": row.source_id, "text": row.text}
        if row.extra != "{}":
            document["extra"] = json.loads(row.extra)
        yield document


def write_documents(ctx: Context, documents: Iterable[Mapping[str, Any]]) -> Output:
    """The output of a lab's own step that produces documents. Each has `text`, and may have `source_id` and `extra`."""

    def rows() -> Iterator[Row | str]:
        for number, document in enumerate(documents, 1):
            text = document.get("text") if isinstance(document, Mapping) else None
            if not isinstance(text, str):
                raise UserError(f"{ctx.name}: document {number} has no string under 'text'. Yield {{'text': ...}}.")
            yield kept(text, str(document.get("source_id", number)), canonical_json(document.get("extra", {})))

    output = dataset_output([write_rows(ctx.out, rows())])
    if output.result["documents"] == 0:
        raise UserError(f"{ctx.name} wrote no documents. Check what it filters out.")
    return output


def kept(text: str, source_id: str, extra: str = "{}") -> Row | str:
    """The row for a new text, or the reason why it is left out."""
    if not text or text.isspace():
        return "blank"
    return Row(xxhash.xxh3_128_hexdigest(text.encode()), source_id, text, extra)


def rows_with_progress(ctx: Context, datasets: Sequence[Artifact]) -> Iterator[Row]:
    total = sum(dataset.result["documents"] for dataset in datasets)
    for done, row in enumerate(chain.from_iterable(map(read_rows, datasets)), 1):
        yield row
        if done % PROGRESS_ROWS == 0 or done == total:
            ctx.progress(done, total, unit="documents")


def read_rows(artifact: Artifact) -> Iterator[Row]:
    for shard in shards(artifact):
        for table in shard(Row._fields):
            yield from map(Row, *(table[name].to_pylist() for name in Row._fields))


def read_ids(artifact: Artifact) -> Iterator[list[str]]:
    """The ids of each row group, without reading any text."""
    for shard in shards(artifact):
        for table in shard(["id"]):
            yield table["id"].to_pylist()


def shards(artifact: Artifact) -> list[Shard]:
    if artifact.is_adopted:
        from marin_dagster.data.adopted import adopted_shards

        return adopted_shards(artifact)
    names = sorted(name for name in artifact.files if re.fullmatch(r"documents/[^/]+\.parquet", name))
    if not names:
        raise UserError(f"{artifact.name} holds no documents/*.parquet. Write them with Ingest or write_documents.")
    return [partial(row_groups, artifact.path / name) for name in names]


def row_groups(shard: StorePath, columns: Sequence[str]) -> Iterator[pa.Table]:
    # Read-ahead would fetch the columns that were not asked for.
    options = {} if shard.is_local else {"cache_type": "none"}
    with shard.fs.open(shard.path, "rb", **options) as file, pq.ParquetFile(file) as parquet:
        for group in range(parquet.num_row_groups):
            yield parquet.read_row_group(group, columns=list(columns), use_threads=False)


# pa.array() imports pandas, which takes longer than the rest of a small job. These two wrap buffers instead.
def string_array(values: Sequence[bytes]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    return pa.Array.from_buffers(
        pa.large_string(), len(values), [None, *map(pa.py_buffer, (offsets, b"".join(values)))]
    )


def integer_array(values: Sequence[int]) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(np.array(values, np.int64))])


def row_hash(*fields: bytes) -> bytes:
    digest = hashlib.sha256(struct.pack(f"<{len(fields)}Q", *map(len, fields)))
    for value in fields:
        digest.update(value)
    return digest.digest()


@dataclass
class Written:
    """What one writer stored, and the rows that it was told to leave out, by reason."""

    row_hashes: bytearray = field(default_factory=bytearray)
    documents: int = 0
    text_bytes: int = 0
    removed: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[str, str]] = field(default_factory=list)


def write_rows(out: StorePath, rows: Iterable[Row | str], *, task: int = 0) -> Written:
    """Stores each Row. A string in place of a row is the reason why that row was removed."""
    written = Written()
    number, room = 0, 0
    with ExitStack() as shard:
        for table, size in tables_of(rows, written):
            if room <= 0:
                shard.close()
                file = shard.enter_context((out / f"documents/part-{task:06d}-{number:06d}.parquet").open("wb"))
                writer = shard.enter_context(
                    pq.ParquetWriter(
                        file, table.schema, compression="zstd", use_dictionary=False, write_statistics=False
                    )
                )
                number, room = number + 1, SHARD_BYTES
            writer.write_table(table)
            room -= size
    return written


def tables_of(rows: Iterable[Row | str], written: Written) -> Iterator[tuple[pa.Table, int]]:
    """Row groups with their sizes in bytes. `written` takes the tally."""
    for group, size in _grouped(rows, written):
        yield pa.Table.from_arrays([*map(string_array, zip(*group, strict=True))], names=Row._fields), size


def _grouped(rows: Iterable[Row | str], written: Written) -> Iterator[tuple[list[list[bytes]], int]]:
    group: list[list[bytes]] = []
    size = 0
    for row in rows:
        if isinstance(row, str):
            written.removed[row] += 1
            continue
        fields = [value.encode() for value in row]
        written.row_hashes += row_hash(*fields)
        written.documents += 1
        written.text_bytes += len(fields[2])
        if len(written.samples) < _SAMPLES:
            written.samples.append((row.source_id, row.text[: _SAMPLE_CHARACTERS + 1]))
        group.append(fields)
        size += sum(map(len, fields))
        if size >= ROW_GROUP_BYTES:
            yield group, size
            group, size = [], 0
    if group:
        yield group, size


def dataset_output(parts: Iterable[Written], **metrics: Any) -> Output:
    """Joins what the writers stored, in task order. In its metrics, read = kept + removed."""
    content, total = hashlib.sha256(), Written()
    for part in parts:
        content.update(part.row_hashes)
        total.documents += part.documents
        total.text_bytes += part.text_bytes
        total.removed += part.removed
        total.samples += part.samples[: _SAMPLES - len(total.samples)]
    read = total.documents + total.removed.total()
    return Output(
        content=content.hexdigest(),
        result={"documents": total.documents, "bytes": total.text_bytes},
        metrics={"read": read, "kept": total.documents, "removed": dict(total.removed), **metrics},
        preview=_preview(total, read),
    )


def _preview(total: Written, read: int) -> str:
    removed = "".join(f" Removed as {reason}: {count:,}." for reason, count in sorted(total.removed.items()))
    blocks = [f"Kept {total.documents:,} of {read:,} documents, with {total.text_bytes:,} bytes of text.{removed}"]
    for source_id, text in total.samples:
        ellipsis = "…" if len(text) > _SAMPLE_CHARACTERS else ""
        body = f"[{source_id[:_SAMPLE_CHARACTERS]}]\n{text[:_SAMPLE_CHARACTERS].rstrip()}{ellipsis}"
        # A fence longer than any in the text keeps that text from being read as Markdown.
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
        blocks.append(f"{fence}text\n{body}\n{fence}")
    return "\n\n".join(blocks)

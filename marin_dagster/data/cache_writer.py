"""Tokenizes documents into the format that `cache.py` reads: one shard of tokens for each shard of documents."""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from marin_dagster.core import Artifact, Context, Output, StorePath, UserError
from marin_dagster.data.documents import Piece, pieces
from marin_dagster.data.tables import number_array, row_hash
from marin_dagster.data.tokenizer import TextTokenizer

_INDEX = pa.schema(
    [("id", pa.large_string()), ("source_id", pa.large_string()), ("tokens", pa.int64()), ("bytes", pa.int64())]
)


def write_cache(ctx: Context, documents: Artifact, tokenizer_artifact: Artifact, *, workers: int) -> Output:
    """Works on `workers` shards at once. They are threads, since encoding runs on all cores outside the GIL."""
    started = time.monotonic()
    tokenizer = TextTokenizer.load(tokenizer_artifact.path / "tokenizer")
    tokenizer.save(ctx.out / "tokenizer")
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    counts = np.zeros(tokenizer.vocab_size, "<i8")
    lock = threading.Lock()

    def count(tokens: np.ndarray) -> None:
        with lock:
            counts[:] += np.bincount(tokens, minlength=len(counts))
            ctx.progress(int(counts[tokenizer.eos_id]), documents.result["documents"], unit="documents")

    def write(numbered: tuple[int, Piece]) -> tuple[dict[str, Any], bytearray]:
        return _write_shard(numbered[1], ctx.out, f"part-{numbered[0]:06d}", tokenizer, dtype, count)

    content, entries = hashlib.sha256(tokenizer.digest.encode()), []
    with ThreadPoolExecutor(workers) as pool:
        for entry, row_hashes in pool.map(write, enumerate(pieces(documents, 1 << 40))):
            entries.append(entry)
            content.update(row_hashes)

    ledger = {"tokenizer": tokenizer.digest, **tokenizer.summary(), "dtype": dtype.str, "shards": entries}
    (ctx.out / "ledger.json").write_text(json.dumps(ledger, indent=1))
    (ctx.out / "counts.bin").write_bytes(counts.tobytes())
    total = {name: sum(entry[name] for entry in entries) for name in ("documents", "tokens", "bytes")}
    bytes_per_token = total["bytes"] / total["tokens"]
    return Output(
        content=content.hexdigest(),
        result=total | {"vocab_size": tokenizer.vocab_size, "tokenizer": tokenizer.digest},
        metrics={
            "read": documents.result["documents"],
            "kept": total["documents"],
            "removed": {},
            "bytes_per_token": bytes_per_token,
            "tokens_per_second": total["tokens"] / (time.monotonic() - started),
        },
        preview=f"{total['tokens']:,} tokens in {total['documents']:,} documents, at {bytes_per_token:.2f} bytes each.",
    )


def _write_shard(
    source: Piece,
    out: StorePath,
    part: str,
    tokenizer: TextTokenizer,
    dtype: np.dtype,
    count: Callable[[np.ndarray], None],
) -> tuple[dict[str, Any], bytearray]:
    """Returns the shard's ledger entry and the hashes of its rows."""
    entry: dict[str, Any] = {"name": part, "documents": 0, "tokens": 0, "bytes": 0}
    row_hashes = bytearray()
    opening = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    with (
        (out / f"tokens/{part}.bin").open("wb") as token_file,
        (out / f"index/{part}.parquet").open("wb") as index_file,
        pq.ParquetWriter(index_file, _INDEX, compression="zstd") as index,
    ):
        for table in source.read(["id", "source_id", "text"]):
            ids, source_ids, texts = (table[name].to_pylist() for name in ("id", "source_id", "text"))
            rows = [np.array([*opening, *row, tokenizer.eos_id], dtype) for row in tokenizer.encode_batch(texts)]
            tokens = np.concatenate(rows, dtype=dtype)
            _refuse_stray_markers(tokens, rows, source_ids, tokenizer)
            token_file.write(tokens.tobytes())

            sizes = [len(text.encode()) for text in texts]
            columns = [table["id"], table["source_id"], number_array([*map(len, rows)]), number_array(sizes)]
            index.write_table(pa.Table.from_arrays(columns, schema=_INDEX))
            for id_, source_id, size, row in zip(ids, source_ids, sizes, rows, strict=True):
                row_hashes += row_hash(id_.encode(), source_id.encode(), b"%d" % size, row.tobytes())
            entry["documents"] += len(rows)
            entry["tokens"] += len(tokens)
            entry["bytes"] += sum(sizes)
            count(tokens)
    return entry, row_hashes


def _refuse_stray_markers(
    tokens: np.ndarray, rows: list[np.ndarray], source_ids: list[str], tokenizer: TextTokenizer
) -> None:
    """The loader finds documents by their markers, so one inside a text would cut that text in two."""
    for marker in {tokenizer.eos_id, tokenizer.context_id}:
        if np.count_nonzero(tokens == marker) != len(rows):
            source_id = next(name for name, row in zip(source_ids, rows, strict=True) if (row == marker).sum() > 1)
            raise UserError(
                f"The text of document {source_id!r} encodes to {tokenizer.decode([marker])!r}, which marks document "
                "boundaries. Give the tokenizer an eos_token and bos_token that ordinary text does not produce."
            )

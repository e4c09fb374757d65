"""Builds buckets in two phases, since their sizes in tokens decide which there are.

`tokenize` encodes a part and writes one file, in order of cell. `consolidate` writes one shard of a bucket, from the
ranges that its cells have in a run of those files. Either holds the tokens of one part at most.
"""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from marin_dagster.core import Context, Output, StorePath, UserError
from marin_dagster.core.hashing import hash_json
from marin_dagster.data.accounts import code_block
from marin_dagster.data.buckets.cells import Cells, Column
from marin_dagster.data.buckets.layout import Cell, cell_order, merge_cells, shard_runs
from marin_dagster.data.cache_writer import (
    TEXT_COLUMNS,
    TOTALS,
    cache_metrics,
    cache_result,
    gather_cache,
    token_count,
    write_token_shard,
)
from marin_dagster.data.encoder import DocumentEncoder
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.workers import Done, Workers
from marin_dagster.data.tables import TableWriter
from marin_dagster.data.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from marin_dagster.data.buckets.steps import Buckets

MOST_DOMAINS = 10_000
_FRAME_BYTES = 8 << 20
_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 2, 200, 200
_ALL_SAMPLES_BYTES = 80_000


class _Range(NamedTuple):
    """Where a part's file has one cell, as Arrow IPC."""

    start: int
    stop: int
    tokens: int


@dataclass(frozen=True)
class _Shard:
    label: str
    parts: tuple[int, ...]
    ranges: tuple[tuple[StorePath, tuple[_Range, ...]], ...] = field(repr=False)


def build_buckets(workers: Workers, step: "Buckets") -> Output:
    ctx = workers.ctx
    encoder = DocumentEncoder(ctx.input(step.tokenizer).path / "tokenizer")
    parts = split_into_parts([ctx.input(step.documents)])
    encoded = workers.map("tokenize", partial(_tokenize, encoder, _cells(ctx, step)), parts)
    places: dict[Cell, dict[int, _Range]] = {}
    for number, part in enumerate(encoded):
        for domain, level, *where in part.result:
            places.setdefault((domain, level), {})[number] = _Range(*where)
        _require_few_domains(places)
    if step.domain_field and all(domain is None for domain, _ in places):
        raise UserError(f"{step.name}: no document has the field {step.domain_field!r}. `data cat` shows their fields.")

    tokens = {cell: sum(one.tokens for one in ranges.values()) for cell, ranges in places.items()}
    layout = merge_cells(tokens, int(step.min_tokens), by_domain=step.by_domain, by_quality=step.quality is not None)
    tasks = [
        shard
        for label, cells in layout.items()
        for shard in _shards(label, [places[cell] for cell in cells], encoded, int(step.shard_tokens))
    ]
    tokenizer = encoder.tokenizer
    done = workers.map("consolidate", partial(_consolidate, tokenizer.dtype, tokenizer.vocab_size), tasks)
    workers.publish(done)
    shards: dict[str, list[Done]] = {}
    for task, shard in zip(tasks, done, strict=True):
        shards.setdefault(task.label, []).append(shard)

    caches = _commit_caches(ctx, shards, tokenizer)
    buckets = {label: _extent(cells, step) | caches[label] for label, cells in layout.items()}
    metrics = {"merged_cells": sum(len(cells) for cells in layout.values() if len(cells) > 1)}
    return Output(
        content=hash_json({label: cache["digest"] for label, cache in caches.items()}),
        result=cache_result(done, tokenizer) | {"buckets": buckets},
        metrics=cache_metrics(done)
        | metrics
        | {"resumed_shards": workers.resumed, "bucket_samples": _samples(shards, caches, tokenizer)},
        preview=_preview(caches),
    )


def _cells(ctx: Context, step: "Buckets") -> Cells:
    documents, domains, quality = ctx.input(step.documents), None, None
    if step.domains is not None:
        domains = Column.of(
            ctx.input(step.domains), documents, step.domain_column, "domain_column", ("Int", "UInt", "String")
        )
    if step.quality is not None:
        quality = Column.of(
            ctx.input(step.quality), documents, step.quality_column, "quality_column", ("Float", "Int", "UInt")
        )
    return Cells(domains=domains, domain_field=step.domain_field, quality=quality, edges=step.quality_edges)


def _require_few_domains(cells: dict[Cell, Any]) -> None:
    if len(cells) > MOST_DOMAINS and len({domain for domain, _ in cells}) > MOST_DOMAINS:
        raise UserError(f"There are more than {MOST_DOMAINS:,} domains. Name a field or column with fewer values.")


def _tokenize(encoder: DocumentEncoder, cells: Cells, part: Part, folder: StorePath) -> list[list[Any]]:
    numbers: dict[Cell, int] = {}
    frames, entries, position = [], [], 0
    for batch in part.batches([*TEXT_COLUMNS, *["extra"] * bool(cells.domain_field)]):
        own = pl.Series([numbers.setdefault(cell, len(numbers)) for cell in cells.of(batch)], dtype=pl.Int32)
        _require_few_domains(numbers)
        frames.append(encoder.encode(batch.frame).with_columns(cell=own))
    groups = pl.concat(frames).with_row_index("row").partition_by("cell", as_dict=True, include_key=False)
    with (folder / "cells.bin").open("wb") as file:
        for cell in sorted(numbers, key=cell_order):
            group, buffer = groups.pop((numbers[cell],)), io.BytesIO()
            group.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
            file.write(buffer.getbuffer())
            tokens = group.select(token_count(encoder.tokenizer.dtype).sum()).item()
            entries.append([*cell, *_Range(position, position := position + buffer.tell(), tokens)])
    return entries


def _shards(label: str, cells: Sequence[dict[int, _Range]], encoded: Sequence[Done], target: int) -> Iterator[_Shard]:
    ranges: dict[int, list[_Range]] = {}
    for number, where in (item for cell in cells for item in cell.items()):
        ranges.setdefault(number, []).append(where)
    numbers = sorted(ranges)
    for run in shard_runs([sum(one.tokens for one in ranges[number]) for number in numbers], target):
        own = tuple(numbers[run.start : run.stop])
        yield _Shard(label, own, tuple((encoded[one].folder / "cells.bin", tuple(ranges[one])) for one in own))


def _frames(shard: _Shard) -> Iterator[pl.DataFrame]:
    """In the dataset's order, and in frames of an even size however little each part has."""
    pending, size = list[pl.DataFrame](), 0
    for path, ranges in shard.ranges:
        rows = pl.concat(pl.read_ipc_stream(path.read_range(one.start, one.stop)) for one in ranges).sort("row")
        ends = size + rows["ids"].bin.size().cast(pl.Int64).cum_sum().to_numpy()
        start = 0
        for stop in (np.flatnonzero(np.diff(ends // _FRAME_BYTES, prepend=size // _FRAME_BYTES)) + 1).tolist():
            yield pl.concat([*pending, rows[start:stop]])
            pending, start = [], stop
        pending, size = pending + [rows[start:]] * (start < rows.height), int(ends[-1])
    if pending:
        yield pl.concat(pending)


def _consolidate(dtype: np.dtype, vocab_size: int, shard: _Shard, folder: StorePath) -> dict[str, Any]:
    samples: list[tuple[str, list[int]]] = []

    def listing(writer: TableWriter) -> Iterator[pl.DataFrame]:
        for frame in _frames(shard):
            bucket = pl.lit(shard.label).alias("bucket")
            writer.write(frame.select("id", "source_id", "source", bucket, token_count(dtype)).to_arrow())
            # Ids are hashes, so the lowest are a fair sample, and the same however the shards are cut.
            for id_, ids in frame.bottom_k(_SAMPLES, by="id")["id", "ids"].iter_rows():
                samples.append((id_, np.frombuffer(ids, dtype)[:-1][:_SAMPLE_TOKENS].tolist()))
            yield frame

    with closing(TableWriter(folder / "assignments/000000.parquet")) as writer:
        result = write_token_shard(folder, listing(writer), dtype, vocab_size)
    return result | {"samples": sorted(samples)[:_SAMPLES]}


def _commit_caches(ctx: Context, shards: dict[str, list[Done]], tokenizer: TextTokenizer) -> dict[str, dict[str, Any]]:
    for earlier in ctx.children():
        if problems := earlier.damage():
            earlier.retire(f"it was damaged: {problems[0]}")
    tokenizer.save(saved := ctx.out / "tokenizer")
    names, kept = saved.files(), {earlier.name: earlier for earlier in ctx.children()}
    caches: dict[str, dict[str, Any]] = {}
    for label, own in shards.items():
        ctx.progress(len(caches), len(shards), unit="buckets")
        if (artifact := kept.get(f"{ctx.name}/{label}")) is None:
            with ctx.child(label, produces="tokens") as child:
                for name in names:
                    (saved / name).copy_to(child.out / "tokenizer" / name)
                artifact = child.commit(gather_cache(child.out, own, tokenizer))
        caches[label] = {name: artifact.result[name] for name in TOTALS} | {"digest": artifact.digest}
    return caches


def _extent(cells: Sequence[Cell], step: "Buckets") -> dict[str, Any]:
    levels = sorted({level for _, level in cells})
    edges = [float(step.quality_edges[index]) for index in (levels[0], levels[-1] + 1)]
    return {
        "domains": list(dict.fromkeys(domain for domain, _ in cells)),
        "levels": levels,
        "quality": None if step.quality is None else edges,
    }


def _samples(
    shards: dict[str, list[Done]], caches: dict[str, dict[str, Any]], tokenizer: TextTokenizer
) -> dict[str, list[str]]:
    """Excerpts shrink as buckets grow in number. Past about 500, only the largest have any."""
    labels = sorted(shards, key=lambda label: -caches[label]["tokens"])[:500]
    share, opening = _ALL_SAMPLES_BYTES // (_SAMPLES * len(labels)), int(tokenizer.bos_id is not None)

    def excerpt(ids: list[int]) -> str:
        text = tokenizer.decode(ids[opening:])
        short = text[:_SAMPLE_CHARACTERS]
        while len(json.dumps(short)) > share:
            short = short[: len(short) * 7 // 8]
        return short.rstrip() + "…" * (short != text or len(ids) == _SAMPLE_TOKENS)

    found = {label: sorted(one for shard in shards[label] for one in shard.result["samples"]) for label in labels}
    return {label: [excerpt(ids) for _, ids in found[label][:_SAMPLES]] for label in sorted(labels)}


def _preview(caches: dict[str, dict[str, Any]]) -> str:
    tokens = Counter({label: cache["tokens"] for label, cache in caches.items()})
    lines = [
        f"{label}: {size:,} tokens in {caches[label]['documents']:,} documents"
        for label, size in tokens.most_common(20)
    ]
    return f"{tokens.total():,} tokens in {len(tokens):,} buckets. The largest:\n\n" + code_block("\n".join(lines))

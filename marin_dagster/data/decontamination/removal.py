"""Removes the documents that hold an eval item or copy a validation document, and lists the overlap."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from marin_dagster.core import Artifact, Output, StorePath
from marin_dagster.data.accounts import code_block, excerpt
from marin_dagster.data.decontamination.index import Index
from marin_dagster.data.decontamination.items import Benchmark
from marin_dagster.data.decontamination.letters import Places
from marin_dagster.data.dedup.references import Match, near_copies
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part, as_frame, split_into_parts
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Done, Workers
from marin_dagster.data.tables import TableWriter, row_groups

_OVERLAP = "overlap/000000.parquet"
_HITS = "hits.parquet"
_MARGIN = 60
_EXCERPT_LETTERS = 1500


def decontaminate(
    workers: Workers,
    documents: Artifact,
    benchmarks: Sequence[Benchmark],
    validation: Sequence[Artifact],
    *,
    threshold: float,
    max_matches: int | None,
) -> Output:
    parts, shards, stock = split_into_parts([documents]), list[Done](), set[int]()
    items = [(benchmark.name, item) for benchmark in benchmarks for item in benchmark.items]
    matches = Counter[int]()
    if benchmarks:
        owners = [number for number, (_, item) in enumerate(items) for _ in item.patterns]
        index = Index([pattern for _, item in items for pattern in item.patterns], threshold)
        shown = [(name, item.label, item.text) for name, item in items]
        shards = workers.map("match", _Matcher(index, owners, shown), parts)
        workers.publish(shards)
        for shard in shards:
            matches.update(dict(json.loads((shard.folder / "matches.json").read_bytes())))
        stock = {item for item, count in matches.items() if max_matches is not None and count > max_matches}

    references = [one for one in validation if one.result["documents"]]
    copies = near_copies(workers, parts, references) if references else None
    hits = {
        part.start: shard.folder / _HITS for part, shard in zip(parts, shards, strict=False) if _HITS in shard.files
    }
    output = sift(workers, parts, partial(_sift, hits, sorted(stock), copies))
    if not benchmarks:
        return output
    figures, start = {}, 0
    for benchmark in benchmarks:
        own = range(start, start := start + len(benchmark.items))
        flagged = sum(shard.result.get(benchmark.name, 0) for shard in shards)
        figures[benchmark.name] = _figures(benchmark, [matches[item] for item in own], flagged)
        figures[benchmark.name] |= {} if max_matches is None else {"stock_items": len(stock.intersection(own))}
    lines = [
        f"{name}: {one['items_found']:,} of {one['items']:,} items, in {one['documents']:,} documents"
        + f"; {one['too_short']:,} are too short to look for" * bool(one["too_short"])
        for name, one in figures.items()
    ]
    preview = f"{output.preview}\n\nOverlap by benchmark:\n\n{code_block(chr(10).join(lines[:50]))}"
    return replace(output, metrics={**output.metrics, "benchmarks": figures}, preview=preview)


def _figures(benchmark: Benchmark, matches: Sequence[int], documents: int) -> dict[str, Any]:
    found, most = sum(map(bool, matches)), max(range(len(matches)), key=matches.__getitem__)
    return {
        "fields": excerpt(", ".join(benchmark.fields)),
        "items": len(matches),
        "too_short": sum(not item.patterns for item in benchmark.items),
        "items_found": found,
        "overlap": found / len(matches),
        "documents": documents,
        "most_found": excerpt(benchmark.items[most].text) if found else None,
    }


@dataclass(frozen=True)
class _Matcher:
    index: Index
    owners: Sequence[int]
    """Each pattern's item."""
    items: Sequence[tuple[str, str, str]]

    def __call__(self, part: Part, folder: StorePath) -> dict[str, int]:
        """Returns how many documents hold an item, by benchmark."""
        matches, documents = Counter[int](), Counter[str]()
        with closing(TableWriter(folder / _OVERLAP)) as overlap, closing(TableWriter(folder / _HITS)) as hits:
            for batch in part.batches(["id", "source_id", "source", "text"]):
                if (found := self._match(batch.frame["text"].to_list())) is None:
                    continue
                rows = batch.frame.select("id", "source_id", "source")[found["row"]]
                overlap.write(rows.hstack(found.drop("row", "number")).to_arrow())
                hits.write(found.drop("excerpt").with_columns(pl.col("row") + batch.start).to_arrow())
                matches.update(found["number"])
                documents.update(found.unique(["row", "benchmark"])["benchmark"])
        (folder / "matches.json").write_text(json.dumps(sorted(matches.items())))
        return documents

    def _match(self, texts: Sequence[str]) -> pl.DataFrame | None:
        best: dict[tuple[int, int], tuple[float, str]] = {}
        places: dict[int, Places] = {}
        for found in self.index.search(texts):
            key = found.text, self.owners[found.pattern]
            if found.score > best.get(key, (0, ""))[0]:
                places = places if found.text in places else {found.text: Places(texts[found.text])}
                stop = min(found.stop, found.start + _EXCERPT_LETTERS)
                best[key] = found.score, places[found.text].excerpt(found.start, stop, _MARGIN)
        rows = [(row, item, *self.items[item], *match) for (row, item), match in best.items()]
        names = ["row", "number", "benchmark", "item", "item_text", "score", "excerpt"]
        return pl.DataFrame(rows, names, orient="row") if rows else None


def _sift(
    hits: dict[int, StorePath], stock: Sequence[int], copies: Callable[[Part], dict[int, Match]] | None, part: Part
) -> Iterator[Row | Removed]:
    why: dict[int, tuple[str, str, float, str]] = {}
    for position, match in copies(part).items() if copies else ():
        why[position] = "validation_copy", match.id, match.similarity, ""
    for table in row_groups(hits[part.start]) if part.start in hits else ():
        found = as_frame(table).filter(~pl.col("number").is_in(stock)).sort("score", "number", descending=[False, True])
        for position, _, benchmark, item, text, score in found.iter_rows():  # The best match comes last, and stays.
            why[position] = "contaminated", f"{benchmark}:{item}", score, excerpt(text)
    for batch in part.batches():
        for position, row in enumerate(batch.rows(), batch.start):
            yield Removed(row, *why[position]) if position in why else row

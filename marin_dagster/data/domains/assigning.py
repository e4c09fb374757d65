"""Gives each document its domain, and describes the domains for a reader."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from marin_dagster.core import Artifact, Output, StorePath
from marin_dagster.data.accounts import OTHERS, code_block
from marin_dagster.data.domains.model import Model
from marin_dagster.data.domains.terms import spell_terms
from marin_dagster.data.stages.attributes import Attributes, annotate
from marin_dagster.data.stages.parts import Batch, split_into_parts
from marin_dagster.data.stages.sampling import Grouping, Picked, draw, pick
from marin_dagster.data.stages.workers import Workers

# Of each domain: the documents and characters that its terms come from, and how much of it is shown.
_READ, _READ_CHARACTERS = 30, 3000
_TERMS, _SOURCES, _SAMPLES, _SAMPLE_CHARACTERS = 8, 5, 2, 160
_SOURCES_PER_PART = 200
_METRICS_BYTES = 100_000


def assign(workers: Workers, documents: Artifact, model: Model, result: Mapping[str, Any], **metrics: Any) -> Output:
    output, attributes = annotate(workers, documents, model.assign)
    domains = _describe(workers, documents, attributes, model.count)
    (workers.ctx.out / "extras/domains.json").write_text(json.dumps(domains))
    sizes = [domain["documents"] for domain in domains.values()]
    imbalance = max(sizes) * model.count / sum(sizes)
    largest = sorted(domains.items(), key=lambda item: -item[1]["documents"])
    lines = [f"{name:>4} {one['documents']:>11,}  {' '.join(one['terms'])}" for name, one in largest[:100]]
    return replace(
        output,
        result={**output.result, **result, "count": model.count, "imbalance": imbalance},
        metrics={**output.metrics, **metrics, "largest_domain": int(largest[0][0]), "domains": _trimmed(domains)},
        preview=f"{sum(sizes):,} documents in {model.count} domains. The largest holds {imbalance:.2f} times the mean."
        f"\n\n{code_block(chr(10).join(lines))}",
    )


def _describe(workers: Workers, documents: Artifact, attributes: Attributes, count: int) -> dict[str, dict[str, Any]]:
    parts, by_domain = split_into_parts([documents]), Grouping(partial(_domains, attributes))
    drawn = draw(workers, parts, _READ, seed=0, distinct=True, by=by_domain)
    tasks = pick(parts, drawn.rows["position"].to_numpy(), every_part=True)
    names = [str(domain) for domain in range(count)]
    sizes, sources = Counter[str](), {name: Counter[str]() for name in names}
    rows: dict[int, tuple[str, str]] = {}
    for shard in workers.map("describe", partial(_tally, attributes), tasks):
        tally = json.loads((shard.folder / "tally.json").read_bytes())
        for domain, source, number, size in tally["counts"]:
            sizes[domain] += size
            sources[domain][source] += number
        rows |= {position: (source_id, text) for position, source_id, text in tally["rows"]}
    read: dict[str, list[tuple[str, str]]] = {name: [] for name in names}
    for position, domain in drawn.rows.iter_rows():
        read[domain].append(rows[position])
    terms = _telling_terms([[text for _, text in read[name]] for name in names])
    return {
        name: {
            "documents": drawn.sizes[name],
            "bytes": sizes[name],
            "terms": own,
            "sources": dict(sorted(sources[name].items(), key=lambda item: (-item[1], item[0]))[:_SOURCES]),
            "samples": [{"source_id": _short(one), "text": _short(text)} for one, text in read[name][:_SAMPLES]],
        }
        for name, own in zip(names, terms, strict=True)
    }


def _domains(attributes: Attributes, batch: Batch) -> pl.Series:
    return attributes.read(batch.start, batch.stop, ["domain"])["domain"].cast(pl.String)


def _tally(attributes: Attributes, task: Picked, folder: StorePath) -> None:
    sizes, rows = [], []
    for batch in task.part.batches(["source", "source_id", "text"]):
        sizes.append(batch.frame.select("source", pl.col("text").str.len_bytes(), domain=_domains(attributes, batch)))
        rows += task.select(batch).select("position", "source_id", pl.col("text").str.head(_READ_CHARACTERS)).rows()
    frame = pl.concat(sizes)
    # A source may be a host, of which there are millions.
    common = frame.group_by("source").len().sort("len", "source", descending=True)["source"].head(_SOURCES_PER_PART)
    source = pl.when(pl.col("source").is_in(common.to_list())).then("source").otherwise(pl.lit(OTHERS))
    counts = frame.group_by("domain", source).agg(pl.len(), pl.col("text").cast(pl.Int64).sum())
    (folder / "tally.json").write_text(json.dumps({"counts": counts.rows(), "rows": rows}))


def _telling_terms(domains: Sequence[Sequence[str]]) -> list[list[str]]:
    """The terms that are in many of a domain's texts, and in few of all."""
    counts = [Counter(term for text in texts for term in spell_terms(text)) for texts in domains]
    overall, total = Counter[str](), sum(map(len, domains))
    for own in counts:
        overall.update(own)
    found = []
    for texts, own in zip(domains, counts, strict=True):
        weights = {
            term: number * math.log(number * total / (len(texts) * overall[term])) for term, number in own.items()
        }
        found.append(sorted((term for term in own if weights[term] > 0), key=lambda one: (-weights[one], one))[:_TERMS])
    return found


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text[:_SAMPLE_CHARACTERS] + "…" * (len(text) > _SAMPLE_CHARACTERS)


def _trimmed(domains: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Every plan reads the metrics, so with many domains the details stay in extras/domains.json."""
    for detail, nothing in (("samples", []), ("sources", {}), ("terms", [])):
        if len(json.dumps(domains)) > _METRICS_BYTES:
            domains = {name: {**domain, detail: nothing} for name, domain in domains.items()}
    return domains

import json
from functools import partial
from types import SimpleNamespace

import polars as pl
import pytest

from marin_dagster import GrugMoe, Train, launch
from marin_dagster.core import Store, UserError, plan, step
from marin_dagster.core.collect import collect
from marin_dagster.data import Ingest, Tokenize, Tokenizer
from marin_dagster.data.buckets import building
from marin_dagster.data.buckets.steps import Buckets
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.stages.attributes import annotate
from marin_dagster.data.stages.workers import Workers

# Domain 0 has three large levels. Domain 1 has a small level between two large ones. Domains 2 and 3 are small.
CELLS = [(0, 0.0), (0, 0.2), (0, 1.0), (1, 0.1), (1, 0.7)] * 12 + [(1, 0.5), (2, 0.9), (3, 0.3)]
RECORDS = [
    {"id": f"d{n}", "text": f"Text {n:02d} of the héron.", "source": "Web" if n % 3 else "code", "d": d, "q": q}
    for n, (d, q) in enumerate(CELLS[i * 8 % len(CELLS)] for i in range(len(CELLS)))
]
LABELS = ["0-q0", "0-q1", "0-q4", "1-q0-2", "1-q3", "_tail"]


def copy_fields(batch):
    fields = [json.loads(extra) for extra in batch.frame["extra"]]
    return pl.DataFrame(
        [
            pl.Series("domain", [one["d"] for one in fields], pl.Int32),
            pl.Series("quality", [one["q"] for one in fields], pl.Float32),
            pl.Series("topic", [["maths", "art"][one["d"]] if one["d"] < 2 else None for one in fields], pl.String),
        ]
    )


@step(produces="attributes", version=1)
def labelled(ctx, documents):
    with Workers(ctx, 1) as workers:
        return annotate(workers, documents, copy_fields)[0]


def ingest(folder, name, records):
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Ingest(name, source=folder / f"{name}.jsonl")


@pytest.fixture
def lab(tmp_path, tokenizer_folder):
    documents, tokenizer = ingest(tmp_path, "documents", RECORDS), Tokenizer.pretrained(tokenizer_folder(), "bytes")
    labels = labelled("labels", documents=documents)
    plain = partial(Buckets, "buckets", documents=documents, tokenizer=tokenizer, min_tokens=200)
    return SimpleNamespace(
        tokenizer=tokenizer, labels=labels, plain=plain, declare=partial(plain, domains=labels, quality=labels)
    )


def mixture_of(data, store):
    train = Train("model", model=GrugMoe.cpu(64), data=data, tokens=2048, batch_size=8)
    return {cache.name: weight for cache, weight in plan([train], store)[-1].resolved.data.items()}


def test_a_bucket_is_what_tokenize_gives_for_its_documents(any_store, lab, tmp_path, small_shards, monkeypatch):
    small_shards()
    monkeypatch.setattr(building, "_FRAME_BYTES", 100)
    build = partial(launch.build, store=any_store, inline=True)
    parent = build(lab.declare(shard_tokens=100))
    children = {child.name.removeprefix("buckets/"): child for child in parent.children()}
    assert list(children) == LABELS
    for label, member in {
        "0-q1": lambda one: (one["d"], one["q"]) == (0, 0.2),
        "1-q0-2": lambda one: one["d"] == 1 and one["q"] < 0.6,
        "_tail": lambda one: one["d"] > 1,
    }.items():
        alone = build(
            Tokenize("alone", documents=ingest(tmp_path, label, filter(member, RECORDS)), tokenizer=lab.tokenizer)
        )
        assert children[label].digest == alone.digest == parent.result["buckets"][label]["digest"]
        assert list(TokenCache(children[label]).documents()) == list(TokenCache(alone).documents())
        assert TokenCache(children[label]).token_counts().tolist() == TokenCache(alone).token_counts().tolist()

    shards = [json.loads((child.path / "ledger.json").read_bytes())["shards"] for child in children.values()]
    assert all(len(own) > 1 and min(shard["tokens"] for shard in own) >= 100 for own in shards[:-1])
    assert len(shards[-1]) == 1

    rows = pl.concat(
        pl.read_parquet((parent.path / name).read_bytes()) for name in parent.files if "assignments/" in name
    )
    assert rows.columns == ["id", "source_id", "source", "bucket", "tokens"]
    assert sorted(rows["source_id"]) == sorted(record["id"] for record in RECORDS)
    totals = dict(rows.group_by("bucket").agg(pl.sum("tokens")).iter_rows())
    assert totals == {label: child.result["tokens"] for label, child in children.items()}


def test_results_metrics_and_the_golden_digest(build, lab, tmp_path, small_shards):
    parent = build(lab.declare())
    assert (Buckets.version, parent.digest) == (1, "a078ff87bf2d87e42714b23fb252130c5c8b38f3b03da74f627754b6b3ca3c8e")
    facts = dict(parent.result["buckets"]["1-q0-2"], digest=None)
    sizes = {"documents": 13, "tokens": 13 * 23, "bytes": 13 * 22, "digest": None}
    assert facts == {"domains": [1], "levels": [0, 2], "quality": [0, 0.6], **sizes}
    assert (parent.metrics["read"], parent.metrics["kept"], parent.metrics["removed"]) == (63, 63, {})
    assert parent.metrics["sources"]["code"] == {"read": 21, "kept": 21, "removed": {}, "tokens": 21 * 23}
    assert sorted(parent.metrics["bucket_samples"]["_tail"]) == [one["text"] for one in RECORDS if one["d"] > 1]

    small_shards()
    other = launch.build(lab.declare(workers=2, shard_tokens=50), Store(tmp_path / "other"), inline=True)
    assert (other.digest, other.metrics["bucket_samples"]) == (parent.digest, parent.metrics["bucket_samples"])


def test_other_columns_and_fields(build, lab):
    def documents(**options):
        return {label: facts["documents"] for label, facts in build(lab.plain(**options)).result["buckets"].items()}

    assert documents(domains=lab.labels, domain_column="topic", min_tokens=0) == {"art": 25, "maths": 36, "_none": 2}
    assert documents(domain_field="source") == {"code": 21, "web.29751047": 42}
    assert documents(quality=lab.labels, quality_edges=(0, 0.7, 1)) == {"q0": 38, "q1": 25}
    assert documents() == {"all": 63}


def test_bad_labels_are_refused(build, lab, dataset, monkeypatch):
    for options, message in [
        ({"domains": lab.labels, "domain_column": "cluster"}, "no column 'cluster'. Set domain_column to one of"),
        ({"domains": lab.labels, "domain_column": "quality"}, "'quality' of labels is Float32"),
        ({"quality": lab.labels, "quality_column": "domain"}, r"the quality [23], which is not from 0 to 1"),
        ({"domain_field": "q"}, "domain of document 'd1' is 0.1"),
        ({"domain_field": "sorce"}, "no document has the field 'sorce'"),
        ({"quality": lab.labels, "documents": dataset(["other"])}, "attributes of other documents"),
        ({"domains": "source"}, "pass domain_field='source'"),
        ({"domains": lab.labels, "domain_field": "source"}, "Give one of them"),
        ({"quality_edges": (0.5, 0.5)}, "rising numbers"),
        ({"min_tokens": -1}, "min_tokens is -1"),
    ]:
        with pytest.raises(UserError, match=message):
            build(lab.plain(**options))
    monkeypatch.setattr(building, "MOST_DOMAINS", 3)
    with pytest.raises(UserError, match="more than 3 domains"):
        build(lab.declare())


def test_buckets_as_components(build, lab, store):
    buckets = lab.declare()
    whole = Tokenize("whole", documents=buckets.documents, tokenizer=lab.tokenizer)
    build(whole)
    sizes = {f"buckets/{label}": facts["tokens"] for label, facts in build(buckets).result["buckets"].items()}
    assert mixture_of(buckets.mixture(), store) == sizes
    assert mixture_of(buckets.bucket(0, 4), store) == {"buckets/0-q4": 1}
    assert mixture_of({buckets.bucket(1, 3): 2, buckets.child("_tail"): 1}, store) == {
        "buckets/1-q3": 2,
        "buckets/_tail": 1,
    }
    best = buckets.mixture(lambda one: one.levels[0], where=lambda one: one.domain == 0)
    assert mixture_of(best, store) == {"buckets/0-q1": 1, "buckets/0-q4": 4}
    assert mixture_of({best: 10, whole: 1}, store) == {"buckets/0-q1": 2, "buckets/0-q4": 8, "whole": 1}

    for data, message in [
        (lambda: buckets.bucket(1, 2), r"merged into '1-q0-2'. Use .child\('1-q0-2'\)"),
        (lambda: buckets.bucket(2, 4), "merged into '_tail'"),
        (lambda: buckets.bucket(0, 2), "no documents of the domain 0 at quality 2. .* '0-q0', '0-q1', '0-q4'"),
        (lambda: buckets.bucket("0", 0), "no documents of the domain '0'. It has 0, 1, 2, 3"),
        (lambda: buckets.bucket(0, 0.8), "a level from 0 .* to 4"),
        (lambda: buckets.mixture(where=lambda one: False), "gives no bucket of buckets a weight"),
        (lambda: buckets.mixture(lambda one: -1), "weight of buckets/0-q0 is -1"),
        (lambda: buckets.mixture(lambda one: one.size), "failed on Bucket.*AttributeError"),
        (lambda: buckets, r"Pass its \.mixture\(\)"),
    ]:
        with pytest.raises(UserError, match=message):
            mixture_of(data(), store)


def test_training_on_buckets(build, lab, store):
    buckets = lab.declare()
    data = buckets.mixture(where=lambda one: one.tokens > 128)
    train = Train("model", model=GrugMoe.cpu(64), data=data, tokens=3 * 4 * 128, batch_size=4)
    assert plan([train], store)[-1].action == "depends"
    model = build(train)
    assert sorted(model.metrics["epochs"]) == [f"buckets/{label}" for label in LABELS[:-1]]
    assert model.result["step"] == 3


def test_buckets_live_as_long_as_their_parent(build, lab, store):
    @step(version=1)
    def count(ctx, tokens):
        return {"tokens": TokenCache(tokens).read(0, 23).size}

    first = build(lab.declare())
    children = first.children()
    collect(store, delete=True)
    assert [child.damage() for child in children] == [[]] * len(LABELS)

    build(count("before", tokens=lab.declare().bucket(0, 0)))
    build(lab.declare(min_tokens=10**6))
    collect(store, delete=True)
    assert all(child.damage() for child in children)
    assert plan([count("before", tokens=lab.declare().bucket(0, 0))], store)[-2].action == "reuse"
    assert build(count("after", tokens=lab.declare().bucket(0, 1))).result == {"tokens": 23}


def test_a_damaged_bucket_is_built_again(build, lab):
    parent = build(lab.declare())
    (parent.children()[0].path / "tokens/part-000000.bin").remove()
    again = build(lab.declare())
    assert again.digest == parent.digest
    assert [child.damage() for child in again.children()] == [[]] * len(LABELS)


def test_a_failed_build_resumes(build, lab, small_shards, monkeypatch):
    small_shards()
    whole, gather, calls = build(lab.declare(salt="whole")), building.gather_cache, []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError("disk full")
        return gather(*arguments)

    monkeypatch.setattr(building, "gather_cache", fail_once)
    with pytest.raises(Exception, match="disk full"):
        build(lab.declare())
    monkeypatch.setattr("marin_dagster.data.encoder.DocumentEncoder.encode", None)
    assert build(lab.declare()).digest == whole.digest
    assert len(calls) == len(LABELS) + 1


def test_cat(build, lab, shell):
    build(lab.declare())
    rows = map(json.loads, shell.text("data", "cat", "buckets/_tail").splitlines())
    assert [row["text"] for row in rows] == [one["text"] for one in RECORDS if one["d"] > 1]
    assert "Name one of them: 'buckets/0-q0'" in shell.error("data", "cat", "buckets")

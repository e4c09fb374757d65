import gzip
import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from marin_dagster.core import Input, Step, Store, UserError
from marin_dagster.data import ExactDedup, Holdout, Ingest, read_documents, write_documents
from marin_dagster.data.tables import table_files
from marin_dagster.launch import build as build_in


def shards(artifact):
    return table_files(artifact, "documents")


def column(artifact, name="text"):
    return [document[name] for document in read_documents(artifact)]


def test_a_folder_of_mixed_files_is_read_in_order_and_accounted_for(build, tmp_path, capfd):
    folder = tmp_path / "in"
    (folder / "sub").mkdir(parents=True)
    (folder / "a.jsonl").write_text('{"id": 5, "text": "five", "tag": 1}\n{"text": " \\n"}\n{"text": "x", "tag": [""]}')
    (folder / "empty.txt").touch()
    (folder / "sub" / "b.md").write_text("# Title\n")
    artifact = build(Ingest("mixed", source=folder))
    assert list(read_documents(artifact)) == [
        {"id": xxhash.xxh3_128_hexdigest(b"five"), "source_id": "5", "text": "five", "extra": {"tag": 1}},
        {"id": xxhash.xxh3_128_hexdigest(b"x"), "source_id": "a.jsonl:3", "text": "x", "extra": {"tag": [""]}},
        {"id": xxhash.xxh3_128_hexdigest(b"# Title\n"), "source_id": "sub/b.md", "text": "# Title\n"},
    ]
    assert artifact.result == {"documents": 3, "bytes": 13}
    assert [artifact.metrics[name] for name in ("read", "kept", "removed", "files")] == [5, 3, {"blank": 2}, 3]
    assert "datatrove" not in capfd.readouterr().err


def test_files_without_records_are_named_and_counted(build, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    (tmp_path / "b.jsonl").touch()
    assert build(Ingest("parts", source=tmp_path / "*.jsonl")).metrics["empty_files"] == 1
    assert "b.jsonl holds no records" in "".join(capsys.readouterr())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_need_not_be_utf8(build, tmp_path):
    (tmp_path / "caf\udce9.txt").write_text("a")
    assert column(build(Ingest("names", source=tmp_path / "*.txt")), "source_id") == ["caf\\xe9.txt"]


def test_the_digest_is_of_the_rows_and_covers_every_field(build, tmp_path):
    records = [{"id": 1, "text": "a", "meta": {"x": 1}, "p": 1}, {"id": 2, "text": "b", "meta": {"y": "z"}, "p": 0.5}]

    def digest(name, records):
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(records), tmp_path / name)
        else:
            (tmp_path / name).write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)
        return build(Ingest("rows", source=tmp_path / name)).digest

    same = {digest(name, records) for name in ("a.jsonl", "b.jsonl.gz", "c.parquet")}
    assert len(same) == 1
    changed = {digest(f"{field}.jsonl", [records[0] | {field: "other"}, records[1]]) for field in ("id", "text", "p")}
    assert len(same | changed | {digest("reversed.jsonl", records[::-1])}) == 5


def test_the_digest_ignores_workers_and_shard_size(dataset, texts, tmp_path, small_shards, monkeypatch):
    step = dataset(texts, files=6)
    one = build_in(step, Store(tmp_path / "one"), inline=True)
    monkeypatch.setattr("marin_dagster.data.ingest.tasks.LEAST_TASK_BYTES", 1500)
    three = build_in(replace(step, workers=3), Store(tmp_path / "three"), inline=True)
    small_shards()
    small = build_in(step, Store(tmp_path / "small"), inline=True)
    assert 1 == len(shards(one)) < len(shards(three)) < len(shards(small))
    assert one.digest == three.digest == small.digest
    assert column(three) == column(small) == texts


def test_a_bad_file_in_a_worker_fails_the_step(build, tmp_path, monkeypatch):
    monkeypatch.setattr("marin_dagster.data.ingest.tasks.LEAST_TASK_BYTES", 1)
    (tmp_path / "a.jsonl").write_text('{"text": "whole"}\n')
    (tmp_path / "b.jsonl").write_text('{"text": "a"}\n{"te')
    with pytest.raises(UserError, match=r"b\.jsonl, line 2: invalid JSON"):
        build(Ingest("cut", source=[tmp_path / "a.jsonl", tmp_path / "b.jsonl"], workers=2))


@pytest.mark.parametrize(("content", "cause"), [("", "no records"), ('{"text": ""}', "all 1 texts are blank")])
def test_an_empty_result_is_an_error(build, tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match=cause):
        build(Ingest("nothing", source=tmp_path / "a.jsonl"))


def test_a_large_text_file_is_streamed(build, dataset, tmp_path):
    build(dataset(["Imports happen before memory is traced."]))
    size = 64 << 20
    with gzip.open(tmp_path / "big.txt.gz", "wb", compresslevel=1) as file:
        file.writelines([b"sixteen bytes.\n\n" * (size // 16 // 64)] * 64)
    tracemalloc.start()
    try:
        artifact = build(Ingest("big", source=tmp_path / "big.txt.gz", split_bytes=65536.0))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert artifact.result == {"documents": 1024, "bytes": size}
    assert peak < size / 2


class KeepLong(Step):
    version = 1
    produces = "documents"
    documents: Input
    at_least: int

    def build(self, ctx):
        documents = read_documents(ctx.input(self.documents))
        return write_documents(ctx, (row for row in documents if len(row["text"]) >= self.at_least))


def test_a_labs_own_step_writes_the_same_format(build, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "tag": {"x": 0.5}}\n{"text": "long"}')
    raw = Ingest("raw", source=tmp_path / "a.jsonl")
    assert build(KeepLong("all", documents=raw, at_least=0)).digest == build(raw).digest
    assert column(build(ExactDedup("long", inputs=KeepLong("some", documents=raw, at_least=2)))) == ["long"]
    with pytest.raises(UserError, match="wrote no documents"):
        build(KeepLong("none", documents=raw, at_least=9))


def test_a_sample_cannot_leave_its_code_block(build, dataset):
    preview = build(dataset(["```\n<script>\n````"])).preview
    assert preview.endswith("\n\n`````text\n[d0]\n```\n<script>\n````\n`````")


def test_exact_dedup_keeps_the_first_across_inputs(build, dataset):
    artifact = build(ExactDedup("dedup", inputs=[dataset(["b", "a", "b"]), dataset(["a", "a ", "c", "c"])]))
    assert column(artifact) == ["b", "a", "a ", "c"]
    assert column(artifact, "source_id") == ["d0", "d1", "d1", "d2"]
    assert [artifact.metrics[name] for name in ("read", "kept", "removed")] == [7, 4, {"duplicate": 3}]


def test_a_text_lands_on_one_side_in_every_dataset(build, dataset):
    texts = [f"text {n}" for n in range(2000)]
    whole = dataset(texts)
    train, validation = map(build, Holdout.split("all", whole, fraction=0.1))
    assert (train.name, validation.name) == ("all-train", "all-validation")
    held = set(column(validation))
    assert column(train) == [text for text in texts if text not in held]
    assert 160 < len(held) < 240
    assert train.metrics["removed"] == {"validation": len(held)}

    others = texts[:500:-1] + texts[-300:]
    again = build(Holdout("other", documents=dataset(others), part="validation", fraction=0.1))
    assert column(again) == [text for text in others if text in held]
    reseeded = build(Holdout("seeded", documents=whole, part="validation", fraction=0.1, seed=1))
    assert len(held & set(column(reseeded))) < 50
    topped_up = build(Holdout("min", documents=whole, part="validation", fraction=0.1, min_documents=5))
    assert topped_up.digest == validation.digest


def test_tiny_datasets_need_min_documents(build, dataset, small_shards):
    small_shards()
    texts = [letter * 200 for letter in "vwxyz"]
    tiny = dataset(texts * 2)
    for side in Holdout.split("none", tiny, fraction=0.02):
        with pytest.raises(UserError, match=r"holds out none of the 10 documents.*min_documents"):
            build(side)
    train, validation = (column(build(side)) for side in Holdout.split("two", tiny, fraction=0.02, min_documents=2))
    assert (len(set(train)), len(set(validation))) == (3, 2)
    assert sorted(train + validation) == sorted(texts * 2)
    with pytest.raises(UserError, match="leaves none to train on"):
        build(Holdout("all", documents=tiny, part="validation", min_documents=5))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda _: Ingest("a", source=[]), "source must name"),
        (lambda _: Ingest("a", source=3), "source must name"),
        (lambda _: Ingest("a", source="x", split_bytes=0), "split_bytes is 0"),
        (lambda _: Ingest("a", source="x", workers=1.5), "workers is 1.5"),
        (lambda _: Ingest("a", source="x", format="pdf"), "format is 'pdf'"),
        (lambda _: Ingest("a", source="x", max_bad=1.5), "max_bad is 1.5"),
        (lambda _: Ingest("a", source="x", label=""), "label is ''"),
        (lambda _: Ingest("a", source="hf://datasets/owner"), "Write hf://datasets/OWNER/NAME"),
        (lambda _: Ingest("a", source="x", encoding="klingon"), "unknown encoding"),
        (lambda _: ExactDedup("a", inputs=[]), "one or more"),
        (lambda raw: Holdout("a", documents=raw, part="test"), "part is 'test'"),
        (lambda raw: Holdout("a", documents=raw, part="train", fraction=5), "fraction is 5"),
        (lambda raw: Holdout("a", documents=raw, part="train", fraction=0), "fraction is 0"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(UserError, match=message):
        declare(Ingest("raw", source="x"))


def test_declaring_imports_nothing_heavy_and_training_needs_no_table_library():
    script = """
import sys
from marin_dagster.data.machine_text import machine_corpus
machine_corpus()
print(sorted({"numpy", "pyarrow", "polars", "datatrove", "tokenizers"} & set(sys.modules)))
import marin_dagster.data.loader
print(sorted({"pyarrow", "polars", "datatrove", "dagster"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n[]\n"


def test_real_files_ingest(build, shared_data):
    assert build(Ingest("wiki", source=shared_data / "corpus/wiki_news.jsonl.zst")).result["documents"] == 1693

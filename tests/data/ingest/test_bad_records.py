import gzip
import io
import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from marin_dagster.core import Store, StorePath, UserError
from marin_dagster.data import Ingest, read_documents, records
from marin_dagster.data.ingest import tasks
from marin_dagster.data.ingest.readers import ReadOptions, open_reader
from marin_dagster.data.tables import row_groups, table_files
from marin_dagster.launch import build as build_in

GOOD = b'{"text": "good"}\n'


def quarantined(artifact):
    return [
        row for path in table_files(artifact, "quarantine") for table in row_groups(path) for row in table.to_pylist()
    ]


def parquet(texts, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), buffer, **options)
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_bad_records_within_the_tolerance_are_quarantined_and_counted(build, any_store, folder):
    (folder / "a.jsonl").write_bytes(GOOD + b'\n{"text": "caf\xe9"}\n{"text": 7}\n' + GOOD)
    (folder / "b.csv").write_text('id,text\n1,"a\nb"\n2,c,d\n3,e\n')
    (folder / "c.parquet").write_bytes(parquet(["a", None]))
    (folder / "d.txt").write_bytes(b"one\ntwo \xff")
    step = Ingest("mixed", source=folder, label="all", max_bad=5)
    artifact = build_in(step, any_store, inline=True)
    assert [(row["file"], row["line"], row["raw"], row["cause"][:9]) for row in quarantined(artifact)] == [
        ("a.jsonl", 3, b'{"text": "caf\xe9"}', "byte 0xe9"),
        ("a.jsonl", 4, b'{"text": 7}', "'text' is"),
        ("b.csv", 4, b"2,c,d", "3 fields,"),
        ("c.parquet", 2, b"{}", "'text' is"),
        ("d.txt", 2, b"one\ntwo \xff", "byte 0xff"),
    ]
    assert artifact.metrics["sources"] == {"all": {"read": 10, "kept": 5, "removed": {"bad record": 5}}}
    assert [row["source_id"] for row in read_documents(artifact)] == ["a.jsonl:1", "a.jsonl:4", "1", "3", "c.parquet:1"]
    assert build(replace(step, max_bad=0.5)).digest == artifact.digest
    for most, message in [(0, r"a\.jsonl, line 3"), (4, "At least 5 records"), (0.49, r"5 of 10 .* a\.jsonl, line 3")]:
        with pytest.raises(UserError, match=message):
            build(replace(step, max_bad=most))


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.html"])
def test_no_tolerance_covers_cut_compression(entries, name, compress):
    lines = "".join(f'{{"text": "{n}"}}\n' if name == "a.jsonl" else f"{n}\n" for n in range(40_000))
    data = compress((lines if name == "a.jsonl" else f"text\n{lines}").encode())
    with pytest.raises(UserError, match="data is cut short"):
        entries(name, data[:-9], max_bad=10**6)


def test_a_text_file_is_quarantined_whole_even_when_it_is_split(entries):
    assert [left.reason for left in entries("a.txt", b"word " * 500_000 + b"\xff", split_bytes=1000, max_bad=1)] == [
        "bad record"
    ]


@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_128_levels_are_read_and_129_are_not(entries, form):
    def nested(depth):
        return form % ('{"text": "[[[[", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert len(entries("a.json", nested(128))) == 1
    for depth in (129, 2_000_000):
        with pytest.raises(UserError, match="line 1: the record is nested too deeply"):
            entries("a.json", nested(depth))


STARTS = {
    "a.jsonl": b'{"text": "',
    "a.json": b'[{"text": "',
    "a.csv": b'text\n"',
    "a.txt": b"a",
    "a.html": b"<p>",
    "a.wet": b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 100000000000\r\n\r\n",
}


@pytest.mark.parametrize("name", STARTS)
def test_a_huge_record_is_refused_before_it_is_unpacked(tmp_path, name):
    filler = zstandard.compress(b"a" * (16 << 20))
    (tmp_path / name).write_bytes(zstandard.compress(STARTS[name]) + filler * 6000)  # 100 GB
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="larger than 64 MiB"):
            list(open_reader(StorePath(tmp_path / name), name, ReadOptions()).entries())
        assert tracemalloc.get_traced_memory()[1] < 5 * records.MOST_BYTES
    finally:
        tracemalloc.stop()


def test_reading_goes_on_after_a_huge_record(entries, monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES", 1000)
    monkeypatch.setattr("marin_dagster.data.ingest.decoding._BLOCK_BYTES", 300)
    texts = ["a", "x" * 9000, "b"]
    files = {
        "a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts),
        "a.csv": "\n".join(["text", *texts]),
        "a.parquet": parquet(texts, row_group_size=1),
    }
    for name, data in files.items():
        first, left, last = entries(name, data, max_bad=1)
        assert (first, last) == ((f"{name}:1", "a", {}), (f"{name}:3", "b", {}))
        assert "larger than" in left.note
    with pytest.raises(UserError, match="row 51: the record is larger"):
        entries("b.parquet", parquet(["a"] * 50 + texts[1:]))


def test_cutting_large_files_among_tasks_changes_no_id_or_line(folder, tmp_path, monkeypatch):
    lines = [
        "" if n % 7 == 0 else "oops" if n % 45 == 1 else json.dumps({"text": f"t{n}" * (n % 9)}) for n in range(100)
    ]
    (folder / "a.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (folder / "b.parquet").write_bytes(parquet([f"p{n}" if n != 70 else None for n in range(90)], row_group_size=20))
    step = Ingest("large", source=folder, max_bad=3)
    whole = build_in(step, Store(tmp_path / "whole"), inline=True)
    monkeypatch.setattr(tasks, "LEAST_TASK_BYTES", 1)
    monkeypatch.setattr(tasks, "LEAST_SPAN_BYTES", 400)
    cut = build_in(step, Store(tmp_path / "cut"), inline=True)
    assert len(table_files(cut, "documents")) > 8
    assert (cut.digest, cut.metrics) == (whole.digest, whole.metrics)
    assert quarantined(cut) == quarantined(whole)
    assert [row["line"] for row in quarantined(cut)] == [2, 47, 71]


def test_a_shard_of_a_file_that_changed_under_it_is_not_resumed(build, folder, monkeypatch):
    monkeypatch.setattr(tasks, "LEAST_TASK_BYTES", 1)
    for name in "ab":
        (folder / f"{name}.txt").write_text("planned")

    def meddle(path, *rest):
        if path.name == "b.txt":
            raise RuntimeError("The job dies before its last check.")
        path.local.write_text("changed")
        return open_reader(path, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "open_reader", meddle)
        with pytest.raises(UserError, match=r"a\.txt changed while it was being read"):
            build(Ingest("texts", source=folder))
    (folder / "a.txt").write_text("planned")
    assert [row["text"] for row in read_documents(build(Ingest("texts", source=folder)))] == ["planned"] * 2

import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.ingest import decoding
from marin_dagster.data.ingest.readers import ReadOptions, open_reader
from marin_dagster.data.splitting import split_text

RECORDS = [{"text": "naïve\u2028café", "n": 1}, {"text": "two\r\nlines 😀", "n": 2}, {"text": "三", "n": 3}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CLEAN = JSONL.encode()
ARRAY = json.dumps(RECORDS, indent=1, ensure_ascii=False).encode()


def parquet(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


PARQUET = parquet(pa.Table.from_pylist(RECORDS))


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data)
        reader = open_reader(StorePath(str(tmp_path / name)), "file", ReadOptions(**options))
        return [(document.id, document.text, document.metadata) for document in reader.documents()]

    return read


FORMS = {
    "clean.jsonl": CLEAN,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined-boms.jsonl": JSONL.replace("\n", "\n\ufeff").encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16le.jsonl": JSONL.encode("utf-16-le"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\n"),
    "no-last-newline.jsonl": CLEAN.rstrip(),
    "case.jsonl": CLEAN.replace(b'"text"', b'"Text"'),
    "UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "members.json.gz": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
    "frames.jsonl.zst": zstandard.compress(CLEAN[:20]) + zstandard.compress(CLEAN[20:]),
    "skippable.jsonl.zst": b"\x50\x2a\x4d\x18\x02\x00\x00\x00xx" + zstandard.compress(CLEAN),
    "utf16.jsonl.zst": zstandard.compress(JSONL.encode("utf-16")),
    "gzip-inside.jsonl": gzip.compress(CLEAN),
    "unpacked-already.jsonl.gz": CLEAN,
    "part-00000": CLEAN,
    "[odd] name*.jsonl": CLEAN,
    "array.json": ARRAY,
    "array-on-one-line.jsonl.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "array-utf16-crlf.json": ARRAY.decode().replace("\n", "\r\n").encode("utf-16"),
    "array": ARRAY,
    "spread.json": "".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "table.parquet": PARQUET,
    "table.parquet.gz": gzip.compress(PARQUET),
    "table.parquet.gzip": PARQUET,
    "table": PARQUET,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_file(read, name):
    assert read(name, FORMS[name]) == [(f"file:{r['n']}", r["text"], {"n": r["n"]}) for r in RECORDS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_read_alike_across_block_boundaries(read, monkeypatch, encoding, newline):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 7)
    text = "Première ligne 😀\n\nsecond line\n" * 200
    assert read("a.txt", text.replace("\n", newline).encode(encoding)) == [("file", text, {})]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["Первая строка — «текст».", "Πρώτη γραμμή", "पहली पंक्ति", "السطر الأول"])
def test_other_alphabets_need_no_byte_order_mark(read, encoding, line):
    text = f"{line}\n" * 300
    assert read("a.txt", text.encode(encoding)) == [("file", text, {})]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl.gz", gzip.compress(CLEAN)),
        ("a.jsonl.zst", zstandard.compress(CLEAN)),
        ("a.txt.gz", gzip.compress(b"plain words\n" * 9)),
        ("a.txt.zst", zstandard.compress(b"plain words\n" * 9)),
        ("a.parquet.zst", zstandard.compress(PARQUET)),
        ("a.parquet", PARQUET),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_cut_at_any_byte_fails(read, name, data):
    for length in range(len(data)):
        with pytest.raises(UserError, match=rf"{name}.*cut short"):
            read(name, data[:length])


BAD = {
    "cut.jsonl": (CLEAN[:-4], "line 3: invalid JSON"),
    "junk.jsonl": (b"\n" + CLEAN + b"{'text': 1}\n", "line 5: invalid JSON at column 2"),
    "missing.jsonl": (CLEAN + b'{"body": "x"}', r"line 4: no field 'text' among \['body'\]"),
    "null.jsonl": (b'{"text": null}', "line 1: 'text' is null"),
    "number.jsonl": (b'{"text": 7}', "line 1: 'text' is a number"),
    "list.jsonl": (b'{"text": ["a"]}', "line 1: 'text' is a list"),
    "string.jsonl": (b'"a"', "line 1: the record is a string"),
    "two-cases.jsonl": (b'{"Text": "a", "TEXT": "b"}', "line 1: both 'Text' and 'TEXT'"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "line 1: .* half of a character"),
    "deep.jsonl": (b'{"text": "a", "x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "line 1: .* nested too deeply"),
    "array-line.jsonl": (CLEAN + b'[{"text": "a"}]', "line 4: this is a JSON array"),
    "element.json": (b'[\n{"text": "a"},\n\n{"text":\n nope}]', "line 4: invalid JSON at line 2, column 2"),
    "stray.json": (b'[{"text": "a"}\n}]', "line 2: invalid JSON: a stray '}'"),
    "wrapped.json": (b'{\n "data": [{"text": "a"}]\n}', r"line 1: no field 'text' among \['data'\]"),
    "latin1.jsonl": (CLEAN + b'{"text": "caf\xe9"}', "line 4: byte 0xe9 is not valid utf-8"),
    "turns.jsonl": (b'{"messages": [{"role": "user", "body": "a"}]}', "line 1: 'messages' is not a list of turns"),
    "latin1.html": (b"<html>\n<p>caf\xe9</p>", "line 2: byte 0xe9 is not valid utf-8"),
    "twice.parquet": (parquet(pa.table([["a"], ["b"]], names=["text", "text"])), "two columns are named 'text'"),
    "latin1.txt": ("one\ntwo\ncafé au lait".encode("latin-1"), "line 3: byte 0xe9 is not valid utf-8"),
    "half.txt": ("one\n三".encode()[:-1], "line 2: byte 0xe4"),
    "odd-utf16.txt": ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid utf-16"),
    "checksum.jsonl.gz": (gzip.compress(CLEAN)[:-8] + bytes(8), "gzip data is corrupt"),
    "trailing.jsonl.zst": (zstandard.compress(CLEAN) + b"rubbish", "zstd data is corrupt"),
    "program": (b"\x7fELF\x02\x01\x01" + bytes(60), "line 1: a zero byte"),
    "stray-zero.txt": (b"1\n2\n" * 40 + b" \x003\n", "line 81: a zero byte"),
    "tokens.txt": (b"".join(token.to_bytes(2, "little") for token in range(32, 2000)), "line 1: (a zero )?byte"),
    "paper.txt": (b"%PDF-1.7\n", "PDF is not supported"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "null.parquet": (parquet(pa.table({"text": ["a", None]})), "row 2: 'text' is null"),
    "bytes.parquet": (parquet(pa.table({"text": [b"a", b"\xff"]})), "row 2: 'text' is not UTF-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_the_file_the_place_and_the_cause(read, name):
    data, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, data)


def test_an_array_cut_at_any_byte_fails_at_any_tolerance(read):
    for length in range(1, len(ARRAY)):
        with pytest.raises(UserError, match="cut short"):
            read("a.json", ARRAY[:length], max_bad=9)


TRICKY = st.text('a"\\[]{},\n é😀', max_size=12)
VALUES = st.recursive(
    TRICKY | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=5
)


@settings(max_examples=60)
@given(st.lists(st.tuples(TRICKY, VALUES), max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_reads_as_its_elements_wherever_blocks_end(read, pairs, block, indent):
    array = json.dumps([{"text": text, "v": value} for text, value in pairs], indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK_BYTES", block)
        found = read("a.json", (" " * 4100 + array).encode())
    assert [(text, extra["v"]) for _, text, extra in found] == pairs


def test_conversations_become_transcripts_and_stay_in_extra(read):
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Warm here?"}, {"type": "image_url", "image_url": {}}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "weather", "content": "3 °C"},
        {"role": "assistant", "content": "No."},
    ]
    text = 'User: Warm here?\n[image_url]\n\nAssistant calls weather({"city": "Oslo"})\n\n'
    text += "Tool (weather): 3 °C\n\nAssistant: No."
    assert read("a.jsonl", json.dumps({"messages": messages}).encode()) == [("file:1", text, {"messages": messages})]
    record = {"chosen": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
    found = read("a.parquet", parquet(pa.Table.from_pylist([record])), text_field="chosen")
    assert found == [("file:1", "User: Hi\n\nAssistant: Hello", record)]


def test_a_source_comes_from_a_field_or_else_a_label(read):
    data = b'{"text": "a", "meta": {"Set": "web"}, "source": "old"}\n{"text": "b"}'
    assert [extra for *_, extra in read("a.jsonl", data, source_field="meta.set", label="rest")] == [
        {"meta": {"Set": "web"}, "source": "web", "original_source": "old"},
        {"source": "rest"},
    ]
    assert read("a.txt", b"a", label="notes") == [("file", "a", {"source": "notes"})]
    with pytest.raises(UserError, match=r"line 2: no field 'meta\.set'"):
        read("a.jsonl", data, source_field="meta.set")


def test_the_remedies_in_error_messages_work(read):
    assert read("a.txt", "café".encode("cp1252"), encoding="cp1252") == [("file", "café", {})]
    assert read("a.html", b"<p>a</p>", format="text") == [("file", "<p>a</p>", {})]
    assert read("a.jsonl", b'{"body": "a", "url": "u"}', text_field="body", id_field="url") == [("u", "a", {})]
    with pytest.raises(UserError, match="no field 'ur1'"):
        read("a.jsonl", b'{"text": "a", "url": "u"}', id_field="ur1")


def test_ids_of_any_type_become_strings(read):
    lines = [f'{{"text": "a", "id": {value}}}' for value in (0, 7.0, 2**70 + 1, '"007"', "null", "NaN")]
    ids = [row[0] for row in read("a.jsonl", "\n".join(lines).encode())]
    assert ids == ["0", "7", str(2**70 + 1), "007", "file:5", "file:6"]


def test_parquet_values_become_json(read):
    table = pa.table({"text": ["é".encode()], "id": [b"k"], "raw": [b"\xff"], "day": [datetime.date(2024, 2, 1)]})
    assert read("a.parquet", parquet(table)) == [("k", "é", {"raw": {"base64": "/w=="}, "day": "2024-02-01"})]


def test_splitting_prefers_blank_lines_and_numbers_the_pieces(read):
    text = "first one\n\nsecond\nthird line here\nend"
    pieces = [("file#1", "first one\n\n", {}), ("file#2", "second\nthird line here\n", {}), ("file#3", "end", {})]
    assert read("a.txt", text.encode(), split_bytes=24) == pieces
    assert read("a.jsonl", json.dumps({"id": "file", "text": text}).encode(), split_bytes=24) == pieces
    assert read("a.txt", b"short", split_bytes=24) == [("file", "short", {})]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("a \né三😀", max_size=40), max_size=6), st.integers(4, 30))
def test_splitting_loses_nothing_and_ignores_chunking(chunks, limit):
    pieces = list(split_text(chunks, limit))
    assert "".join(pieces) == "".join(chunks)
    assert all(len(piece.encode()) <= limit for piece in pieces)
    assert pieces == list(split_text(["".join(chunks)], limit))

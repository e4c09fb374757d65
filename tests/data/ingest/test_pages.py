import gzip
import zlib

import pytest

from marin_dagster.core import UserError
from marin_dagster.data import Ingest, read_documents

PARAGRAPHS = [
    f"Le héron numéro {n} attend près de la rivière, puis il pêche un poisson pour son dîner du soir." for n in range(4)
]
TEXT = "\n".join(PARAGRAPHS)
PAGE = (
    '<!DOCTYPE html>\n<html><head><meta charset="iso-8859-1"><script>track()</script></head>\n<body>'
    '<nav><a href="/">Accueil</a></nav>\n<article>{}</article><footer>Mentions légales</footer></body></html>'
).format("".join(f"<p>{paragraph}</p>\n" for paragraph in PARAGRAPHS))


def record(block, kind="response", content_type="application/http; msgtype=response"):
    header = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Record-ID: <urn:1>\r\nWARC-Target-URI: <http://a.test/>\r\n"
        f"WARC-Date: 2024-01-02T03:04:05Z\r\nContent-Type: {content_type}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return header.encode() + block + b"\r\n\r\n"


def response(body, *headers, status="200 OK", content_type="text/html"):
    return record(
        "\r\n".join([f"HTTP/1.1 {status}", f"Content-Type: {content_type}", *headers, "", ""]).encode() + body
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_page_gives_its_main_text(entries, encoding):
    assert entries("page", PAGE.replace("\n", "\r\n").encode(encoding)) == [("page", TEXT, {})]


def test_a_fragment_is_a_page(entries):
    assert entries("a.html", "<p>Just this.</p>") == [("a.html", "Just this.", {})]


def test_a_crawl_accounts_for_every_response(entries):
    packed = gzip.compress(PAGE.encode())
    chunked = b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (packed[:5], len(packed) - 5, packed[5:])
    crawl = [
        record(b"GET / HTTP/1.1\r\n\r\n", "request"),
        response(PAGE.encode("cp1252")),
        response(chunked, "Content-Encoding: gzip", "Transfer-Encoding: chunked"),
        response(zlib.compress(PAGE.encode()), "Content-Encoding: deflate"),
        response(TEXT.encode("cp850"), content_type="text/plain; charset=cp850"),
        record(TEXT.encode(), "conversion", "text/plain"),
        response(PAGE.encode(), status="404 Not Found"),
        response(b"\x89PNG", content_type="image/png"),
        response(packed[:-20], "Content-Encoding: gzip"),
        response(b"<p>caf\xe9 noir</p>"),
    ]
    found = entries("a.warc.gz", b"".join(map(gzip.compress, crawl)))
    assert found[:5] == [("<urn:1>", TEXT, {"url": "http://a.test/", "date": "2024-01-02T03:04:05Z"})] * 5
    assert [left.reason for left in found[5:]] == ["http status", "not text", "undecodable", "undecodable"]


def test_a_crawl_cut_inside_a_record_fails_at_any_tolerance(entries):
    one = record(b"some text", "conversion", "text/plain")
    for length in range(1, len(one) - 4):
        with pytest.raises(UserError, match=r"a\.wet, record 2: the record is cut short"):
            entries("a.wet", one + one[:length], max_bad=9)
    with pytest.raises(UserError, match="record 2: no WARC header begins here"):
        entries("a.wet", one.replace(b"Length: 9", b"Length: 4"))


REAL = {
    "whirlwind.warc.gz": (None, 1, "Escopete ye un municipio"),
    "whirlwind.warc.wet.gz": (None, 1, "Escopete - Biquipedia"),
    "example.warc": (None, 1, "illustrative examples"),
    "example.warc.gz": (None, 1, "illustrative examples"),
    "chat_function_calls.jsonl": (None, 100, 'Assistant calls get_last_nday_stock_price({"symbol": "ING"'),
    "chat_messages_gsm8k.jsonl": (None, 500, "\n\nAssistant: Natalia sold"),
    "chat_sharegpt_style.json": (None, 500, "User: Who are you?\n\nAssistant: I am"),
    "alltypes_plain.snappy.parquet": ("date_string_col", 2, "04/01/09"),
    "lz4_raw_compressed.parquet": ("c1", 4, "abc"),
    "data_index_bloom_encoding_stats.parquet": ("String", 14, "Hello"),
    "delta_byte_array.parquet": ("c_customer_id", 1000, "AAAAAAAAIODAAAAA"),
    "nested_lists.snappy.parquet": ("a", 3, "a\nb\nc\nd"),
}


@pytest.mark.parametrize("name", REAL)
def test_every_real_file_with_text_ingests(build, shared_data, name):
    field, count, words = REAL[name]
    path = shared_data / "formats" / name
    if field:
        with pytest.raises(UserError, match=f"--text-field.*may hold text: .*'{field}'"):
            build(Ingest("real", source=path))
    documents = list(read_documents(build(Ingest("real", source=path, text_field=field or "text"))))
    assert len(documents) == count
    assert words in documents[0]["text"]


def test_a_wat_file_says_why_it_has_no_text(build, shared_data):
    assert {path.name for path in (shared_data / "formats").iterdir()} - set(REAL) == {"whirlwind.warc.wat.gz"}
    with pytest.raises(UserError, match=r"WAT file\. It holds the links and headers of pages"):
        build(Ingest("wat", source=shared_data / "formats/whirlwind.warc.wat.gz"))


GOLDEN = "79da268e47d4de8b9cd95f754b9ee81bc0077edf836dc4ffcec99599dc8c6eb6"


def test_the_output_of_each_format_is_fixed(build, tmp_path):
    """If this fails, bump Ingest's version."""
    files = {
        "a.csv": b"ID;Text;Tag\n1;one;x\n",
        "b.html": PAGE.encode(),
        "c.json": b'[{"messages": [{"role": "user", "content": "Hi"}]}]',
        "d.warc": response(PAGE.encode()),
    }
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    assert build(Ingest("all", source=tmp_path / "in", label="mixed")).digest == GOLDEN

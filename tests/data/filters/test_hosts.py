import dataclasses
import gzip

import polars as pl
import pytest

from marin_dagster import launch
from marin_dagster.core import UserError
from marin_dagster.data import read_documents
from marin_dagster.data.filters.steps import HostSignals, Select

CLEAN = (
    "host,rank,score,topic,safe\nexample.com,1,0.5,news,true\nblog.example.com,2,1e-3,,false\n"
    "xn--bcher-kva.de,3,2,books,true\nco.uk,4,,registry,\n0.1,5,1,none,true\n"
)
URLS = {
    "https://user@Example.COM.:8080/a?b=http://x.org": (1, "host"),
    "http://a.blog.example.com/": (2, "parent"),
    "www.example.com/page": (1, "parent"),
    "<https://bücher.de>": (3, "host"),
    "https://shop.co.uk": (None, None),
    "http://10.0.0.1/": (None, None),
    "http://[broken": (None, None),
    None: (None, None),
}


@pytest.fixture
def pages(records):
    return records([{"url": url, "source": "ab"[n // 4]} for n, url in enumerate(URLS)])


@pytest.fixture
def signals(build, pages, tmp_path):
    def join(content, **options):
        (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
        return build(HostSignals("hosts", documents=pages, table=tmp_path / "hosts", **options))

    return join


def test_hosts_match_or_fall_back_to_their_nearest_parent(signals, table):
    artifact = signals(CLEAN)
    frame = table(artifact, "attributes")
    assert frame.select("rank", "host_match").rows() == list(URLS.values())
    assert frame.select("score", "topic", "safe").rows()[:2] == [(0.5, "news", True), (0.001, None, False)]
    assert artifact.metrics["matches"] == {"host": 2, "parent": 2, "none": 2, "no_url": 2}
    assert {source: one["match_rate"] for source, one in artifact.metrics["sources"].items()} == {"a": 1, "b": 0}
    assert artifact.digest == "663e131430066db9e19668fb7dc41d8ec8c33b628fd0ec7bb94c287517a4ba7f"
    exact = table(signals(CLEAN, parent_domains=False, columns="Rank"), "attributes")
    assert exact.drop("id", "source").rows()[:2] == [(1, "host"), (None, None)]


def test_the_table_reads_the_same_however_it_was_saved(signals, tmp_path):
    pl.read_csv(CLEAN.encode()).write_parquet(tmp_path / "table.parquet")
    header, *rows = (line.split(",") for line in CLEAN.splitlines())
    common_crawl = "\t".join(f"#{name}" for name in [*header[1:], "host_rev"])
    common_crawl += "".join("\n" + "\t".join([*rest, ".".join(host.split(".")[::-1])]) for host, *rest in rows)
    variants = [
        (tmp_path / "table.parquet").read_bytes(),
        gzip.compress(common_crawl.encode()),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "\ufeffRanks by host;;\n\n" + CLEAN.replace(",", ";").replace("host;rank", " Host ;RANK") + ";;;;\n  \n",
        CLEAN.replace("xn--bcher-kva", "Bücher").replace("4,,", "4,N/A,").replace("news", '"news"'),
    ]
    assert {signals(variant).digest for variant in variants} == {signals(CLEAN).digest}


def test_many_files_and_shards_give_the_same_and_feed_select(any_store, records, tmp_path, small_shards):
    raw = records([{"page": {"link": f"http://www.site{n * 7 % 100}.org"}} for n in range(100)])
    for index in range(3):
        (tmp_path / f"{index}.csv").write_text(
            "site,rank\n" + "".join(f"site{n}.org,{n}\n" for n in range(index, 90, 2) if index < 2)
        )
    step = HostSignals("hosts", documents=raw, table=tmp_path / "*.csv", url_field="page.link", host_column="site")
    whole = launch.build(step, any_store, inline=True)
    small_shards()
    step = dataclasses.replace(step, documents=dataclasses.replace(raw, salt="cut"), workers=2, salt="cut")
    assert launch.build(step, any_store, inline=True).digest == whole.digest
    assert (whole.metrics["match_rate"], whole.metrics["hosts"]) == (0.9, 90)
    best = Select("best", documents=step.documents, attributes=step, where="rank < 2")
    best = launch.build(best, any_store, inline=True)
    assert [one["source_id"] for one in read_documents(best)] == ["d0", "d43"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("host,rank\nunused.org,1\nUnused.org.,2\n", {}, r"repeats hosts, such as 'unused.org' \(2 rows\)"),
        ("host,rank\ncom.example,1\n", {}, "hosts like 'example.com', and the table has 'com.example'.*reversed_hosts"),
        ("site,rank\nexample.com,1\n", {}, "starts with 'site,rank'.*host_column"),
        ("host;rank\nexample.com;0,5\n", {}, "'rank' holds numbers, but also '0,5' for example.com"),
        ("host,rank\na.org,1\nb.org,2\nexample.com,high\n", {}, "also 'high' for example.com"),
        ("host,rank\na.org,1\nexample.com\n", {}, "Expected 2 columns, got 1: example.com"),
        ("host,rank\n,7\n", {}, "has no host"),
        ("host,rank", {}, "has no rows"),
        ("", {}, "no header"),
        ("host,id\nexample.com,1\n", {}, "cannot be called 'id'"),
        ("host,rank,Rank\nexample.com,1,2\n", {}, "two columns called 'rank'"),
        (CLEAN, {"columns": ["rnak"]}, "no column 'rnak'"),
        (CLEAN, {"url_field": "link"}, "has a URL in 'link'. The first has source, url"),
        (b"PAR1 and no more", {}, "cannot be read as a table"),
        (gzip.compress(CLEAN.encode() + b"a.org,1,1,a,true\n" * 200_000)[:-20], {}, "cut short"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes_are_named(signals, content, options, message):
    with pytest.raises(UserError, match=message):
        signals(content, **options)

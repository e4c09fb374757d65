import csv
import gzip
import json
import math

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster import launch
from marin_dagster.adoption import adopt
from marin_dagster.cli.main import make_parser
from marin_dagster.core import Input, Output, Step, Store, UserError
from marin_dagster.core.collect import collect
from marin_dagster.core.journal import Journal
from marin_dagster.data import ExactDedup, Ingest, Tokenize, Tokenizer, read_documents
from marin_dagster.data.stages.attributes import annotate
from marin_dagster.data.stages.workers import Workers
from marin_dagster.reports import query
from marin_dagster.reports.sql.database import literal, open_database
from marin_dagster.reports.sql.statement import run_statement
from tests.reports.conftest import write_records
from tests.reports.test_report import MODEL, Run

RECORDS = [{"text": f"Text number {n % 30}. " * 5, **({"source": "news", "n": n} if n % 2 else {})} for n in range(40)]


class Numbers(Step):
    """Each row's own source_id, as an attribute."""

    version, produces = 1, "attributes"
    documents: Input

    def build(self, ctx):
        with Workers(ctx, 1) as workers:
            return annotate(workers, self.documents, lambda batch: batch.frame.select(of=pl.col("source_id")))[0]


class Tables(Step):
    version = 1

    def build(self, ctx):
        for name, columns in {"top": {"a": [1]}, "samples/x": {"a": [2]}, "samples/y": {"b": ["c"]}}.items():
            with (ctx.out / f"{name}.parquet").open("wb") as file:
                pq.write_table(pa.table(columns), file)
        with ctx.child("step-1", produces="checkpoint") as child:
            (child.out / "metrics.jsonl.gz").write_bytes(gzip.compress(b'{"step": 1, "loss": 2.5, "odd": null}\n'))
            child.commit(Output())
        return Output(metrics={"nested": {"ok": True, "word": "yes", "list": [1, 2]}})


def fill(store, folder):
    raw = Ingest("lab/web-raw", source=write_records(folder / "raw", RECORDS, files=3))
    unique = ExactDedup("web-dedup", inputs=[raw])
    tokens = Tokenize("tokens", documents=unique, tokenizer=Tokenizer.bpe("bpe", [unique], vocab_size=270))
    steps = [tokens, Numbers("numbers", documents=raw), adopt("old.csv", folder / "raw", "documents")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marin_dagster.data.document_writer.ROW_GROUP_BYTES", 400)
        patch.setattr("marin_dagster.data.document_writer.SHARD_BYTES", 1000)
        for step in (*steps, Tables("tables"), Run("run"), Run("diverged", losses=(3.0, None)), MODEL):
            launch.build(step, store, inline=True)
    return store


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Its path holds what DuckDB would take for a pattern, a partition and the end of a string."""
    folder = tmp_path_factory.mktemp("lab")
    return fill(Store(folder / "it's [1]*" / "id=3"), folder)


def rows(store, sql):
    with run_statement(sql, store) as result:
        return [tuple(row.values()) for row in result.rows()]


class Replies:
    def __init__(self, as_json):
        self.as_json = as_json

    def __call__(self, document, text):
        self.value = json.loads(json.dumps(document, allow_nan=False)) if self.as_json else text


def command(store, *words):
    """What a command prints, without the cost of a process."""
    args = make_parser().parse_args([*map(str, words), "--store", store.root.url, "--namespace", store.namespace])
    args.handler(args, reply := Replies(vars(args).setdefault("json", False)))
    return reply.value


def check_views(store):
    assert len([name for name in store.find("lab/web-raw").files if name.startswith("documents/")]) > 2
    for name in ("lab/web-raw", "old.csv"):
        expected = [
            (one["id"], one["source_id"], one["text"], "news" if index % 2 else name, one.get("extra", {}), index)
            for index, one in enumerate(read_documents(store.find(name)))
        ]
        assert rows(store, f'FROM "{name}"') == expected
        assert rows(store, f"SELECT position FROM \"{name}\" WHERE extra->>'n' = '37'") == [(37,)]
    assert rows(store, "SELECT count(*) FROM old_csv a JOIN old_csv b USING (id)") == [(60,)]
    joined = "SELECT count(*), bool_and(source_id = n.of) FROM lab_web_raw JOIN numbers n USING (position)"
    assert rows(store, joined) == [(40, True)]
    tokens = "SELECT count(*), sum(t.tokens) FROM web_dedup JOIN tokens t USING (position, id, source_id)"
    assert rows(store, tokens) == [(30, store.find("tokens").result["tokens"])]
    assert rows(store, "SELECT name, step, loss FROM training WHERE step = 2 ORDER BY 1") == [
        ("diverged", 2, None),
        ("run", 2, 5.0),
    ]
    assert rows(store, "SELECT name, value, stderr, count FROM scores WHERE metric = 'quiz/acc'") == [
        ("model", 0.5, 0.01, 20)
    ]
    assert rows(store, "SELECT name FROM artifacts") == [(one.name,) for one in store.artifacts()]


def test_views_hold_what_was_stored(lab):
    check_views(lab)


@pytest.mark.integration
def test_views_on_s3(s3_store, tmp_path):
    check_views(fill(s3_store, tmp_path))
    assert query("FROM web_dedup", s3_store).num_rows == 30
    unique = s3_store.find("web-dedup")
    (unique.path / min(unique.files)).write_bytes(b"other")
    with pytest.raises(UserError, match="web-dedup is damaged"):
        query("FROM web_dedup", s3_store)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ('SELECT source, count(*) FROM "web-dedup.removed" GROUP BY 1 ORDER BY 1', [("lab/web-raw", 5), ("news", 5)]),
        ("SELECT count(*) FROM web_dedup.removed, web_dedup.funnel, store.scores, scores", [(10 * 4 * 3 * 3,)]),
        ("SELECT count(*), max(score) FROM lab_web_raw.removed", [(0, None)]),
        (
            "SELECT reason, sum(count) FROM funnel WHERE stage = 'web-dedup' GROUP BY 1 ORDER BY 1",
            [("duplicate", 10), ("kept", 30)],
        ),
        (
            "PIVOT (FROM web_dedup.funnel WHERE source = 'news') ON reason USING sum(count)",
            [("web-dedup", "news", 5, 15)],
        ),
        ("SELECT inputs, result.documents FROM artifacts WHERE name = 'web-dedup'", [(["lab/web-raw"], 30)]),
        (
            "SELECT metric, value, text FROM tables.metrics",
            [("nested.ok", 1, None), ("nested.word", None, "yes"), ("nested.list", None, "[1, 2]")],
        ),
        ('FROM "tables.top"', [(1,)]),
        ('FROM "tables.samples"', [(2, None, "x"), (None, "c", "y")]),
        ('FROM "tables.samples/y"', [("c",)]),
        ("FROM tables_step_1.training", [("tables/step-1", 1, 2.5, None)]),
        ('SELECT count(*) FROM "default:web-dedup"', [(30,)]),
        ("WITH numbers AS (SELECT 7) FROM numbers; -- the CTE, and not the artifact", [(7,)]),
        ("SELECT column_name FROM (DESCRIBE numbers)", [("position",), ("id",), ("source",), ("of",)]),
    ],
)
def test_queries(lab, sql, expected):
    assert rows(lab, sql) == expected


def test_every_listed_view_can_be_read(lab):
    names = [row["name"] for row in command(lab, "sql", "--list", "--json")]
    assert names == query("show tables;", lab)["name"].to_pylist()
    assert {"web-dedup", "web-dedup.removed", "tokens", "numbers", "tables.samples", "store.funnel"} <= set(names)
    assert all(query(f'FROM "{name}"', lab).num_columns for name in names)


def test_a_query_reads_only_the_records_of_what_it_names(lab, monkeypatch):
    read, original = [], Journal.read
    monkeypatch.setattr(Journal, "read", lambda self, number: read.append(self.folder.path) or original(self, number))
    assert rows(lab, "SELECT count(text) AS tokens FROM web_dedup") == [(30,)]
    assert read
    assert all(path.endswith(("/web-dedup", f"{lab.find('web-dedup').key}/log")) for path in read.copy())


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("FROM web_dedupe", 'Did you mean "web-dedup"'),
        ("FROM web-dedup", "needs double quotes"),
        ("FROM tables", 'holds files. Try "tables.samples" or "tables.top"'),
        ('FROM "web-dedup.gone"', '"web-dedup.removed"'),
        ("SELECT txt FROM web_dedup", '"txt" not found'),
        ("SELEC 1", "syntax error"),
        ("", "one statement, not 0"),
        ("SELECT 1; SELECT 2", "one statement, not 2"),
        ("SELECT '\udcff'", "not valid UTF-8"),
        ("SELECT CASE WHEN i = 900000 THEN error('late') END FROM range(1000000) t(i)", "late"),
    ],
)
def test_mistakes(lab, sql, message):
    with pytest.raises(UserError, match=message):
        query(sql, lab)


def test_names_that_sql_could_confuse(store, build, ingest):
    for count, name in enumerate(("a-b", "a.b", "Web", "web", "metrics"), 1):
        build(ingest(name, [f"text {n}" for n in range(count)]))
    assert rows(store, 'SELECT (SELECT count(*) FROM "a-b"), (SELECT count(*) FROM "a.b")') == [(1, 2)]
    assert [query(f"FROM {name}", store).num_rows for name in ("Web", "web", "metrics")] == [3, 4, 5]
    assert "metric" in query("FROM store.metrics", store).column_names
    with pytest.raises(UserError, match=r'could be "a-b" or "a\.b"'):
        query("FROM a_b", store)
    with pytest.raises(UserError, match="cannot tell Web from web"):
        query("FROM Web UNION FROM web", store)


def test_nothing_is_written_and_no_other_file_is_read(lab, tmp_path):
    unique, target = lab.find("web-dedup"), tmp_path / "new.csv"
    shard = literal((unique.path / min(name for name in unique.files if name.endswith(".parquet"))).url)
    (tmp_path / "own.csv").write_text("a\n1\n")
    before = lab.root.files()
    for sql in (
        f"COPY (SELECT 1) TO '{target}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{target}'",
        f"WITH c AS (COPY (FROM web_dedup) TO {shard}) SELECT 1",
        "WITH c AS (COPY (FROM web_dedup) TO 'artifact://0' (USE_TMP_FILE false)) SELECT 1",
        f"ATTACH '{target}'",
        "DELETE FROM web_dedup",
        "SET enable_external_access = true",
        f"FROM '{tmp_path}/own.csv'",
        f"FROM read_parquet({shard})",
    ):
        with pytest.raises(UserError, match="writes nothing"):
            query(sql, lab)
    assert not target.exists()
    assert lab.root.files() == before
    assert not unique.damage(thorough=True)
    settings = "SELECT DISTINCT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
    assert rows(lab, settings) == [("false",)]


def test_damage_is_refused(store, build, ingest):
    raw, run = build(ingest("raw", ["one", "two"])), build(Run("run"))
    file = (raw.path / next(name for name in raw.files if name.startswith("documents/"))).local
    file.write_bytes(file.read_bytes().replace(b"two", b"owt"))
    (run.path / "metrics.jsonl").write_text((run.path / "metrics.jsonl").read_text().replace("7.0", "1.0"))
    for sql, name in (("SELECT count(*) FROM raw", "raw"), ("FROM training", "run")):
        with pytest.raises(UserError, match=f"{name} is damaged"):
            query(sql, store)
    assert query("FROM artifacts", store).num_rows == 2


def test_what_a_query_reads_is_not_collected(store, build, ingest):
    build(ingest("raw", ["one"]))
    with run_statement("SELECT text FROM raw", store) as result:
        store.names.forget("raw")
        assert collect(store, delete=True) == []
        assert list(result.rows()) == [{"text": "one"}]
    assert [garbage.name for garbage in collect(store, delete=True)] == ["raw"]


def test_any_text_survives_as_a_literal(store):
    with open_database(store) as database:

        @settings(max_examples=40)
        @given(st.text(alphabet="'\"\\\0\n$-;é狐", max_size=8))
        def check(text):
            assert database.rows(f"SELECT {literal(text)} AS text") == [{"text": text}]

        check()


def test_json_takes_every_type(lab):
    sql = """SELECT DATE '2024-02-29' AS a, TIMESTAMPTZ '2024-01-01 01:00+01' AS a, 1.50 AS a_1, 'a\\x00'::BLOB AS A,
        'nan'::DOUBLE AS nan, 123456789012345678901234567890.5 AS wide, 4::HUGEINT AS power,
        INTERVAL 2 MINUTE AS t, MAP {DATE '2024-01-01': ['inf'::FLOAT]} AS map, '{"x": NaN}'::JSON AS j"""
    assert command(lab, "sql", sql, "--json") == [
        {
            "a": "2024-02-29",
            "a_2": "2024-01-01T00:00:00+00:00",
            "a_1": 1.5,
            "A_3": "YQA=",
            "nan": None,
            "wide": "123456789012345678901234567890.5",
            "power": 4,
            "t": 120,
            "map": {"2024-01-01": [None]},
            "j": {"x": None},
        }
    ]


def test_the_preview_is_capped_and_says_so(lab, capsys):
    for words, count, is_cut in (
        (["FROM range(1000000000000)"], 1000, True),
        (["FROM range(5)", "--limit", 5], 5, False),
        (["FROM range(6)", "--limit", 5], 5, True),
    ):
        assert len(command(lab, "sql", *words, "--json")) == count
        assert ("more rows" in capsys.readouterr().err) == is_cut


def test_the_terminal_is_sent_no_controls(lab):
    text = "chr(27) || '[2J' || chr(10) || chr(155) || chr(8238)"
    assert command(lab, "sql", f"SELECT {text} AS text, 12 AS n UNION ALL SELECT '狐', NULL").splitlines() == [
        "text                    n",
        r"\x1b[2J\n\x9b\u202e    12",
        "狐                   NULL",
    ]
    with pytest.raises(UserError, match=r"\\x1b\[2J") as raised:
        command(lab, "sql", f"SELECT ({text})::INT")
    assert "\x1b" not in str(raised.value)


def test_exports_hold_all_rows(lab, tmp_path):
    sql = "SELECT i, i / 2 AS i, 'é,\"\n' || i AS text FROM range(5000) t(i)"
    expected = [{"i": i, "i_1": i / 2, "text": f'é,"\n{i}'} for i in range(5000)]
    for name, read in (("a.parquet", pl.read_parquet), ("a.jsonl", pl.read_ndjson), ("a.CSV", pl.read_csv)):
        assert command(lab, "sql", sql, "--out", tmp_path / name, "--json")[0]["rows"] == 5000
        assert read(tmp_path / name).to_dicts() == expected


def test_csv_cells_stay_text(lab, tmp_path):
    cells = "unnest(['=1+1', '+A1', '-A1', '@x', ' =1', chr(9) || 'x', '-5', 'a;=1'])"
    command(lab, "sql", f'SELECT {cells} AS "=head", -1.5 AS n', "--out", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        first, second = zip(*csv.reader(file, quoting=csv.QUOTE_NONNUMERIC), strict=True)
    assert first == ("'=head", "'=1+1", "'+A1", "'-A1", "'@x", "' =1", "'\tx", "-5", "a;=1")
    assert math.isclose(second[1], -1.5)


def test_an_export_loses_nothing(lab, tmp_path):
    (kept := tmp_path / "a.jsonl").write_text("mine")
    late = "SELECT CASE WHEN i = 300000 THEN error('late') END FROM range(400000) t(i)"
    for words, message in (
        (["SELECT 1", "--out", kept], "--overwrite"),
        ([late, "--out", tmp_path / "b.parquet"], "late"),
        (["FROM nothing_here", "--out", kept, "--overwrite"], "no view"),
        (["SELECT 1", "--out", tmp_path / "a.xlsx"], "ending"),
        (["SELECT 1", "--out", tmp_path / "no/a.csv"], "no folder"),
        (["SELECT 1", "--out", lab.root / "a.csv"], "inside the store"),
    ):
        with pytest.raises(UserError, match=message):
            command(lab, "sql", *words)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.jsonl", "mine")]
    command(lab, "sql", "SELECT 1 AS a", "--out", kept, "--overwrite")
    assert kept.read_text() == '{"a": 1}\n'


def test_from_a_shell(lab, shell):
    assert shell.json("sql", "SELECT source_id FROM old_csv LIMIT 1", "--store", lab.root) == [{"source_id": "d0"}]
    assert "There is no store" in shell.error("sql", "SELECT 1")


def test_threads_that_share_a_file_each_get_their_own_bytes(store):
    class Wide(Step):
        version = 1

        def build(self, ctx):
            for number in range(8):
                columns = {f"c{column}": [f"{column}-{row}" for row in range(20_000)] for column in range(4)}
                with (ctx.out / f"rows/{number}.parquet").open("wb") as file:
                    pq.write_table(pa.table(columns), file, row_group_size=500, compression="zstd")

    launch.build(Wide("wide"), store, inline=True)
    sql = "SELECT count(DISTINCT c1 || c3) AS n FROM wide.rows WHERE c1[3:] = c3[3:]"
    assert [query(sql, store)["n"][0].as_py() for _ in range(3)] == [20_000] * 3

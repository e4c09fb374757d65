"""Joins a table of hosts to documents. DuckDB does the join on disk, so neither side need fit in memory."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import duckdb
import polars as pl

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.accounts import OTHERS
from marin_dagster.data.filters.host_tables import HostTable, usual_form
from marin_dagster.data.filters.host_values import Tally, kind_of, typed
from marin_dagster.data.stages.attributes import Attributes, annotate
from marin_dagster.data.stages.fields import field_of
from marin_dagster.data.stages.parts import Batch, Part, split_into_parts
from marin_dagster.data.stages.workers import Done, Workers
from marin_dagster.data.tables import TableWriter

MEMORY = "1GB"
_MOST_SOURCES = 200
# Names such as co.uk belong to no one site.
_REGISTRY = re.compile(r"(?:ac|co|com|edu|go|gob|gov|mil|ne|net|or|org)\.[a-z]{2}")

_JOIN = """
    CREATE TABLE joined AS
    WITH candidates AS (SELECT row, unnest(hosts) AS host, generate_subscripts(hosts, 1) AS depth FROM urls),
    nearest AS (
        SELECT * FROM candidates JOIN signals USING (host)
        QUALIFY row_number() OVER (PARTITION BY row ORDER BY depth) = 1
    )
    SELECT row, source, len(hosts) > 0 AS has_host, nearest.* EXCLUDE (row, host)
    FROM urls LEFT JOIN nearest USING (row)
"""
_COUNTS = "count(*), count(*) FILTER (depth = 1), count(*) FILTER (depth > 1), count(*) FILTER (NOT has_host)"


def join_hosts(workers: Workers, documents: Artifact, table: HostTable, url_field: str, *, parents: bool) -> Output:
    name = workers.ctx.name
    urls = workers.map("urls", partial(_write_urls, url_field, parents), split_into_parts([documents]))
    hosts = [shard.result["host"] for shard in urls if shard.result["host"]]
    if not hosts:
        fields = ", ".join(urls[0].result["fields"]) or "no other fields"
        raise UserError(f"{name}: no document of {documents.name} has a URL in {url_field!r}. The first has {fields}.")

    files = workers.map("table", partial(_write_table, table), range(len(table.files)))
    kinds = _kinds(name, table, files)
    signals = [shard for shard in files if shard.result["rows"]]
    (joined,) = workers.map("join", partial(_join, name, urls, signals), ["all"])
    total, sources = joined.result["total"], joined.result["sources"]
    if not total[1] + total[2]:
        raise UserError(
            f"{name}: no document's host is in the table. Documents have hosts like {hosts[0]!r}, and the table "
            f"has {signals[0].result['host']!r}. If that is back to front, set reversed_hosts."
        )

    output, _ = annotate(workers, documents, partial(_values, Attributes([joined.folder / "joined.parquet"]), kinds))
    metrics = {
        **_figures(*total),
        "hosts": sum(shard.result["rows"] for shard in files),
        "sources": {source: _figures(*counts) for source, *counts in sources},
    }
    return replace(output, metrics={**output.metrics, **metrics})


def host_of(url: Any) -> str | None:
    if not isinstance(url, str):
        return None
    # WARC headers may put a URL in angle brackets.
    url = url.strip().removeprefix("<").removesuffix(">")
    try:
        return urlsplit(url if re.match(r"([\w+.-]+:)?//", url) else f"//{url}").hostname
    except ValueError:
        return None


def with_parents(host: str) -> list[str]:
    """Nearest first, down to the name that was registered."""
    labels = host.split(".")
    if labels[-1].isdigit():
        return [host]
    above = (".".join(labels[start:]) for start in range(1, len(labels) - 1))
    return [host, *(parent for parent in above if not _REGISTRY.fullmatch(parent))]


def _write_urls(field: str, parents: bool, part: Part, folder: StorePath) -> dict[str, Any]:
    first, fields = None, None
    with closing(TableWriter(folder / "rows.parquet")) as writer:
        for batch in part.batches(["extra", "source"]):
            extras = [json.loads(text) for text in batch.frame["extra"]]
            hosts = usual_form(pl.Series([host_of(field_of(extra, field)) for extra in extras], dtype=pl.String))
            first, fields = first or next(filter(None, hosts), None), fields or list(extras[0])[:20]
            lists = [[] if not host else with_parents(host) if parents else [host] for host in hosts]
            rows = pl.int_range(batch.start, batch.stop).alias("row")
            frame = batch.frame.select(rows, "source", pl.Series("hosts", lists, pl.List(pl.String)))
            writer.write(frame.to_arrow())
    return {"host": first, "fields": fields}


def _write_table(table: HostTable, index: int, folder: StorePath) -> dict[str, Any]:
    file, rows, first = table.files[index], 0, None
    tallies: dict[str, Tally] = {}
    with closing(TableWriter(folder / "rows.parquet")) as writer:
        for hosts, values in table.read(file):
            if not len(hosts):
                continue
            rows, first = rows + len(hosts), first or hosts[0]
            for column in values:
                tallies.setdefault(column.name, Tally()).count(column, hosts, str(file.path))
            # Numbered, so that no name from a user's file enters a query.
            numbered = {f"c{number}": column for number, column in enumerate(values)}
            writer.write(pl.DataFrame({"host": hosts, **numbered}).to_arrow())
    return {"rows": rows, "host": first, "tallies": {column: vars(tally) for column, tally in tallies.items()}}


def _kinds(name: str, table: HostTable, shards: Sequence[Done]) -> dict[str, str]:
    found = [(file, shard.result["tallies"]) for file, shard in zip(table.files, shards, strict=True) if shard.files]
    if not found:
        raise UserError(f"{name}: the table has no rows. Check {table.files[0].path}.")
    first, columns = found[0]
    for file, others in found:
        if list(others) != list(columns):
            raise UserError(
                f"{name}: {first.path} has the columns {list(columns)}, but {file.path} has {list(others)}. "
                "List those that all files have as columns."
            )
    return {column: kind_of(column, [tallies[column] for _, tallies in found]) for column in columns}


def _join(name: str, urls: Sequence[Done], signals: Sequence[Done], task: str, folder: StorePath) -> dict[str, Any]:
    settings: dict[str, Any] = {"memory_limit": MEMORY, "threads": 4, "autoinstall_known_extensions": False}
    with (
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(config={**settings, "temp_directory": f"{scratch}/spilled"}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        for view, shards in (("urls", urls), ("signals", signals)):
            paths = [_fetched(shard, Path(scratch, f"{view}-{n}.parquet")) for n, shard in enumerate(shards)]
            database.read_parquet(paths).create_view(view)
        repeats = "SELECT host, count(*) FROM signals GROUP BY host HAVING count(*) > 1 ORDER BY host LIMIT 3"
        if found := database.sql(repeats).fetchall():
            listed = ", ".join(f"{host!r} ({count} rows)" for host, count in found)
            raise UserError(f"{name}: the table repeats hosts, such as {listed}. Keep one row for each.")
        database.execute(_JOIN)
        ordered = database.sql("SELECT * EXCLUDE (row, source, has_host) FROM joined ORDER BY row")
        ordered.write_parquet(f"{scratch}/joined.parquet", compression="zstd", row_group_size=16384)
        (folder / "joined.parquet").upload(f"{scratch}/joined.parquet")
        total = database.sql(f"SELECT {_COUNTS} FROM joined").fetchall()[0]
        by_source = f"SELECT source, {_COUNTS} FROM joined GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_MOST_SOURCES}"
        sources = database.sql(by_source).fetchall()
    rest = [count - sum(source[index] for source in sources) for index, count in enumerate(total, 1)]
    return {"total": total, "sources": sources + [(OTHERS, *rest)] * bool(rest[0])}


def _fetched(shard: Done, target: Path) -> str:
    path = shard.folder / "rows.parquet"
    if path.is_local:
        # DuckDB would read brackets in the store's own path as a glob.
        target.symlink_to(path.local)
    else:
        path.download(target)
    return str(target)


def _values(joined: Attributes, kinds: Mapping[str, str], batch: Batch) -> pl.DataFrame:
    frame = joined.read(batch.start, batch.stop)
    columns = {column: typed(frame[f"c{number}"], kind) for number, (column, kind) in enumerate(kinds.items())}
    match = pl.when(pl.col("depth") == 1).then(pl.lit("host")).when(pl.col("depth") > 1).then(pl.lit("parent"))
    return pl.DataFrame({**columns, "host_match": frame.select(match).to_series()})


def _figures(read: int, exact: int, parent: int, hostless: int) -> dict[str, Any]:
    matches = {"host": exact, "parent": parent, "none": read - exact - parent - hostless, "no_url": hostless}
    return {"read": read, "kept": read, "removed": {}, "matches": matches, "match_rate": (exact + parent) / read}

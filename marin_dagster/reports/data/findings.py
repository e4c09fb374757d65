"""What the page shows of one stage. Counts come from its record, and so outlive its files; samples need those."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marin_dagster.data.accounts import SAMPLE_CHARACTERS, excerpt
from marin_dagster.reports.data.differences import Comparison, compare
from marin_dagster.reports.data.lineage import Node
from marin_dagster.reports.sql.database import Database, Unreadable, literal
from marin_dagster.reports.sql.tables import select_table

_PAIRS = 3
_HITS = 3
_SAMPLES = 2
_MOST_ROWS = 200
_COMPARED_CHARACTERS = 200_000
_NEAR_COPIES = ("near_duplicate", "validation_copy")

Row = dict[str, Any]


class Table(NamedTuple):
    """A cell that is a list holds samples: each has `source_id` and `text`."""

    heading: str
    columns: list[str]
    rows: list[list[Any]]


class Pair(NamedTuple):
    removed: Row
    kept: Row
    comparison: Comparison


@dataclass
class Findings:
    node: Node
    warnings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    hits: list[Row] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    """Why some samples are missing."""


def examine(database: Database, node: Node) -> Findings:
    examiner, metrics = _Examiner(database, node), node.artifact.metrics
    found, columns = examiner.found, node.artifact.result.get("columns", {})
    found.warnings += map(str, metrics.get("flags") or ())
    if isinstance(removed := metrics.get("removed"), Mapping) and removed:
        samples = metrics.get("removed_samples", {})
        rows = [[reason, count, samples.get(reason, [])] for reason, count in removed.items()]
        found.tables.append(Table("Removed", ["Reason", "Documents", "Samples"], sorted(rows, key=lambda row: -row[1])))
        if removed.keys() & _NEAR_COPIES:
            examiner.pairs()
    if "benchmarks" in metrics:
        found.tables.append(_table("Overlap by benchmark", "Benchmark", metrics["benchmarks"]))
        examiner.hits()
    if node.artifact.produces == "attributes" and columns.get("quality", "").startswith(("Float", "Int", "UInt")):
        examiner.quality()
    if node.artifact.kind == "domains":
        found.tables.append(_domains(metrics["domains"]))
    if node.artifact.kind == "buckets":
        found.tables.append(_buckets(node.artifact.result["buckets"], metrics["bucket_samples"]))
    return found


def _table(heading: str, subject: str, figures: Mapping[str, Row]) -> Table:
    names = list({name: None for row in figures.values() for name in row})
    rows = [[label, *(row.get(name) for name in names)] for label, row in figures.items()]
    return Table(heading, [subject, *(name.replace("_", " ").capitalize() for name in names)], rows)


def _largest(heading: str, subject: str, figures: Mapping[str, Row], size: str) -> Table:
    ranked = sorted(figures.items(), key=lambda item: -item[1][size])
    if len(ranked) > _MOST_ROWS:
        heading += f": the {_MOST_ROWS} largest of {len(ranked):,}"
    return _table(heading, subject, dict(ranked[:_MOST_ROWS]))


def _domains(domains: Mapping[str, Row]) -> Table:
    figures = {
        name: {
            "documents": domain["documents"],
            "terms": ", ".join(domain["terms"]),
            "sources": ", ".join(f"{source} {count:,}" for source, count in domain["sources"].items()),
            "samples": domain["samples"],
        }
        for name, domain in domains.items()
    }
    return _largest("Domains", "Domain", figures, "documents")


def _buckets(buckets: Mapping[str, Row], samples: Mapping[str, list[str]]) -> Table:
    figures = {
        label: {
            **({"quality": "{:g} to {:g}".format(*bucket["quality"])} if bucket["quality"] else {}),
            "documents": bucket["documents"],
            "tokens": bucket["tokens"],
            "samples": [{"source_id": "", "text": text} for text in samples.get(label, [])],
        }
        for label, bucket in buckets.items()
    }
    return _largest("Buckets", "Bucket", figures, "tokens")


class _Examiner:
    """Ids are hashes, so taking the lowest is a random sample that every build agrees on."""

    def __init__(self, database: Database, node: Node) -> None:
        self._database, self._node = database, node
        self.found = Findings(node)

    def _rows(self, node: Node, table: str, sql: str) -> list[Row]:
        """`sql` reads the table as `stored`. One that has lost its files gives no rows, and a note."""
        try:
            select = select_table(self._database, node.artifact, table)
        except Unreadable as error:
            if str(error) not in self.found.lacks:
                self.found.lacks.append(str(error))
            return []
        return self._database.rows(f"WITH stored AS NOT MATERIALIZED ({select}) {sql}")

    def _documents(self, nodes: Iterable[Node], ids: Iterable[str], characters: int) -> dict[str, Row]:
        found: dict[str, Row] = {}
        wanted = set(ids)
        for node in (node for node in nodes if node.artifact.produces == "documents"):
            if missing := ", ".join(map(literal, wanted - found.keys())):
                columns = f"id, source_id, source, left(text, {characters + 1}) AS text"
                sql = f"SELECT DISTINCT ON (id) {columns} FROM stored WHERE id IN ({missing}) ORDER BY id, position"
                found |= {row["id"]: row for row in self._rows(node, "documents", sql)}
        return found

    def pairs(self) -> None:
        """The least alike pairs are where a threshold is wrong, if anywhere. The others are taken at random."""
        copies = f"SELECT * FROM stored WHERE reason IN {_NEAR_COPIES} AND match <> id"
        orders = (f"({copies} ORDER BY {order}, source_id LIMIT {_PAIRS})" for order in ("score, id", "id"))
        rows = self._rows(self._node, "removed", f"FROM ({' UNION '.join(orders)}) ORDER BY score, id, source_id")
        ids = [row[column] for row in rows for column in ("id", "match")]
        texts = self._documents([*self._node.inputs, self._node], ids, _COMPARED_CHARACTERS)
        for row in rows:
            left, right = (texts.get(row[column], {}).get("text") for column in ("id", "match"))
            comparison = compare(left, right) if left and right else Comparison([], False)
            if max(len(left or ""), len(right or "")) > _COMPARED_CHARACTERS:
                comparison = comparison._replace(has_more=True)
            self.found.pairs.append(Pair(row, texts.get(row["match"], {"source_id": row["match"]}), comparison))

    def hits(self) -> None:
        """The weakest matches of each benchmark, since those are the likeliest to be wrong."""
        rank = "row_number() OVER (PARTITION BY benchmark ORDER BY score, id, item, source_id)"
        sql = f"FROM stored QUALIFY {rank} <= {_HITS} ORDER BY benchmark, score, id, item LIMIT {_MOST_ROWS}"
        self.found.hits = self._rows(self._node, "overlap", sql)

    def quality(self) -> None:
        spread = "count(*) AS documents, min(quality) AS lowest, avg(quality) AS mean, max(quality) AS highest"
        sql = f"SELECT source, {spread}, stddev_pop(quality) AS standard_deviation FROM stored GROUP BY source"
        if rows := self._rows(self._node, "attributes", f"{sql} ORDER BY documents DESC, source LIMIT {_MOST_ROWS}"):
            self.found.tables.append(_table("Scores by source", "Source", {row.pop("source"): row for row in rows}))
        ends = [
            (end, row)
            for end, order in (("lowest", "ASC"), ("highest", "DESC"))
            for row in self._rows(
                self._node,
                "attributes",
                f"SELECT id, quality FROM stored WHERE isfinite(quality) ORDER BY 2 {order}, 1 LIMIT {_SAMPLES}",
            )
        ]
        texts = self._documents(self._node.datasets, (row["id"] for _, row in ends), SAMPLE_CHARACTERS)
        samples = {id_: [{**row, "text": excerpt(row["text"])}] for id_, row in texts.items()}
        cells = [[end, row["quality"], samples.get(row["id"], [])] for end, row in ends]
        self.found.tables.append(Table("The two ends", ["End", "Score", "Sample"], cells))

"""Follows a document through the data stages.

A document is its id, which is a hash of its text, with its source_id. A stage that changes the text keeps the
source_id, so a row that appears in a stage continues one with that source_id which vanished there.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from marin_dagster.core import Store, UserError
from marin_dagster.reports.data.lineage import DATA, Node, lineage, require_data
from marin_dagster.reports.sql.catalog import named_artifacts
from marin_dagster.reports.sql.database import Database, Unreadable, literal, open_database
from marin_dagster.reports.sql.tables import select_table, tables_of

_MOST_DOCUMENTS = 20
_LEAST_PREFIX = 4
# The tables that list documents by id and source_id, with the columns that a trace shows.
_SHOWN = {
    "documents": "source, position",
    "removed": "source, reason, match, score, note",
    "overlap": "benchmark, item, item_text, score",
    "assignments": "bucket, tokens",
    "index": "tokens, position",
}

Row = dict[str, Any]
Identity = tuple[str, str]


@dataclass
class Trace:
    documents: list[Row] = field(default_factory=list)
    """Each has `id`, `source_id` and `events`. An event has `stage`, `kind`, `event`, `id` and its own details."""
    notes: list[str] = field(default_factory=list)
    """What the trace may lack."""


def trace(store: Store, wanted: str, name: str | None = None) -> Trace:
    """`wanted` is an id, the start of one, or a source_id. Without `name`, every named data artifact is searched."""
    store.require()
    if name is None:
        last = [one for one in named_artifacts(store) if one.produces in DATA]
    else:
        last = [store.find(name)]
        require_data(name, last[0].produces)
    with open_database(store) as database:
        return _Tracer(database, lineage(last)).follow(wanted.encode(errors="replace").decode())


class _Tracer:
    def __init__(self, database: Database, nodes: list[Node]) -> None:
        self._database, self._nodes, self._notes = database, nodes, list[str]()
        self._tables: dict[tuple[Node, str], str] = {}
        database.protect([node.artifact for node in nodes])
        for node in nodes:
            try:
                for table in tables_of(node.artifact).keys() & {*_SHOWN, "attributes"}:
                    self._tables[node, table] = select_table(database, node.artifact, table)
            except Unreadable as error:
                self._notes.append(f"Not searched: {error}")
        self._listing = {place: select for place, select in self._tables.items() if place[1] in _SHOWN}
        self._rows: dict[tuple[Node, str], list[Row]] = {}

    def follow(self, wanted: str) -> Trace:
        seeds = self._find(wanted)
        source_ids = ", ".join({literal(source_id) for _, source_id in seeds})
        for (node, table), select in self._listing.items():
            columns = f"id, source_id, {_SHOWN[table]}"
            self._rows[node, table] = self._database.rows(
                f"SELECT {columns} FROM ({select}) WHERE source_id IN ({source_ids})"
            )
        changes = [change for node in self._nodes for change in self._changes(node)]
        found, seen = Trace(notes=self._notes), set[Identity]()
        for seed in (seed for seed in seeds if seed not in seen):
            versions = {seed}
            while more := {one for _, *pair in changes if versions & {*pair} for one in pair} - versions:
                versions |= more
            seen |= versions
            was = {(node, new): old[0] for node, old, new in changes if new in versions}
            events = [event for node in self._nodes for event in self._events(node, versions, was)]
            found.documents.append({"id": events[0]["id"], "source_id": seed[1], "events": events})
        return found

    def _find(self, wanted: str) -> list[Identity]:
        """An exact match comes first, then the pieces that Ingest cut a document into, then the start of an id."""
        text = literal(wanted)
        is_prefix = len(wanted) >= _LEAST_PREFIX and re.fullmatch("[0-9a-f]+", wanted)
        rank = (
            f"CASE WHEN id = {text} OR source_id = {text} THEN 0 WHEN starts_with(source_id, {text} || '#') THEN 1 "
            + (f"WHEN starts_with(id, {text}) THEN 2 END" if is_prefix else "END")
        )
        found: set[tuple[int, str, str]] = set()
        for select in self._listing.values():
            matches = f"SELECT DISTINCT {rank} AS rank, source_id, id FROM ({select}) WHERE rank IS NOT NULL"
            rows = self._database.rows(f"{matches} ORDER BY ALL LIMIT {_MOST_DOCUMENTS + 1}")
            found |= {(row["rank"], row["source_id"], row["id"]) for row in rows}
        if not found:
            names = ", ".join(node.name for node in self._nodes[:5]) + ", …" * (len(self._nodes) > 5)
            message = f"No document has the id or source_id {wanted!r} in {names or 'this store'}."
            raise UserError("\n".join([message, *self._notes]))
        best = min(found)[0]
        seeds = [(id_, source_id) for rank, source_id, id_ in sorted(found) if rank == best]
        if best == 2 and len(ids := sorted({id_ for id_, _ in seeds})) > 1:
            raise UserError(f"Several ids start with {wanted}: {', '.join(ids[:3])}. Give more of it.")
        if len(seeds) > _MOST_DOCUMENTS:
            self._notes.append(f"More documents match than these {_MOST_DOCUMENTS}. `marin-dagster sql` finds all.")
        return seeds[:_MOST_DOCUMENTS]

    def _in(self, node: Node, table: str) -> list[Row]:
        return self._rows.get((node, table), [])

    def _read_by(self, node: Node) -> list[Row]:
        """The rows that a stage read. Where an input has lost its files, its own inputs stand in for it."""
        readable = [one for one in node.datasets if (one, "documents") in self._rows]
        lost = [one for one in node.datasets if one not in readable]
        return [
            *(row for one in readable for row in self._in(one, "documents")),
            *(row for one in lost for row in self._read_by(one)),
        ]

    def _changes(self, node: Node) -> Iterator[tuple[Node, Identity, Identity]]:
        before, after = self._read_by(node), [*self._in(node, "documents"), *self._in(node, "removed")]
        old, new = {*map(_identity, before)}, {*map(_identity, after)}
        vanished = [row for row in before if _identity(row) not in new]
        # Stages keep their rows' order, which pairs up documents that share a source_id.
        for row in (row for row in after if _identity(row) not in old):
            alike = [one for one in vanished if one["source_id"] == row["source_id"]]
            if origin := next((one for one in alike if one["source"] == row["source"]), alike[0] if alike else None):
                if len(alike) > 1:
                    vanished.remove(origin)
                yield node, _identity(origin), _identity(row)

    def _events(self, node: Node, versions: set[Identity], was: dict[tuple[Node, Identity], str]) -> Iterator[Row]:
        def own(table: str, of: Node = node) -> list[Row]:
            return [row for row in self._in(of, table) if _identity(row) in versions]

        def event(what: str, row: Row, **more: Any) -> Row:
            details = {name: value for name, value in row.items() if name != "source_id" and _is_set(value)}
            return {"stage": node.name, "kind": node.artifact.kind, "event": what, **details, **more}

        for row in own("documents"):
            former = was.get((node, _identity(row)))
            yield event("changed", row, was=former) if former else event("kept", row)
        for row in own("removed"):
            yield event("removed", row, **self._twin(node, row))
        for table, what in (("overlap", "matched"), ("assignments", "bucketed"), ("index", "tokenized")):
            yield from (event(what, row) for row in own(table))
        read = [row for one in node.datasets for row in own("documents", one)]
        if read and (node, "documents") in self._rows and not own("documents") and not own("removed"):
            yield event("absent", {"id": read[0]["id"]})
        if select := self._tables.get((node, "attributes")):
            # Without the dataset's files there are no positions, and the id has to do.
            lost = any((one, "documents") not in self._rows for one in node.datasets)
            ids = [f"id = {literal(id_)}" for id_, _ in versions] if lost else []
            places = [f"(position = {row['position']} AND id = {literal(row['id'])})" for row in read]
            where = " OR ".join([*places, *ids]) or "false"
            for row in self._database.rows(f"SELECT * EXCLUDE (position) FROM ({select}) WHERE {where} LIMIT 20"):
                values = {name: row[name] if _is_set(row[name]) else None for name in node.artifact.result["columns"]}
                yield event("annotated", {"id": row["id"]}, attributes=values)

    def _twin(self, node: Node, removed: Row) -> Row:
        """The source_id of the document that a removed one repeats, which is in this stage or in an input."""
        if re.fullmatch("[0-9a-f]{32}", removed["match"] or ""):
            others = [one for one in node.inputs if one not in node.datasets]
            for select in filter(None, (self._tables.get((one, "documents")) for one in (node, *others))):
                match = literal(removed["match"])
                for row in self._database.rows(f"SELECT source_id FROM ({select}) WHERE id = {match} LIMIT 1"):
                    return {"match_source_id": row["source_id"]}
        return {}


def _identity(row: Row) -> Identity:
    return row["id"], row["source_id"]


def _is_set(value: Any) -> bool:
    return value not in (None, "") and not (isinstance(value, float) and not math.isfinite(value))

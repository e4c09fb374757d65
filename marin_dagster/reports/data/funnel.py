"""How many documents of each source are left after each stage."""

from typing import Any, NamedTuple

from marin_dagster.reports.data.lineage import Node
from marin_dagster.reports.sql.records import sources_of


class Column(NamedTuple):
    """Stages of one kind and depth share a column while their sources differ, as parallel branches do."""

    stages: list[Node]
    sources: dict[str, dict[str, Any]]

    @property
    def total(self) -> dict[str, int]:
        return {count: sum(figures[count] for figures in self.sources.values()) for count in ("read", "kept")}


class Funnel(NamedTuple):
    columns: list[Column]
    sources: dict[str, int]
    """The most documents that any stage read from each, largest first."""


def funnel(nodes: list[Node]) -> Funnel:
    columns: list[Column] = []
    for node in nodes:
        if node.artifact.produces != "documents" or not (sources := sources_of(node.artifact)):
            continue
        if node.artifact.kind == "holdout" and node.artifact.config["part"] == "validation":
            continue  # A side branch, whose size shows as a reason on the training side.
        for column in columns:
            first = column.stages[0]
            is_alike = (first.artifact.kind, first.depth) == (node.artifact.kind, node.depth)
            if is_alike and column.sources.keys().isdisjoint(sources):
                column.stages.append(node)
                column.sources.update(sources)
                break
        else:
            columns.append(Column([node], dict(sources)))
    most: dict[str, int] = {}
    for source, figures in (item for column in columns for item in column.sources.items()):
        most[source] = max(most.get(source, 0), figures["read"])
    return Funnel(columns, dict(sorted(most.items(), key=lambda item: (-item[1], item[0]))))

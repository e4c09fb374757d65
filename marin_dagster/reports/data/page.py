"""Builds a `DataReport` step."""

from collections.abc import Sequence

from marin_dagster.core import Context, Output, Store
from marin_dagster.evals.summary import markdown_text
from marin_dagster.reports.data.findings import examine
from marin_dagster.reports.data.funnel import funnel
from marin_dagster.reports.data.lineage import Node, lineage, recorded
from marin_dagster.reports.data.steps import DataReport
from marin_dagster.reports.rendering import render
from marin_dagster.reports.sql.database import open_database
from marin_dagster.reports.steps import REPORT_FILE


def write_data_report(step: DataReport, ctx: Context) -> Output:
    last = [ctx.input(stage) for stage in step.stages]
    covered = (recorded(last[0], name, *version) for name, version in step.covers.items())
    nodes = lineage(last, [artifact for artifact in covered if artifact])
    (ctx.out / REPORT_FILE).write_bytes(data_page(last[0].store, nodes, step.title))
    return Output(preview=_preview(nodes))


def data_page(store: Store, nodes: list[Node], title: str, warnings: Sequence[str] = ()) -> bytes:
    with open_database(store) as database:
        database.protect([node.artifact for node in nodes])
        stages = [examine(database, node) for node in nodes]
    page = render("data/page.html.jinja", title=title, warnings=warnings, funnel=funnel(nodes), stages=stages)
    return page.encode(errors="replace")


def _preview(nodes: list[Node]) -> str:
    lines = ["| Stage | Read | Kept | Removed |", "|---|--:|--:|---|"]
    for node in (node for column in funnel(nodes).columns for node in column.stages):
        metrics = node.artifact.metrics
        removed = "; ".join(f"{markdown_text(reason)} {count:,}" for reason, count in metrics["removed"].items())
        lines.append(f"| {markdown_text(node.name)} | {metrics['read']:,} | {metrics['kept']:,} | {removed} |")
    return "\n".join(lines)

"""`data report` and `data trace`."""

import argparse
import contextlib
from dataclasses import asdict
from typing import Any

from marin_dagster.cli.command import Reply, add_command
from marin_dagster.cli.oneoff import build_one
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.output import add_output_options, writing_out
from marin_dagster.cli.sql import escaped
from marin_dagster.cli.text import figure, table
from marin_dagster.core import Store, UserError
from marin_dagster.core.gates import failure_behind
from marin_dagster.reports import DataReport
from marin_dagster.reports.data.lineage import lineage, require_data
from marin_dagster.reports.steps import REPORT_FILE

_LONGEST_DETAIL = 160


def register(commands: Any) -> None:
    parser = add_command(commands, "report", report)
    parser.add_argument("name", metavar="NAME", help="the last stage to cover")
    add_output_options(parser, "copy the page to this file")
    parser = add_command(commands, "trace", trace)
    parser.add_argument("id", metavar="ID", help="a document's id, the start of one, or its source_id")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the last stage to search; default: all of them")


def report(args: argparse.Namespace, reply: Reply) -> None:
    """Build an HTML page on what a data stage and those above it removed, and why."""
    store = store_of(args)
    last = store.find(args.name)
    require_data(args.name, last.produces)
    step = DataReport(_free_name(store, f"{last.name}-report"), stages=[last])
    # Nothing is built below a failed gate, which is just when the page is wanted most.
    failure = failure_behind(last, set())
    if failure and not args.out:
        raise UserError(f"No step can be built, since {failure}. Pass --out FILE to get the page without storing it.")
    with writing_out(args, store) if args.out else contextlib.nullcontext() as copy:
        if failure:
            from marin_dagster.reports.data.page import data_page

            assert copy
            copy.write_bytes(data_page(store, lineage([last]), step.title, [f"Blocked, since {failure}."]))
            built, page = {}, args.out
        else:
            artifact = build_one(step, store)
            if copy:
                copy.write_bytes((artifact.path / REPORT_FILE).read_bytes())
            built = {"name": artifact.name, "kind": artifact.kind, "key": artifact.key, "digest": artifact.digest}
            built["path"], page = artifact.path.url, args.out or (artifact.path / REPORT_FILE).url
    reply({**built, "page": page}, page)


def _free_name(store: Store, name: str) -> str:
    """The name must not be taken from an artifact of another kind, which could then be collected."""
    while (holder := store.lookup(name)) and holder.kind != DataReport.kind:
        name += "-data"
    return name


def trace(args: argparse.Namespace, reply: Reply) -> None:
    """Follow a document through the stages: where it was kept, changed or removed, and its attributes and bucket."""
    from marin_dagster.reports.data.trace import trace as follow

    found = follow(store_of(args), args.id, args.name)
    blocks = [
        f"{document['id']}  {escaped(document['source_id'])}\n"
        + table(([event["stage"], event["event"], _details(event)] for event in document["events"]), "  ")
        for document in found.documents
    ]
    reply(asdict(found), "\n\n".join([*blocks, *map(escaped, found.notes)]))


def _details(event: dict[str, Any]) -> str:
    hidden = ("stage", "kind", "event", "id", "source", "position", "was", "attributes")
    details = {name: value for name, value in event.items() if name not in hidden} | event.get("attributes", {})
    if "was" in event:
        details["id"] = event["id"]
    cells = ((name, figure(value)) for name, value in details.items())
    return escaped(
        ", ".join(f"{name} {text[:_LONGEST_DETAIL]}{'…' * (len(text) > _LONGEST_DETAIL)}" for name, text in cells)
    )

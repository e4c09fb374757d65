"""Commands that show studies and predictions."""

import argparse
from collections.abc import Mapping
from typing import Any

from marin_dagster.cli.command import Reply, add_command
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.text import describe_progress, printable, table
from marin_dagster.core import UserError
from marin_dagster.reports.steps import REPORT_FILE
from marin_dagster.studies.preregistration import listing
from marin_dagster.studies.preregistration.committing import describe
from marin_dagster.studies.study.steps import Study
from marin_dagster.studies.study.tables import notes, tables


def register(commands: Any) -> None:
    add_command(commands, "study", study).add_argument("name", metavar="NAME", help="a study that has been built")
    add_command(commands, "predictions", predictions)


def study(args: argparse.Namespace, reply: Reply) -> int:
    """Show a study's verdicts, each arm's cost, and every run and attempt.

    Exits 1 if it is incomplete or refuses a verdict.
    """
    artifact = store_of(args).find(args.name)
    if artifact.kind != Study.kind:
        raise UserError(f"{args.name} is a {artifact.kind}, not a study. `marin-dagster show {args.name}` shows it.")
    result, page = artifact.result, artifact.path / REPORT_FILE
    blocks = [*map(printable, notes(result)), *map(table, tables(result).values()), f"Page: {page}"]
    reply({"name": artifact.name, "page": page.url, **result}, "\n\n".join(blocks))
    return 0 if result["complete"] else 1


def predictions(args: argparse.Namespace, reply: Reply) -> None:
    """List every committed prediction as a hit, a miss, or not yet comparable."""
    found = listing.predictions(store_of(args))
    rows = [[one["name"], one["time"][:19], describe(one), one["status"], _remarks(one)] for one in found]
    reply(found, table([["NAME", "COMMITTED (UTC)", "PREDICTED", "STATUS", ""], *rows]) if rows else "There are none.")


def _remarks(one: Mapping[str, Any]) -> str:
    remarks: list[Any] = [
        one["measured"] is not None and f"It is {one['measured']:.4f}.",
        one["note"],
        one.get("progress") and f"So far: {describe_progress(one['progress'])}.",
        one["replaced"] and "A later prediction has replaced this one.",
    ]
    return " ".join(filter(None, remarks))

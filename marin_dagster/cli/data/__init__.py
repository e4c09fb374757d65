"""The `data` commands."""

from typing import Any

from marin_dagster.cli.command import add_common_options
from marin_dagster.cli.data import cat, decontaminate, dedup, ingest, inspect, tokenize


def register(commands: Any) -> None:
    group = commands.add_parser("data", help="Ingest, clean, tokenize or look into a dataset.")
    add_common_options(group)
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (ingest, dedup, decontaminate, tokenize, cat, inspect):
        module.register(commands)

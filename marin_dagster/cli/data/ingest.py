"""`data ingest`."""

import argparse
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive, store_of
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import build_one
from marin_dagster.data import Ingest
from marin_dagster.data.ingest.steps import FORMATS


def register(commands: Any) -> None:
    parser = add_command(commands, "ingest", ingest)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="files, folders, globs or URLs")
    parser.add_argument("--text-field", default="text", metavar="F", help="default: text")
    parser.add_argument("--id-field", default="id", metavar="F", help="default: id")
    parser.add_argument("--format", choices=FORMATS, help="default: found for each file")
    parser.add_argument("--encoding", help="default: UTF-8, or UTF-16 or UTF-32 where a file is that")
    parser.add_argument("--split-bytes", type=positive, metavar="N", help="cut longer documents at blank lines")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")


def ingest(args: argparse.Namespace, reply: Reply) -> None:
    """Read text files, JSON Lines or Parquet into a dataset."""
    options = {name: getattr(args, name) for name in ("text_field", "id_field", "format", "encoding", "split_bytes")}
    step = Ingest(args.name, source=args.sources, workers=args.workers, **options)
    show_artifact(build_one(step, store_of(args)), reply, briefly=True)

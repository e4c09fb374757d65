"""`data ingest`."""

import argparse
import re
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_workers_option, positive_size
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import build_one
from marin_dagster.cli.opening import store_of
from marin_dagster.data import Ingest
from marin_dagster.data.ingest.steps import FORMATS

_OPTIONS = ("text_field", "id_field", "format", "encoding", "split_bytes", "source_field", "label", "max_bad")


def register(commands: Any) -> None:
    parser = add_command(commands, "ingest", ingest)
    parser.add_argument("name", metavar="NAME", help="what to call the result")
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="files, folders, globs, or s3, gs, hf or http(s) URLs"
    )
    parser.add_argument("--text-field", default="text", metavar="FIELD", help="holds a record's text; default: text")
    parser.add_argument("--id-field", default="id", metavar="FIELD", help="holds a record's id; default: id")
    parser.add_argument("--format", choices=FORMATS, help="of the files; default: found for each")
    parser.add_argument(
        "--encoding", metavar="NAME", help="such as cp1252; default: UTF-8, or UTF-16 or UTF-32 where a file is that"
    )
    parser.add_argument(
        "--split-bytes", type=positive_size, metavar="SIZE", help="cut longer documents at blank lines, as in 64kB"
    )
    parser.add_argument(
        "--source-field", metavar="FIELD", help="the field that names a record's source, such as meta.set"
    )
    parser.add_argument("--label", help="the source of all documents, or of those without --source-field")
    parser.add_argument(
        "--max-bad",
        type=_tolerance,
        default=0,
        metavar="N",
        help="bad records to quarantine: a count, or a share (1%%)",
    )
    add_workers_option(parser)


def ingest(args: argparse.Namespace, reply: Reply) -> None:
    """Read JSON, Parquet, CSV, text, HTML or web archives into a dataset."""
    options = {name: getattr(args, name) for name in _OPTIONS}
    step = Ingest(args.name, source=args.sources, workers=args.workers, **options)
    show_artifact(build_one(step, store_of(args)), reply, briefly=True)


def _tolerance(text: str) -> float:
    if re.fullmatch(r"\d{1,2}(\.\d+)?%", text):
        return float(f"{text[:-1]}e-2")
    if re.fullmatch(r"\d{1,15}|0?\.\d+", text):
        return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count, or a share such as 0.01 or 1%")

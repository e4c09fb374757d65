"""The `data` commands: ingest, tokenize and cat."""

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_common_options, positive, store_of
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import artifact_or_location, build_one
from marin_dagster.core import Artifact, Input, UserError
from marin_dagster.core.notices import Reading
from marin_dagster.data import Ingest, Tokenize, Tokenizer
from marin_dagster.data.document_steps import FORMATS


def register(commands: Any) -> None:
    group = commands.add_parser("data", help="Ingest, tokenize or print a dataset.")
    add_common_options(group)
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = add_command(commands, "ingest", ingest)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="files, folders, globs or URLs")
    parser.add_argument("--text-field", default="text", metavar="F", help="default: text")
    parser.add_argument("--id-field", default="id", metavar="F", help="default: id")
    parser.add_argument("--format", choices=FORMATS, help="default: found for each file")
    parser.add_argument("--encoding", help="default: UTF-8, or UTF-16 or UTF-32 where a file is that")
    parser.add_argument("--split-bytes", type=positive, metavar="N", help="cut longer documents at blank lines")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")

    parser = add_command(commands, "tokenize", tokenize)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("input", metavar="INPUT", help="a dataset's name")
    parser.add_argument("--tokenizer", required=True, metavar="ID_OR_PATH", help="or a tokenizer artifact's name")
    parser.add_argument("--eos-token", metavar="TOKEN", help="where the tokenizer's files name none")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")

    parser = add_command(commands, "cat", cat)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--limit", type=positive, metavar="N")


def ingest(args: argparse.Namespace, reply: Reply) -> None:
    """Read text files, JSON Lines or Parquet into a dataset."""
    options = {name: getattr(args, name) for name in ("text_field", "id_field", "format", "encoding", "split_bytes")}
    step = Ingest(args.name, source=args.sources, workers=args.workers, **options)
    show_artifact(build_one(step, store_of(args)), reply, briefly=True)


def tokenize(args: argparse.Namespace, reply: Reply) -> None:
    """Build a token cache from a dataset."""
    store = store_of(args)
    documents = store.find(args.input)
    found = artifact_or_location(args.tokenizer, store)
    tokenizer: Input = (
        Tokenizer.pretrained(found, f"{args.name}-tokenizer", eos_token=args.eos_token)
        if isinstance(found, str)
        else found
    )
    step = Tokenize(args.name, documents=documents, tokenizer=tokenizer, workers=args.workers)
    show_artifact(build_one(step, store), reply, briefly=True)


def cat(args: argparse.Namespace, reply: Reply) -> None:
    """Print a dataset or a token cache as JSON Lines."""
    with Reading(store_of(args)) as reading:
        _print_records(reading.find(args.name), args.limit, reply)


def _print_records(artifact: Artifact, limit: int | None, reply: Reply) -> None:
    if artifact.produces not in ("documents", "tokens"):
        raise UserError(
            f"{artifact.name} holds {artifact.produces}, not documents or tokens. Try `marin-dagster show`."
        )
    if problems := artifact.damage():
        raise UserError(f"{artifact.name} is damaged: {problems[0]}. Build it again.")
    records: Iterator[dict[str, Any]]
    if artifact.produces == "tokens":
        from marin_dagster.data.cache import TokenCache

        records = TokenCache(artifact).documents()
    else:
        from marin_dagster.data.documents import read_documents

        records = read_documents(artifact)
    for record in itertools.islice(records, limit):
        reply.line(json.dumps(record, default=lambda array: array.tolist()))
